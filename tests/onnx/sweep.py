"""Turns each case of `sweep_cases` into nodes, for every version of its operator."""

import random
from collections import defaultdict
from dataclasses import dataclass
from functools import cache

import onnx
from onnxruntime.capi import onnxruntime_pybind11_state as native

from nnweave_onnx.operators import NEWEST_OPSET
from tests.onnx.models import peer, single
from tests.onnx.sweep_cases import MS, maybe

FIRST_PEER_OPSET = 7
MIXTURES = 3
PEER_ERRORS = (
    *(native.Fail, native.InvalidArgument, native.InvalidGraph),
    *(native.NotImplemented, native.RuntimeException),
)


@cache
def schemas():
    """Each operator's versions, oldest first. ONNX Runtime knows those that `onnx` does not."""
    found = defaultdict(list), defaultdict(list)
    sources = native.get_all_operator_schema(), onnx.defs.get_all_schemas_with_history()
    for table, source in zip(found, sources, strict=True):
        for schema in sorted(source, key=lambda schema: schema.since_version):
            table[f"{schema.domain}.{schema.name}".removeprefix(".")].append(schema)
    return found[0] | found[1]


def versions(name):
    """Each opset from which the operator has a new schema, with that schema."""
    known = [schema for schema in schemas()[name] if schema.since_version <= NEWEST_OPSET]
    return {max(schema.since_version, FIRST_PEER_OPSET): schema for schema in known}


@dataclass(frozen=True)
class Trial:
    """One node to try."""

    name: str
    opset: int
    operands: tuple
    attributes: dict
    outputs: object

    def model(self):
        domain, _, kind = self.name.rpartition(".")
        options = {"outputs": self.outputs, "opset": self.opset, "domain": domain}
        model, feeds = single(kind, *self.operands, **options)
        attributes = (onnx.helper.make_attribute(*item) for item in self.attributes.items())
        model.graph.node[0].attribute.extend(attributes)
        return model, feeds

    def peers_answer(self):
        """`None` where ONNX Runtime refuses the node, or is known to be wrong."""
        dilated = "dilations" in self.attributes
        if dilated and self.attributes.get("auto_pad", "").startswith("SAME"):
            return None  # its pools then give a size that the standard rules out
        try:
            return peer(*self.model())
        except PEER_ERRORS:
            return None

    def __str__(self):
        absent = [i for i, operand in enumerate(self.operands) if operand is None]
        return f"{self.name}-{self.opset} {self.attributes}, without the inputs {absent}"


def trials(case):
    """The plain node, seeded mixtures of changes, and each change alone where it first applies."""
    rng, seen = random.Random(0), set()
    optional = [i for i, operand in enumerate(case.operands) if isinstance(operand, maybe)]
    for opset, schema in versions(case.name).items():
        if opset not in case.opsets:
            continue
        choices = {key: values for key, values in case.varied.items() if key in schema.attributes}
        choices |= {position: [None] for position in optional}
        changes = [{}, *({key: v} for key in choices if key not in seen for v in choices[key])]
        seen.update(choices)
        for _ in range(MIXTURES):
            change = {key: rng.choice(choices[key]) for key in choices if rng.random() < 0.6}
            if change not in changes:
                changes.append(change)
        for change in changes:
            operands = [
                None if i in change else operand.operand if i in optional else operand
                for i, operand in enumerate(case.operands)
            ]
            # ONNX Runtime crashes on its own operators' short lists, and on ONNX's empty names.
            while operands[-1] is None and not case.name.startswith(MS + "Q"):
                operands.pop()
            attributes = {key: value for key, value in change.items() if isinstance(key, str)}
            yield Trial(case.name, opset, tuple(operands), case.fixed | attributes, case.outputs)
