"""Create the first GPU's context while torch is imported."""

import contextlib
import ctypes
import threading


def wake_gpu(ranks: int | None) -> None:
    if (ranks or 1) == 1:  # several ranks have processes of their own
        threading.Thread(target=_retain_context).start()


def _retain_context() -> None:
    """Any failure is met again, and reported, later."""
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        if driver.cuInit(0) == 0:
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)
