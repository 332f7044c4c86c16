"""Replace a model's rotary module by a table of its results, computed outside the graph.

Some kinds of rope branch on the positions, which a graph cannot do, and their frequencies are in no checkpoint.
"""

from typing import Any

import torch
from torch.nn import functional

from fusee.errors import UnsupportedModelError, summary


class RotaryTable(torch.nn.Module):
    table: torch.Tensor  # fp32 [positions, head size]: the cosines of half a head, then the sines

    def __init__(self, table: torch.Tensor) -> None:
        super().__init__()
        self.register_buffer("table", table.to("meta"))

    def forward(self, x: torch.Tensor, position_ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        angles, half = functional.embedding(position_ids, self.table), self.table.shape[1] // 2
        cosines, sines = angles[..., :half], angles[..., half:]
        return torch.cat((cosines, cosines), -1).to(x.dtype), torch.cat((sines, sines), -1).to(x.dtype)


def tabulate_rotary(model: torch.nn.Module, length: int, within: str = "") -> dict[str, torch.Tensor]:
    """Swap the tables into one part of the model, and return them by their names in the whole."""
    tables = {}
    for name, rotary in list(model.get_submodule(within).named_modules(prefix=within)):
        if type(rotary).__name__.endswith("RotaryEmbedding"):
            table = tables[f"{name}.table"] = _table(rotary, length)
            model.set_submodule(name, RotaryTable(table))
    return tables


def _table(rotary: Any, length: int) -> torch.Tensor:
    try:
        cosines, sines = type(rotary)(rotary.config)(torch.zeros(1), torch.arange(length)[None])
        halves = [each.view(length, 2, -1).unbind(1) for each in (cosines, sines)]
    except Exception as error:
        raise UnsupportedModelError(f"Cannot tabulate {type(rotary).__name__}: {summary(error)}") from error
    if cosines.shape[:-1] != (1, length) or any((first - second).abs().max() > 1e-6 for first, second in halves):
        raise UnsupportedModelError(f"{type(rotary).__name__} lays out its angles in a way that fusee does not know.")
    return torch.cat([first for first, _ in halves], -1).float()
