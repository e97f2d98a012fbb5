"""Damaged ONNX files of the kinds that the node suite has few of.

They are classical models, branches of unequal rank, packed products and attention with a cache.
"""

import itertools
from functools import cache, partial

import numpy as np

from tests.onnx import fuzz, test_control_flow
from tests.onnx import test_classical_models as classical
from tests.onnx.models import MICROSOFT, Const, noise, single
from tests.onnx.programs import programs


def _trees(rng):
    for dtype, transform in zip("fdqfd", classical.TRANSFORMS, strict=True):
        x = classical.samples(rng, dtype)[:9]
        ml = partial(classical.ml, post_transform=transform, symbolic=dtype == "f")
        for targets in ([0], [0, 1, 2]):
            labels = classical.labels(rng, max(len(targets), 2), "classlabels_int64s")
            votes = classical.forest(rng, "class", targets, trees=2) | labels
            yield ml("TreeEnsembleClassifier", x, outputs=2, **votes)
        votes = classical.forest(rng, "target", [0, 1], trees=2) | {"base_values": [0.1, 0.2]}
        yield ml("TreeEnsembleRegressor", x, n_targets=2, aggregate_function="MAX", **votes)
    for aggregate in range(4):
        trees = classical.newer_forest(rng, "f") | {"aggregate_function": aggregate}
        yield classical.ml("TreeEnsemble", classical.samples(rng), n_targets=2, version=5, **trees)


def _linear_models(rng):
    x, ml = noise(rng, 5, 3), classical.ml
    for transform in classical.TRANSFORMS[:4]:
        line = classical.affine(rng, 3, transform)
        yield ml("LinearClassifier", x, outputs=2, **line, **classical.labels(rng, 3))
        yield ml("LinearRegressor", x, targets=3, **line)
    for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID"):
        sizes = {"support_vectors": 12, "coefficients": 8, "rho": 3, "prob_a": 3, "prob_b": 3}
        machine = classical.machine(rng, kernel, **sizes) | classical.labels(rng, 3)
        yield ml("SVMClassifier", x, outputs=2, vectors_per_class=[1, 2, 1], **machine)
        machine = classical.machine(rng, kernel, support_vectors=12, coefficients=4, rho=1)
        yield ml("SVMRegressor", x, n_supports=4, one_class=0, **machine)


def _packed_products(rng):
    for bits, depth, has_zeros in itertools.product([2, 4, 8], [32, 80], [False, True]):
        count = -(-depth // 32)
        packed = Const(rng.integers(0, 256, (6, count, 4 * bits), np.uint8))
        zeros = Const(rng.integers(0, 256, (6, -(-count * bits // 8)), np.uint8))
        scales, order = (
            Const(noise(rng, 6, count) / 2**bits),
            Const(np.arange(depth, dtype="i") % count),
        )
        rest = [zeros, order if bits == 4 else None, Const(noise(rng, 6))] if has_zeros else []
        sizes = {"K": depth, "N": 6, "bits": bits, "block_size": 32}
        x = noise(rng, 2, 3, depth)
        yield single("MatMulNBits", x, packed, scales, *rest, domain=MICROSOFT, **sizes)


def _attention(rng):
    yield from (x for x in programs() if x[0].graph.node[0].op_type.endswith("Attention"))
    q, k, past = noise(rng, 1, 4, 3, 8), noise(rng, 1, 2, 3, 8), noise(rng, 1, 2, 2, 8)
    for mask in (None, noise(rng, 3, 5), noise(rng, 1, 1, 3, 5) > -1):
        options = {"is_causal": int(mask is None), "softcap": 9.0, "scale": 0.3, "opset": 23}
        yield single("Attention", q, k, -k, mask, past, -past, outputs=3, **options)


@cache
def families():
    """Lists of models with their feeds."""
    rng, flow = np.random.default_rng(0), test_control_flow
    features = [classical.ml(kind, *xs, **options) for kind, xs, options in classical.FEATURES]
    sequels = itertools.product(flow.SEQUELS.values(), (flow.NONE, flow.ONE, flow.TWO))
    branches = [(flow.after_squeeze(nodes), feeds) for nodes, feeds in sequels]
    makers = _trees, _linear_models, _packed_products, _attention
    return [features, branches, *(list(make(rng)) for make in makers)]


def attempt(seed, backend):
    return fuzz.attempt(seed, backend, lambda rng: rng.choice(rng.choice(families())))
