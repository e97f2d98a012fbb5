"""Tiny models that the tests share, as drivers compile slowly."""

import numpy as np

import nnweave
from nnweave import compose
from nnweave.ir import Builder, TensorType, float32
from nnweave.testing.comparison import FLOAT_TOLERANCE, assert_same

RNG = np.random.default_rng(0)
W, X = (RNG.standard_normal(shape, np.float32) for shape in ((8, 12), (6, 12)))


def model(build, type_):
    b = Builder(nnweave.Runtime().evaluate)
    y = build(b, b.input(type_, "x"))
    b.label(y, "y")
    return nnweave.GraphModel(b.finish([y]))


def dense(rows=6):
    def build(b, x):
        return compose.fully_connected(b, x, b.constant(W))

    return model(build, TensorType(float32, (rows, 12)))


def load(source, options=None, **more):
    return nnweave.Runtime().load(
        source, backends=["opencl"], backend_options={"opencl": options or {}}, **more
    )


def assert_multiplies(session, x=X):
    assert_same(session.run(x).values(), [x @ W.T], FLOAT_TOLERANCE)
