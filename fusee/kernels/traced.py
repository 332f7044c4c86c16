"""The operators that stand for fusee's own work in a traced graph. They only have shapes, and are lowered later."""

import torch

_LIBRARY = torch.library.Library("fusee", "FRAGMENT")
_LIBRARY.define("attention(Tensor queries, Tensor keys, Tensor values, float scale, int? window, float? cap) -> Tensor")
_LIBRARY.define("cross_attention(Tensor queries, int key_heads, float scale) -> Tensor")
_LIBRARY.define("experts(Tensor rows, Tensor routes, Tensor first, Tensor second, str activation) -> Tensor")
_LIBRARY.define("merge_media(Tensor embeddings, Tensor picks) -> Tensor")


def _output_like(queries: torch.Tensor, *_: object) -> torch.Tensor:
    """[1, heads, tokens, head size] -> [1, tokens, heads, head size], as transformers expects."""
    batch, heads, tokens, head_size = queries.shape
    return queries.new_empty(batch, tokens, heads, head_size)


_LIBRARY.impl("attention", _output_like, "Meta")
_LIBRARY.impl("cross_attention", _output_like, "Meta")
for _name in ("experts", "merge_media"):
    _LIBRARY.impl(_name, lambda rows, *_: rows.new_empty(rows.shape), "Meta")
TRACED_ATTENTION = torch.ops.fusee.attention.default
TRACED_CROSS_ATTENTION = torch.ops.fusee.cross_attention.default
TRACED_EXPERTS = torch.ops.fusee.experts.default
TRACED_MERGE = torch.ops.fusee.merge_media.default
CROSS_MASK = object()  # as a layer's mask, this marks its attention as one over the keys of images
