"""Sessions: a loaded model, specialized for the shapes that it is called with."""

from nnweave.session.session import Session

__all__ = ["Session"]
