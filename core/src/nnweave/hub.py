"""Models on the Hugging Face Hub: their `hf://` addresses, and the layout of its cache."""

import posixpath
from pathlib import Path

from nnweave.errors import ModelError

HUB_PREFIX = "hf://"
_FORMS = "expected hf://owner/repo/file or hf://owner/repo@revision/file"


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
    try:
        from huggingface_hub import parse_hf_uri
    except ImportError as error:
        raise ModelError(f"{address}: hf:// paths need `pip install -U huggingface_hub`") from error
    try:
        uri = parse_hf_uri(address)
    except ValueError as error:
        raise ModelError(f"{address}: {_FORMS}: {error}") from error
    if uri.is_bucket or not uri.path_in_repo:
        raise ModelError(f"{address}: {_FORMS}")
    return uri.id, uri.type, uri.revision, uri.path_in_repo


def _fetch(address: str, repository: str, kind: str, revision: str | None, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file, repo_type=kind, revision=revision))
    except Exception as error:  # its errors and its HTTP client's share no base
        raise ModelError(f"{address}: cannot download {file!r}: {error}") from error
