"""Turn each traced attention into paged attention on rows, with its own place in the KV cache."""

import math
from collections import Counter
from typing import Any

from torch import fx

from fusee.errors import UnsupportedModelError
from fusee.kernels.attention import Attention
from fusee.kernels.kv_cache import PAGE_SIZE, LayerCache, PageForm
from fusee.kernels.traced_attention import TRACED_ATTENTION
from fusee.kernels.values import TOKENS
from fusee.passes.graph import calls, fused, insert, is_rows, redirect, stand_for, value_of
from fusee.passes.patterns import RESHAPES, aten

LARGEST_HEAD = 256


def lower_attention(graph: fx.Graph) -> int:
    nodes = list(calls(graph, TRACED_ATTENTION))
    for node, cache in zip(nodes, _caches(nodes), strict=True):
        shape = value_of(node).shape  # [1, tokens, heads, head size]
        queries, keys, values = (unsplit(heads) or _as_rows(node, heads) for heads in node.args[:3])
        for rows, heads in zip((queries, keys, values), node.args, strict=False):
            stand_for(rows, [heads])
        operation = Attention(queries, cache, node.args[3], keys, values)
        attended = insert(node, fused, (operation,), value_of(queries).shape, "attended")
        redirect(node, insert(node, aten.view.default, (attended, [1, -1, *shape[2:]]), shape, "heads"))
    return len(nodes)


def unsplit(heads: Any) -> Any:
    """The [1, tokens, width] node of which `heads` [1, heads, tokens, head size] is a view, or None."""
    split = heads.args[0] if heads.target is aten.transpose.int and heads.args[1:] == (1, 2) else None
    return split.args[0] if split and split.target in RESHAPES and is_rows(split.args[0]) else None


def _as_rows(node: fx.Node, heads: fx.Node) -> fx.Node:
    _, count, _, size = value_of(heads).shape
    by_token = insert(node, aten.transpose.int, (heads, 1, 2), (1, TOKENS, count, size), "by_token")
    width = int(count) * int(size)
    return insert(node, aten.reshape.default, (by_token, [1, -1, width]), (1, TOKENS, width), "rows")


def _caches(nodes: list[Any]) -> list[LayerCache]:
    """Layers with one window form groups, all of one size, so that a page of any group takes the same memory."""
    forms = {(value_of(each).shape, value_of(each).dtype) for node in nodes for each in node.args[1:3]}
    if len(forms) != 1:
        raise UnsupportedModelError("fusee needs attention layers, with keys and values all of one shape.")
    (batch, heads, tokens, head_size), dtype = forms.pop()
    if any(value_of(node).shape[:2] != (batch, tokens) for node in nodes) or (batch, tokens) != (1, TOKENS):
        raise UnsupportedModelError("This model attends over something other than its own tokens.")
    if int(head_size) > LARGEST_HEAD:
        raise UnsupportedModelError(f"The head size is {head_size}, and fusee's attention takes up to {LARGEST_HEAD}.")
    if any(int(value_of(node).shape[2]) % int(heads) for node in nodes):
        raise UnsupportedModelError(f"The query heads do not divide evenly among the {heads} key heads.")
    windows, page = [node.args[4] for node in nodes], PageForm(int(heads), PAGE_SIZE, int(head_size))
    group_size = math.gcd(*Counter(windows).values())
    groups: dict[tuple[int | None, int], int] = {}
    caches = []
    for layer, window in enumerate(windows):
        ordinal, storage = divmod(windows[:layer].count(window), group_size)
        group = groups.setdefault((window, ordinal), len(groups))
        caches.append(LayerCache(storage, group, len(nodes) // group_size, window, page, dtype))
    return caches
