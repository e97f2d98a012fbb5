"""nnpackages: a folder or zip archive of connected models, described by `metadata/MANIFEST`."""

import json
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from nnweave import ops
from nnweave.errors import ConfigError, ModelError
from nnweave.formats import FIRST_GRAPH, IModel, Limits, LoadOptions, ModelSource, TensorSpec
from nnweave.ir import Builder, Value, float32, require
from nnweave_tflite import MANIFEST, ZIP_MAGIC
from nnweave_tflite.read.archive import Archive
from nnweave_tflite.read.file import SCHEMAS, File, Namespace
from nnweave_tflite.read.model import FlatModel, distinctly_named

_MAX_MANIFEST_BYTES = 1 << 20


class Port(NamedTuple):
    """An input or output of one of the package's models."""

    model: int
    position: int

    def __str__(self) -> str:
        return f"{self.model}:0:{self.position}"


def load_package(source: ModelSource, options: LoadOptions) -> IModel:
    read = source.read if source.is_folder else _zip_reader(source.data, options)
    manifest = _parsed(read(MANIFEST))
    paths = [path.replace("\\", "/") for path in _list(manifest, "models", str)]
    require(paths, f"{MANIFEST} lists no models")
    if len(paths) > 1 and options.signature is not None:
        raise ConfigError("a package of several models has no signatures")
    files: dict[str, bytes] = {}
    total = 0
    for path, count in Counter(paths).items():  # a file counts each time that it is listed
        files[path] = read(path)
        total += count * len(files[path])
        options.limits.check("package_bytes", total, "the package")
    is_one_model = len(paths) == 1 and not manifest.get("pkg-inputs")
    if not is_one_model and options.signature is None:  # ports are those of subgraph 0
        options = replace(options, signature=FIRST_GRAPH, standalone=True)
    namespace = Namespace()
    members: list[IModel] = []
    for path in paths:
        members.append(_member(path, files[path], namespace, options))
        options.limits.check("nodes", namespace.operations, "the package")
    return members[0] if is_one_model else Package(members, manifest, options.limits)


def _parsed(manifest: bytes) -> Any:
    size = len(manifest)
    require(size <= _MAX_MANIFEST_BYTES, f"{MANIFEST} must be under 1 MiB, but has {size:,} bytes")
    try:
        return json.loads(manifest)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{MANIFEST} must be JSON: {error}") from error


def _member(path: str, data: bytes, namespace: Namespace, options: LoadOptions) -> IModel:
    require(not data.startswith(ZIP_MAGIC), f"{path!r} is a package within a package")
    try:
        if data[4:8] in SCHEMAS:
            return FlatModel(File(data, namespace), options)
        return options.load(ModelSource(path, data))
    except ModelError as error:
        raise type(error)(f"{path}: {error}") from error


def _zip_reader(data: bytes, options: LoadOptions) -> Callable[[str], bytes]:
    """Reads by paths from the package's top, which may be a folder of the archive."""
    require(data.startswith(ZIP_MAGIC), f"expected a zip archive, but it starts with {data[:8]!r}")
    archive = Archive(data)
    options.limits.check("package_bytes", archive.unpacked_bytes, "the package")
    manifests = [name for name in archive.names if f"/{name}".endswith(f"/{MANIFEST}")]
    require(len(manifests) == 1, f"a package has one {MANIFEST}, but this has {len(manifests)}")
    top = manifests[0].removesuffix(MANIFEST)

    def read(path: str) -> bytes:
        inside = posixpath.normpath(path)
        require(inside.split("/")[0] not in ("", ".."), f"the path {path!r} leaves the package")
        return archive.read(top + inside)

    return read


def _list(parent: Any, key: str, kind: type) -> list[Any]:
    items = parent.get(key, []) if isinstance(parent, dict) else None
    if not isinstance(items, list) or not all(isinstance(item, kind) for item in items):
        noun = "strings" if kind is str else "objects"
        raise ModelError(f'in {MANIFEST}, "{key}" must be a list of {noun}')
    return items


class Package(IModel):
    """Several models as one graph. Where an edge joins unlike types, it converts between them."""

    def __init__(self, members: Sequence[IModel], manifest: dict[str, Any], limits: Limits) -> None:
        self._members, self._limits = members, limits
        self._input_ports = [
            self._port(text, "inputs") for text in _list(manifest, "pkg-inputs", str)
        ]
        self._output_ports = [
            self._port(text, "outputs") for text in _list(manifest, "pkg-outputs", str)
        ]
        require(self._output_ports, f'{MANIFEST} must list "pkg-outputs"')
        edges = [
            (self._port(target, "inputs"), self._port(edge.get("from"), "outputs"))
            for edge in _list(manifest, "model-connect", dict)
            for target in _list(edge, "to", str)
        ]
        self._sources = dict(edges)
        feeds = Counter([*self._input_ports, *(target for target, _ in edges)])
        for index, member in enumerate(members):
            for port in (Port(index, position) for position in range(len(member.inputs))):
                require(feeds[port] == 1, f"input {port} must have one source, not {feeds[port]}")
        self._order = _in_running_order(len(members), self._sources)
        self.inputs = self._specs(self._input_ports, "inputs")
        self.outputs = self._specs(self._output_ports, "outputs")

    def build(self, b: Builder, inputs: Sequence[Value]) -> Mapping[str, Value]:
        held = sum(m.check_footprint() for m in self._members if isinstance(m, FlatModel))
        self._limits.check("memory_bytes", held, "holding the weights of all the models")
        fed = dict(zip(self._input_ports, inputs, strict=True))
        results: dict[Port, Value] = {}
        for index in self._order:
            member = self._members[index]
            arguments = []
            for position, spec in enumerate(member.inputs):
                port = Port(index, position)
                arguments.append(fed.get(port) or _convert(b, results[self._sources[port]], spec))
            for position, value in enumerate(member.build(b, arguments).values()):
                results[Port(index, position)] = value
        return {
            s.name: results[port] for s, port in zip(self.outputs, self._output_ports, strict=True)
        }

    def _port(self, text: object, side: str) -> Port:
        match = re.fullmatch(r"(\d{1,9}):0:(\d{1,9})", str(text))
        if not match:
            raise ModelError(f'in {MANIFEST}, {text!r} must have the form "model:0:position"')
        port = Port(*map(int, match.groups()))
        require(
            port.model < len(self._members)
            and port.position < len(getattr(self._members[port.model], side)),
            f"in {MANIFEST}, {text!r} is not among the models' {side}",
        )
        return port

    def _specs(self, ports: Sequence[Port], side: str) -> list[TensorSpec]:
        return distinctly_named(getattr(self._members[p.model], side)[p.position] for p in ports)


def _in_running_order(count: int, sources: Mapping[Port, Port]) -> list[int]:
    needs: dict[int, set[int]] = {index: set() for index in range(count)}
    for target, source in sources.items():
        needs[target.model].add(source.model)
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        raise ModelError(f"the models {error.args[1]} feed each other in a cycle") from error


def _convert(b: Builder, x: Value, spec: TensorSpec) -> Value:
    if (x.dtype, x.quant) == (spec.dtype, spec.quantization):
        return x
    if spec.quantization:
        return b.add(ops.Quantize(spec.dtype, spec.quantization), x)
    require(x.quant and spec.dtype == float32, f'{x} cannot feed "{spec.name}" of {spec.dtype}')
    return b.add(ops.Dequantize(), x)
