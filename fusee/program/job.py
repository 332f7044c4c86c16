"""All that the compiler is told. Equal jobs give equal programs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from fusee.kernels.instructions import Target

# The dtypes that fusee reads, as safetensors spells them.
STORED_DTYPES = MappingProxyType({"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32})


class TensorHeader(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    interleaved: int = 0  # a head's size, if the rows that rotary turns together are neighbours


@dataclass(frozen=True)
class Job:
    config: Mapping[str, Any]  # config.json, less the fields that cannot matter
    tensors: Mapping[str, TensorHeader]
    dtype: torch.dtype
    max_model_len: int | None
    max_sequences: int  # in one step
    max_tokens: int  # in one step
    target: Target | None  # None for the CPU
    disabled_passes: tuple[str, ...] = ()
    remote_code: Path | None = None  # the folder whose Python files may be run
    ranks: int = 1
    takes_media: bool = True  # False leaves the encoder out, if the model has one
