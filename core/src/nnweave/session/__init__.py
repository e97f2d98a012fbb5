"""Sessions: a model, built for the shapes that it is called with.

From the outside in: a `session` is what users hold, and its `runner` makes each run and keeps the
`states`. Clones share the `variants`, which choose one of the `patterns` for a call's shapes. The
`outcomes` of `building` for each are kept in memory and in the `store`. All rest on one `loaded`
model, whose `compiler` owns the backends.
"""

from nnweave.session.session import Session

__all__ = ["Session"]
