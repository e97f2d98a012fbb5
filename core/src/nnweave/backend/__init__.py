"""All that a backend implements or is given."""

from nnweave.backend.context import (
    Counter,
    IProfilingContext,
    IProgram,
    IRuntimeContext,
    IWeightStore,
    ModelContext,
    Precision,
)
from nnweave.backend.contract import (
    API_VERSION,
    NEEDS_FIXED_SHAPES,
    BackendCapabilities,
    IBackend,
    ILayerSupport,
    IWorkloadFactory,
    Refusal,
)
from nnweave.backend.device import DeviceTensor, IDevice, IDeviceExecutable, IEvent
from nnweave.backend.memory import (
    HOST,
    HostAllocator,
    IAllocator,
    IMemoryManager,
    ITensorHandle,
    ITensorHandleFactory,
    ITensorManager,
    MemorySource,
    TensorRequest,
)
from nnweave.backend.optimization import Failure, OptimizationViews, Substitution
from nnweave.backend.stopping import checkpoint
from nnweave.backend.workload import (
    DirectCall,
    IExecutable,
    IWorkload,
    LazySteps,
    PlacedTensor,
    StepProfile,
)
from nnweave.limits import Limits

__all__ = [
    "API_VERSION",
    "HOST",
    "NEEDS_FIXED_SHAPES",
    "BackendCapabilities",
    "Counter",
    "DeviceTensor",
    "DirectCall",
    "Failure",
    "HostAllocator",
    "IAllocator",
    "IBackend",
    "IDevice",
    "IDeviceExecutable",
    "IEvent",
    "IExecutable",
    "ILayerSupport",
    "IMemoryManager",
    "IProfilingContext",
    "IProgram",
    "IRuntimeContext",
    "ITensorHandle",
    "ITensorHandleFactory",
    "ITensorManager",
    "IWeightStore",
    "IWorkload",
    "IWorkloadFactory",
    "LazySteps",
    "Limits",
    "MemorySource",
    "ModelContext",
    "OptimizationViews",
    "PlacedTensor",
    "Precision",
    "Refusal",
    "StepProfile",
    "Substitution",
    "TensorRequest",
    "checkpoint",
]
