"""Refuse a graph that could be wrong on packed rows.

The token axis holds rows of many requests, and only part of each, so nothing but attention may look along it.
An ATen call is accepted only if a rule here shows that it works row by row.
"""

import math
from types import MappingProxyType
from typing import Any

import torch
from torch import fx

from fusee.errors import UnsupportedModelError
from fusee.kernels.step_inputs import SAMPLE_ROWS
from fusee.kernels.values import SAMPLES, TOKENS
from fusee.passes.graph import fused, is_rows, is_weight, value_of

# These move or copy the token axis as a whole.
REARRANGING = frozenset(
    {"to", "_to_copy", "type_as", "clone", "contiguous", "transpose", "permute", "unsqueeze", "expand", "stack"}
    | {"zeros_like", "ones_like", "full_like"}
)
RESHAPING = frozenset({"view", "reshape", "flatten", "unflatten"})
# These work along the axes in their `dim` argument.
ALONG_AXES = frozenset(
    {"slice", "select", "cat", "concat", "gather", "scatter", "repeat_interleave", "topk", "sort", "cumsum", "squeeze"}
    | {"mean", "sum", "amax", "max", "argmax", "var", "linalg_vector_norm", "softmax", "log_softmax"}
)
# These work along the last axes of one argument: (its place, the number of axes or the argument that lists them).
ALONG_LAST_AXES: MappingProxyType[str, tuple[int, int | str]] = MappingProxyType(
    {
        "linear": (0, 1),
        "matmul": (0, 1),
        "addmm": (1, 1),
        "embedding": (1, 0),
        "layer_norm": (0, "normalized_shape"),
        "rms_norm": (0, "normalized_shape"),
    }
)


def verify(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.op == "placeholder" and node.users and "recipe" in node.meta and not is_weight(node):
            raise UnsupportedModelError(f"This model reads a buffer that is not in its checkpoint. It is {node.name}.")
        if node.op in ("placeholder", "output") or node.meta.get("size") in (TOKENS, SAMPLES):
            continue
        if "value" not in node.meta or not (node.target is fused or isinstance(node.target, torch._ops.OpOverload)):
            raise UnsupportedModelError(f"This model calls {node.target}, which fusee cannot compile.")
        if len(_open_axes(node)) > 1 or not (node.target is fused or _is_row_by_row(node)):
            raise UnsupportedModelError(
                f"This model calls {node.target} in a way that may mix tokens outside attention. "
                "fusee packs many requests along the token axis, so it cannot run that correctly."
            )


def _open_axes(node: fx.Node) -> list[int]:
    """The axes whose size is not fixed, counted from the end (-1 is the last)."""
    shape = value_of(node).shape
    return [axis - len(shape) for axis, size in enumerate(shape) if isinstance(size, str)]


def _is_row_by_row(node: Any) -> bool:
    operator = node.target
    name = operator._schema.name.removeprefix("aten::")
    sizes = [each for each in node.all_input_nodes if "value" not in each.meta]
    packed = [*filter(_open_axes, _tensors(node))]
    if torch.Tag.nondeterministic_seeded in operator.tags or (sizes and name not in (*RESHAPING, "expand")):
        return False
    if not packed:  # a function of the weights alone, perhaps repeated for every token
        return not _open_axes(node) or name == "expand"
    if name == "index":  # the one way from a step's rows to those that are sampled
        return is_rows(node.args[0]) and [each and value_of(each) for each in node.args[1]] == [None, SAMPLE_ROWS]
    open_sizes = {size for each in (node, *packed) for size in value_of(each).shape if isinstance(size, str)}
    if not _open_axes(node) or open_sizes not in ({TOKENS}, {SAMPLES}):
        return False
    arguments = {each.name: each.default_value for each in operator._schema.arguments}
    arguments |= dict(zip(arguments, node.args, strict=False)) | node.kwargs
    if name in RESHAPING:
        return _leading_elements(node) == _leading_elements(packed[0])
    if name in ALONG_AXES:
        given, rank = arguments.get("dim"), len(value_of(packed[0]).shape)
        axes = given if isinstance(given, list | tuple) and given else [given]
        aligned = all(_open_axes(each) == _open_axes(packed[0]) for each in packed) and packed == _tensors(node)
        return aligned and all(
            isinstance(axis, int) and axis % rank - rank not in _open_axes(packed[0]) for axis in axes
        )
    if name in ALONG_LAST_AXES:
        place, count = ALONG_LAST_AXES[name]
        count = len(arguments[count]) if isinstance(count, str) else count
        return packed == [node.args[place]] and _open_axes(packed[0])[0] < -count
    return name in REARRANGING or torch.Tag.pointwise in operator.tags


def _tensors(node: fx.Node) -> list[fx.Node]:
    return [each for each in node.all_input_nodes if "value" in each.meta]


def _leading_elements(node: fx.Node) -> int:
    return math.prod(map(int, value_of(node).shape[: _open_axes(node)[0]]))
