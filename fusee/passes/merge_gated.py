"""Merge two products that meet in one pointwise expression, such as an MLP's gate and up."""

from torch import fx

from fusee.kernels.expression import SECOND_VALUE, VALUE, leaf
from fusee.kernels.rowwise import Rowwise
from fusee.passes.graph import operations, replace, value_of
from fusee.passes.merge_rowwise import as_matrices
from fusee.passes.projections import merge_projections
from fusee.program.recipes import Concatenated, Paired


def merge_gated(graph: fx.Graph) -> int:
    return sum(operation.is_pointwise and _merge(node, operation) for node, operation in operations(graph, Rowwise))


def _merge(node: fx.Node, pointwise: Rowwise) -> bool:
    expression, span = as_matrices(pointwise), 2 * value_of(node).width
    pair = expression.operands("matrix")
    linear = len(pair) == 2 and merge_projections(pair, lambda parts: Paired(Concatenated(tuple(parts)), span))
    if not linear:
        return False
    expression = expression.substitute({leaf("matrix", pair[0]): VALUE, leaf("matrix", pair[1]): SECOND_VALUE})
    replace(node, linear._replace(epilogue=linear.epilogue._replace(expression=expression, paired=True)))
    return True
