"""The runtimes that a model can be quantized for."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

TargetName: TypeAlias = Literal["litert", "onnxruntime", "tflite-micro", "ethos-u"]


@dataclass(frozen=True)
class Target:
    name: TargetName
    suffix: str
    is_embedded: bool = False
    """It computes in integers alone, on fixed shapes; see `embedded.EmbeddedForm`."""
    has_npu: bool = False


TARGETS = {
    target.name: target
    for target in (
        Target("litert", ".tflite"),
        Target("onnxruntime", ".onnx"),
        Target("tflite-micro", ".tflite", is_embedded=True),
        Target("ethos-u", ".tflite", is_embedded=True, has_npu=True),
    )
}
