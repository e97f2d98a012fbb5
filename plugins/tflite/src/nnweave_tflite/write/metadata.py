"""Carries a model's metadata and associated files over, changed where they would be untrue."""

import io
import re
import zipfile
from collections.abc import Sequence

import numpy as np

from nnweave import integer
from nnweave.errors import ModelError
from nnweave.formats import Limits, TensorSpec
from nnweave.ir import TensorType, float32
from nnweave_tflite.format.flat import Record
from nnweave_tflite.format.packing import pack
from nnweave_tflite.format.schemas import (
    AXIS_LABELS,
    METADATA,
    METADATA_ENTRY,
    METADATA_VERSION,
    VALUE_LABELS,
)
from nnweave_tflite.read.archive import Archive
from nnweave_tflite.read.file import File
from nnweave_tflite.read.metadata import read_metadata
from nnweave_tflite.write.entries import SIDES, Edge, Entry, warn_left_out

Contents = dict[str, bytes]

_OF_THE_CONVERTER = "min_runtime_version", "CONVERSION_METADATA", "buffer_location"
"""These say how the old file was made, and nothing of the model."""
_OF_THE_OPERATORS = (
    *("OfflineMemoryAllocation", "COMPRESSION_METADATA", "model_control_dependencies"),
    *("debug_metadata", "reduced_precision_support", "ONE_op_table", "ONE_source_table"),
    "ONE_execution_plan_table",
)
"""These are about the old file's tensors and operators, most of them by index."""


def metadata_of(entries: Sequence[Entry]) -> tuple[Contents, Contents]:
    """The file's metadata entries, and the files for the zip archive at its end."""
    if origin := entries[0].origin:
        return _carried(origin.file, entries), _associated_files(origin.file)
    model = entries[0].imported.model
    named = dict(model.properties if model else {})
    files: Contents = {}
    notes = {side: [_note_of(edge, files) for edge in entries[0].edges(side)] for side in SIDES}
    if any(len(note) > 1 for side in SIDES for note in notes[side]):
        named[METADATA_ENTRY] = pack(METADATA, {"subgraphs": [notes]})
    return named, files


def with_files(model: bytes, files: Contents) -> bytes:
    """They are stored uncompressed, as LiteRT's task libraries read them in place."""
    if not files:
        return model
    whole = io.BytesIO(model)
    whole.seek(0, io.SEEK_END)
    with zipfile.ZipFile(whole, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    return whole.getvalue()


def _associated_files(file: File) -> Contents:
    if not zipfile.is_zipfile(io.BytesIO(file.data)):
        return {}
    try:
        archive = Archive(file.data)
        Limits().check("package_bytes", archive.unpacked_bytes, "the model's associated files")
        return {name: archive.read(name) for name in archive.names}
    except ModelError as error:
        warn_left_out(f"the associated files: {error}")
        return {}


def _carried(file: File, entries: Sequence[Entry]) -> Contents:
    named = {}
    for entry in file.model["metadata"]:
        name = entry["name"]
        if name in _OF_THE_OPERATORS:
            warn_left_out(f"the metadata {name!r}, which is about the old file's operators")
        elif name not in _OF_THE_CONVERTER:
            try:
                data = file.buffer(entry["buffer"]).tobytes()
                named[name] = _updated(file, data, entries) if name == METADATA_ENTRY else data
            except ModelError:
                warn_left_out(f"the metadata {name!r}, which is damaged or does not fit the model")
    return named


def _updated(file: File, data: bytes, entries: Sequence[Entry]) -> bytes:
    """The very bytes if they are still true."""
    if (root := read_metadata(file)) is None:
        raise ModelError("it cannot be read")
    old = root["subgraphs"]
    new = [
        _subgraph_notes(old[entry.origin.index], entry)
        for entry in entries
        if entry.origin and entry.origin.index < len(old)
    ]
    updated = pack(METADATA, root | {"subgraphs": new})
    if updated == pack(METADATA, root):
        return data
    version = root["min_parser_version"]
    if tuple(map(int, re.findall(r"\d{1,9}", version)[:2])) > METADATA_VERSION:
        warn_left_out(f"the fields of metadata that are new in version {version}")
    return updated


def _subgraph_notes(old: Record, entry: Entry) -> Record:
    new = dict(old)
    for side in SIDES:
        if not old[side]:
            continue
        if len(old[side]) != len(getattr(entry.origin, side)):
            raise ModelError(f"it describes other {side}")
        edges = entry.edges(side)
        new[side] = [
            {"name": edge.name} if edge.position is None else _note(old[side][edge.position], edge)
            for edge in edges
        ]
        kept = {edge.position for edge in edges}
        if lost := [note["name"] for at, note in enumerate(old[side]) if at not in kept]:
            warn_left_out(f"the metadata of the {side} {lost}")
            groups = old[f"{side}_groups"]
            new[f"{side}_groups"] = [g for g in groups if {*lost}.isdisjoint(g["tensor_names"])]
            new[f"{side}_process_units"] = ()
    if old["custom"] and any(_is_resized(edge) for side in SIDES for edge in entry.edges(side)):
        names = [each["name"] for each in old["custom"]]  # such as a detector's anchors
        warn_left_out(f"the custom metadata {names}, which is for other inputs or outputs")
        new["custom"] = ()
    return new


def _is_resized(edge: Edge) -> bool:
    """Whether it is new, or differs in a fixed size other than the batch."""
    if edge.spec is None:
        return True
    sizes = zip(edge.spec.shape[1:], edge.value.shape[1:], strict=False)
    return any(isinstance(old, int) and old != new for old, new in sizes)


def _note(old: Record, edge: Edge) -> Record:
    spec, value = edge.spec, edge.value
    assert spec
    new = dict(old)
    kinds = [unit["options"] and unit["options"]["kind"] for unit in old["process_units"]]
    if (
        "NormalizationOptions" in kinds
        and not spec.normalization
        and spec.quantization != value.quant
    ):
        new |= {"process_units": (), "stats": None}  # the model now scales its pixels itself
    elif old["stats"] and (spec.dtype, spec.quantization) != (value.dtype, value.quant):
        new["stats"] = {
            end: _stored_as(old["stats"][end], spec, value.type) for end in old["stats"]
        }
    if not _is_resized(edge):
        return new
    properties = old["content"] and old["content"]["properties"]
    if properties and properties.get("default_size"):
        new["content"] = old["content"] | {"properties": properties | {"default_size": None}}
    # Those of an image's channels, and of a detector's values, hold at any size.
    by_class = [each for each in old["files"] if each["type"] != VALUE_LABELS]
    if by_class and isinstance(spec.shape[-1], int) and spec.shape[-1] != value.shape[-1]:
        warn_left_out(f'the labels of "{edge.name}", whose last axis has another size')
        new |= {"files": [f for f in old["files"] if f not in by_class], "process_units": ()}
    return new


def _stored_as(numbers: Sequence[float], old: TensorSpec, new: TensorType) -> list[float]:
    """A tensor's extremes are stated as it stores them."""
    real = np.array(numbers, float32)
    if old.quantization:
        real = (real - old.quantization.zero_point) * old.quantization.scale
    stored = integer.quantize(real, new.with_shape(real.shape)) if new.quant else real
    return [float(number) for number in stored]


def _note_of(edge: Edge, files: Contents) -> Record:
    """What the spec of a model in another format says. Its labels are added to `files`."""
    note: Record = {"name": edge.name}
    spec = edge.spec
    if spec and spec.normalization:
        mean, std = spec.normalization
        options = {"kind": "NormalizationOptions", "mean": mean, "std": std}
        note["process_units"] = [{"options": options}]
    if spec and spec.sample_rate:
        properties = {"kind": "AudioProperties", "sample_rate": spec.sample_rate}
        note["content"] = {"properties": properties}
    if spec and spec.labels:
        name = f"labels{len(files)}.txt"
        files[name] = "\n".join(spec.labels).encode()
        by_axis = edge.value.shape[-1:] == (len(spec.labels),)
        note["files"] = [{"name": name, "type": AXIS_LABELS if by_axis else VALUE_LABELS}]
    return note
