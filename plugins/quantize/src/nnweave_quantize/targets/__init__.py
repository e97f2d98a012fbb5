"""The runtimes that a model can be quantized for, and the checks that it will run there."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from nnweave.errors import ConfigError, UnsupportedError
from nnweave.hints import unknown
from nnweave.ir import Graph, Node
from nnweave_quantize.layers import layer_output
from nnweave_quantize.models import Model
from nnweave_tflite.write import embedded_refusals, host_operators

TargetName: TypeAlias = Literal["litert", "onnxruntime", "tflite-micro", "ethos-u"]
MAX_REPORTED = 8


@dataclass(frozen=True)
class Target:
    """One that is not embedded runs all that the writer of its format makes."""

    name: TargetName
    suffix: str
    is_embedded: bool = False
    """It computes in integers alone, on fixed shapes; see `embedded.EmbeddedForm`."""
    has_npu: bool = False

    @staticmethod
    def named(name: str) -> Target:
        if name not in TARGETS:
            raise ConfigError(unknown("target", name, TARGETS))
        return TARGETS[name]

    def check_path(self, path: str | os.PathLike[str]) -> None:
        if Path(path).suffix.lower() != self.suffix:
            raise ConfigError(f"{os.fspath(path)}: {self.name} runs only {self.suffix} files")

    def check_options(self, scheme: str, keep_float: object) -> None:
        if self.is_embedded and (scheme not in ("int8", "int16") or keep_float):
            raise ConfigError(
                f"{self.name} computes in int8 and int16 alone: use one of those schemes, "
                "and --keep-int16 in place of --keep-float"
            )

    def check(self, model: Model, graph: Graph) -> None:
        """Raise unless the quantized graph runs here, and warn of what an NPU would not take."""
        if self.is_embedded:
            self._refuse(model, embedded_refusals(graph, self.has_npu))
        if self.has_npu and (kinds := host_operators(graph)):
            warnings.warn(f"an Ethos-U55 leaves {', '.join(kinds)} to its host", stacklevel=1)

    def refuse_layers(self, model: Model, reasons: Mapping[Node, str]) -> None:
        """Raise if there are any layers that cannot be integer."""
        self._refuse(model, (f'"{layer_output(n).name}": {why}' for n, why in reasons.items()))

    def _refuse(self, model: Model, causes: Iterable[str]) -> None:
        if lines := list(dict.fromkeys(causes)):
            if lines[MAX_REPORTED:]:
                lines[MAX_REPORTED:] = [f"and {len(lines) - MAX_REPORTED} more"]
            heading = f"{model.name}: {self.name} cannot run it in integers:"
            raise UnsupportedError("\n  ".join([heading, *lines]))


TARGETS: dict[str, Target] = {
    target.name: target
    for target in (
        Target("litert", ".tflite"),
        Target("onnxruntime", ".onnx"),
        Target("tflite-micro", ".tflite", is_embedded=True),
        Target("ethos-u", ".tflite", is_embedded=True, has_npu=True),
    )
}
