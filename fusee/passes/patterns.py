"""Match a tree of ATen calls.

In a pattern, a tuple is a call (target, *arguments), a list is a list, a string captures whatever is there
(the same thing each time it appears), and anything else must be equal. Casts between float types are looked
through, since fused operations compute in fp32.
"""

from typing import Any

import torch
from torch import fx

from fusee.passes.graph import is_float

aten = torch.ops.aten
type Captures = dict[str, Any]

CASTS = (aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten.type_as.default, aten._to_copy.default)
RESHAPES = (aten.view.default, aten.reshape.default)
COMMUTATIVE = (aten.add.Tensor, aten.mul.Tensor)
END = 2**63 - 1  # of a slice


def match(pattern: Any, node: Any) -> Captures | None:
    return _match(pattern, node, {})


def before_casts(node: Any) -> Any:
    while is_float(node) and node.target in CASTS and is_float(node.args[0]):
        node = node.args[0]
    return node


def _match(pattern: Any, found: Any, captures: Captures) -> Captures | None:
    found = before_casts(found)
    if isinstance(pattern, str):
        return {**captures, pattern: found} if captures.get(pattern, found) == found else None
    if isinstance(pattern, list):
        return _match_each(pattern, found, captures) if isinstance(found, list | tuple) else None
    if not isinstance(pattern, tuple):
        return captures if pattern == found else None
    if not isinstance(found, fx.Node) or found.target is not pattern[0] or found.kwargs:
        return None
    result = _match_each(pattern[1:], found.args, captures)
    if result is None and found.target in COMMUTATIVE:
        return _match_each(pattern[1:], found.args[::-1], captures)
    return result


def _match_each(patterns: Any, items: Any, captures: Captures) -> Captures | None:
    result = captures if len(patterns) == len(items) else None
    for pattern, item in zip(patterns, items, strict=False):
        result = None if result is None else _match(pattern, item, result)
    return result
