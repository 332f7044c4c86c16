"""Keep the modes that a user's script or another engine has set in torch out of an engine's own work."""

import contextlib
import threading
from collections.abc import Iterator

import torch

# A trace changes how every torch module in the process behaves. So engines start one at a time, and encoders wait.
MODULES_LOCK = threading.Lock()


@contextlib.contextmanager
def plain_thread_modes() -> Iterator[None]:
    """Each step pays for this, so only a mode that is set gets undone."""
    with contextlib.ExitStack() as undone:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            undone.enter_context(torch.autocast(kind, enabled=False))
        if torch.is_inference_mode_enabled():  # tensors made in it could not be changed after it
            undone.enter_context(torch.inference_mode(False))
        if torch.get_default_device().type != "cpu":
            undone.enter_context(torch.device("cpu"))
        yield


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """For the compiler, whose tables outlast the script. These two are the whole process's, so steps leave them be."""
    products = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    dtype, precision = torch.get_default_dtype(), products.fp32_precision
    torch.set_default_dtype(torch.float32)
    products.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.set_default_dtype(dtype)
        products.fp32_precision = precision
