"""Turn each traced mixture of experts into one operation, and raise the usual way of choosing among them."""

import dataclasses
from typing import Any

import torch
from torch import fx

from fusee.errors import UnsupportedModelError
from fusee.kernels.experts import Experts
from fusee.kernels.expression import SECOND_VALUE, VALUE, Expression
from fusee.kernels.routing import Route
from fusee.kernels.traced import TRACED_EXPERTS
from fusee.passes.graph import add_weight, calls, is_rows, is_weight, operations, replace, value_of
from fusee.passes.patterns import RESHAPES, aten, before_casts, match
from fusee.program.recipes import Concatenated, Paired, Stored, some_rows

NORMALIZED = (aten.div.Tensor, "top", (aten.sum.dim_IntList, "top", [-1], True))


def lower_experts(graph: fx.Graph) -> int:
    nodes = list(calls(graph, TRACED_EXPERTS))
    for node in nodes:
        source, routes, first, second, activation = node.args
        if not (is_rows(source) and is_weight(first) and is_weight(second)):
            raise UnsupportedModelError("This model's experts take something other than its tokens and their weights.")
        count, width, inner = map(int, value_of(second).shape)
        gated = Paired(_blocks(first, 2 * count, inner), 2 * inner)
        first = add_weight(first, "paired", (count * 2 * inner, width), gated)
        second = add_weight(second, "rows", (count * width, inner), _blocks(second, count, width))
        expression = Expression("mul", (Expression(activation, (VALUE,)), SECOND_VALUE))
        replace(node, Experts(source, routes, first, second, expression))
    return len(nodes)


def raise_routing(graph: fx.Graph) -> int:
    """A softmax, its top few, and perhaps their division by their sum."""
    count = 0
    for _, experts in operations(graph, Experts):
        found = match((aten.unsqueeze.default, (aten.cat.default, ["experts", "weights"], -1), 0), experts.routes)
        if not found:
            continue
        normalized, chosen = match(NORMALIZED, found["weights"]), found["experts"].args[0]
        top = normalized["top"] if normalized else found["weights"]
        if [(each.target, each.meta.get("result")) for each in (top, chosen)] != [
            (aten.topk.default, 0),
            (aten.topk.default, 1),
        ]:
            continue
        if top.args == chosen.args and top.args[2:] in ((), (-1,)) and (logits := _before_softmax(top.args[0])):
            replace(experts.routes, Route(logits, top.args[1], bool(normalized)))
            if len(logits.users) == 1 and logits.target is aten.linear.default:  # rounding would reorder close experts
                logits.meta["value"] = dataclasses.replace(value_of(logits), dtype=torch.float32)
            count += 1
    return count


def _blocks(weight: fx.Node, count: int, rows: int) -> Concatenated:
    """With one part for each matrix, whether the checkpoint holds them apart or stacked."""
    recipe = weight.meta["recipe"]
    if isinstance(recipe, Stored):
        return Concatenated(tuple(some_rows(recipe, index * rows, rows) for index in range(count)))
    if not isinstance(recipe, Concatenated) or len(recipe.parts) != count:
        raise UnsupportedModelError("This checkpoint holds its experts in a way that fusee does not know.")
    return recipe


def _before_softmax(node: Any) -> Any:
    if (node := before_casts(node)).target is not aten.softmax.int or node.args[1] not in (1, -1):
        return None
    logits = before_casts(node.args[0])
    return logits.args[0] if logits.target in RESHAPES and is_rows(logits.args[0]) else None
