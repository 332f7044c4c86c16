"""Reading and editing the graph. A fused operation is a call of `fused` with the operation as its one argument."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from fusee.kernels.values import Value
from fusee.program.recipes import Recipe

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def fused(operation: Any) -> Any:
    """A marker in the graph. Graphs are lowered, never run."""
    raise TypeError("A fused operation runs only as part of a program.")


def value_of(node: Any) -> Value:
    value: Value = node.meta["value"]
    return value


def is_float(node: Any) -> bool:
    return isinstance(node, fx.Node) and "value" in node.meta and value_of(node).dtype in FLOATS


def is_weight(node: Any) -> bool:
    return isinstance(node, fx.Node) and node.meta.get("recipe") is not None


def is_rows(node: Any) -> bool:
    """Whether the node is a float [1, open size, width], the form that products work on."""
    shape = value_of(node).shape if is_float(node) else ()
    return [type(size) for size in shape] == [int, str, int] and shape[0] == 1


def mutates(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def operation_of[Kind](node: Any, kind: type[Kind]) -> Kind | None:
    operation = node.args[0] if isinstance(node, fx.Node) and node.target is fused else None
    return operation if isinstance(operation, kind) else None


def calls(graph: fx.Graph, *targets: Any) -> Iterator[Any]:
    """The live calls of these targets, in order. The caller may edit the graph meanwhile."""
    return (node for node in list(graph.nodes) if node.users and node.target in targets)


def operations[Kind](graph: fx.Graph, kind: type[Kind]) -> Iterator[tuple[fx.Node, Kind]]:
    return ((node, node.args[0]) for node in calls(graph, fused) if isinstance(node.args[0], kind))


def replace(node: fx.Node, operation: Any) -> None:
    """Make the node compute its value by `operation`."""
    earlier = node.all_input_nodes
    node.target, node.kwargs, node.args = fused, {}, (operation,)
    _drop_unused(earlier)


def redirect(node: fx.Node, successor: fx.Node) -> None:
    """Give the node's users another node with the same content."""
    node.replace_all_uses_with(successor)
    stand_for(successor, [node])
    _drop_unused([node])


def stand_for(node: fx.Node, others: Sequence[fx.Node]) -> None:
    """Note that the node now gives what those traced operations gave. A dump shows this."""
    node.meta["stands_for"] = frozenset().union(*(each.meta.get("stands_for", ()) for each in (node, *others)))


def insert(
    before: fx.Node,
    target: Any,
    arguments: tuple[Any, ...],
    shape: Sequence[int | str],
    name: str,
    dtype: torch.dtype | None = None,
) -> fx.Node:
    """A new call ahead of a node, by default with that node's dtype."""
    with before.graph.inserting_before(before):
        node = before.graph.create_node("call_function", target, arguments, name=name)
    node.meta["value"] = Value(node.name, tuple(shape), dtype or value_of(before).dtype)
    return node


def add_weight(
    origin: fx.Node, role: str, shape: Sequence[int | str], recipe: Recipe, dtype: torch.dtype | None = None
) -> fx.Node:
    """A new weight that is named after another, and by default has its dtype."""
    with origin.graph.inserting_after(origin):
        node = origin.graph.placeholder(f"{origin.name}_{role}")
    node.meta = {"value": Value(node.name, tuple(shape), dtype or value_of(origin).dtype), "recipe": recipe}
    return node


def _drop_unused(nodes: list[fx.Node]) -> None:
    """Erase what has lost its last user at once, because passes decide by the number of users."""
    while nodes:
        node = nodes.pop()
        if not node.users and node.op == "call_function" and not node._erased:
            nodes += node.all_input_nodes
            node.graph.erase_node(node)
