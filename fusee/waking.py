"""Create the first GPU's context while torch is imported."""

import contextlib
import ctypes
import threading


def wake_gpu() -> None:
    threading.Thread(target=_retain_context).start()


def _retain_context() -> None:
    """Any failure is met again, and reported, later."""
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        if driver.cuInit(0) == 0:
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)
