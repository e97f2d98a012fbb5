"""Unusual constants and packages, which both their tests and the fuzzer use."""

import io
import json
import zipfile

import numpy as np

from nnweave.ir import Quantization
from nnweave_tflite.format.packing import pack
from nnweave_tflite.format.schemas import CIRCLE, METADATA, TFLITE
from tests.tflite import harness
from tests.tflite.harness import Case, Operand, const, floats, ints, out

X = floats(4)
CHAIN = {
    "models": ["neg.tflite", "sub dir/sub.circle"],
    "pkg-inputs": ["0:0:0", "1:0:1"],
    "pkg-outputs": ["1:0:0", "0:0:0"],
    "model-connect": [{"from": "0:0:0", "to": ["1:0:0"]}],
}


def package_files(manifest=CHAIN):
    return {
        "metadata/MANIFEST": manifest
        if isinstance(manifest, bytes)
        else json.dumps(manifest).encode(),
        "neg.tflite": Case("NEG", [X]).model(),
        "sub dir/sub.circle": Case("SUB", [X, X]).model(CIRCLE),
    }


def zipped(members, top="", stored=False):
    method = zipfile.ZIP_STORED if stored else zipfile.ZIP_DEFLATED
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, contents in members.items():
            archive.writestr(zipfile.ZipInfo(top + name), contents, method)
    return data.getvalue()


def unzipped(members, folder):
    for name, contents in members.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents)
    return folder


def _compressed(mask, index_type):
    kind = {np.int32: "Int32Vector", np.uint16: "Uint16Vector", np.uint8: "Uint8Vector"}[index_type]
    return {
        "format": "SPARSE_CSR",
        "array_segments": {"kind": kind, "values": [0, *np.cumsum(mask.sum(axis=1))]},
        "array_indices": {"kind": kind, "values": np.nonzero(mask)[1]},
    }


def sparse(dense, block, index_type=np.int32):
    """A matrix as compressed rows of blocks that are `block` wide."""
    rows, columns = dense.shape
    blocks = dense.reshape(rows, columns // block, block)
    mask = blocks.any(axis=2)
    levels = [{"dense_size": rows}, _compressed(mask, index_type), {"dense_size": block}]
    count = 2 + (block > 1)
    layout = {"traversal_order": range(count), "block_map": [1] * (block > 1)}
    return const(
        blocks[mask], shape=dense.shape, sparsity=layout | {"dim_metadata": levels[:count]}
    )


def pruned(block):
    return floats(6, 16) * np.repeat(harness.bools(6, 16 // block), block, axis=1)


def int4(*shape, quant):
    values = harness.integers(*shape, low=-7, high=7, dtype=np.int8).ravel().view(np.uint8)
    packed = (values[::2] & 15 | values[1::2] << 4).view(np.int8)
    return const(Operand(packed, quant), type="INT4", shape=shape)


def text(*words):
    raw = [word.encode() for word in words]
    offsets = 4 * (len(raw) + 2) + np.cumsum([0, *map(len, raw)])
    data = np.int32([len(raw), *offsets]).tobytes() + b"".join(raw)
    return const(np.frombuffer(data, np.uint8), type="STRING", shape=[len(raw)])


def described_model(labels):
    """A model with metadata, and with its label file in a zip archive at the end."""
    unit = {"options": {"kind": "NormalizationOptions", "mean": [1, 2], "std": [4]}}
    notes = {
        "inputs": [{"process_units": [unit]}],
        "outputs": [{"files": [{"name": "labels.txt", "type": 2}]}],
    }
    file = Case("NEG", [X]).file()
    metadata = np.frombuffer(pack(METADATA, {"subgraphs": [notes]}), np.uint8)
    file.record["metadata"] = [{"name": "TFLITE_METADATA", "buffer": file.buffer(metadata)}]
    return file.to_bytes(TFLITE) + zipped({"labels.txt": labels})


def unusual_cases():
    """What `CASES` lacks, because it cannot be compared with LiteRT number by number."""
    x, image = floats(2, 16), floats(1, 2, 3, 8)
    for block in (1, 4):
        yield Case("DENSIFY", [sparse(pruned(block), block)])
    yield Case("DEQUANTIZE", [int4(2, 4, quant=Quantization.of(0.5))], out(np.float32))
    yield Case("SKIP_GRAM", [text("a b c d")], out(object), ngram_size=2, max_skip_size=1)
    yield Case("EQUAL", [text("a", "b"), text("b")], out(bool))
    yield Case("RANDOM_UNIFORM", [ints([2, 3])], out(np.float32))
    yield Case("MULTINOMIAL", [x, ints(3)], out(np.int32))
    yield Case("RMS_NORM", [image, const(floats(8))], epsilon=1e-3)
    yield Case("INSTANCE_NORM", [image, const(floats(8)), const(floats(8))], epsilon=1e-3)
    yield Case("ROPE", [image, floats(3, 8), floats(3, 8)])
    weights = floats(15, 3), floats(15), floats(15, 5), floats(15), floats(1, 5)
    yield Case("GRU", [floats(4, 1, 3), *map(const, weights)])
