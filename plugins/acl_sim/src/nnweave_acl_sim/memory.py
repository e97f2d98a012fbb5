"""The device's memory, as the core's contract asks for it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from nnweave.backend import (
    IMemoryManager,
    ITensorHandleFactory,
    ITensorManager,
    MemorySource,
    ModelContext,
    TensorRequest,
)
from nnweave.concurrency import fork_safe_lock
from nnweave.ir import Array, TensorType, Value
from nnweave.memory import Block, timeline
from nnweave_acl_sim.tensor_manager import AclTensorManager
from nnweave_acl_sim.tensors import AclTensor, Tensor


class DeviceMemory(ITensorHandleFactory, ITensorManager):
    """One session's share of the device: its constants, and a pool for each run."""

    id = "acl_sim"

    def __init__(self, context: ModelContext) -> None:
        self._options = context.options
        is_protected = context.allocator.source is MemorySource.PROTECTED
        self._is_shared = context.options.shared_memory and not is_protected
        settings = context.options, context.allocator, context.planner
        self.tensors = AclTensorManager(*settings)
        self._new_manager = partial(AclTensorManager, *settings, constants=self.tensors.constants)
        self._indices: weakref.WeakKeyDictionary[Value, Hashable] = weakref.WeakKeyDictionary()
        self._numbers = count()
        self._lock = fork_safe_lock()

    def create_tensor_manager(self) -> ITensorManager:
        return self

    def exports(self, type_: TensorType) -> bool:
        return bool(self._is_shared and self._options.is_dense(type_.rank))

    imports = exports

    def export(self, tensor: AclTensor) -> Array:
        return tensor.read()

    def import_array(self, array: Array, type_: TensorType) -> Tensor:
        tensor = Tensor(array.dtype, array.shape, self._options)
        tensor.memory = array.reshape(-1).view(np.uint8)
        return tensor

    def hold(self, value: Value, user: object) -> AclTensor:
        """A constant of the graph, which stays on the device for as long as `user` lives."""
        return self._held(self._index(value), user)

    def repack(self, value: Value, pack: Callable[[Array], Array], user: object) -> AclTensor:
        """Hold `pack(constant)` for `user`, who then no longer keeps the original alive."""
        original = self._index(value)
        packed = self._upload(pack(self._at(original).read()), uses=1)
        self.tensors.constants.mark_unused(original)
        return self._held(packed, user)

    def constant(self, value: Value) -> AclTensor | None:
        self.free_unused()
        return self.tensors.at(self._indices.get(value))

    def plan(self, requests: Sequence[TensorRequest]) -> IMemoryManager:
        self.free_unused()
        return _Layout(self._new_manager, [self._keep_dense(r, requests) for r in requests])

    def free_unused(self) -> None:
        with self._lock:
            self.tensors.try_deallocate_constants()

    def close(self) -> None:
        self.tensors.constants.deallocate()

    def _index(self, value: Value) -> Hashable:
        if value not in self._indices:
            assert value.data is not None
            uses = sum(user.inputs.count(value) for user in value.users)
            self._indices[value] = self._upload(value.data, uses)
        return self._indices[value]

    def _upload(self, data: Array, uses: int) -> Hashable:
        index = "constant", next(self._numbers)
        with self._lock:
            tensor = self.tensors.build_constant(index, data.dtype, data.shape, uses)
            self.tensors.constants.allocate()
        with tensor.map(write=True) as target:
            target[...] = data
        return index

    def _held(self, index: Hashable, user: object) -> AclTensor:
        weakref.finalize(user, self.tensors.constants.mark_unused, index).atexit = False
        return self._at(index)

    def _at(self, index: Hashable) -> AclTensor:
        tensor = self.tensors.at(index)
        assert tensor, "a constant was freed while it had a user"
        return tensor

    def _keep_dense(self, request: TensorRequest, others: Sequence[TensorRequest]) -> TensorRequest:
        """A tensor that may be exported cannot be a view with gaps between its rows."""
        if request.parent is None or not self.exports(request.type):
            return request
        shape = request.type.static_shape
        whole = others[request.parent].type.static_shape
        first = next((axis for axis, size in enumerate(shape) if size > 1), len(shape))
        has_gaps = shape[first + 1 :] != whole[first + 1 :]
        return replace(request, parent=None) if has_gaps else request


class _Tensors(list[AclTensor | None]):
    """One run's tensors, which remember the manager that lent them memory."""

    manager: AclTensorManager


class _Layout(IMemoryManager):
    """Gives each run an `AclTensorManager` of its own, and reuses those that are returned."""

    def __init__(
        self, new_manager: Callable[[], AclTensorManager], requests: Sequence[TensorRequest]
    ) -> None:
        self._new_manager = new_manager
        self._requests = requests
        manager = self._build()
        self._spare = [manager]
        pool, scratch = manager.nonconstants, manager.internal_buffers
        self.size = pool.plan.size + scratch.plan.size
        self.lower_bound = pool.plan.lower_bound + scratch.plan.lower_bound
        offsets = dict(pool.offsets)
        for buffer, offset in scratch.offsets.items():
            offsets[buffer] = pool.plan.size + offset
        tensors = filter(None, map(manager.at, range(len(requests))))
        self.offsets = [offsets[tensor.root] for tensor in tensors]

    def acquire(self) -> Sequence[Any]:
        try:
            manager = self._spare.pop()
        except IndexError:
            manager = self._build()
        try:
            manager.nonconstants.allocate()
            manager.internal_buffers.allocate()
        except BaseException:
            manager.nonconstants.deallocate()
            raise
        tensors = _Tensors(map(manager.at, range(len(self._requests))))
        tensors.manager = manager
        return tensors

    def release(self, tensors: Sequence[Any]) -> None:
        assert isinstance(tensors, _Tensors)
        tensors.manager.nonconstants.deallocate()
        tensors.manager.internal_buffers.deallocate()
        self._spare.append(tensors.manager)

    def _build(self) -> AclTensorManager:
        manager = self._new_manager()
        requests = self._requests
        for index, request in enumerate(requests):
            shape = request.type.static_shape
            if request.scratch:
                manager.build_internal_buffer(index, *shape)
            elif request.parent is None and request.overwrites is None:
                manager.build_tensor(index, request.type.dtype, shape)
        # A concatenation comes after its inputs, and a tensor after the one that it overwrites.
        for index, request in reversed(list(enumerate(requests))):
            if request.parent is not None:
                shape = request.type.static_shape
                manager.build_subtensor(request.parent, index, shape, request.offsets)
        for index, request in enumerate(requests):
            if request.overwrites is not None:
                shape = request.type.static_shape
                manager.build_subtensor(request.overwrites, index, shape, start=(0,) * len(shape))
        for _, ends, index in timeline([Block(0, r.first, r.last) for r in requests]):
            if requests[index].scratch:
                continue
            if ends:
                manager.finish_lifetime(index)
            else:
                manager.start_lifetime(index)
        return manager
