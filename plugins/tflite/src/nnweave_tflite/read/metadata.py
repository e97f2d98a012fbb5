"""What a model's embedded metadata says of its inputs and outputs."""

import math
from dataclasses import replace
from functools import cache, partial

from nnweave.errors import ModelError
from nnweave.formats import TensorSpec
from nnweave.ir import require
from nnweave_tflite.format.flat import Record, unpack
from nnweave_tflite.format.schemas import AXIS_LABELS, METADATA, METADATA_ENTRY, VALUE_LABELS
from nnweave_tflite.read.archive import Archive
from nnweave_tflite.read.file import File

_MAX_ARCHIVE_BYTES = 32 << 20


def read_metadata(file: File) -> Record | None:
    """`None` if the file has none, or none that can be read."""
    entries = [entry for entry in file.model["metadata"] if entry["name"] == METADATA_ENTRY]
    try:
        return unpack(METADATA, file.buffer(entries[0]["buffer"]).data) if entries else None
    except ModelError:
        return None


def describe(
    file: File, subgraph: int, inputs: list[TensorSpec], outputs: list[TensorSpec]
) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """Add normalisation, labels and sample rates. What cannot be read is left out."""
    root = read_metadata(file)
    if not root or subgraph >= len(root["subgraphs"]):
        return inputs, outputs
    notes = root["subgraphs"][subgraph]
    if len(notes["inputs"]) == len(inputs):
        inputs = [
            replace(spec, normalization=_normalization(note), sample_rate=_sample_rate(note))
            for spec, note in zip(inputs, notes["inputs"], strict=True)
        ]
    if len(notes["outputs"]) == len(outputs):
        labels = cache(partial(_labels, file))
        outputs = [
            replace(spec, labels=labels(_label_file(note)), sample_rate=_sample_rate(note))
            for spec, note in zip(outputs, notes["outputs"], strict=True)
        ]
    return inputs, outputs


def _normalization(note: Record) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
    for unit in note["process_units"]:
        if (options := unit["options"]) and options["kind"] == "NormalizationOptions":
            mean, std = tuple(options["mean"]), tuple(options["std"])
            if mean and std and all(std) and all(map(math.isfinite, mean + std)):
                return mean, std
    return None


def _sample_rate(note: Record) -> int | None:
    properties = note["content"] and note["content"]["properties"]
    return (properties and properties.get("sample_rate")) or None


def _label_file(note: Record) -> str | None:
    files = (file["name"] for file in note["files"] if file["type"] in (AXIS_LABELS, VALUE_LABELS))
    return next(files, None)


def _labels(file: File, name: str | None) -> tuple[str, ...] | None:
    """The files that metadata names are in a zip archive at the end of the model."""
    if not name:
        return None
    try:
        archive = Archive(file.data)
        require(archive.unpacked_bytes <= _MAX_ARCHIVE_BYTES, "the labels are too long")
        text = archive.read(name)
    except ModelError:
        return None
    return tuple(line.decode("utf-8-sig", "replace") for line in text.splitlines())
