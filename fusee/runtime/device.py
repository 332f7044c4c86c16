"""Find the device to run on."""

import logging
from typing import Any

import torch

from fusee.errors import EngineError
from fusee.kernels.instructions import Target

logger = logging.getLogger(__name__)


def find_target() -> Target | None:
    """The current GPU, or None for the CPU."""
    if not torch.cuda.is_available():
        return None
    if torch.version.hip:
        logger.warning("fusee cannot launch kernels on an AMD GPU, and runs on the CPU.")
        return None
    card: Any = torch.cuda.get_device_properties()
    architecture = 10 * card.major + card.minor
    if architecture < 80:
        raise EngineError(
            f"{card.name} is sm_{architecture}, and fusee needs sm_80 or later. "
            "To run on the CPU, set CUDA_VISIBLE_DEVICES to the empty string."
        )
    shared_bytes = card.shared_memory_per_block_optin
    return Target("cuda", architecture, card.multi_processor_count, shared_bytes, dependent_launch=architecture >= 90)
