"""Models on the Hugging Face Hub: their `hf://` addresses, and the layout of its cache."""

import posixpath
import re
from pathlib import Path
from urllib.parse import unquote

from nnweave.errors import ModelError

HUB_PREFIX = "hf://"
_FORMS = "expected hf://owner/repo/file or hf://owner/repo@revision/file"
_ADDRESS = (
    r"(?!buckets/)(?:(model|dataset|space)s/)?+([^/@]+/[^/@]+)"
    r"(?:@((?:refs/(?:pr|convert)/)?+[^/]+))?/(.+)"
)


def download(address: str) -> Path:
    """The file's place in huggingface_hub's cache."""
    repository, kind, revision, file = _parse(address)
    return _fetch(address, repository, kind, revision, file)


def download_companion(address: str, model: Path, relative: str) -> None:
    """Fetch a file beside a downloaded model, from the same commit even if its branch has moved."""
    repository, kind, _, file = _parse(address)
    commit = model.parents[file.count("/")].name  # the cache has `snapshots/COMMIT/FILE`
    _fetch(address, repository, kind, commit, posixpath.join(posixpath.dirname(file), relative))


def is_blob_of(file: Path, folder: Path, model: Path) -> bool:
    """Whether a file is where the cache keeps the contents of a model's other files.

    All three paths are resolved. `CACHE/REPO/snapshots/COMMIT/FILE` links to
    `CACHE/REPO/blobs/ETAG`, which for a file stored with Xet links on to `CACHE/blobs/XX/HASH`.
    """
    store = _shared_store(file)
    if store and store == _shared_store(model):
        return True
    repositories = (
        level.parent
        for level in folder.parents
        if level.name == "snapshots" and "--" in level.parent.name
    )
    return any(
        file.parent == repository / "blobs" or store == repository.parent / "blobs"
        for repository in repositories
    )


def _shared_store(file: Path) -> Path | None:
    """The `CACHE/blobs` of a path `CACHE/blobs/XX/HASH`."""
    store = file.parent.parent
    return store if store.name == "blobs" and file.parent.name == file.name[:2] else None


def _parse(address: str) -> tuple[str, str, str | None, str]:
    """Not by `parse_hf_uri`: its releases cannot be installed beside optimum's transformers."""
    if not (found := re.fullmatch(_ADDRESS, address.removeprefix(HUB_PREFIX))):
        raise ModelError(f"{address}: {_FORMS}")
    kind, repository, revision, file = found.groups()
    return repository, kind or "model", revision and unquote(revision), file


def _fetch(address: str, repository: str, kind: str, revision: str | None, file: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise ModelError(f"{address}: hf:// paths need `pip install huggingface_hub`") from error
    try:
        return Path(hf_hub_download(repository, file, repo_type=kind, revision=revision))
    except Exception as error:  # its errors and its HTTP client's share no base
        raise ModelError(f"{address}: cannot download {file!r}: {error}") from error
