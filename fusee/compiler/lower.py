"""Turn the final graph into a program's statements, which hold no FX node."""

from typing import Any

import torch
from torch import fx

from fusee.compiler.trace import Trace
from fusee.errors import UnsupportedModelError
from fusee.kernels.aten import Aten, Size
from fusee.kernels.attention import Attention
from fusee.kernels.step_inputs import FED_TOKENS, POSITIONS, SAMPLE_ROWS
from fusee.kernels.values import SAMPLES, values_in
from fusee.passes.graph import fused, is_weight, value_of
from fusee.program.job import Job
from fusee.program.program import Program, Statement
from fusee.program.recipes import Constant


def lower(trace: Trace, job: Job) -> Program:
    device = torch.device("cuda" if job.target else "cpu")
    body: list[Statement] = []
    tail: list[Statement] = []
    in_tail = {SAMPLE_ROWS}
    for node in trace.graph.nodes:
        if node.op == "call_function" and "value" in node.meta:
            statement = Statement(value_of(node), lower_operation(node, device))
            if SAMPLES in statement.output.shape or in_tail.intersection(values_in(statement.operation)):
                in_tail.add(statement.output)
            (tail if statement.output in in_tail else body).append(statement)
    logits = value_of(trace.graph.output_node().all_input_nodes[0].all_input_nodes[0])
    if logits.shape[:-1] != (1, SAMPLES) or {FED_TOKENS, POSITIONS}.intersection(values_in(tail)):
        raise UnsupportedModelError("This model cannot give logits for chosen rows alone (logits_to_keep).")
    weights = {value_of(node): node.meta["recipe"] for node in trace.graph.nodes if is_weight(node) and node.users}
    return Program(
        body=tuple(body),
        tail=tuple(tail),
        logits=logits,
        weights=weights | trace.model.encoder_weights,
        constants={
            each.name: trace.model.constants[each.name] for each in weights.values() if isinstance(each, Constant)
        },
        caches=tuple(operation.cache for _, operation in body if isinstance(operation, Attention)),
        max_model_len=trace.model.max_model_len,
        max_sequences=job.max_sequences,
        max_tokens=min(job.max_tokens, job.max_sequences * trace.model.max_model_len),
        ranks=job.ranks,
        media=trace.model.media,
    )


def lower_operation(node: fx.Node, device: torch.device) -> Any:
    def plain(argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return value_of(argument) if "value" in argument.meta else Size(argument.meta["size"])
        if isinstance(argument, tuple | list):
            return getattr(type(argument), "_make", tuple)(map(plain, argument))
        return device if isinstance(argument, torch.device) else argument

    if node.target is fused:
        return plain(node.args[0])
    return Aten(str(node.target), plain(node.args), plain(list(node.kwargs.items())), node.meta.get("result"))
