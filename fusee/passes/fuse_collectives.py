"""Fuse an all-reduce with the residual sum and the norm after it, and let collectives write to peers directly."""

from torch import fx

from fusee.kernels.collectives import AllGather, AllReduce
from fusee.kernels.expression import VALUE, Expression, leaf
from fusee.kernels.rowwise import Rowwise
from fusee.passes.graph import operation_of, operations, replace, stand_for, value_of


def fuse_all_reduce(graph: fx.Graph) -> int:
    count, places = 0, {node: index for index, node in enumerate(graph.nodes)}
    for node, reduction in operations(graph, AllReduce):
        later = next(iter(node.users))
        if len(node.users) == 1 and (residual := _added(later, node)):
            node, reduction = later, reduction._replace(residual=residual)
            replace(node, reduction)
            count += 1
        first = min(node.users, key=places.__getitem__)
        norm = operation_of(first, Rowwise)
        if norm and norm.is_plain_norm:
            # The launch has two results. It leaves the sum where its rank's part was, and later users find it there.
            stand_for(first, [node])
            node.replace_all_uses_with(reduction.source, lambda user, first=first: user is not first)  # type: ignore[misc]
            replace(first, reduction._replace(epsilon=norm.epsilon, expression=norm.expression))
            count += 1
    return count


def direct_collectives(graph: fx.Graph) -> int:
    """This needs every rank's GPU to reach the others' memory."""
    found = [*operations(graph, AllReduce), *operations(graph, AllGather)]
    for node, operation in found:
        replace(node, operation._replace(direct=True))  # type: ignore[attr-defined]
    return len(found)


def _added(node: fx.Node, reduced: fx.Node) -> fx.Node | None:
    """The other term, if the node is just a sum with `reduced`."""
    rowwise = operation_of(node, Rowwise)
    if not rowwise or not rowwise.is_pointwise or len(matrices := rowwise.expression.operands("matrix")) != 1:
        return None
    terms = VALUE, leaf("matrix", matrices[0])
    if rowwise.expression not in (Expression("add", terms), Expression("add", terms[::-1])):
        return None
    other: fx.Node = matrices[0] if rowwise.source is reduced else rowwise.source
    return other if value_of(node).dtype == value_of(reduced).dtype else None
