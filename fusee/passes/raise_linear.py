"""Raise products with a weight to Linear operations, as yet with no prologue or epilogue."""

from torch import fx

from fusee.kernels.epilogue import Epilogue
from fusee.kernels.linear import Linear
from fusee.kernels.rowwise import Rowwise
from fusee.passes.graph import calls, is_rows, is_weight, replace, value_of
from fusee.passes.patterns import aten


def raise_linear(graph: fx.Graph) -> int:
    count = 0
    for node in calls(graph, aten.linear.default):
        source, weight, bias = (*node.args, None)[:3]
        if not (is_rows(node) and is_rows(source) and is_weight(weight) and len(value_of(weight).shape) == 2):
            continue
        if not node.kwargs and (bias is None or (is_weight(bias) and value_of(bias).shape == (value_of(node).width,))):
            replace(node, Linear(Rowwise(source), weight, Epilogue(bias)))
            count += 1
    return count
