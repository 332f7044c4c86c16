"""Merge products of one input into a single product."""

from collections.abc import Callable, Sequence

from torch import fx

from fusee.kernels.epilogue import Epilogue
from fusee.kernels.linear import Linear
from fusee.passes.graph import add_weight, operation_of, value_of
from fusee.program.recipes import Quantized, Recipe, Stored, whole


def merge_projections(nodes: Sequence[fx.Node], arrange: Callable[[list[Recipe]], Recipe]) -> Linear | None:
    """`arrange` orders the rows of the weights and of the biases. None unless all are bare, single-use products."""
    linears = [linear for node in nodes if len(node.users) == 1 and (linear := operation_of(node, Linear))]
    if len(linears) < len(nodes) or len({(each.prologue, each.epilogue.bias is None) for each in linears}) > 1:
        return None
    if any(each.epilogue != Epilogue(each.epilogue.bias) for each in linears):
        return None

    biases = [each.epilogue.bias for each in linears if each.epilogue.bias is not None]
    recipes = [whole(part.meta["recipe"]) for part in (*(each.weight for each in linears), *biases)]
    kinds = {each.scattered if isinstance(each, Quantized) else None for each in recipes[: len(linears)]}
    if len(kinds) > 1 or not all(isinstance(each, Stored | Quantized) for each in recipes):
        return None

    def merge(parts: list[fx.Node]) -> fx.Node:
        shape = sum(int(value_of(part).shape[0]) for part in parts), *value_of(parts[0]).shape[1:]
        return add_weight(parts[0], "merged", shape, arrange([part.meta["recipe"] for part in parts]))

    epilogue = Epilogue(merge(biases) if biases else None)
    return Linear(linears[0].prologue, merge([each.weight for each in linears]), epilogue)
