"""What a model's embedded metadata says of its inputs and outputs."""

import math
from dataclasses import replace
from functools import cache, partial

from nnweave.errors import ModelError
from nnweave.ir import require
from nnweave.model import TensorSpec
from nnweave_tflite.format.flat import Record, unpack
from nnweave_tflite.format.schemas import METADATA
from nnweave_tflite.read.archive import Archive
from nnweave_tflite.read.file import File

_LABEL_FILES = (2, 3)  # names of the places along an axis, and of a tensor's values
_MAX_ARCHIVE_BYTES = 32 << 20


def describe(
    file: File, subgraph: int, inputs: list[TensorSpec], outputs: list[TensorSpec]
) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """Add normalisation and labels. Metadata is optional, so what cannot be read is left out."""
    entries = [entry for entry in file.model["metadata"] if entry["name"] == "TFLITE_METADATA"]
    try:
        root = unpack(METADATA, file.buffer(entries[0]["buffer"]).data) if entries else None
    except ModelError:
        root = None
    if not root or subgraph >= len(root["subgraphs"]):
        return inputs, outputs
    notes = root["subgraphs"][subgraph]
    if len(notes["inputs"]) == len(inputs):
        inputs = [
            replace(spec, normalization=_normalization(note))
            for spec, note in zip(inputs, notes["inputs"], strict=True)
        ]
    if len(notes["outputs"]) == len(outputs):
        labels = cache(partial(_labels, file))
        outputs = [
            replace(spec, labels=labels(name)) if (name := _label_file(note)) else spec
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


def _label_file(note: Record) -> str | None:
    return next((entry["name"] for entry in note["files"] if entry["type"] in _LABEL_FILES), None)


def _labels(file: File, name: str) -> tuple[str, ...] | None:
    """The files that metadata names are in a zip archive at the end of the model."""
    try:
        archive = Archive(file.data)
        require(archive.unpacked_bytes <= _MAX_ARCHIVE_BYTES, "the labels are too long")
        text = archive.read(name)
    except ModelError:
        return None
    return tuple(line.decode("utf-8-sig", "replace") for line in text.splitlines())
