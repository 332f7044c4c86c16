"""Deal the weights out among ranks, and insert the collectives.

A block is some products, work that keeps their channels or heads apart, and one last product. The first products
are split by their outputs and the last by its inputs, so that only its result is summed over the ranks.
What fits no pattern here is computed whole on every rank.
"""

import dataclasses
import math
from typing import Any

import torch
from torch import fx

from fusee.kernels.attention import Attention
from fusee.kernels.collectives import AllGather, AllReduce
from fusee.kernels.experts import Experts
from fusee.kernels.linear import Linear
from fusee.kernels.packed import LARGEST_GROUP, SMALLEST_GROUP
from fusee.kernels.rotary import Rotary
from fusee.kernels.rowwise import Rowwise
from fusee.kernels.splits import Split, in_turn, split_heads
from fusee.kernels.values import SAMPLES, Value
from fusee.passes.graph import add_weight, fused, insert, is_weight, operation_of, operations, replace, value_of
from fusee.passes.patterns import CASTS, RESHAPES, aten
from fusee.program.recipes import Concatenated, Paired, Places, Quantized, Share, Stored

type Region = dict[fx.Node, tuple[int, Split]]  # for each node, the axis that is split, and how


def shard(graph: fx.Graph, ranks: int) -> int:
    blocks = {node: region for node, _ in operations(graph, Linear) if (region := _region(node, ranks))}
    attentions = {node for node, _ in operations(graph, Attention)}
    if not attentions <= {node for region in blocks.values() for node in region}:  # all pages must be of one form
        blocks = {node: region for node, region in blocks.items() if attentions.isdisjoint(region)}
    count = sum(_block(node, ranks) for node in blocks)
    count += sum(_experts(node, experts, ranks) for node, experts in operations(graph, Experts))
    for node, linear in operations(graph, Linear):
        if SAMPLES in value_of(node).shape and _is_stored(linear.weight):  # the output head
            _by_outputs(node, _split_table(value_of(node).width, ranks))
            count += 1
    for node, rowwise in operations(graph, Rowwise):
        if rowwise.picks is not None and rowwise._replace(picks=None).is_copy and _is_stored(rowwise.source):
            _embedding(node, rowwise, _split_table(int(value_of(rowwise.source).shape[0]), ranks))
            count += 1
    return count


def _region(last: fx.Node, ranks: int) -> Region | None:
    """All that is split if this product ends a block."""
    linear: Any = last.args[0]
    source = linear.prologue.source
    region: Region = {}
    if attention := operation_of(source, Attention):
        split = _heads(attention, ranks)[0]
    else:
        split = _split_channels(value_of(source).width, ranks)
    if not _is_stored(linear.weight, linear.epilogue.bias) or not _collect(source, 2, split, region):
        return None
    return None if any(user is not last and user not in region for node in region for user in node.users) else region


def _block(last: fx.Node, ranks: int) -> bool:
    if not (region := _region(last, ranks)):  # an earlier block has taken one of its products
        return False
    linear: Any = last.args[0]
    source, (_, split) = linear.prologue.source, region[linear.prologue.source]
    full, layer = value_of(source).shape, linear.weight.meta["recipe"]
    for node, (axis, own) in region.items():
        _narrow(node, axis, own)
    if isinstance(layer, Quantized) and (layer.scattered or split.unit % SMALLEST_GROUP):  # shares would cut groups
        gathered = insert(last, fused, (AllGather(source, split),), full, "gathered")
        replace(last, linear._replace(prologue=Rowwise(gathered)))
        _by_outputs(last, in_turn(value_of(last).width, ranks))
        return True
    width = value_of(last).width
    bias = linear.epilogue.bias and _share(
        linear.epilogue.bias, 0, Split((0,) * ranks, (width,) + (0,) * (ranks - 1), width)
    )
    part = linear._replace(weight=_share(linear.weight, 1, split), epilogue=linear.epilogue._replace(bias=bias))
    replace(last, AllReduce(insert(last, fused, (part,), value_of(last).shape, "partial"), ranks))
    return True


def _experts(node: fx.Node, experts: Experts, ranks: int) -> bool:
    """Every rank holds a stretch of each expert's inner channels, so all have the same work whatever the routes."""
    split, first, second = _split_channels(value_of(experts.second).width, ranks), experts.first, experts.second
    gated = Concatenated(tuple(Share(each, 0, split) for each in first.meta["recipe"].source.parts))
    down = Concatenated(tuple(Share(each, 1, split) for each in second.meta["recipe"].parts))
    part = experts._replace(
        first=add_weight(
            first, "share", (len(gated.parts) * split.size, value_of(first).width), Paired(gated, 2 * split.size)
        ),
        second=add_weight(second, "share", (value_of(second).shape[0], split.size), down),
    )
    replace(node, AllReduce(insert(node, fused, (part,), value_of(node).shape, "partial"), ranks))
    return True


def _split_channels(width: int, ranks: int) -> Split:
    unit = math.gcd(width, LARGEST_GROUP)
    return in_turn(width // unit, ranks).times(unit)


def _collect(node: Any, axis: int, split: Split, region: Region) -> bool:
    """Walk back to the products. False if something on the way mixes the channels of this axis."""
    if node in region:
        return region[node] == (axis, split)
    region[node], shape = (axis, split), value_of(node).shape
    inputs = _split_inputs(node, axis, split, shape) if node.op == "call_function" else None
    return inputs is not None and all(_collect(*each, region) for each in inputs)


def _split_inputs(node: Any, axis: int, split: Split, shape: Any) -> list[tuple[Any, int, Split]] | None:
    is_last, operation = axis == len(shape) - 1, node.args[0]
    if linear := operation_of(node, Linear):
        return [] if is_last and _is_stored(linear.weight, linear.epilogue.bias) else None
    if attention := operation_of(node, Attention):
        queries, keys = _heads(attention, len(split.starts))
        inputs = [(attention.queries, 2, queries), (attention.keys, 2, keys), (attention.values, 2, keys)]
        return inputs[: 1 if attention.cache.cross else 3] if (axis, split) == (2, queries) else None
    if operation_of(node, Rotary):
        return [(operation.source, axis, split)] if axis == 1 else None
    if rowwise := operation_of(node, Rowwise):
        mixes = is_last and (rowwise.epsilon is not None or rowwise.expression.operands("vector"))
        operands = rowwise.source, *rowwise.expression.operands("matrix")
        return None if mixes or rowwise.picks is not None else [(each, axis, split) for each in operands]
    if node.target is fused:
        return None
    if node.target is aten.transpose.int:
        first, second = (each % len(shape) for each in node.args[1:])
        return [(node.args[0], {first: second, second: first}.get(axis, axis), split)]
    if node.target in RESHAPES:
        return _before_reshape(node.args[0], axis, split, shape)
    if node.target in (aten.slice.Tensor, aten.cat.default, aten.mean.dim):
        along = node.args[1] if len(node.args) > 1 else 0
        if any(each % len(shape) == axis for each in (along if isinstance(along, list) else [along])):
            return None
    elif node.target not in CASTS and torch.Tag.pointwise not in getattr(node.target, "tags", ()):
        return None
    if any("value" not in each.meta for each in node.all_input_nodes):
        return None
    # Broadcasting lines the axes up from the end. An input with one entry there, or none, is needed whole.
    places = [(each, axis + len(value_of(each).shape) - len(shape)) for each in node.all_input_nodes]
    if any(place > axis for _, place in places):
        return None
    return [(each, place, split) for each, place in places if place >= 0 and value_of(each).shape[place] == shape[axis]]


def _before_reshape(source: fx.Node, axis: int, split: Split, shape: Any) -> list[tuple[Any, int, Split]] | None:
    """Only between [1, tokens, heads, head size] and [1, tokens, channels]."""
    earlier: Any = value_of(source).shape
    if axis != 2 or earlier[:2] != shape[:2] or {len(earlier), len(shape)} != {3, 4}:
        return None
    if len(shape) == 4:
        return [(source, 2, split.times(shape[3]))]
    return None if split.unit % earlier[3] else [(source, 2, split.over(earlier[3]))]


def _narrow(node: Any, axis: int, split: Split) -> None:
    value = value_of(node)
    shape = (*value.shape[:axis], split.size, *value.shape[axis + 1 :])
    node.meta["value"] = Value(value.name, shape, value.dtype)
    if linear := operation_of(node, Linear):
        replace(node, _with_outputs(linear, split))
    elif attention := operation_of(node, Attention):
        # The region was collected from the end, so this attention's inputs still have all their heads.
        page = attention.cache.page
        own = dataclasses.replace(page, heads=_heads(attention, len(split.starts))[1].size // page.head_size)
        replace(node, attention._replace(cache=dataclasses.replace(attention.cache, page=own)))
    elif node.target in RESHAPES:
        node.args = node.args[0], [-1 if isinstance(size, str) else size for size in shape]


def _heads(attention: Attention, ranks: int) -> tuple[Split, ...]:
    """Of the queries' channels, and of the keys'."""
    page = attention.cache.page
    heads = value_of(attention.queries).width // page.head_size
    return tuple(each.times(page.head_size) for each in split_heads(heads, page.heads, ranks))


def _by_outputs(node: Any, split: Split) -> None:
    part = insert(node, fused, (_with_outputs(node.args[0], split),), (*value_of(node).shape[:2], split.size), "share")
    replace(node, AllGather(part, split))


def _with_outputs(linear: Linear, split: Split) -> Linear:
    bias = linear.epilogue.bias and _share(linear.epilogue.bias, 0, split)
    return linear._replace(weight=_share(linear.weight, 0, split), epilogue=linear.epilogue._replace(bias=bias))


def _embedding(node: fx.Node, gather: Rowwise, split: Split) -> None:
    """A rank looks up the tokens that it holds, and a row of zeros for the others."""
    rows, shape = value_of(gather.source).shape[0], value_of(node).shape
    table = add_weight(gather.source, "places", (rows, 1), Places(split), torch.int32)
    places = insert(node, fused, (Rowwise(table, gather.picks),), (*shape[:2], 1), "places", torch.int32)
    part = insert(node, fused, (Rowwise(_share(gather.source, 0, split), places),), shape, "partial")
    replace(node, AllReduce(part, len(split.starts)))


def _split_table(rows: int, ranks: int) -> Split:
    """With at least one row of padding. An embedding and a head that are tied get the same shares."""
    unit = math.gcd(rows, 16)
    split = in_turn(rows // unit, ranks).times(unit)
    return dataclasses.replace(split, size=(split.size // 16 + 1) * 16)


def _share(weight: fx.Node, axis: int, split: Split) -> fx.Node:
    shape = [split.size if place == axis else size for place, size in enumerate(value_of(weight).shape)]
    return add_weight(weight, "share", shape, Share(weight.meta["recipe"], axis, split))


def _is_stored(*weights: Any) -> bool:
    """And not yet shared."""
    return all(
        is_weight(each) and isinstance(each.meta["recipe"], Stored | Quantized) for each in weights if each is not None
    )
