"""Damaged GGUF files, for `python -m tests.fuzz gguf FIRST COUNT`."""

import math
import random
import struct
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import nnweave
import nnweave_llm
from tests.llm.models import Seeded
from tests.llm.test_text import SENTENCEPIECE

LIMITS = {"tensor_bytes": 1 << 23, "memory_bytes": 1 << 26, "nodes": 5000}
SMALL = {"layers": 1, "embedding": 32, "feed_forward": 32, "heads": 2, "groups": 1}
HEALTHY = [
    Seeded("qwen2", "Q4_0", **SMALL),
    Seeded("qwen3", "Q8_0", rope={"type": "yarn", "factor": 4.0, "trained": 256}, **SMALL),
    Seeded(kind="F16", rope={"type": "llama3", "factor": 8.0, "trained": 64}, tied=False, **SMALL),
    Seeded(settings={f"tokenizer.ggml.{k}": x for k, x in SENTENCEPIECE.items()}, **SMALL),
]
INTEGERS = 0, 1, 2, 3, 8, 9, 16, 31, 33, 255, 1000, 2**16, 2**31 - 1, 2**31, 2**32 - 1
VALUES = *INTEGERS, None, True, "", "yarn", "{{", -1.0, 1e-45, 3e38, math.nan, math.inf, [1], ["a"]


@cache
def _contents(index):
    with tempfile.TemporaryDirectory() as folder:
        return HEALTHY[index].write_gguf(Path(folder) / "m.gguf").read_bytes()


def _write_odd_settings(rng, seeded, path):
    metadata = seeded.metadata()
    keys = [*metadata, "general.alignment", "split.count", "tokenizer.ggml.add_bos_token"]
    for key in rng.sample(keys, rng.randint(1, 2)):
        old, metadata[key] = metadata.get(key), rng.choice(VALUES)
        if isinstance(old, list) and rng.random() < 0.7:
            metadata[key] = rng.choices(old, k=rng.choice((3, len(old), len(old) + 9)))
    odd = replace(seeded, settings=seeded.settings | metadata)
    odd.tensors = dict(seeded.tensors)
    if rng.random() < 0.2:
        data, kind = odd.tensors[name := rng.choice(list(odd.tensors))]
        odd.tensors[name] = rng.choice([data[1:], data[None]]), kind
    odd.write_gguf(path)


def _damaged_bytes(rng, data):
    data = bytearray(data)
    tensors = data.index(b"token_embd")
    for _ in range(rng.choice((1, 1, 2, 5))):
        regions = (4, 700), (700, tensors), (tensors, tensors + 800), (0, len(data))
        at = rng.randrange(*rng.choice(regions))
        match rng.randrange(8):
            case 0:
                return data[:at]
            case 1:
                data[at : at + 8] = struct.pack("<Q", rng.choice((2**40, 2**63, 2**64 - 1)))
            case 2 | 3:
                data[at : at + 4] = struct.pack("<I", rng.choice(INTEGERS))
            case _:
                data[at] ^= 1 << rng.randrange(8)
    return data


def attempt(seed, backend):
    rng = random.Random(seed)
    index = rng.randrange(len(HEALTHY))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "damaged.gguf"
        if rng.random() < 0.4:
            _write_odd_settings(rng, HEALTHY[index], path)
        else:
            path.write_bytes(_damaged_bytes(rng, _contents(index)))
        try:
            with nnweave_llm.load(path, backends=[backend], threads=1, limits=LIMITS) as model:
                list(model.chat([{"role": "user", "content": "the é"}], max_tokens=2))
        except nnweave.Error:
            return False
    return True
