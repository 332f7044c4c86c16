"""`fusee check`: run the accuracy check on a checkpoint, and find the first layer that differs.

A layer's values stay in the KV cache, and follow from its input alone. So they show how far the two sides agree,
with no change to the program or its CUDA graphs.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from fusee import accuracy
from fusee.accuracy import Run
from fusee.errors import AccuracyError, CheckpointError, summary
from fusee.kernels.step_inputs import POSITIONS
from fusee.llm import LLM
from fusee.models.checkpoint import Checkpoint
from fusee.models.families.family import family_of
from fusee.models.module import read_config, runs_own_code

PAST_THE_WINDOW = 600
GENERATED, COMPARED = 16, 20  # tokens; and the last ones whose values are compared, some of them the prompt's
TEXT = (
    "A spring pulls hardest when it is fully wound, so early clocks ran fast in the morning and slow at night. "
    "The fusee mends that. It is a cone with a groove, and a chain that leaves it first at the narrow end. "
    "As the spring weakens, the chain gains leverage, and the wheels feel the same force for 30 hours. "
)


def check_model(arguments: Mapping[str, Any], length: int | None) -> str:
    """`arguments` are those of `LLM`. Returns the report, or raises with it."""
    with LLM(**{**arguments, "logprobs_mode": "raw_logits", "language_model_only": True}) as llm:
        longest, checkpoint, dtype = llm.reader.max_model_len, llm.checkpoint, llm.program.storages[0].dtype
        (paragraph,) = llm.reader.tokenizer.encode([TEXT], add_special_tokens=False)
        (opening,) = llm.reader.tokenizer.encode(["A"], add_special_tokens=True)
        windows = [each for each in llm.program.windows if each and each < longest]
        length = length or max(windows, default=0) + PAST_THE_WINDOW
        count = min(GENERATED, longest // 2)
        tokens = (opening + paragraph * (length // len(paragraph) + 1))[: min(length, longest - count)]
        run, values = _run_and_read_values(llm, tokens, count)
        runs = [run, *accuracy.greedy_run(llm, [tokens[:size] for size in (3, 40, 150)], count)]
        rope_length = llm.program.max_model_len
    dtypes = dict.fromkeys((torch.float32, dtype))
    exact, *rounded = (_reference(checkpoint, each, runs, rope_length, arguments) for each in dtypes)
    figures, fault = accuracy.judge(runs, exact[0], rounded[0][0] if rounded else None)
    report = f"In {str(dtype).removeprefix('torch.')}, on prompts of up to {len(tokens)} tokens: {figures}"
    if fault is None:
        return f"fusee matches transformers. {report}."
    place = _first_difference(values, exact[1], rounded[0][1] if rounded else None)
    raise AccuracyError(f"This differs from transformers. {report}; {fault}. {place}")


def _run_and_read_values(llm: LLM, tokens: list[int], count: int) -> tuple[Run, list[torch.Tensor]]:
    """For each layer [heads, last tokens, head size]; or none, if the cache is in other processes."""
    runner: Any = llm.engine.runner
    steps, run_body = list[Mapping[str, np.ndarray]](), runner.run_body

    def noting(inputs: Mapping[str, np.ndarray], *others: Any) -> None:
        steps.append(inputs)
        run_body(inputs, *others)

    runner.run_body = noting
    (run,) = accuracy.greedy_run(llm, [tokens], count)
    del runner.run_body
    runner.drain()
    values, positions = [], np.concatenate([each[POSITIONS.name][0] for each in steps])
    for cache in llm.program.caches if llm.program.ranks == 1 else ():
        slots = np.concatenate([each[cache.slots.name] for each in steps])[positions < len(run.tokens) - 1]
        pages, places = np.divmod(slots[-min(COMPARED, cache.window or COMPARED) :].astype(np.int64), cache.page.size)
        values.append(runner.tensors[cache.storage.name][pages, 1, :, places].transpose(0, 1).float().cpu())
    return run, values


def _reference(
    checkpoint: Checkpoint, dtype: torch.dtype, runs: Sequence[Run], length: int, arguments: Mapping[str, Any]
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The logits of all runs, and each layer's last values in the first."""
    trusted, family = bool(arguments.get("trust_remote_code")), family_of(checkpoint.config)
    config = read_config(checkpoint.config, checkpoint.folder if trusted else None)
    if quantized := checkpoint.config.get("quantization_config"):
        config.quantization_config = quantized
    kind = getattr(transformers, family.architecture if family else "AutoModelForCausalLM")
    options = {
        "config": config,
        "dtype": dtype,
        "trust_remote_code": runs_own_code(config),
        **accuracy.attention_for(config),
    }
    try:
        model = accuracy.fix_rope_length(kind.from_pretrained(checkpoint.folder, **options), length)
        torch.cuda.empty_cache()
        if torch.cuda.is_available() and model.get_memory_footprint() < 0.8 * torch.cuda.mem_get_info()[0]:
            model.cuda()
        cache = transformers.DynamicCache()
        logits = [accuracy.reference_logits(model, run, None if index else cache) for index, run in enumerate(runs)]
    except Exception as error:  # such as for a 4-bit format whose library is not installed
        raise CheckpointError(f"transformers cannot run this checkpoint to compare with: {summary(error)}") from error
    values = [each.values[0, :, -COMPARED:].float().cpu() for each in cache.layers if each.values is not None]
    return torch.cat(logits), values


def _first_difference(ours: list[torch.Tensor], exact: list[torch.Tensor], rounded: list[torch.Tensor] | None) -> str:
    if len(ours) != len(exact):
        return "No layer can be named: that needs one rank, and a cache for each layer."
    for layer, values in enumerate(ours):
        last = slice(-values.shape[1], None)
        error = accuracy.relative_error(values, exact[layer][:, last])
        usual = accuracy.relative_error(rounded[layer][:, last], exact[layer][:, last]) if rounded else 0
        if not error <= max(2 * usual, 1e-4):  # twice, since these are few numbers
            place = f"The first layer that differs is {layer - 1}" if layer else "The input of layer 0 differs"
            return f"{place}: the values that layer {layer} makes of it are off by {error:.2e}."
    return f"The first layer that differs is {len(ours) - 1} or the head, unless the fault shows only in a batch."
