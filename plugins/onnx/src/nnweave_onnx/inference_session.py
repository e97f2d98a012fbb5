"""A stand-in for `onnxruntime.InferenceSession`, over `nnweave.Session`."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import nnweave
from nnweave.errors import ConfigError, ExecutionError, InputError, ModelError, UnsupportedError
from nnweave.files import write_atomically
from nnweave.formats import ANY_RANK, Location, ModelSource, TensorSpec, open_source
from nnweave.lazy import cached_property
from nnweave.stand_ins import announce
from nnweave_onnx.names import type_string, unnamed_size
from nnweave_onnx.ort import errors
from nnweave_onnx.ort.options import RunOptions, SessionOptions

if TYPE_CHECKING:
    from nnweave_onnx.ort.metadata import ModelMetadata
    from nnweave_onnx.ort.values import IOBinding, OrtValue

PROVIDER = "CPUExecutionProvider"
_KEYWORDS = {
    *("outputs", "signature", "shapes", "states"),
    *(option.name for option in fields(nnweave.RuntimeConfig)),
}
"""Those of `nnweave.load`. ONNX Runtime ignores unknown ones, so programs pass some."""


@dataclass(frozen=True)
class NodeArg:
    """An input or output, as ONNX Runtime has it. An unnamed dynamic dimension is `None`."""

    name: str
    type: str
    shape: list[int | str | None]


class InferenceSession:
    """Takes ONNX Runtime's arguments, and as keywords any of `nnweave.load`'s.

    The providers are ignored, since `backends` chooses where the model runs.
    """

    _fixed: Mapping[str, Mapping[int, int]] = {}
    """The sizes that dimension overrides have given to inputs, by axis."""

    def __init__(
        self,
        path_or_bytes: Location,
        sess_options: Any = None,
        providers: object = None,
        provider_options: object = None,
        **options: Any,
    ) -> None:
        is_bytes = isinstance(path_or_bytes, bytes | bytearray | memoryview)
        self._model_path = None if is_bytes else os.fspath(path_or_bytes)  # type: ignore[arg-type]
        self._model_bytes = path_or_bytes if is_bytes else None
        self._sess_options = _own_options(sess_options)
        options = {name: x for name, x in options.items() if name in _KEYWORDS}
        try:
            self._source = open_source(path_or_bytes)
            asked = self._obey(self._sess_options)
            self.session = nnweave.load(self._source, **asked | options)
        except UnsupportedError as error:
            raise errors.NotImplemented(*error.args) from error
        except ModelError as error:
            raise self._kind_of_fault()(*error.args) from error
        self._started = time.time_ns()
        if path := self._sess_options.optimized_model_filepath:
            self._save_copy(path)
        announce(self.session, "ONNX Runtime")

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The outputs with these names, or all of them."""
        if self._fixed:
            self._check_overrides(input_feed)
        run = self.session.run if run_options is None else _stoppable(self.session, run_options)
        try:
            try:
                outputs = run(dict(input_feed))
            except InputError:  # the usual feed needs no look
                outputs = run(self._adapted(input_feed))
        except (errors.MissingInputs, errors.Fail):
            raise
        except InputError as error:
            raise errors.InvalidArgument(*error.args) from error
        except (ExecutionError, ModelError) as error:
            raise errors.Fail(*error.args) from error
        try:
            results = [outputs[name] for name in output_names or outputs]
        except KeyError as error:
            complaint = f"the model has no output {error}; it has {list(outputs)}"
            raise errors.InvalidArgument(complaint) from None
        return [np.array(y, object) if type(y) is str else y for y in results]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """`callback` gets the outputs, `user_data` and an error message, in another thread."""
        from threading import Thread

        def finish(feed: Mapping[str, Any]) -> None:
            try:
                results, complaint = self.run(output_names, feed, run_options), ""
            except nnweave.Error as error:
                results, complaint = [], str(error)
            callback(results, user_data, complaint)

        Thread(target=finish, args=[self._adapted(input_feed)]).start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        from nnweave_onnx.ort.values import OrtValue

        feed = {name: value.contents for name, value in input_dict_ort_values.items()}
        return list(map(OrtValue, self.run(output_names, feed, run_options)))

    def io_binding(self) -> IOBinding:
        from nnweave_onnx.ort.values import IOBinding

        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        """As in ONNX Runtime, every failure is a `RuntimeError` here."""
        if not iobinding.buffers:
            raise RuntimeError("at least one output must be bound")
        try:
            results = self.run(list(iobinding.buffers), iobinding.inputs, run_options)
        except nnweave.Error as error:
            raise RuntimeError(*error.args) from error
        iobinding.deliver(results)

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta

    def get_overridable_initializers(self) -> list[NodeArg]:
        from nnweave_onnx.declarations import edge_spec, inputs_with_defaults

        return self._describe([*map(edge_spec, inputs_with_defaults(self._declarations))])

    def get_modelmeta(self) -> ModelMetadata:
        from nnweave_onnx.ort.metadata import metadata_of

        return metadata_of(self._declarations)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(self, providers: object = None, provider_options: object = None) -> None:
        """Does nothing, as the providers are ignored."""

    enable_fallback = disable_fallback = set_providers

    def get_profiling_start_time_ns(self) -> int:
        return self._started if self._sess_options.enable_profiling else 0

    def end_profiling(self) -> str:
        """Write the runs so far as a Chrome trace, and give the file's name."""
        if not (self._sess_options.enable_profiling and self.session.observers):
            return ""
        tracer: Any = self.session.observers[0]
        self.session.remove_observer(tracer)
        path = f"{self._sess_options.profile_file_prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}.json"
        tracer.save(path)
        return path

    @cached_property
    def _inputs_meta(self) -> list[NodeArg]:
        return self._describe(self.session.inputs)

    @cached_property
    def _outputs_meta(self) -> list[NodeArg]:
        return self._describe(self.session.outputs)

    @cached_property
    def _declarations(self) -> Any:
        """Parsed only on demand, as a warm load does without."""
        from nnweave_onnx.ort.metadata import parse_declarations

        return parse_declarations(self._source)

    def _obey(self, given: SessionOptions) -> dict[str, Any]:
        """The options of `nnweave.load` that have the same effect."""
        options: dict[str, Any] = {}
        if given._files:
            source = self._source
            self._source = ModelSource(source.name, source.data, companions=given._files)
        if given.intra_op_num_threads > 0:
            options["threads"] = given.intra_op_num_threads
        if given.enable_profiling:
            options["observers"] = ["tracing"]
        initializers = dict(given._initializers)
        if given._shared:  # one set of options may serve models that each have only some
            from nnweave_onnx.file import stored_tensors

            names = {tensor.name for tensor in stored_tensors(self._declarations)}
            initializers |= {name: x for name, x in given._shared.items() if name in names}
        if initializers:
            options["format_options"] = {"onnx": {"initializers": initializers}}
        if given._named_sizes or given._denoted_sizes:
            from nnweave_onnx.ort.metadata import overridden_shapes

            options["shapes"], self._fixed = overridden_shapes(
                self._declarations, given._named_sizes, given._denoted_sizes
            )
        return options

    def _kind_of_fault(self) -> type[ModelError]:
        if not hasattr(self, "_source"):
            is_missing = self._model_path and not Path(self._model_path).exists()
            return errors.NoSuchFile if is_missing else errors.InvalidProtobuf
        try:
            self._declarations  # noqa: B018
        except ModelError:
            return errors.InvalidProtobuf
        return errors.InvalidGraph

    def _save_copy(self, path: str) -> None:
        """The model itself serves as the optimised one, which programs load the next time."""
        from nnweave_onnx.file import external_tensors

        if os.fspath(path).endswith(".ort") or any(external_tensors(self._declarations)):
            raise ConfigError(
                "optimized_model_filepath can only be one .onnx file with all weights"
            )
        write_atomically(path, self._source.data)

    def _adapted(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """With what ONNX Runtime accepts beyond `Session.run`: any list, and no optional input."""
        adapted = {name: getattr(x, "contents", x) for name, x in feed.items() if x is not None}
        for spec, declared in zip(self.session.inputs, self._inputs_meta, strict=True):
            if declared.type.startswith("optional"):
                adapted.setdefault(spec.name, None)
            elif isinstance(adapted.get(spec.name), list) and spec.dtype.kind in "fiub":
                try:
                    adapted[spec.name] = np.array(adapted[spec.name], spec.dtype)
                except (ValueError, TypeError, OverflowError) as error:
                    raise InputError(f"the input {spec} cannot hold this list: {error}") from error
        if missing := [spec.name for spec in self.session.inputs if spec.name not in adapted]:
            raise errors.MissingInputs(f"the inputs {missing} are missing from {list(feed)}")
        return adapted

    def _check_overrides(self, feed: Mapping[str, Any]) -> None:
        for name, sizes in self._fixed.items():
            found = dict(enumerate(np.asarray(feed[name]).shape)) if name in feed else sizes
            if not sizes.items() <= found.items():
                raise errors.InvalidArgument(
                    f'overrides give the axes of "{name}" the sizes {sizes}, but it has {found}'
                )

    def _describe(self, specs: Sequence[TensorSpec]) -> list[NodeArg]:
        edges = (*self.session.inputs, *self.session.outputs, *specs)
        unnamed = {unnamed_size(s.name, axis) for s in edges for axis in range(len(s.shape))}
        shapes = (() if spec.shape == ANY_RANK else spec.shape for spec in specs)
        return [
            NodeArg(spec.name, self._type(spec), [None if n in unnamed else n for n in shape])
            for spec, shape in zip(specs, shapes, strict=True)
        ]

    def _type(self, spec: TensorSpec) -> str:
        if spec.dtype.hasobject:
            from nnweave_onnx.ort.metadata import declared_type

            graph = self._declarations.graph
            for info in (*graph.input, *graph.output):
                if info.name == spec.name:
                    return declared_type(info.type)
        return type_string(spec.dtype.name)


def _own_options(given: Any) -> SessionOptions:
    """Of the real package's options only the public attributes can be read."""
    if isinstance(given, SessionOptions):
        return given
    options = SessionOptions()
    for name in ("intra_op_num_threads", "enable_profiling", "profile_file_prefix"):
        setattr(options, name, getattr(given, name, getattr(options, name)))
    return options


def _stoppable(session: nnweave.Session, options: Any) -> Callable[[Any], dict[str, Any]]:
    def check() -> None:
        if options.terminate:
            raise errors.Fail("the run was stopped, as its options' terminate flag is set")

    def run(feed: Any) -> dict[str, Any]:
        check()
        is_own = isinstance(options, RunOptions)
        outputs = options._cancellation.run(session.run, feed) if is_own else session.run(feed)
        check()
        return outputs

    return run
