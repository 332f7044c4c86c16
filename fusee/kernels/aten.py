"""A PyTorch operator that no pass claimed. It runs as it is, inside the CUDA graph if it can."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fusee.kernels.instructions import Bucket, Call, Instruction
from fusee.kernels.values import Step, Value


@dataclass(frozen=True)
class Size:
    """An argument that is one of the program's open sizes."""

    name: str


class Aten(NamedTuple):
    name: str  # under torch.ops: "aten.softmax.int"
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]
    result: int | None = None  # which, if it has several

    @property
    def operator(self) -> Any:
        return functools.reduce(getattr, self.name.split("."), torch.ops)

    def reference(self, step: Step) -> torch.Tensor:
        def bind(argument: Any) -> Any:
            if isinstance(argument, tuple | list):
                return [bind(item) for item in argument]
            if isinstance(argument, Size):
                return step.sizes[argument.name]
            return step[argument] if isinstance(argument, Value) else argument

        keywords = {name: bind(argument) for name, argument in self.keywords}
        results = self.operator(*bind(self.arguments), **keywords)
        result: torch.Tensor = results if self.result is None else results[self.result]
        return result.contiguous()

    def plan(self, output: Value, bucket: Bucket) -> list[Instruction]:
        return [Call(self, output, torch.Tag.cudagraph_unsafe not in self.operator.tags)]
