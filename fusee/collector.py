"""Pause Python's cycle collector."""

import atexit
import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes many objects and little garbage, where collecting only costs time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def resume_collector() -> None:
    """After a start. What that made is set aside, or each full collection would walk it all."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # Triton reports objects that outlive the interpreter as leaks
    gc.enable()
