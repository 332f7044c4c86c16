"""The accuracy check: fusee's logits against those of transformers, on the tokens that fusee generated."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache

from fusee.inputs.prompts import PromptType
from fusee.llm import LLM
from fusee.models.rotary_table import is_rotary
from fusee.runtime.request import Request, Scores

FP32_TOLERANCE, ERROR_RATIO, AMONG_TOP = 1e-3, 1.5, 5
CHUNK = 2048  # fp32 attention over a long context would else hold all its scores at once


class Run(NamedTuple):
    tokens: list[int]  # the prompt's, and those generated
    logits: torch.Tensor  # [generated, vocabulary]: those that chose each


class Verdict(NamedTuple):
    figures: str
    fault: str | None


def greedy_run(llm: LLM, prompts: Sequence[PromptType], count: int) -> list[Run]:
    """The engine's `logprobs_mode` must be "raw_logits"."""
    vocabulary = llm.engine.token_limit = llm.reader.vocabulary  # transformers may pick any id, and so may we
    requests = [
        Request(each.tokens, len(each.tokens) + count, ignore_eos=True, logprobs=vocabulary, media=each.media)
        for each in llm.reader.read(prompts)
    ]
    llm.engine.add(requests)
    while any(request.finish_reason is None for request in requests):
        llm.engine.step()
    failed = [torch.full((vocabulary,), torch.nan)]  # in place of the logits from which nothing could be sampled
    return [
        Run(each.tokens.tolist() + [0] * ended, torch.stack([*map(_in_order, each.scores), *failed * ended]))
        for each in requests
        for ended in [each.finish_reason != "length"]
    ]


def attention_for(config: Any) -> dict[str, str]:
    """Options for `from_pretrained`. transformers' default attention leaves a soft cap out."""
    return {"attn_implementation": "eager"} if getattr(config.get_text_config(), "attn_logit_softcapping", 0) else {}


def fix_rope_length(model: Any, length: int) -> Any:
    """transformers picks LongRoPE's factors by the latest position. fusee keeps those for max_model_len."""
    for rotary in filter(is_rotary, model.modules()):
        if getattr(rotary, "rope_type", None) == "longrope":

            def forward(x: torch.Tensor, position_ids: torch.Tensor, plain: Any = rotary.forward) -> Any:
                both = plain(x, torch.nn.functional.pad(position_ids, (0, 1), value=length - 1))
                return tuple(each[:, :-1] for each in both)

            rotary.forward = forward
    return model


def using_cache(model: Any, cache: Any) -> dict[str, Any]:
    """Options for a call. transformers has renamed the cache's, and a model ignores a name that it does not know."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return {name: cache, "use_cache": True}


@torch.no_grad()
def reference_logits(model: Any, run: Run, cache: Any = None) -> torch.Tensor:
    rows, cache = [], DynamicCache() if cache is None else cache
    for chunk in torch.tensor([run.tokens[:-1]], device=model.device).split(CHUNK, 1):
        logits = model(chunk, logits_to_keep=len(run.logits), **using_cache(model, cache)).logits
        rows.append(logits[0, -len(run.logits) :])
    return torch.cat(rows)[-len(run.logits) :].float().cpu()


def relative_error(result: torch.Tensor, exact: torch.Tensor) -> float:
    return float((result - exact).norm() / exact.norm())


def judge(runs: Sequence[Run], exact: torch.Tensor, rounded: torch.Tensor | None) -> Verdict:
    """`exact` is transformers in fp32. `rounded` is transformers in fusee's dtype, if that has 16 bits."""
    ours = torch.cat([each.logits for each in runs])
    if rounded is None:
        gap = float((ours.log_softmax(-1) - exact.log_softmax(-1)).abs().max())
        figures = f"log-probabilities differ by up to {gap:.2e}"
        if [token for tokens, logits in runs for token in tokens[-len(logits) :]] != exact.argmax(-1).tolist():
            return Verdict(figures, "the greedy tokens differ")
        return Verdict(figures, None if gap < FP32_TOLERANCE else f"that is more than {FP32_TOLERANCE}")
    our_error, their_error = relative_error(ours, exact), relative_error(rounded, exact)
    figures = f"error {our_error:.2e} against {their_error:.2e} for transformers in the same dtype"
    if not our_error <= ERROR_RATIO * their_error:
        return Verdict(figures, f"that is more than {ERROR_RATIO} times as much")
    pairs = (ours, exact), (exact, ours)
    agree = all((first.argmax(-1, True) == second.topk(AMONG_TOP).indices).any(-1).all() for first, second in pairs)
    return Verdict(figures, None if agree else "a greedy token is outside the other side's top five")


def _in_order(scores: Scores) -> torch.Tensor:
    return torch.empty(len(scores.tokens) - 1).index_put_((torch.tensor(scores.tokens),), torch.tensor(scores.values))
