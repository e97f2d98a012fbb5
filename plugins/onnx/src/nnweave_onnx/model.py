"""An ONNX file as a model."""

from collections.abc import Mapping, Sequence
from copy import copy

from nnweave.errors import ConfigError
from nnweave.formats import IModel, LoadOptions, ModelSource
from nnweave.hints import unknown
from nnweave.ir import Array, Builder, Value, require
from nnweave_onnx.declarations import edge_spec, is_tensor
from nnweave_onnx.decoding import Decoder
from nnweave_onnx.elements import Tensor, constant, convert, element_of, held_as, stored_as
from nnweave_onnx.file import OnnxFile
from nnweave_onnx.schema import Proto
from nnweave_onnx.tracing import Tracer


class OnnxModel(IModel):
    def __init__(self, source: ModelSource, options: LoadOptions) -> None:
        self._file = OnnxFile(source, options)
        graph, self.properties = self._file.graph, self._file.properties
        # Early files list their weights as inputs too.
        weights = {tensor.name for tensor in graph.initializer}
        weights |= {tensor.values.name for tensor in graph.sparse_initializer}
        self._declared = [info for info in graph.input if info.name not in weights]
        self.inputs = [edge_spec(info) for info in self._declared]
        self.outputs = list({info.name: edge_spec(info) for info in graph.output}.values())
        names = [info.name for info in self._declared]
        require(len(set(names)) == len(names), f"the inputs' names must differ, but are {names}")
        require(self.outputs, "the graph has no outputs")
        self.optional_inputs = [info.name for info in self._file.optional_inputs]
        self._fed: list[Proto] = []
        _check_replacements(graph, self._file.replaced)

    def with_inputs(self, names: Sequence[str]) -> IModel:
        model, by_name = copy(self), {info.name: info for info in self._file.optional_inputs}
        model._fed = [by_name[name] for name in names]
        model.inputs = [*self.inputs, *map(edge_spec, model._fed)]
        return model

    def default_of(self, name: str) -> Array:
        file = self._file
        if name in file.replaced:
            return file.replaced[name]
        tensor = next(tensor for tensor in file.graph.initializer if tensor.name == name)
        return Decoder(file.source, file.options.limits).dense(tensor)

    def build(self, b: Builder, inputs: Sequence[Value]) -> dict[str, Value]:
        file, graph = self._file, self._file.graph
        limits = file.options.limits
        tracer = Tracer(b, file.opsets, Decoder(file.source, limits), limits, file=file)
        infos, count = [*self._declared, *self._fed], len(self._declared)
        given = [_enter(b, x, info) for x, info in zip(inputs, infos, strict=True)]
        tracer.names.update((name, constant(b, array)) for name, array in file.replaced.items())
        tracer.names.update(zip((info.name for info in self._fed), given[count:], strict=True))
        results = zip(tracer.run_graph(graph, given[:count]), graph.output, strict=True)
        return {info.name: _leave(b, tensor, info) for tensor, info in results}


def _check_replacements(graph: Proto, replaced: Mapping[str, Array]) -> None:
    stored = {tensor.name: tensor for tensor in graph.initializer} if replaced else {}
    for name, array in replaced.items():
        if name not in stored:
            raise ConfigError(unknown("initializer", name, stored))
        dtype, shape = stored_as(element_of(stored[name].data_type)), tuple(stored[name].dims)
        if (array.dtype, array.shape) != (dtype, shape):
            raise ConfigError(
                f'the initializer "{name}" must be {dtype}{list(shape)}, '
                f"but is {array.dtype}{list(array.shape)}"
            )


def _enter(b: Builder, x: Value, info: Proto) -> Tensor:
    if is_tensor(info):
        return Tensor(convert(b, x, held_as(x.dtype.name)), x.dtype.name)
    from nnweave_onnx.onnx_types import without_sizes

    return Tensor(x, "object", without_sizes(info.type))


def _leave(b: Builder, tensor: Tensor, info: Proto) -> Value:
    element = element_of(info.type.tensor_type.elem_type) if is_tensor(info) else tensor.element
    if tensor.value.dtype != held_as(element):
        return tensor.value
    return convert(b, tensor.value, stored_as(element))
