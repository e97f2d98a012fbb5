"""Ways to damage a model or a package. `r` is a `random.Random`."""

import copy
import json

import numpy as np

from nnweave_tflite.format.codes import OPERATORS
from nnweave_tflite.format.flat import unpack
from nnweave_tflite.format.packing import pack
from nnweave_tflite.read.file import SCHEMAS
from tests.tflite import samples

INTEGERS = [-(2**31), -100, -2, -1, 0, 0, 1, 1, 2, 3, 4, 5, 7, 64, 1000, 2**16, 2**31 - 1]
FLOATS = [0.0, -1.0, 1e-38, 1e-9, 0.003, 0.5, 7.0, 1e9, 3e38, np.inf, np.nan]
PATHS = [
    *("neg.tflite", "sub dir/sub.circle", "sub dir\\sub.circle", "other", "inner.nnpkg"),
    *("", ".", "..", "sub dir", "../neg.tflite", "sub dir/../neg.tflite", "/neg.tflite"),
    *("metadata/MANIFEST", "neg.tflite/x", "a\0b", "\ud800", "x" * 300),
]
PORTS = [f"{model}:0:{position}" for model in range(3) for position in range(3)]
JSON_VALUES = [None, True, -1, 1e99, [], {}, [[]], "0:0", "0:1:0", "-1:0:0", "9" * 5000 + ":0:0"]


def changed_bytes(r, model):
    data = bytearray(model)
    for _ in range(r.randint(1, 4)):
        # Weights fill the middle of a real model, and its tables the two ends.
        at = r.choice([r.randrange(len(data)), r.randrange(-4096, 4096) % len(data)])
        data[at] = r.choice([0, 1, 127, 128, 255, r.randrange(256)])
    return bytes(data[: r.randrange(len(data))] if r.random() < 0.05 else data)


def well_formed(r, model):
    """A valid FlatBuffer with bad indices, shapes, options, scales, operators or wiring."""
    schema = SCHEMAS[model[4:8]]
    root = unpack(schema, memoryview(model))
    for _ in range(r.choice([1, 1, 2, 3])):
        r.choice([_change_field] * 7 + [_change_code, _rewire, _rewire])(r, schema, root)
    return pack(schema, root)


def _change_code(r, schema, root):
    for code in _some(r, root["operator_codes"]):
        code.update(builtin_code=r.choice(list(OPERATORS)), deprecated_builtin_code=0)


def _rewire(r, schema, root):
    """Keep every index in range, but make cycles among operators or among subgraphs."""
    for graph in _some(r, [g for g in root["subgraphs"] if g["tensors"]]):
        for operator in _some(r, graph["operators"]):
            options = operator["builtin_options"] or operator["builtin_options2"] or {}
            for name in _some(r, [name for name in options if name.endswith("subgraph_index")]):
                options[name] = r.randrange(len(root["subgraphs"]))
                return
            ends = operator[r.choice(["inputs", "inputs", "outputs"])]
            for at in _some(r, range(len(ends))):
                ends[at] = r.randrange(len(graph["tensors"]))


def _some(r, items):
    """One of the items, if there are any."""
    return r.sample(items, min(1, len(items)))


def _change_field(r, schema, root):
    slots = list(_slots(schema, "Model", root))
    used = [
        (f, record) for f, record in slots if "kind" in record or record[f.name] is not f.default
    ]
    field, record = r.choice(used if r.random() < 0.9 else slots)
    if record[field.name] is not None:
        record[field.name] = _changed(r, schema, field, record[field.name])


def _slots(schema, table, record):
    """Every field of a record and of those within it."""
    for field in schema.fields(table):
        value = record[field.name]
        yield field, record
        if field.form == "tables":
            for child in value:
                yield from _slots(schema, field.target, child)
        elif field.form in ("table", "union") and value:
            yield from _slots(schema, value.get("kind", field.target), value)


def _number(r, type_):
    if type_ == "f32":
        return r.choice(FLOATS)
    if type_ == "bool":
        return r.random() < 0.5
    return np.array(r.choice(INTEGERS)).astype(type_[0] + str(int(type_[1:]) // 8)).item()


def _changed(r, schema, field, value):
    if field.form == "scalar":
        return _number(r, field.target)
    if field.form == "enum":
        return r.choice(list(schema.enums[field.target].values()))
    if field.form in ("string", "table", "union"):
        return None
    type_ = field.target
    if field.name == "data" and len(value) % 4 == 0:  # most constants that matter are sizes
        value, type_ = np.uint8(value).view(np.int32), "i32"
    items = list(value)
    at = r.randrange(len(items) + 1)
    if field.form == "tables":
        items[at : at + 1] = r.sample(items, r.randint(0, min(2, len(items))))
    else:
        items[at : at + r.choice([0, 1, 1, 1])] = [_number(r, type_)] * r.choice([0, 1, 1, 1])
    return np.int32(items).view(np.uint8) if type_ != field.target else items


def bad_package(r, other):
    """The files of a package whose MANIFEST is JSON, but amiss. It may list the model `other`."""
    manifest = copy.deepcopy(samples.CHAIN)
    for _ in range(r.randint(1, 2)):
        key = r.choice(list(manifest))
        parent, place = r.choice([(manifest, key), *_places(manifest[key])])
        fitting = PATHS + ["other"] * 10 if key == "models" else PORTS
        value = copy.deepcopy(r.choice(fitting if r.random() < 0.8 else JSON_VALUES))
        if isinstance(parent, list) and r.random() < 0.4:
            parent[place : place + r.randint(0, 1)] = [value] * r.randint(0, 1)
        else:
            parent[place] = value
    if r.random() < 0.2:
        manifest = {"models": [r.choice(PATHS + ["other"] * 10)]}
    files = samples.package_files(json.dumps(manifest).encode())
    return files | {"other": other, "inner.nnpkg": samples.zipped(samples.package_files())}


def _places(node):
    """Each place within a JSON value, as its container and its key."""
    if isinstance(node, list | dict):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from _places(node[key])
