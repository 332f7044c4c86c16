"""Fuse the Rowwise after a product into its epilogue, and the one before it into its prologue."""

from torch import fx

from fusee.kernels.experts import Experts
from fusee.kernels.expression import leaf
from fusee.kernels.linear import Linear
from fusee.kernels.rowwise import Rowwise
from fusee.passes.graph import operation_of, operations, replace
from fusee.passes.merge_rowwise import as_matrices


def fuse_epilogues(graph: fx.Graph) -> int:
    count = 0
    for node, operation in operations(graph, Rowwise):
        expression = as_matrices(operation)
        for operand in expression.operands("matrix") if operation.is_pointwise else ():
            linear = operation_of(operand, Linear) or operation_of(operand, Experts)
            if linear and len(operand.users) == 1 and linear.epilogue.cache is None:
                composed = expression.substitute({leaf("matrix", operand): linear.epilogue.expression})
                replace(node, linear._replace(epilogue=linear.epilogue._replace(expression=composed)))
                count += 1
                break
    return count


def fuse_prologues(graph: fx.Graph) -> int:
    count = 0
    for node, linear in operations(graph, Linear):
        source = linear.prologue.source
        if linear.prologue.is_copy and len(source.users) == 1 and (earlier := operation_of(source, Rowwise)):
            replace(node, linear._replace(prologue=earlier))
            count += 1
    return count
