"""Routes each tensor to its manager, after onert's `AclTensorManager`."""

from collections.abc import Hashable, Iterator

import numpy as np

from nnweave.backend import IAllocator
from nnweave.errors import Error
from nnweave.ir import DType
from nnweave.memory import Planner
from nnweave_acl_sim.managers import ConstantManager, InternalBufferManager, PoolManager
from nnweave_acl_sim.options import AclOptions
from nnweave_acl_sim.tensors import AclTensor, Shape, SubTensor, Tensor


class AclTensorManager:
    """Build tensors, then sub-tensors from the outermost, replay the lifetimes, and allocate.

    Managers that are given the same `constants` are the working memories of one model.
    """

    def __init__(
        self,
        options: AclOptions,
        allocator: IAllocator,
        planner: Planner,
        constants: ConstantManager | None = None,
    ) -> None:
        self._options = options
        self.constants = constants or ConstantManager(allocator)
        self.nonconstants = PoolManager(allocator, planner, options.checking)
        self.internal_buffers = InternalBufferManager(allocator, planner, options.checking)
        self.subtensors: dict[Hashable, SubTensor] = {}

    def build_tensor(self, index: Hashable, dtype: DType, shape: Shape) -> Tensor:
        tensor = self.nonconstants.tensors[index] = self._new(index, dtype, shape)
        return tensor

    def build_constant(self, index: Hashable, dtype: DType, shape: Shape, uses: int) -> Tensor:
        """`try_deallocate_constants` frees it once it has been marked unused `uses` times."""
        tensor = self._new(index, dtype, shape)
        self.constants.add(index, tensor, uses)
        return tensor

    def build_internal_buffer(self, index: Hashable, size: int) -> Tensor:
        tensor = self._new(index, np.dtype(np.uint8), (size,))
        self.internal_buffers.add(index, tensor)
        return tensor

    def build_subtensor(
        self,
        parent: Hashable,
        index: Hashable,
        shape: Shape,
        start: Shape,
        extend_parent: bool = False,
    ) -> SubTensor:
        """A view of `parent`. With `extend_parent`, the parent and its parents grow to hold it."""
        self._require_new(index)
        if (outer := self.find_parent(parent)) is None:
            raise Error(f"tensor {parent} cannot be a parent: it is unknown or constant")
        if not len(shape) == len(start) == len(outer.shape) or min((0, *start)) < 0:
            raise Error(f"a view of {list(shape)} at {list(start)} cannot lie in {outer}")
        view = SubTensor(outer, shape, start)
        inner: AclTensor = view
        while isinstance(inner, SubTensor):
            needed = tuple(map(max, inner.end, inner.parent.shape))
            if needed == inner.parent.shape:
                break
            if not extend_parent or view.root.memory is not None:
                raise Error(f"a view of {list(shape)} at {list(start)} reaches outside {outer}")
            inner.parent.shape = needed
            inner = inner.parent
        self.subtensors[index] = view
        return view

    def find_parent(self, index: Hashable) -> AclTensor | None:
        """The tensor, if views can be made of it."""
        return self.nonconstants.tensors.get(index) or self.subtensors.get(index)

    def at(self, index: Hashable) -> AclTensor | None:
        return (
            self.find_parent(index)
            or self.constants.tensors.get(index)
            or self.internal_buffers.tensors.get(index)
        )

    def __iter__(self) -> Iterator[Hashable]:
        """The indices of the non-constants, the sub-tensors and the constants."""
        return iter([*self.nonconstants.tensors, *self.subtensors, *self.constants.tensors])

    def start_lifetime(self, index: Hashable) -> None:
        self.nonconstants.start_lifetime(self._root(index))

    def finish_lifetime(self, index: Hashable) -> None:
        self.nonconstants.finish_lifetime(self._root(index))

    def try_deallocate_constants(self) -> None:
        """Free the constants that all their users have marked unused, and forget them."""
        self.constants.deallocate_unused()

    def _root(self, index: Hashable) -> Tensor:
        if (tensor := self.find_parent(index)) is None:
            raise Error(f"tensor {index} has no lifetime: it is unknown or constant")
        return tensor.root

    def _new(self, index: Hashable, dtype: DType, shape: Shape) -> Tensor:
        self._require_new(index)
        return Tensor(dtype, shape, self._options)

    def _require_new(self, index: Hashable) -> None:
        if self.at(index):
            raise Error(f"tensor {index} has been built already")
