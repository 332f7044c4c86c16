"""The operator that stands for attention in a traced graph. It only has shapes: a pass lowers it."""

import torch

_LIBRARY = torch.library.Library("fusee", "FRAGMENT")
_LIBRARY.define("attention(Tensor queries, Tensor keys, Tensor values, float scale, int? window) -> Tensor")


def _output_like(queries: torch.Tensor, *_: object) -> torch.Tensor:
    """[1, heads, tokens, head size] -> [1, tokens, heads, head size], as transformers expects."""
    batch, heads, tokens, head_size = queries.shape
    return queries.new_empty(batch, tokens, heads, head_size)


_LIBRARY.impl("attention", _output_like, "Meta")
TRACED_ATTENTION = torch.ops.fusee.attention.default
