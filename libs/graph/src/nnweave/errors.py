"""The errors that nnweave raises."""

__all__ = [
    "BackendUnavailable",
    "ConfigError",
    "Error",
    "ExecutionError",
    "InputError",
    "LimitError",
    "ModelError",
    "UnsupportedError",
]


class Error(Exception):
    """Base of every error that nnweave raises."""


class ModelError(Error):
    """The model is missing, damaged or inconsistent."""


class UnsupportedError(ModelError):
    """The model is valid but uses something that nothing installed can run."""


class LimitError(ModelError):
    """The model or its input is past a configured limit."""


class InputError(Error):
    """The caller's arrays or files do not fit the model."""


class ConfigError(Error):
    """An option is unknown or has a bad value."""


class ExecutionError(Error):
    """A run failed part way, for example on an index that is out of range."""


class BackendUnavailable(Error):
    """A backend cannot work on this machine."""
