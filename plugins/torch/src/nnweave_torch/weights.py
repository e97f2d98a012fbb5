"""Notices when a module's weights change, since nnweave has packed a copy of them.

A tensor's version misses writes through `.data`. So each storage is marked copy-on-write, with no
other owner: any write then clears the mark, and copies nothing.
"""

import ctypes
import zlib
from collections.abc import Sequence

import torch

from nnweave.errors import UnsupportedError

_is_marked = torch._C._is_cow_tensor


def fingerprint(weights: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    """Changes with their contents, and takes no pass over those that have not been written."""
    return [(_checksum(x), x.storage_offset()) for x in weights]


def _checksum(weight: torch.Tensor) -> int:
    storage = weight.untyped_storage()
    # NumPy writes past the mark. A storage that it has ever viewed is no longer resizable.
    is_unwritten = _is_marked(weight) and storage.resizable()
    known: int | None = vars(storage).get("nnweave_checksum") if is_unwritten else None
    return _mark(weight) if known is None else known


def _mark(weight: torch.Tensor) -> int:
    storage = weight.untyped_storage()
    checksum = zlib.crc32((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))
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
