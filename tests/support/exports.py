"""The corpus's models at their usual shapes, exported and as sessions."""

from unittest import mock

import nnweave
from nnweave.weights import WeightStore
from nnweave_cpu.export import export
from tests.support.corpus import corpus_file, manifest

MLPERF_TINY = [
    f"{name}_int8.tflite"
    for name in ("kws_dscnn", "vww_mobilenetv1", "ic_resnet8", "ad_autoencoder")
]
CONSTANTS = {"silero_vad_f32.onnx": {"sr": 16000}}
"""These inputs come last."""


def fixed_shapes(name, without=()):
    inputs = manifest()[name]["inputs"]
    return {spec["name"]: spec["shape"] for spec in inputs if spec["name"] not in without}


def fixed_session(name):
    """It shares no weights. Those have one layout for all shapes, so sums take another order."""
    with mock.patch.object(WeightStore, "shares", return_value=False):
        return nnweave.load(corpus_file(name), shapes=fixed_shapes(name), threads=1, cache=False)


def export_model(name, /, **options):
    constants = CONSTANTS.get(name, {})
    return export(
        corpus_file(name), shapes=fixed_shapes(name, constants), constants=constants, **options
    )
