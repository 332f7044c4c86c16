"""The attention and mask functions that transformers calls while it is traced. What they do not know, they refuse."""

from collections.abc import Callable
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from fusee.errors import UnsupportedModelError
from fusee.kernels.traced import CROSS_MASK, TRACED_ATTENTION, TRACED_CROSS_ATTENTION

NAME = "fusee"
# Causality and the window are read from the mask, which is what transformers' reference attention obeys.
IRRELEVANT_ARGUMENTS = frozenset(
    {"is_causal", "logits_to_keep", "position_ids", "return_dict", "sliding_window", "use_cache"}
    | {"output_attentions", "output_hidden_states", "output_router_logits"}
)
MEANINGS = MappingProxyType({"s_aux": "attention sinks"})


@dataclass(frozen=True)
class Mask:
    """Stands in for a mask tensor, so that model code which computes with the mask fails to trace."""

    rule: Callable[..., torch.Tensor]  # (batch, head, query position, key position) -> visible
    window: int | None


class AttentionTracer:
    def __init__(self) -> None:
        self._used: set[Mask] = set()
        AttentionInterface.register(NAME, self._attend)
        AttentionMaskInterface.register(NAME, self._mask)

    def check_masks(self, length: int) -> None:
        """After tracing, try each mask's rule on real positions: it must be causal, with the window it declared."""
        for mask in self._used:
            window = mask.window or length
            marks = [0, 1, 2, window - 1, window, window + 1, window + window // 2, 2 * window, length // 2, length - 1]
            queries, keys = torch.tensor(marks).clamp(max=length - 1)[:, None], torch.arange(length)
            expected = (keys <= queries) & (keys > queries - window)
            if not bool((mask.rule(torch.tensor(0), torch.tensor(0), queries, keys) == expected).all()):
                raise UnsupportedModelError("This model's attention mask is neither causal nor a sliding window.")

    def _mask(self, *, mask_function: Callable[..., torch.Tensor], local_size: int | None = None, **_: Any) -> Mask:
        return Mask(mask_function, local_size)

    def _attend(
        self,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: Any,
        dropout: float = 0.0,
        scaling: float | None = None,
        softcap: float | None = None,
        **others: Any,
    ) -> tuple[torch.Tensor, None]:
        given = sorted(name for name in others.keys() - IRRELEVANT_ARGUMENTS if others[name] is not None)
        unknown = ", ".join(MEANINGS.get(name, name) for name in given)
        if unknown or dropout:
            raise UnsupportedModelError(f"This model's attention takes {unknown or 'dropout'}, and fusee's does not.")
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        if key.shape[-1] != value.shape[-1]:
            raise UnsupportedModelError("This model's keys and values differ in size, as in latent attention.")
        if not scale > 0:
            raise UnsupportedModelError(f"This model scales its attention by {scale}, and fusee's must be above 0.")
        if (
            attention_mask is CROSS_MASK and not softcap
        ):  # the encoder makes these keys and values, so their products go unused
            return TRACED_CROSS_ATTENTION(query, key.shape[1], float(scale)), None
        if not isinstance(attention_mask, Mask):
            raise UnsupportedModelError("This model builds its own attention mask, which fusee cannot read.")
        self._used.add(attention_mask)
        return TRACED_ATTENTION(query, key, value, float(scale), attention_mask.window, softcap), None
