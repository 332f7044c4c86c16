"""Raise norms, row gathers and pointwise arithmetic to Rowwise operations."""

import math
from types import MappingProxyType
from typing import Any

from torch import fx

from fusee.kernels.expression import VALUE, Expression, leaf
from fusee.kernels.rowwise import Rowwise
from fusee.passes.graph import calls, is_float, is_rows, is_weight, replace, value_of
from fusee.passes.patterns import CASTS, aten, match

MEAN_SQUARE = (aten.mean.dim, (aten.pow.Tensor_Scalar, "x", 2), [-1], True)
NORM = (aten.mul.Tensor, "x", (aten.rsqrt.default, (aten.add.Tensor, MEAN_SQUARE, "epsilon")))

POINTWISE = MappingProxyType(
    {
        aten.add.Tensor: "add",
        aten.sub.Tensor: "sub",
        aten.mul.Tensor: "mul",
        aten.div.Tensor: "div",
        aten.neg.default: "neg",
        aten.exp.default: "exp",
        aten.rsqrt.default: "rsqrt",
        aten.sigmoid.default: "sigmoid",
        aten.tanh.default: "tanh",
        aten.relu.default: "relu",
        aten.silu.default: "silu",
        aten.gelu.default: "gelu",
    }
)


def raise_norms(graph: fx.Graph) -> int:
    count = 0
    for node in calls(graph, aten.mul.Tensor):
        found = match(NORM, node)
        if found and _has_rows(node) and _has_rows(found["x"]) and isinstance(found["epsilon"], float):
            replace(node, Rowwise(found["x"], epsilon=found["epsilon"]))
            count += 1
    return count


def raise_gathers(graph: fx.Graph) -> int:
    """Embeddings, and the choice of the rows to sample from."""
    count = 0
    for node in calls(graph, aten.embedding.default, aten.index.Tensor):
        if node.target is aten.embedding.default:
            source, picks = node.args[:2]
        elif (found := match([None, "picks"], node.args[1])) and found["picks"].op == "placeholder":
            source, picks = node.args[0], found["picks"]
        else:
            continue
        if is_rows(node) and (is_rows(source) or node.target is aten.embedding.default):
            replace(node, Rowwise(source, picks))
            count += 1
    return count


def raise_pointwise(graph: fx.Graph) -> int:
    count = 0
    for node in calls(graph, *POINTWISE, *CASTS):
        if _has_rows(node) and (operation := _pointwise(node)):
            replace(node, operation)
            count += 1
    return count


def _has_rows(node: fx.Node) -> bool:
    shape = value_of(node).shape if is_float(node) else ()
    return any(isinstance(size, str) for size in shape) and isinstance(shape[-1], int)


def _pointwise(node: Any) -> Rowwise | None:
    if node.target in CASTS:
        return Rowwise(node.args[0]) if _has_rows(node.args[0]) else None
    kind, shape = POINTWISE[node.target], value_of(node).shape
    if node.kwargs == {"approximate": "tanh"}:
        kind = "gelu_tanh"
    elif node.kwargs:
        return None
    source = next((each for each in node.args if is_float(each) and value_of(each).shape == shape), None)
    leaves = []
    for argument in node.args:
        if isinstance(argument, int | float) and math.isfinite(argument):
            leaves.append(leaf("constant", float(argument)))
        elif is_float(argument) and value_of(argument).shape == shape:
            leaves.append(VALUE if argument is source else leaf("matrix", argument))
        elif is_float(argument) and is_weight(argument) and value_of(argument).shape == shape[-1:]:
            leaves.append(leaf("vector", argument))
        else:
            return None
    return Rowwise(source, expression=Expression(kind, tuple(leaves))) if source else None
