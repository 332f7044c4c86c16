"""Turn each traced attention into paged attention on rows, with its own place in the KV cache."""

import math
from collections import Counter
from typing import Any

from torch import fx

from fusee.errors import UnsupportedModelError
from fusee.kernels.attention import Attention
from fusee.kernels.kv_cache import PAGE_SIZE, LayerCache, PageForm
from fusee.kernels.traced import TRACED_ATTENTION, TRACED_CROSS_ATTENTION
from fusee.kernels.values import TOKENS
from fusee.passes.graph import calls, fused, insert, is_rows, redirect, stand_for, value_of
from fusee.passes.patterns import RESHAPES, aten

LARGEST_HEAD = 256
IMAGES = "images"  # what a cross-attention layer keeps, in place of a window


def lower_attention(graph: fx.Graph) -> int:
    nodes = list(calls(graph, TRACED_ATTENTION, TRACED_CROSS_ATTENTION))
    for node, cache in zip(nodes, _caches(nodes), strict=True):
        shape = value_of(node).shape  # [1, tokens, heads, head size]
        given, scale = (node.args[:1], node.args[2]) if cache.cross else (node.args[:3], node.args[3])
        inputs: list[Any] = [_unsplit(heads) or _as_rows(node, heads) for heads in given]
        queries, *new = inputs
        for rows, heads in zip(inputs, given, strict=True):
            stand_for(rows, [heads])
        operation = Attention(queries, cache, scale, *new)._replace(cap=None if cache.cross else node.args[5])
        attended = insert(node, fused, (operation,), value_of(queries).shape, "attended")
        redirect(node, insert(node, aten.view.default, (attended, [1, -1, *shape[2:]]), shape, "heads"))
    return len(nodes)


def _unsplit(heads: Any) -> Any:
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
    forms = {form for node in nodes for form in _key_forms(node)}
    if not forms:
        raise UnsupportedModelError("This model has no attention layer that goes through transformers' interface.")
    if len(forms) > 1:
        raise UnsupportedModelError("This model's layers differ in the shape of their keys.")
    (batch, heads, tokens, head_size), dtype = forms.pop()
    if any(value_of(node).shape[:2] != (batch, tokens) for node in nodes) or (batch, tokens) != (1, TOKENS):
        raise UnsupportedModelError("This model attends over something other than its own tokens.")
    if int(head_size) > LARGEST_HEAD:
        raise UnsupportedModelError(f"The head size is {head_size}, and fusee's attention takes up to {LARGEST_HEAD}.")
    if any(int(value_of(node).shape[2]) % int(heads) for node in nodes):
        raise UnsupportedModelError(f"The query heads do not divide evenly among the {heads} key heads.")
    windows: list[Any] = [node.args[4] if node.target is TRACED_ATTENTION else IMAGES for node in nodes]
    page, group_size = PageForm(int(heads), PAGE_SIZE, int(head_size)), math.gcd(*Counter(windows).values())
    groups: dict[tuple[int | None, int], int] = {}
    caches, crossing = [], windows.count(IMAGES)
    for layer, window in enumerate(windows):
        ordinal, storage = divmod(windows[:layer].count(window), group_size)
        if window == IMAGES:
            caches.append(LayerCache(storage, ordinal, crossing // group_size, None, page, dtype, cross=True))
        else:
            group = groups.setdefault((window, ordinal), len(groups))
            caches.append(LayerCache(storage, group, (len(nodes) - crossing) // group_size, window, page, dtype))
    return caches


def _key_forms(node: Any) -> list[tuple[tuple[int | str, ...], Any]]:
    if node.target is TRACED_ATTENTION:
        return [(value_of(each).shape, value_of(each).dtype) for each in node.args[1:3]]
    batch, tokens, _, head_size = value_of(node).shape
    return [((batch, node.args[1], tokens, head_size), value_of(node).dtype)]
