"""Trace transformers' module into one FX graph, from the fed tokens to the sampled ones."""

import re
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind

from fusee.compiler import attention_tracer
from fusee.compiler.experts_tracer import ExpertsTracer
from fusee.errors import FuseeError, UnsupportedModelError, summary
from fusee.kernels.feed import Feed
from fusee.kernels.merge_media import MergeMedia
from fusee.kernels.sample import Sample
from fusee.kernels.shape_logits import EXTRA_COLUMNS, ShapeLogits
from fusee.kernels.step_inputs import FED_TOKENS, MEDIA_PICKS, POSITIONS, SAMPLE_ROWS, SAMPLED
from fusee.kernels.traced import TRACED_MERGE
from fusee.kernels.values import SAMPLES, TOKENS, Value
from fusee.models.module import OWN_ATTENTION, Model, build_model
from fusee.passes.graph import fused, replace, value_of
from fusee.program.job import Job
from fusee.program.recipes import Constant


class Trace(NamedTuple):
    """In the graph a tensor's node has meta["value"], a weight's also meta["recipe"], and a size's meta["size"].

    A constant with one element has it as meta["number"].
    """

    graph: fx.Graph
    model: Model


class PackedModel(torch.nn.Module):
    """The rows of all requests, packed as one sequence [1, tokens]."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self._family, self._takes_media = model.module, model.family, model.media is not None

    def forward(
        self, tokens: torch.Tensor, positions: torch.Tensor, picks: torch.Tensor, sample_rows: torch.Tensor
    ) -> Any:
        # Given no mask, transformers would search the positions for packed sequences, which a trace cannot.
        options = {"position_ids": positions, "attention_mask": torch.ones_like(tokens), "use_cache": False}
        if self._family is None:
            return self.model(input_ids=tokens, logits_to_keep=sample_rows, **options).logits.float()
        decoder = self.model.get_submodule(self._family.decoder)
        inputs = {"inputs_embeds": decoder.get_input_embeddings()(tokens)}
        if self._takes_media:
            inputs = self._family.decoder_inputs(decoder, inputs["inputs_embeds"], picks)
        return self.model.lm_head(decoder(**inputs, **options).last_hidden_state[:, sample_rows]).float()


def trace(job: Job) -> Trace:
    attention, experts = attention_tracer.AttentionTracer(), ExpertsTracer(attention_tracer.NAME)
    model = build_model(job, attention_tracer.NAME)
    examples = tuple(torch.zeros(shape, dtype=torch.int32, device="meta") for shape in (*[(1, 7)] * 3, (3,)))
    tokens, samples = Dim(TOKENS, min=1), Dim(SAMPLES, min=1)
    try:
        experts.read(model.module)
        with torch.no_grad():
            shapes = (*[{1: tokens}] * 3, {0: samples})
            exported = torch.export.export(PackedModel(model), examples, dynamic_shapes=shapes, strict=False)
        attention.check_masks(model.max_model_len)
    except FuseeError:
        raise
    except Exception as error:  # the model's own code may fail in any way
        if re.search(rf"\b{attention_tracer.Mask.__name__}\b", summary(error)):
            raise UnsupportedModelError(OWN_ATTENTION) from error
        raise UnsupportedModelError(f"Cannot trace {type(model.module).__name__}: {summary(error)}") from error
    return Trace(_label(exported, model), model)


def _label(exported: ExportedProgram, model: Model) -> fx.Graph:
    """A copy of the graph with our own labels, with the feed before it and the sampler after."""
    inputs = {spec.arg.name: spec for spec in exported.graph_signature.input_specs}
    given = [node for node in exported.graph.nodes if node.op == "placeholder"][-4:]
    step_inputs = dict(zip(given, (FED_TOKENS, POSITIONS, MEDIA_PICKS, SAMPLE_ROWS), strict=True))
    names = {str(given[0].meta["val"].shape[1]): TOKENS, str(given[-1].meta["val"].shape[0]): SAMPLES}
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()

    def size(symbolic: Any) -> int | str:
        text = str(symbolic)
        return int(text) if text.isdigit() else names.get(text, text)

    def append(operation: Any, value: Value) -> fx.Node:
        node = graph.create_node("call_function", fused, (operation,), name=value.name)
        node.meta["value"] = value
        return node

    *nodes, output = exported.graph.nodes
    for node in nodes:
        copy = copies[node] = graph.node_copy(node, copies.__getitem__)
        owners = [path for path, _ in node.meta.get("nn_module_stack", {}).values()] or [""]
        example = node.meta.get("val")
        copy.meta = {"module": owners[-1].removeprefix("model."), "stands_for": frozenset({copy.name})}
        if isinstance(example, torch.SymInt):
            copy.meta["size"] = size(example)
        elif isinstance(example, torch.Tensor):
            copy.meta["value"] = step_inputs.get(node, Value(copy.name, tuple(map(size, example.shape)), example.dtype))
        if node.target is TRACED_MERGE:
            replace(copy, MergeMedia(*copy.args))
        elif node is given[-1]:
            copies[given[0]] = append(Feed(copies[given[0]]), Value("token_ids", FED_TOKENS.shape, torch.int32))
        elif node.op == "placeholder" and inputs[node.name].kind != InputKind.USER_INPUT:
            target = str(inputs[node.name].target)
            copy.meta["recipe"] = model.recipes.get(target.removeprefix("model."))
            if isinstance(constant := exported.constants.get(target), torch.Tensor) and not constant.is_meta:
                model.constants[target], copy.meta["recipe"] = constant, Constant(target)
            if isinstance(recipe := copy.meta["recipe"], Constant) and model.constants[recipe.name].numel() == 1:
                copy.meta["number"] = model.constants[recipe.name].item()
    logits = copies[output.args[0][0]]
    shaped = Value("shaped_logits", (SAMPLES, value_of(logits).width + EXTRA_COLUMNS), torch.float32)
    graph.output(append(Sample(logits, append(ShapeLogits(logits), shaped)), SAMPLED))
    return graph
