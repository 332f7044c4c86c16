"""Fuse the q, k and v products, rotary and the cache write into one product."""

from typing import Any

from torch import fx

from fusee.kernels.attention import Attention
from fusee.kernels.rotary import Rotary
from fusee.passes.graph import fused, insert, operation_of, operations, replace, stand_for, value_of
from fusee.passes.lower_attention import unsplit
from fusee.passes.patterns import aten, match
from fusee.passes.projections import merge_projections
from fusee.program.recipes import Concatenated, Paired, Recipe

AS_ROWS = (aten.reshape.default, (aten.transpose.int, "heads", 1, 2), "shape")


def fuse_qkv(graph: fx.Graph) -> int:
    return sum(_fuse(node, attention) for node, attention in operations(graph, Attention))


def _fuse(node: fx.Node, attention: Attention) -> bool:
    given: list[Any] = [attention.queries, attention.keys, attention.values]
    first, second = map(_rotary, given[:2])
    products, angles = given, None
    if first and second and first.angles == second.angles:
        products, angles = [unsplit(first.source), unsplit(second.source), given[2]], first.angles
    if None in products or len(set(products)) < 3:
        return False

    def arrange(parts: list[Recipe]) -> Recipe:
        # Rotary turns channels i and i + half together. Reordering q and k alike leaves their products unchanged.
        turned = [Paired(part, attention.cache.page.head_size) if angles else part for part in parts[:2]]
        return Concatenated((*turned, parts[2]))

    linear = merge_projections(products, arrange)
    if linear is None:
        return False
    linear = linear._replace(epilogue=linear.epilogue._replace(cache=attention.cache, angles=angles))
    queries = insert(node, fused, (linear,), value_of(node).shape, "queries")
    stand_for(queries, given)
    replace(node, Attention(queries, attention.cache, attention.scale))
    return True


def _rotary(rows: fx.Node) -> Rotary | None:
    found = match(AS_ROWS, rows)
    return operation_of(found["heads"], Rotary) if found else None
