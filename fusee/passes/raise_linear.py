"""Raise products with a weight to Linear operations, as yet with no prologue or epilogue."""

from torch import fx

from fusee.kernels.epilogue import Epilogue
from fusee.kernels.linear import Linear
from fusee.kernels.rowwise import Rowwise
from fusee.passes.graph import calls, insert, is_rows, is_weight, replace, stand_for, value_of
from fusee.passes.patterns import aten


def lift_products(graph: fx.Graph) -> int:
    """Give a product on [tokens, width] the form [1, tokens, width]. The next `clean` drops the views that cancel."""
    nodes = [each for each in calls(graph, aten.linear.default) if [*map(type, value_of(each).shape)] == [str, int]]
    for node in nodes:
        source, (rows, width) = value_of(node.args[0]), value_of(node).shape
        lifted = insert(node, aten.reshape.default, (node.args[0], [1, -1, source.width]), (1, *source.shape), "rows")
        product = insert(node, aten.linear.default, (lifted, *node.args[1:]), (1, rows, width), node.name)
        product.kwargs = node.kwargs
        stand_for(product, [node])
        node.target, node.args, node.kwargs = aten.view.default, (product, [-1, width]), {}
    return len(nodes)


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
