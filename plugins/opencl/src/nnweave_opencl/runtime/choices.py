"""The tiles that tuning has chosen for a device."""

import json

from nnweave.backend import ModelContext
from nnweave.cache import DiskCache
from nnweave_opencl.families import Tile

VERSION = 1


class StoredTiles:
    """By a description of the product. Of two processes that tune at once, one may lose a few."""

    def __init__(self, context: ModelContext) -> None:
        self._cache = DiskCache(context.cache_dir)
        self._key = repr(("tiles", VERSION, context.runtime.device.identity))
        self._tiles = self._read()

    @property
    def identity(self) -> str:
        return repr((self._key, self._tiles))

    def get(self, product: str) -> Tile | None:
        return Tile(*self._tiles[product]) if product in self._tiles else None

    def put(self, product: str, tile: Tile) -> None:
        self._tiles |= self._read() | {product: list(tile)}
        self._cache.put(self._key, json.dumps(self._tiles).encode())

    def _read(self) -> dict[str, list[int]]:
        entry = self._cache.get(self._key)
        return {} if entry is None else dict(json.loads(entry.tobytes()))
