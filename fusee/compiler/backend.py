"""`torch.compile(module, backend="fusee")`: fuse norms and pointwise work into products; Inductor does the rest.

Weights stay the module's own and may change between calls, so the passes that merge weights do not apply.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode, tracing
from torch._inductor.compile_fx import compile_fx
from torch.fx.experimental.proxy_tensor import make_fx

from fusee.compiler.backend_product import fused_product
from fusee.compiler.lower import lower_operation
from fusee.kernels.linear import Linear
from fusee.kernels.rowwise import Rowwise
from fusee.kernels.values import Step, Value
from fusee.passes.fuse_products import fuse_epilogues, fuse_prologues
from fusee.passes.graph import fused, mutates, value_of
from fusee.passes.merge_rowwise import merge_rowwise
from fusee.passes.patterns import aten
from fusee.passes.raise_linear import raise_linear
from fusee.passes.raise_rowwise import raise_norms, raise_pointwise
from fusee.program.recipes import Stored

PASSES = (raise_norms, raise_pointwise, raise_linear, merge_rowwise, fuse_epilogues, fuse_prologues)


def backend(module: fx.GraphModule, example_inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """A graph that needs gradients, changes a tensor in place or switches modes goes to Inductor whole."""
    examples = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    tensors = [each for each in example_inputs if isinstance(each, torch.Tensor)]
    trains = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    if not trains and not any(torch.is_autocast_enabled(each.device.type) for each in tensors):
        with tracing(None), detect_fake_mode(examples) or contextlib.nullcontext():  # the examples' own fake mode
            traced = make_fx(module, pre_dispatch=True)(*examples)
        if all(map(_is_pure, traced.graph.nodes)):
            module = _rewritten(traced, example_inputs)
    compiled: Any = compile_fx(module, example_inputs, config_patches=options.get("options"))
    return compiled  # type: ignore[no-any-return]


def _is_pure(node: fx.Node) -> bool:
    """Passes drop and reorder calls, so none may have an effect, drawing random numbers included."""
    if node.target is aten.dropout.default:
        return not node.args[2]
    if isinstance(node.target, torch._ops.OpOverload):
        checks = "assert" in node.name and node.target is not aten._assert_tensor_metadata.default
        draws = torch.Tag.nondeterministic_seeded in node.target.tags and not _attends_plainly(node)
        return not (mutates(node) or checks or draws)
    return node.op != "call_function" or getattr(node.target, "__module__", "") == "_operator"


def _attends_plainly(node: fx.Node) -> bool:
    return node.target is aten.scaled_dot_product_attention.default and not any(node.args[4:5])


def _rewritten(traced: fx.GraphModule, example_inputs: Sequence[Any]) -> fx.GraphModule:
    graph = traced.graph
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    _label(graph, example_inputs)
    originals = {node: (node.target, node.args, node.kwargs) for node in graph.nodes}
    for rewrite in PASSES:
        rewrite(graph)
    for node in graph.find_nodes(op="call_function", target=fused):
        operation, operands = lower_operation(node, torch.device("cpu")), node.all_input_nodes
        if isinstance(operation, Rowwise) and operation.is_copy and originals[node][1][0] in operands:
            node.target, node.args, node.kwargs = originals[node]  # a lone cast keeps its rule on when it copies
        else:
            node.target, node.args = _runner(operation, [*map(value_of, operands)], value_of(node)), tuple(operands)
    for node in graph.nodes:
        node.meta = {}
        if node.target is aten.view.default:  # a fused result may be laid out otherwise than the one it replaces
            node.target = aten.reshape.default
    traced.recompile()
    return traced


def _label(graph: fx.Graph, example_inputs: Sequence[Any]) -> None:
    """Rows of any rank become one open size, whose name keeps different shapes apart."""
    inputs = dict(zip(graph.find_nodes(op="placeholder"), example_inputs, strict=True))
    tensors = {node: each for node in graph.nodes if isinstance(each := node.meta.get("val"), torch.Tensor)}
    if len({(each.device, each.layout) for each in tensors.values()}) > 1:
        return  # passes do not know devices, and they leave unlabelled nodes alone
    for node, tensor in tensors.items():
        if isinstance(inputs.get(node), torch.nn.Parameter) and _is_fixed(tensor.shape) and tensor.ndim in (1, 2):
            node.meta |= {
                "value": Value(node.name, tuple(map(int, tensor.shape)), tensor.dtype),
                "recipe": Stored(node.name),
            }
        elif tensor.ndim and _is_fixed(tensor.shape[-1:]):
            node.meta["value"] = Value(
                node.name, (1, str(tuple(tensor.shape[:-1])), int(tensor.shape[-1])), tensor.dtype
            )


def _is_fixed(shape: Sequence[Any]) -> bool:
    """A symbolic size that tracing has pinned down prints as its number."""
    return all(str(size).isdigit() and int(size) > 0 for size in shape)


def _runner(operation: Any, operands: list[Value], output: Value) -> Callable[..., torch.Tensor]:
    """Inductor traces through this. It meets a product as one opaque call, and the rest as plain arithmetic."""

    def run(*tensors: torch.Tensor) -> torch.Tensor:
        if isinstance(operation, Linear):
            return fused_product(operation, operands, output, tensors)
        step = Step({value.name: tensor for value, tensor in zip(operands, tensors, strict=True)}, {})
        result: torch.Tensor = operation.reference(step).to(output.dtype)
        return result

    return run
