"""Give each attention a paged cache, and fuse q, k, v, rotary and the cache write into the product before it."""

import math
from collections import Counter
from typing import Any

from torch import fx

from fusee.errors import UnsupportedModelError
from fusee.kernels.attention import Attention
from fusee.kernels.kv_cache import PAGE_SIZE, LayerCache, PageForm
from fusee.kernels.rotary import Rotary
from fusee.kernels.traced_attention import TRACED_ATTENTION
from fusee.kernels.values import TOKENS
from fusee.passes.graph import calls, fused, insert, is_rows, operation_of, redirect, value_of
from fusee.passes.patterns import RESHAPES, aten, match
from fusee.passes.projections import merge_projections
from fusee.program.recipes import Concatenated, Paired, Recipe

LARGEST_HEAD = 256


def fuse_attention(graph: fx.Graph) -> int:
    nodes = list(calls(graph, TRACED_ATTENTION))
    for node, cache in zip(nodes, _caches(nodes), strict=True):
        shape = value_of(node).shape  # [1, tokens, heads, head size]
        rows = (1, TOKENS, int(shape[2]) * int(shape[3]))
        if projection := _projection(node, cache):
            operation = Attention(insert(node, fused, (projection,), rows, "queries"), cache, node.args[3])
        else:
            queries, keys, values = (_as_rows(node, heads) for heads in node.args[:3])
            operation = Attention(queries, cache, node.args[3], keys, values)
        attended = insert(node, fused, (operation,), rows, "attended")
        redirect(node, insert(node, aten.view.default, (attended, [1, -1, *shape[2:]]), shape, "heads"))
    return len(nodes)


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


def _projection(node: Any, cache: LayerCache) -> Any:
    """One product for q, k and v, if nothing but rotary lies between their products and attention."""
    heads = list(node.args[:3])
    first, second = (operation_of(each, Rotary) for each in heads[:2])
    angles = None
    if first and second and first.angles == second.angles and all(len(each.users) == 1 for each in heads[:2]):
        angles, heads[:2] = first.angles, (first.source, second.source)
    rows = [_unsplit(each) for each in heads]
    if None in rows or any(len(each.users) > 1 or len(each.args[0].users) > 1 for each in heads):
        return None

    def arrange(parts: list[Recipe]) -> Recipe:
        # Rotary turns channels i and i + half together. Reordering q and k alike leaves their products unchanged.
        turned = [Paired(part, cache.page.head_size) if angles else part for part in parts[:2]]
        return Concatenated((*turned, parts[2]))

    linear = merge_projections(rows, arrange) if len(set(rows)) == 3 else None
    return linear and linear._replace(epilogue=linear.epilogue._replace(cache=cache, angles=angles))


def _unsplit(heads: Any) -> Any:
    """The [1, tokens, width] node of which `heads` [1, heads, tokens, head size] is a view, or None."""
    split = heads.args[0] if heads.target is aten.transpose.int and match([1, 2], heads.args[1:]) is not None else None
    return split.args[0] if split and split.target in RESHAPES and is_rows(split.args[0]) else None


def _as_rows(node: fx.Node, heads: fx.Node) -> fx.Node:
    _, count, _, size = value_of(heads).shape
    if rows := _unsplit(heads):
        return rows
    by_token = insert(node, aten.transpose.int, (heads, 1, 2), (1, TOKENS, count, size), "by_token")
    width = int(count) * int(size)
    return insert(node, aten.reshape.default, (by_token, [1, -1, width]), (1, TOKENS, width), "rows")
