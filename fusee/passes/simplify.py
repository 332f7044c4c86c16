"""Give every call one result, and make it pure where that changes nothing. Later passes rely on both."""

import itertools
import operator
from typing import Any

import torch
from torch import fx

from fusee.errors import UnsupportedModelError
from fusee.passes.graph import calls, mutates, value_of
from fusee.passes.patterns import aten

SPLITS = aten.split.Tensor, aten.split_with_sizes.default, aten.chunk.default


def simplify(graph: fx.Graph) -> int:
    count, places = 0, {node: index for index, node in enumerate(graph.nodes)}
    for node in filter(mutates, list(graph.nodes)):
        _make_pure(node, places)
        count += 1
    for node in calls(graph, operator.getitem):
        whole, index = node.args
        if whole.target in SPLITS:
            node.target, node.args = aten.slice.Tensor, _as_slice(whole, index)
        elif whole.target is aten.unbind.int:
            node.target, node.args = aten.select.int, (whole.args[0], (*whole.args, 0)[1], index)
        elif isinstance(whole.target, torch._ops.OpOverload):
            node.target, node.args, node.kwargs, node.meta["result"] = whole.target, whole.args, whole.kwargs, index
        count += 1
    return count


def _make_pure(node: Any, places: dict[fx.Node, int]) -> None:
    """Later calls read this one's result, so only another view of the same memory could tell the difference."""
    target, name = node.args[0], node.target._schema.name.removeprefix("aten::")
    pure = name.endswith("_") and getattr(getattr(aten, name[:-1], None), node.target._overloadname, None)
    maker = target.args[0] if target.target is operator.getitem else target
    others = [each for each in target.users if each is not node]
    is_alone = maker.op == "call_function" and not any(map(_is_view, (maker, *others)))
    is_last_use = all(places[each] < places[node] for each in others)
    if not (pure and is_alone and is_last_use):
        raise UnsupportedModelError(f"This model changes a tensor in place with {node.target}.")
    node.target = pure


def _is_view(node: fx.Node) -> bool:
    """Dropout in evaluation, too, gives back its input."""
    is_operator = isinstance(node.target, torch._ops.OpOverload)
    return not is_operator or node.target.is_view or node.target in (aten.dropout.default, aten.type_as.default)  # type: ignore[union-attr]


def _as_slice(whole: Any, index: int) -> tuple[Any, ...]:
    source, given, axis = (*whole.args, whole.kwargs.get("dim", 0))[:3]
    shape = value_of(source).shape
    if not isinstance(length := shape[axis], int):
        raise UnsupportedModelError(f"This model calls {whole.target} in a way that may mix tokens outside attention.")
    size = -(-length // given) if whole.target is aten.chunk.default else given
    ends = [*itertools.accumulate(size if isinstance(size, list) else [size] * (index + 1), initial=0)]
    return source, axis % len(shape), ends[index], min(ends[index + 1], length)
