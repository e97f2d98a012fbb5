"""Host tensors as views of one arena."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnweave.backend import IAllocator, IMemoryManager, ITensorManager, TensorRequest
from nnweave.ir import Array, Value
from nnweave.lazy import cached_property
from nnweave.memory import ALIGNMENT, Block, Planner, plan_memory


class ArenaTensorManager(ITensorManager):
    """Hands a released arena to the next plan, so that a new shape touches no new pages."""

    def __init__(self, allocator: IAllocator, planner: Planner) -> None:
        self._allocator, self._planner = allocator, planner
        self._spare: list[Array] = []

    def constant(self, value: Value) -> Array:
        assert value.data is not None
        return value.data

    def plan(self, requests: Sequence[TensorRequest]) -> IMemoryManager:
        return _ArenaLayout(self, requests, self._planner)

    def take(self, size: int) -> Array:
        try:
            arena = self._spare.pop()
        except IndexError:
            return self._allocator.allocate(size, ALIGNMENT)
        if arena.size >= size:
            return arena
        self._allocator.free(arena)
        del arena
        return self._allocator.allocate(size, ALIGNMENT)

    def give_back(self, arena: Array) -> None:
        self._spare.append(arena)
        if len(self._spare) > 1:
            self._free_one()

    def close(self) -> None:
        while self._spare:
            self._free_one()

    def _free_one(self) -> None:
        try:
            arena = self._spare.pop(0)
        except IndexError:  # another thread took it
            return
        self._allocator.free(arena)


class _Views(list[Array]):
    arena: Array


class _ArenaLayout(IMemoryManager):
    def __init__(
        self, manager: ArenaTensorManager, requests: Sequence[TensorRequest], planner: Planner
    ) -> None:
        blocks: list[Block] = []
        homes: list[int] = []
        for request in requests:
            if request.overwrites is None:
                homes.append(len(blocks))
                size = math.prod(request.type.static_shape) * request.type.dtype.itemsize
                blocks.append(Block(size, request.first, request.last))
            else:
                homes.append(home := homes[request.overwrites])
                blocks[home] = blocks[home]._replace(last=request.last)
        plan = self._plan = plan_memory(blocks, planner=planner)
        self.size = plan.size
        self.offsets = [plan.offsets[home] for home in homes]
        self._manager, self._types = manager, [request.type for request in requests]

    @cached_property
    def lower_bound(self) -> int:  # type: ignore[override]
        return self._plan.lower_bound

    def acquire(self) -> Sequence[Any]:
        arena = self._manager.take(self.size)
        views = _Views(
            np.ndarray(type_.static_shape, type_.dtype, arena.data, offset)
            for type_, offset in zip(self._types, self.offsets, strict=True)
        )
        views.arena = arena
        return views

    def release(self, tensors: Sequence[Any]) -> None:
        assert isinstance(tensors, _Views)
        arena = tensors.arena
        tensors.clear()
        del tensors.arena
        self._manager.give_back(arena)
