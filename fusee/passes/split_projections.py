"""Part a product whose result is only sliced, so that later passes see the projections that it holds."""

from typing import Any

from torch import fx

from fusee.kernels.epilogue import Epilogue
from fusee.kernels.linear import Linear
from fusee.passes.graph import add_weight, operations, replace, value_of
from fusee.passes.patterns import aten
from fusee.program.recipes import Quantized, Stored, some_rows


def split_projections(graph: fx.Graph) -> int:
    count = 0
    for node, linear in operations(graph, Linear):
        spans, bias = {user: _span(user, value_of(node).width) for user in node.users}, linear.epilogue.bias
        recipes = [each.meta["recipe"] for each in (linear.weight, bias) if each]
        if all(spans.values()) and all(isinstance(each, Stored | Quantized) for each in recipes):
            for user, rows in spans.items():
                replace(user, Linear(linear.prologue, _part(linear.weight, rows), Epilogue(bias and _part(bias, rows))))
            count += 1
    return count


def _span(user: Any, width: int) -> Any:
    """The columns that it takes, or None."""
    is_slice = user.target is aten.slice.Tensor and len(user.args) == 4 and user.args[1] in (2, -1)
    return range(width)[slice(*user.args[2:])] if is_slice else None


def _part(weight: fx.Node, rows: range) -> fx.Node:
    recipe = some_rows(weight.meta["recipe"], rows.start, len(rows))
    return add_weight(weight, "part", (len(rows), *value_of(weight).shape[1:]), recipe)
