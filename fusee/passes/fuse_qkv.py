"""Fuse the q, k and v products, rotary and the cache write into one product, or one product and one more launch."""

from typing import Any, NamedTuple

from torch import fx

from fusee.kernels.attention import Attention
from fusee.kernels.rotary import Angles, Rotary
from fusee.kernels.rowwise import Rowwise
from fusee.kernels.split_heads import HeadNorm, SplitHeads
from fusee.kernels.values import TOKENS
from fusee.passes.graph import fused, insert, operation_of, operations, replace, stand_for, value_of
from fusee.passes.patterns import RESHAPES, aten
from fusee.passes.projections import merge_projections
from fusee.program.recipes import Concatenated, Paired, Recipe


class Path(NamedTuple):
    """What lies between a product and attention."""

    product: fx.Node
    norm: HeadNorm | None
    angles: Angles | None


def fuse_qkv(graph: fx.Graph) -> int:
    return sum(_fuse(node, attention) for node, attention in operations(graph, Attention) if attention.keys)


def _fuse(node: fx.Node, attention: Attention) -> bool:
    given: list[Any] = [attention.queries, attention.keys, attention.values]
    size, shape = attention.cache.page.head_size, value_of(node).shape
    first, second, third = paths = [_path(each, size) for each in given]
    products, angles = [each.product for each in paths], first.angles
    if len(set(products)) < 3 or second.angles != angles or third.norm or third.angles:
        return False
    in_epilogue = not (first.norm or second.norm) and (not angles or value_of(angles.table).width == size)

    def arrange(parts: list[Recipe]) -> Recipe:
        # Rotary turns channels i and i + half together. Reordering q and k alike leaves their products unchanged.
        return Concatenated((*(Paired(part, size) if angles and in_epilogue else part for part in parts[:2]), parts[2]))

    linear = merge_projections(products, arrange)
    if linear is None:
        return False
    operation: Any = linear._replace(epilogue=linear.epilogue._replace(cache=attention.cache, angles=angles))
    if not in_epilogue:
        whole = insert(node, fused, (linear,), (*shape[:2], value_of(linear.weight).shape[0]), "projected")
        stand_for(whole, products)
        operation = SplitHeads(whole, attention.cache, (first.norm, second.norm), angles)
    queries = insert(node, fused, (operation,), shape, "queries")
    stand_for(queries, given)
    replace(node, attention._replace(queries=queries, keys=None, values=None))
    return True


def _path(node: Any, size: int) -> Path:
    """Walk back over rotary and then a norm, and over whatever only lays the same heads out in another way."""
    norm = angles = None
    while len(node.users) == 1:
        rotary, rowwise = operation_of(node, Rotary), operation_of(node, Rowwise)
        if _keeps_heads(node, size):
            node = node.args[0]
        elif rotary and not (norm or angles):
            node, angles = rotary.source, rotary.angles
        elif rowwise and rowwise.is_copy:
            node = rowwise.source
        elif rowwise and rowwise.is_plain_norm and not norm:
            node, norm = rowwise.source, HeadNorm(value_of(node).width, rowwise.epsilon or 0.0, rowwise.expression)
        else:
            break
    return Path(node, norm, angles)


def _keeps_heads(node: Any, size: int) -> bool:
    if node.target is aten.transpose.int:
        return node.args[1:] == (1, 2) and value_of(node).shape[3:] == (size,)
    shapes = [value_of(each).shape for each in (node, node.args[0])] if node.target in RESHAPES else [()]
    return all(shape[:2] == (1, TOKENS) and shape[3:] in ((), (size,)) and len(shape) > 2 for shape in shapes)
