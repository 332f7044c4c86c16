"""Raise norms, row gathers and pointwise arithmetic to Rowwise operations."""

import functools
import math
from collections.abc import Callable
from types import MappingProxyType
from typing import Any

import torch
from torch import fx

from fusee.kernels.expression import VALUE, Expression, leaf
from fusee.kernels.rowwise import Rowwise
from fusee.passes.graph import add_weight, calls, is_float, is_rows, is_weight, replace, value_of
from fusee.passes.patterns import CASTS, aten, match
from fusee.program.recipes import Repeated, Stored

MEAN_SQUARE = (aten.mean.dim, (aten.pow.Tensor_Scalar, "x", 2), [-1], True)
NORM = (aten.mul.Tensor, "x", (aten.rsqrt.default, (aten.add.Tensor, MEAN_SQUARE, "epsilon")))
NORM_BY_POWER = (aten.mul.Tensor, "x", (aten.pow.Tensor_Scalar, (aten.add.Tensor, MEAN_SQUARE, "epsilon"), -0.5))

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
POWERS = aten.pow.Tensor_Scalar, aten.square.default


def raise_norms(graph: fx.Graph) -> int:
    count = 0
    for node in calls(graph, aten.mul.Tensor):
        found = match(NORM, node) or match(NORM_BY_POWER, node)
        if found and _has_rows(node) and _has_rows(found["x"]) and isinstance(found["epsilon"], float):
            replace(node, Rowwise(found["x"], epsilon=found["epsilon"]))
            count += 1
    for node in calls(graph, aten.layer_norm.default):
        given: Any = *node.args, *(None, None, 1e-5)[len(node.args) - 2 :]
        source, axes, gain, bias, epsilon = given[:5]
        expression, factors = VALUE, {"mul": gain, "add": bias}
        if _has_rows(node) and len(axes) == 1 and not node.kwargs and all(map(is_weight, filter(None, (gain, bias)))):
            for kind, vector in factors.items():
                expression = Expression(kind, (expression, leaf("vector", vector))) if vector else expression
            replace(node, Rowwise(source, epsilon=epsilon, expression=expression, centers=True))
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
    for node in calls(graph, *POINTWISE, *POWERS, *CASTS):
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
    shape = value_of(node).shape
    source = next((each for each in node.args if is_float(each) and value_of(each).shape == shape), None)

    def operand(argument: Any) -> Expression | None:
        if is_float(argument) and value_of(argument).shape == shape:
            return VALUE if argument is source else leaf("matrix", argument)
        return _fixed(argument, int(shape[-1]))

    expression = _expression(node, operand) if source else None
    return Rowwise(source, expression=expression) if expression else None


def _expression(node: Any, operand: Callable[[Any], Expression | None]) -> Expression | None:
    if node.target in POWERS:
        base, power = operand(node.args[0]), (*node.args, 2)[1]
        is_small = base and power in (2, 3)
        return functools.reduce(lambda *both: Expression("mul", both), [base] * int(power)) if is_small else None
    kind = (
        "gelu_tanh" if node.kwargs == {"approximate": "tanh"} else None if node.kwargs else POINTWISE.get(node.target)
    )
    operands = tuple(map(operand, node.args)) if kind else ()
    return Expression(kind, operands) if kind and all(operands) else None


def _fixed(argument: Any, width: int) -> Expression | None:
    """Something that is the same for every row: a number, a weight, or arithmetic on those."""
    if isinstance(argument, int | float):
        return leaf("constant", float(argument)) if math.isfinite(argument) else None
    if not is_float(argument) or (shape := value_of(argument).shape) not in ((), (1,), (width,)):
        return None
    if argument.target in CASTS:
        inner = _fixed(argument.args[0], width)
        is_number = inner and inner.kind == "constant"  # a model may depend on its rounding
        return (
            _fixed(torch.tensor(inner.arguments[0]).to(value_of(argument).dtype).item(), width)
            if inner and is_number
            else inner
        )
    if not is_weight(argument):
        return _expression(argument, functools.partial(_fixed, width=width))
    if shape == (width,):
        return leaf("vector", argument)
    if isinstance(recipe := argument.meta["recipe"], Stored):
        return leaf("vector", add_weight(argument, "repeated", (width,), Repeated(recipe)))
    return _fixed(argument.meta.get("number"), width)
