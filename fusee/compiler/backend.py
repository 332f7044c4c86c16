"""`torch.compile(module, backend="fusee")`: fuse norms and pointwise work into products; Inductor does the rest.

Weights stay the module's own and may change between calls, so the passes that merge weights do not apply.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch._inductor.compile_fx import compile_fx
from torch.fx.experimental.proxy_tensor import make_fx

from fusee.compiler.backend_product import fused_product
from fusee.compiler.lower import lower_operation
from fusee.compiler.verify import mutates
from fusee.kernels.linear import Linear
from fusee.kernels.values import Step, Value
from fusee.passes.clean import clean
from fusee.passes.fuse_products import fuse_epilogues, fuse_prologues
from fusee.passes.graph import fused, value_of
from fusee.passes.merge_rowwise import merge_rowwise
from fusee.passes.raise_linear import raise_linear
from fusee.passes.raise_rowwise import raise_norms, raise_pointwise
from fusee.program.recipes import Stored

PASSES = (clean, raise_norms, raise_pointwise, raise_linear, merge_rowwise, fuse_epilogues, fuse_prologues)


def backend(module: fx.GraphModule, example_inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """A graph that needs gradients, changes a tensor in place or switches modes goes to Inductor whole."""
    examples = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    tensors = [each for each in example_inputs if isinstance(each, torch.Tensor)]
    trains = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    if not trains and not any(torch.is_autocast_enabled(each.device.type) for each in tensors):
        with detect_fake_mode(examples) or contextlib.nullcontext():
            traced = make_fx(module, pre_dispatch=True)(*examples)
        if all(map(_is_pure, traced.graph.nodes)):
            module = _rewritten(traced, example_inputs)
    compiled: Any = compile_fx(module, example_inputs, config_patches=options.get("options"))
    return compiled  # type: ignore[no-any-return]


def _is_pure(node: fx.Node) -> bool:
    """Passes drop and reorder calls, so none may have an effect, drawing random numbers included."""
    if node.target is torch.ops.aten.dropout.default:
        return not node.args[2]
    if isinstance(node.target, torch._ops.OpOverload):
        checks = "assert" in node.name and node.target is not torch.ops.aten._assert_tensor_metadata.default
        draws = torch.Tag.nondeterministic_seeded in node.target.tags and not _attends_plainly(node)
        return not (mutates(node) or checks or draws)
    return node.op != "call_function" or getattr(node.target, "__module__", "") == "_operator"


def _attends_plainly(node: fx.Node) -> bool:
    return node.target is torch.ops.aten.scaled_dot_product_attention.default and not any(node.args[4:5])


def _rewritten(traced: fx.GraphModule, example_inputs: Sequence[Any]) -> fx.GraphModule:
    graph, device = traced.graph, torch.device("cpu")
    inputs = dict(zip(graph.find_nodes(op="placeholder"), example_inputs, strict=True))
    examples = {node: each for node in graph.nodes if isinstance(each := node.meta.get("val"), torch.Tensor)}
    if len({each.device for each in examples.values()}) > 1:
        return traced
    for node, example in examples.items():
        if isinstance(inputs.get(node), torch.nn.Parameter) and _is_fixed(example.shape) and example.ndim in (1, 2):
            node.meta |= {"value": Value(node.name, tuple(example.shape), example.dtype), "recipe": Stored(node.name)}
        else:  # rows of any rank become one open size, whose name keeps different shapes apart
            width = example.shape[-1] if example.ndim and _is_fixed(example.shape[-1:]) else None
            shape = (1, str(tuple(example.shape[:-1])), width) if width else (str(tuple(example.shape)),)
            node.meta["value"] = Value(node.name, shape, example.dtype)
    for rewrite in PASSES:
        rewrite(graph)
    for node in graph.find_nodes(op="call_function", target=fused):
        operation, operands = lower_operation(node, device), node.all_input_nodes
        run = _runner(operation, [value_of(each) for each in operands], value_of(node))
        node.target, node.args = run, tuple(operands)
    for node in graph.nodes:
        node.meta = {}
    traced.recompile()
    return traced


def _is_fixed(shape: Sequence[Any]) -> bool:
    return all(isinstance(size, int) and size > 0 for size in shape)


def _runner(operation: Any, operands: list[Value], output: Value) -> Callable[..., torch.Tensor]:
    """Inductor traces through this. It meets a product as one opaque call, and the rest as plain arithmetic."""

    def run(*tensors: torch.Tensor) -> torch.Tensor:
        if isinstance(operation, Linear):
            return fused_product(operation, operands, output, tensors)
        step = Step({value.name: tensor for value, tensor in zip(operands, tensors, strict=True)}, {})
        result: torch.Tensor = operation.reference(step).to(output.dtype)
        return result

    return run
