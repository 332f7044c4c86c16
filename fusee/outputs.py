"""What `LLM` returns, with vLLM's fields. Those for features that fusee lacks are always None."""

from dataclasses import dataclass

import msgspec


@dataclass(init=False, repr=False, eq=False, match_args=False)
class Logprob(msgspec.Struct, gc=False):
    """A dataclass, as in vLLM. There are very many, so they are made in C, and Python's collector does not see them."""

    logprob: float
    rank: int | None = None  # 1 for the likeliest token
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None  # for each position: the sampled token first, then the likeliest
    finish_reason: str | None = None  # "stop", "length", "abort", or "error" if the logits were not finite
    stop_reason: int | str | None = None  # the stop string, or the end token unless it is the tokenizer's own
    lora_request: None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # None for the first token
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int | None = None  # prompt tokens that the prefix cache supplied
    metrics: None = None
    lora_request: None = None
    encoder_prompt: None = None
    encoder_prompt_token_ids: None = None


@dataclass
class BeamSearchSequence:
    tokens: list[int]  # with the prompt
    logprobs: list[dict[int, Logprob]]
    cum_logprob: float
    text: str  # of all its tokens, special ones too
    finish_reason: str
    stop_reason: int | None = None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # the best first
