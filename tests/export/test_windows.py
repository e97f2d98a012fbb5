"""Objects for Windows link with MinGW and run under Wine. `.ci/wine` runs these."""

import os
import shutil

import numpy as np
import pytest

from tests.support.corpus import sample_inputs
from tests.support.exports import export_model, fixed_session
from tests.support.toolchains import STRICT, call

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    if not shutil.which("wine"):
        pytest.skip("wine is not installed; see .ci/wine")
    prefix = str(tmp_path_factory.mktemp("wine"))
    return {"WINEPREFIX": prefix, "WINEDLLOVERRIDES": "mscoree,mshtml=", **os.environ}


@pytest.mark.parametrize(
    ("model", "triple", "cpu", "optimize"),
    [
        ("kws_dscnn_int8.tflite", "x86_64-w64-mingw32", None, "size"),
        ("ic_resnet8_int8.tflite", "x86_64-pc-windows-msvc", "x86-64-v2", "speed"),
    ],
)
def test_the_example_gives_the_session_s_bits(model, triple, cpu, optimize, environment, tmp_path):
    export_model(model, name="net", target=triple, cpu=cpu, optimize=optimize).save(tmp_path)
    (x,) = sample_inputs(model)
    x.tofile(tmp_path / "x")
    call("x86_64-w64-mingw32-gcc", *STRICT, "main.c", "net.o", "-o", "net.exe", cwd=tmp_path)
    call("wine", "net.exe", "x", "y", cwd=tmp_path, env=environment, input=b"")
    (expected,) = fixed_session(model).run(x).values()
    np.testing.assert_array_equal(np.fromfile(tmp_path / "y", np.int8), expected.ravel())
    assert b".pdata" in (tmp_path / "net.o").read_bytes(), "a debugger could not walk its stack"
