"""Describe the GPU to compile for: this machine's, or one by name."""

import logging
from types import MappingProxyType
from typing import Any

import torch

from fusee.errors import EngineError, SettingsError
from fusee.kernels.instructions import Target

logger = logging.getLogger(__name__)

# Multiprocessors, and shared memory a block, of the A100, the A10, the L40S and the H100 SXM.
KNOWN_CARDS = MappingProxyType(
    {"sm_80": (108, 163 * 1024), "sm_86": (72, 99 * 1024), "sm_89": (142, 99 * 1024), "sm_90": (132, 227 * 1024)}
)


def named_target(name: str | None) -> Target | None:
    """The target of `--target`, or with no name, this machine's."""
    if name is None or name == "cpu":
        return find_target() if name is None else None
    if name not in KNOWN_CARDS:
        raise SettingsError(f"The target must be cpu or one of {', '.join(KNOWN_CARDS)}, not {name!r}.")
    return _target(int(name.removeprefix("sm_")), *KNOWN_CARDS[name])


def require_gpu(purpose: str) -> Target:
    target = find_target()
    if target is None:
        raise EngineError(f"{purpose} needs an NVIDIA GPU, and none was found.")
    return target


def find_target(device: torch.device | None = None) -> Target | None:
    """That GPU or the current one, or None for the CPU."""
    if not torch.cuda.is_available():
        return None
    if torch.version.hip:
        logger.warning("fusee cannot launch kernels on an AMD GPU, and runs on the CPU.")
        return None
    card: Any = torch.cuda.get_device_properties(device)
    architecture = 10 * card.major + card.minor
    if architecture < 80:
        raise EngineError(
            f"{card.name} is sm_{architecture}, and fusee needs sm_80 or later. "
            "To run on the CPU, set CUDA_VISIBLE_DEVICES to the empty string."
        )
    return _target(architecture, card.multi_processor_count, card.shared_memory_per_block_optin)


def _target(architecture: int, multiprocessors: int, shared_bytes: int) -> Target:
    return Target("cuda", architecture, multiprocessors, shared_bytes, dependent_launch=architecture >= 90)
