"""Merge a Rowwise into the one operation that uses it, where the two still make one Rowwise."""

from torch import fx

from fusee.kernels.expression import VALUE, Expression, leaf
from fusee.kernels.rowwise import Rowwise
from fusee.passes.graph import operation_of, operations, replace


def merge_rowwise(graph: fx.Graph) -> int:
    count = 0
    for node, operation in operations(graph, Rowwise):
        while merged := _merged(operation):
            replace(node, operation := merged)
            count += 1
    return count


def as_matrices(pointwise: Rowwise) -> Expression:
    """A pointwise operation's expression with its source as one more matrix, so that any can become the value."""
    return pointwise.expression.substitute({VALUE: leaf("matrix", pointwise.source)})


def _merged(later: Rowwise) -> Rowwise | None:
    if later.is_pointwise:
        expression = as_matrices(later)
        for operand in expression.operands("matrix"):
            if len(operand.users) == 1 and (earlier := operation_of(operand, Rowwise)):
                return earlier._replace(expression=expression.substitute({leaf("matrix", operand): earlier.expression}))
    elif later._replace(picks=None).is_copy and len(later.source.users) == 1:  # pick first, and compute fewer rows
        earlier = operation_of(later.source, Rowwise)
        if earlier and earlier.picks is None and not earlier.expression.operands("matrix"):
            return earlier._replace(picks=later.picks)
    return None
