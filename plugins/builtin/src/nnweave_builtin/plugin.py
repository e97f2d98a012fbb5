"""What the plugin offers. Each part is imported when a session first needs it."""

from collections.abc import Callable, Mapping, Sequence

from nnweave import IExecutionObserver, hookimpl
from nnweave.backend import (
    BackendCapabilities,
    IBackend,
    ILayerSupport,
    IWorkloadFactory,
    ModelContext,
)
from nnweave.execution import IExecutor
from nnweave.ir import Array, Node


class Builtin(IBackend):
    """A NumPy kernel for every operator, and control flow: the oracle and the last resort."""

    id = "builtin"
    capabilities = BackendCapabilities(
        dynamic_shapes=True,
        concurrent_runs=True,
        non_constant_weights=True,
        reference=True,
        any_thread_count=True,
    )

    def layer_support(self, context: ModelContext) -> ILayerSupport:
        from nnweave_builtin.workloads import LayerSupport

        return LayerSupport()

    def workload_factory(self, context: ModelContext) -> IWorkloadFactory:
        from nnweave_builtin.workloads import WorkloadFactory

        return WorkloadFactory(context)

    def cache_key(self, context: ModelContext) -> str:
        return ""

    def evaluate(self, node: Node, inputs: Sequence[Array]) -> Sequence[Array]:
        from nnweave_builtin.kernels import evaluate

        return evaluate(node, inputs)


def _dataflow() -> IExecutor:
    from nnweave_builtin.executors import DataflowExecutor

    return DataflowExecutor()


def _parallel() -> IExecutor:
    from nnweave_builtin.executors import ParallelExecutor

    return ParallelExecutor()


def _tracer() -> IExecutionObserver:
    from nnweave_builtin.observers import Tracer

    return Tracer()


def _profiler() -> IExecutionObserver:
    from nnweave_builtin.observers import Profiler

    return Profiler()


def _recorder() -> IExecutionObserver:
    from nnweave_builtin.observers import MinMaxRecorder

    return MinMaxRecorder("minmax.bin")


@hookimpl
def nnweave_backends() -> Sequence[IBackend]:
    return [Builtin()]


@hookimpl
def nnweave_executors() -> Mapping[str, Callable[[], IExecutor]]:
    return {"dataflow": _dataflow, "parallel": _parallel}


@hookimpl
def nnweave_observers() -> Mapping[str, Callable[[], IExecutionObserver]]:
    return {"tracing": _tracer, "profiling": _profiler, "minmax": _recorder}
