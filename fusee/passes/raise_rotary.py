"""Raise `x * cos + rotate_half(x) * sin`, with angles looked up by position, to a Rotary operation."""

from typing import Any

from torch import fx

from fusee.kernels.rotary import Angles, Rotary
from fusee.kernels.step_inputs import POSITIONS
from fusee.passes.graph import calls, is_weight, operation_of, replace, value_of
from fusee.passes.patterns import END, aten, match


def _for_each_head(start: Any, end: Any) -> tuple[Any, ...]:
    half = (aten.slice.Tensor, (aten.embedding.default, "table", "positions"), 2, start, end)
    return aten.unsqueeze.default, (aten.cat.default, [half, half], -1), 1


FIRST, SECOND = (aten.slice.Tensor, "x", 3, 0, "half"), (aten.slice.Tensor, "x", 3, "half", END)
ROTARY = (
    aten.add.Tensor,
    (aten.mul.Tensor, "x", _for_each_head(0, "half")),
    (aten.mul.Tensor, (aten.cat.default, [(aten.neg.default, SECOND), FIRST], -1), _for_each_head("half", END)),
)
PARTIAL = (aten.cat.default, ["turned", (aten.slice.Tensor, "x", 3, "width", END)], -1)


def raise_rotary(graph: fx.Graph) -> int:
    count = 0
    for node in calls(graph, aten.add.Tensor):
        found = match(ROTARY, node)
        if not found or not is_weight(found["table"]) or value_of(found["positions"]) != POSITIONS:
            continue
        if value_of(found["x"]).width == value_of(found["table"]).width == 2 * found["half"]:
            replace(node, Rotary(found["x"], Angles(found["table"], found["positions"])))
            count += 1
    for node in calls(graph, aten.cat.default):
        found = match(PARTIAL, node)
        rotary = operation_of(found["turned"], Rotary) if found else None
        if found and rotary and _start_of(rotary.source) == (found["x"], found["width"]):
            replace(node, rotary._replace(source=found["x"]))
    return count


def _start_of(node: Any) -> tuple[Any, int]:
    """The heads whose first channels these are, and how many."""
    found = match((aten.slice.Tensor, "x", 3, 0, "end"), node)
    return found["x"] if found else node, value_of(node).width
