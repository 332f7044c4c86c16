"""Merge products of one input into a single product."""

from collections.abc import Callable, Sequence

from torch import fx

from fusee.kernels.epilogue import Epilogue
from fusee.kernels.linear import Linear
from fusee.passes.graph import merge_weights, operation_of
from fusee.program.recipes import Recipe, Stored


def merge_projections(nodes: Sequence[fx.Node], arrange: Callable[[list[Recipe]], Recipe]) -> Linear | None:
    """`arrange` orders the rows of the weights and of the biases. None unless all are bare, single-use products."""
    linears = [linear for node in nodes if len(node.users) == 1 and (linear := operation_of(node, Linear))]
    if len(linears) < len(nodes) or len({(each.prologue, each.epilogue.bias is None) for each in linears}) > 1:
        return None
    if any(each.epilogue != Epilogue(each.epilogue.bias) for each in linears):
        return None

    biases = [each.epilogue.bias for each in linears if each.epilogue.bias is not None]
    recipes = [part.meta["recipe"] for part in (*biases, *(each.weight for each in linears))]
    if len({each for each in recipes if isinstance(each, Stored)}) < len(recipes):  # a stored row goes to one place
        return None

    def merge(parts: list[fx.Node]) -> fx.Node:
        return merge_weights(parts, arrange([part.meta["recipe"] for part in parts]))

    epilogue = Epilogue(merge(biases) if biases else None)
    return Linear(linears[0].prologue, merge([each.weight for each in linears]), epilogue)
