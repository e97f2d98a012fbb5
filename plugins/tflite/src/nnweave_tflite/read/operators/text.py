"""Operators on strings and hashes, which run as Python functions."""

import re
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

import numpy as np

from nnweave import ops
from nnweave.errors import ExecutionError, UnsupportedError
from nnweave.ir import Array, TensorType, Value, bool_, float32, fresh_symbol, int32, require
from nnweave.ops import broadcast, require_shape
from nnweave_tflite.read.call import OperatorCall, Reader, require_rank

_SPARSE, _DENSE = 1, 2
_MAX_GRAM_WORDS = 64
_MAX_GRAMS_PER_WORD = 1 << 16


def _compare(equal: bool, x: Array, y: Array) -> list[Array]:
    return [np.asarray((x == y) == equal)]


def compare(call: OperatorCall, kind: type[ops.Comparison], x: Value, y: Value) -> Value:
    require(kind in (ops.Equal, ops.NotEqual), "strings have no order")
    require(y.dtype == x.dtype, f"{x} cannot be compared with {y}")
    results = (TensorType(bool_, broadcast(x.shape, y.shape)),)
    function = partial(_compare, kind is ops.Equal)
    return call.apply(ops.Custom(call.operation.origin.kind, function, results=results), x, y)


def _skip_grams(size: int, skip: int, include_shorter: bool, text: Array) -> list[Array]:
    sentence = text.flat[0]
    if not isinstance(sentence, str):
        raise ExecutionError(f"the sentence must be a str, but is {type(sentence).__name__}")
    words = re.findall(r"\S+", sentence, re.ASCII)

    def extend(gram: list[str], last: int) -> Iterator[str]:
        if len(gram) < size:
            for position in range(last + 1, min(last + skip + 2, len(words))):
                yield from extend([*gram, words[position]], position)
        if include_shorter or len(gram) == size:
            yield " ".join(gram)

    starts = enumerate(words if len(words) >= size else ())
    return [np.array([gram for at, word in starts for gram in extend([word], at)], object)]


def skip_gram(call: OperatorCall, text: Value) -> Value:
    size = call["ngram_size"]
    skip = call["max_skip_size"]
    count = fresh_symbol()
    require(call.declared(0).type_name == "STRING" and text.type.size != 0, f"{text} is no text")
    require(
        0 < size <= _MAX_GRAM_WORDS and (abs(skip) + 1) ** (size - 1) <= _MAX_GRAMS_PER_WORD,
        f"it cannot list the n-grams of {size} words that skip up to {skip}",
    )
    function = partial(_skip_grams, size, skip, call["include_all_ngrams"])
    results = (text.type.with_shape([count]),)
    return call.apply(ops.Custom("SKIP_GRAM", function, results=results, free=(count,)), text)


def _project(dense: bool, seeds: Array, x: Array, weights: Array | float = 1.0) -> list[Array]:
    """Each seed gives a bit: the sign of the weighted sum of the rows' hashes under it."""
    from farmhash import fingerprint64  # type: ignore[import-untyped,import-not-found,unused-ignore]

    keys = [fingerprint64(seed.tobytes() + row.tobytes()) for seed in seeds.flat for row in x]
    hashes = np.array(keys, np.uint64).view(np.int64).reshape(*seeds.shape, len(x))
    bits = (hashes.astype(float) * weights).sum(axis=2) > 0
    if dense:
        return [bits.astype(int32).ravel()]
    functions, width = seeds.shape
    signatures = bits @ (1 << np.arange(width)[::-1]) + (np.arange(functions) << width)
    return [signatures.astype(int32)]


def lsh_projection(
    call: OperatorCall, seeds: Value, x: Value, weights: Value | None = None
) -> Value:
    if find_spec("farmhash") is None:
        raise UnsupportedError("it needs the FarmHash function: `pip install pyfarmhash`")
    require_rank(seeds, 2, "the seeds")
    require(call["type"] in (_SPARSE, _DENSE), f"its type {call['type']} is unknown")
    require(x.rank and x.dtype != object, f"the input must be rows of numbers, but is {x}")
    require(seeds.dtype == float32, f"the seeds must be float32, but are {seeds}")
    if weights:
        require_shape(weights.shape, x.shape[:1], "the weights")
    dense = call["type"] == _DENSE
    results = (TensorType(int32, (seeds.type.size if dense else seeds.shape[0],)),)
    op = ops.Custom("LSH_PROJECTION", partial(_project, dense), results=results)
    return call.apply(op, seeds, x, *filter(None, [weights]))


READERS: dict[str, Reader] = {"LSH_PROJECTION": lsh_projection, "SKIP_GRAM": skip_gram}
