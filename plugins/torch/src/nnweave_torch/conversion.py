"""From an exported program to an ONNX file in memory."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.export import ExportedProgram

from nnweave.errors import ConfigError, ModelError, UnsupportedError
from nnweave.formats import ModelSource

_RANDOM = {
    *("Bernoulli", "Dropout", "Multinomial"),
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
}


def read_program(data: bytes) -> ExportedProgram:
    try:
        with quietly():
            return torch.export.load(io.BytesIO(data))
    except Exception as error:  # its errors share no base
        raise ModelError(f"PyTorch cannot read it: {first_cause(error)}") from error


def whole_to_onnx(program: ExportedProgram, name: str) -> ModelSource:
    """For all the sizes that the program takes, of which the exporter may keep only some."""
    given = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    sizes = (n for x in given for n in getattr(x, "shape", ()) if isinstance(n, torch.SymInt))
    if (environment := next((n.node.shape_env for n in sizes), None)) is None:
        return to_onnx(program, name)
    own = vars(environment).setdefault("nnweave_own_guards", len(environment.guards))
    source = to_onnx(program, name)
    if assumed := [str(x.expr) for x in environment.guards[own:] if x.expr.is_Equality]:
        raise UnsupportedError(
            f"PyTorch's ONNX exporter assumes {', '.join(assumed)} of its dynamic dimensions; "
            "export it with fixed sizes there, or use torch.compile"
        )
    return source


def to_onnx(program: ExportedProgram, name: str, *, allow_random: bool = True) -> ModelSource:
    if not find_spec("onnxscript"):
        raise ConfigError("PyTorch's ONNX exporter needs `pip install onnxscript`")
    try:
        with quietly():
            converted = torch.onnx.export(program, dynamo=True, verbose=False)
    except Exception as error:
        raise UnsupportedError(f"PyTorch cannot export it: {first_cause(error)}") from error
    signature = converted.exported_program.graph_signature
    if changed := [
        *signature.buffers_to_mutate.values(),
        *signature.user_inputs_to_mutate.values(),
    ]:
        raise UnsupportedError(f"it changes {', '.join(changed)} in place, which ONNX cannot say")
    if not allow_random and any(n.op_type in _RANDOM for n in converted.model.graph.all_nodes()):
        raise UnsupportedError("it draws random numbers, which must follow PyTorch's seed")
    with TemporaryDirectory() as folder:  # protobuf alone cannot hold over 2 GB
        converted.save(Path(folder, "model.onnx"), external_data=True)
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
    return ModelSource(name, files.pop("model.onnx"), companions=files)


@contextmanager
def quietly() -> Iterator[None]:
    """The exporters warn of their own insides, which the user cannot act on."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def first_cause(error: BaseException) -> str:
    """The exporters wrap it in pages of advice."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
