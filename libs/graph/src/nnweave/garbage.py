"""Keeps the garbage collector from searching a model's graphs again and again as they are built."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_OBJECTS_PER_COLLECTION = 200_000


@contextmanager
def rare_collections() -> Iterator[Callable[[], None]]:
    """Nearly all that a load makes lives until its end, yet collecting took a tenth of the time.

    The threshold is the process's, so whoever raised it lowers it again. It gives a function that
    frees the cycles made since, and searches older objects only if some may have joined them.
    """
    usual, *older = gc.get_threshold()
    is_ours = 0 < usual < _OBJECTS_PER_COLLECTION
    before = gc.get_stats()

    def collect() -> None:
        gc.collect(0 if gc.get_stats() == before else 2)

    try:
        if is_ours:
            gc.set_threshold(_OBJECTS_PER_COLLECTION, *older)
        yield collect
    finally:
        if is_ours and gc.get_threshold()[0] == _OBJECTS_PER_COLLECTION:
            gc.set_threshold(usual, *older)


@contextmanager
def long_lived() -> Iterator[None]:
    """For imports, whose objects go straight to the oldest generation, without being searched."""
    with rare_collections():
        yield
        if not gc.get_freeze_count():  # or the application's frozen objects would thaw
            gc.freeze()
            gc.unfreeze()
