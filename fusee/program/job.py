"""All that the compiler is told. Equal jobs give equal programs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusee.kernels.instructions import Target


class TensorHeader(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it: "BF16"


@dataclass(frozen=True)
class Job:
    config: Mapping[str, Any]  # config.json
    tensors: Mapping[str, TensorHeader]
    dtype: str  # "auto", or a torch name
    max_model_len: int | None
    max_sequences: int  # in one step
    max_tokens: int  # in one step
    target: Target | None  # None for the CPU
    remote_code: str | None = None  # the folder whose Python files may be run
