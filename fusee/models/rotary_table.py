"""Replace a model's rotary module by a table of its results, computed outside the graph.

Some kinds of rope branch on the positions, which a graph cannot do, and their frequencies are in no checkpoint.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional

from fusee.errors import UnsupportedModelError, summary

ONLY = "table"  # the name, unless there is one for each type of layer


class RotaryTable(torch.nn.Module):
    """A table is fp32 [positions, 2 * n]: cosines, then sines. Where the model repeats them, it holds them once."""

    def __init__(self, tables: Mapping[str, tuple[torch.Tensor, bool]], config: Any) -> None:
        super().__init__()
        self.config = config  # which some models read
        self._repeats = {name: repeats for name, (_, repeats) in tables.items()}
        for name, (table, _) in tables.items():
            self.register_buffer(name, table.to("meta"))

    def forward(self, x: torch.Tensor, position_ids: torch.Tensor, layer_type: str | None = None) -> Any:
        table = getattr(self, name := layer_type or ONLY)
        angles, half = functional.embedding(position_ids, table), table.shape[1] // 2
        parts = angles[..., :half], angles[..., half:]
        return tuple((torch.cat((each, each), -1) if self._repeats[name] else each).to(x.dtype) for each in parts)


def is_rotary(module: torch.nn.Module) -> bool:
    return type(module).__name__.endswith("RotaryEmbedding")


def tabulate_rotary(model: Any, length: int, within: str = "") -> dict[str, torch.Tensor]:
    """Swap the tables into one part of the model, and return them by their names in the whole."""
    constants, text = dict[str, torch.Tensor](), model.config.get_text_config()
    for name, rotary in list(model.get_submodule(within).named_modules(prefix=within)):
        if is_rotary(rotary) and not _serves_an_encoder(rotary, model.config, text):
            kinds: Any = getattr(rotary, "rope_type", None)
            by_type = "layer_type" in inspect.signature(rotary.forward).parameters and isinstance(kinds, Mapping)
            tables = (
                {kind: _table(rotary, length, kind) for kind in kinds} if by_type else {ONLY: _table(rotary, length)}
            )
            constants |= {f"{name}.{kind}": table for kind, (table, _) in tables.items()}
            model.set_submodule(name, RotaryTable(tables, rotary.config))
    return constants


def _serves_an_encoder(rotary: Any, config: Any, text: Any) -> bool:
    others = [getattr(config, name, None) for name in config.sub_configs]
    return any(getattr(rotary, "config", text) is each for each in others if each is not text)


def _settings(rotary: torch.nn.Module) -> dict[str, Any]:
    plain = {name: each for name, each in vars(rotary).items() if isinstance(each, int | float | str | dict)}
    shapes = {name: each.shape for name, each in rotary.named_buffers()}
    return {name: each for name, each in plain.items() if name != "training" and name[0] != "_"} | shapes


def _table(rotary: Any, length: int, *layer_type: str) -> tuple[torch.Tensor, bool]:
    try:
        rebuilt = type(rotary)(rotary.config)  # the model's own is on the meta device
        if _settings(rebuilt) != _settings(rotary):
            raise ValueError("it depends on more than its config")
        cosines, sines = rebuilt(torch.zeros(1), torch.arange(length)[None], *layer_type)
    except Exception as error:
        raise UnsupportedModelError(f"Cannot tabulate {type(rotary).__name__}: {summary(error)}") from error
    if cosines.shape[:-1] != (1, length):
        raise UnsupportedModelError(f"{type(rotary).__name__} lays out its angles in a way that fusee does not know.")
    halves = [each[0].chunk(2, -1) for each in (cosines, sines)]
    repeats = cosines.shape[-1] % 2 == 0 and all((first - second).abs().max() <= 1e-6 for first, second in halves)
    return torch.cat([first for first, _ in halves] if repeats else [cosines[0], sines[0]], -1).float(), repeats
