"""Graphs, operations and instructions as readable Python."""

import dataclasses
from typing import Any

import torch
from torch import fx

from fusee.kernels.aten import Aten
from fusee.kernels.expression import FUNCTIONS, Expression
from fusee.kernels.instructions import Call, Instruction, Launch
from fusee.kernels.values import Value
from fusee.passes.graph import fused, is_weight


def show(item: Any) -> str:
    """A Python expression. Fields that have their default value are left out."""
    if isinstance(item, fx.Node | Value):
        return item.name
    if isinstance(item, Expression):
        return _expression(item)
    if isinstance(item, Aten):
        return _call(item.name, item.arguments, dict(item.keywords))
    if dataclasses.is_dataclass(item):
        usual = {each.name: each.default for each in dataclasses.fields(item)}
        return _call(type(item).__name__, (), {name: each for name, each in vars(item).items() if each != usual[name]})
    if hasattr(item, "_fields"):
        defaults = item._field_defaults
        fields = {name: each for name, each in item._asdict().items() if name not in defaults or each != defaults[name]}
        return _call(type(item).__name__, (), fields)
    if isinstance(item, tuple | list):
        return f"[{', '.join(map(show, item))}]"
    return repr(str(item) if isinstance(item, torch.device) else item)


def show_type(value: Value) -> str:
    return f"{str(value.dtype).removeprefix('torch.')}[{', '.join(map(str, value.shape)) or '()'}]"


def show_graph(graph: fx.Graph) -> str:
    parameters, lines = [], []
    for node in graph.nodes:
        typed = f"{node.name}: {show_type(node.meta['value'])}" if "value" in node.meta else node.name
        if node.op == "placeholder" and node.users:
            parameters.append(f"    {typed}{' = ' + show(node.meta['recipe']) if is_weight(node) else ' = ...'},\n")
        elif node.op == "output":
            lines.append(f"    return {show(node.args[0])}\n")
        elif node.op != "placeholder":
            call = show(node.args[0]) if node.target is fused else _call(str(node.target), node.args, node.kwargs)
            lines.append(f"    {typed} = {call}\n")
    return f"from __future__ import annotations\n\n\ndef step(\n{''.join(parameters)}):\n{''.join(lines)}"


def instruction_name(instruction: Instruction) -> str:
    if isinstance(instruction, Launch):
        return instruction.kernel.function.partition(":")[2]
    return operation_name(instruction.operation) if isinstance(instruction, Call) else "cublas_product"


def operation_name(operation: object) -> str:
    return operation.name if isinstance(operation, Aten) else type(operation).__name__


def _call(function: str, arguments: Any, keywords: Any) -> str:
    parts = [*map(show, arguments), *(f"{name}={show(each)}" for name, each in keywords.items())]
    return f"{function}({', '.join(parts)})"


def _expression(expression: Expression) -> str:
    kind, arguments = expression
    if kind in FUNCTIONS:
        return _call(kind, arguments, {})
    return f"{kind}[{arguments[0]}]" if isinstance(arguments[0], int) else show(arguments[0])
