"""Notices when a module's weights change, since nnweave has packed a copy of them.

A tensor's version misses writes through `.data`. So each storage is marked copy-on-write, with no
other owner: any write then clears the mark, and copies nothing.
"""

import zlib
from collections.abc import Sequence

import torch

from nnweave.errors import UnsupportedError

_is_marked = torch._C._is_cow_tensor


def fingerprint(weights: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    """Changes with their contents, and takes no pass over those that have not been written."""
    return [
        (
            (_is_marked(x) and vars(x.untyped_storage()).get("nnweave_checksum")) or _mark(x),
            x.storage_offset(),
        )
        for x in weights
    ]


def _mark(weight: torch.Tensor) -> int:
    storage = weight.untyped_storage()
    checksum = 1 + zlib.crc32(torch.empty(0, dtype=torch.uint8).set_(storage).numpy())
    try:
        weight._lazy_clone()
    except RuntimeError:  # only PyTorch's own memory can be marked, and not a mapped file's
        if storage.is_shared():
            raise UnsupportedError("other processes may write to its weights") from None
        original = vars(storage)["nnweave_original"] = storage.clone()  # arrays may still view it
        storage._swap_data_ptr_(original)
        weight._lazy_clone()
    vars(storage)["nnweave_checksum"] = checksum
    return checksum
