"""ONNX Runtime's exceptions. Each is also the nearest of nnweave's."""

from nnweave.errors import Error, ExecutionError, InputError, ModelError, UnsupportedError


class Fail(ExecutionError, ModelError):
    """A load or a run failed."""


class InvalidArgument(InputError):
    """An input or a name does not fit the model."""


class MissingInputs(InputError, ValueError):
    """ONNX Runtime raises a plain `ValueError` for these."""


class NoSuchFile(ModelError):
    """The model's file is missing."""


class InvalidProtobuf(ModelError):
    """The file is not a model."""


class InvalidGraph(ModelError):
    """The model is inconsistent."""


class NotImplemented(UnsupportedError):
    """The model or an option needs something that nnweave lacks."""


class RuntimeException(ExecutionError):
    """Never raised, like those below; programs name them in their handlers."""


class EPFail(Error): ...


class EngineError(Error): ...


class ModelLoaded(Error): ...


class NoModel(Error): ...


class NotFound(Error): ...
