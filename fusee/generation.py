"""The side of generation that knows text: from sampling parameters to the engine's orders, and back to words.

`LLM` and the server share it. It does not need the engine, which may be in another process.
"""

import functools
import random
from collections.abc import Iterable
from typing import NamedTuple

from fusee.config import Settings
from fusee.errors import RequestError, check_integer
from fusee.inputs.detokenizer import Detokenizer
from fusee.inputs.output_text import OutputText
from fusee.inputs.prompts import Prompt, PromptReader
from fusee.outputs import Logprob
from fusee.runtime.order import Order, Sampling
from fusee.runtime.request import ListedScores
from fusee.runtime.shaping import Shaping
from fusee.sampling_params import SamplingParams

COLDEST = 1e-5  # a lower temperature is greedy, as in vLLM


class Checked(NamedTuple):
    """Sampling parameters in this model's terms."""

    parameters: SamplingParams
    sampling: Sampling
    grammar: str | None


class Generation:
    def __init__(self, settings: Settings, reader: PromptReader, end_tokens: Iterable[int], token_limit: int) -> None:
        self.reader, self._end_tokens, self._token_limit = reader, frozenset(end_tokens), token_limit
        most = settings.max_logprobs
        self._most_logprobs = reader.vocabulary if most == -1 else min(most, reader.vocabulary)
        self._seeds, self._normalizes = random.Random(settings.seed), settings.logprobs_mode == "raw_logprobs"
        self.token_text = functools.cache(reader.tokenizer.token_text)
        self.token_bytes = functools.cache(reader.tokenizer.token_bytes)

    def check(self, parameters: SamplingParams) -> Checked:
        if not isinstance(parameters, SamplingParams):
            raise RequestError(f"sampling_params must be fusee's SamplingParams, not {parameters!r:.60}.")
        parameters.check()
        stop_tokens = self._token_ids("stop_token_ids", parameters.stop_token_ids or ())
        sampling = Sampling(
            temperature=parameters.temperature if parameters.temperature >= COLDEST else 0.0,
            ignore_eos=parameters.ignore_eos,
            logprobs=self._count("logprobs", parameters.logprobs),
            prompt_logprobs=self._count("prompt_logprobs", parameters.prompt_logprobs),
            shaping=self._shaping(parameters, stop_tokens),
            stop_tokens=stop_tokens,
        )
        if parameters.structured_outputs is None:
            return Checked(parameters, sampling, None)
        from fusee.runtime.grammar import grammar_of

        return Checked(parameters, sampling, grammar_of(parameters.structured_outputs))

    def check_beams(self) -> None:
        if not self._normalizes:
            raise RequestError("Beam search needs the default logprobs_mode.")

    def order(self, prompt: Prompt, max_tokens: int | None, seed: int | None) -> Order:
        longest = prompt.longest or self.reader.max_model_len
        limit = min(len(prompt.tokens) + int(max_tokens or longest), longest)
        seed = self._seeds.getrandbits(64) if seed is None else int(seed)
        return Order(prompt.tokens.tobytes(), prompt.salt, limit, seed, prompt.media)

    def text(self, prompt: Prompt, parameters: SamplingParams, shown: frozenset[int] = frozenset()) -> OutputText:
        """Special tokens among `shown` are never skipped."""
        tokenizer = self.reader.tokenizer
        hidden = tokenizer.special_ids if parameters.skip_special_tokens else frozenset()
        detokenizer = Detokenizer(tokenizer, prompt.tokens, hidden - shown if shown else hidden)
        keeps_stop = parameters.include_stop_str_in_output
        return OutputText(detokenizer, parameters.stop or (), keeps_stop, parameters.min_tokens)

    def stop_reason(self, text: OutputText, end_token: int | None) -> int | str | None:
        return text.stop or (None if end_token == self.reader.tokenizer.special_token_id("eos_token") else end_token)

    def logprobs(self, scores: ListedScores) -> dict[int, Logprob]:
        tokens, values, rank = scores
        ranks = (rank, *range(1, len(tokens)))
        return dict(zip(tokens, map(Logprob, values, ranks, map(self.token_text, tokens)), strict=True))

    def _shaping(self, parameters: SamplingParams, stop_tokens: frozenset[int]) -> Shaping | None:
        allowed, samples = parameters.allowed_token_ids, parameters.temperature >= COLDEST
        self._token_ids("logit_bias", parameters.logit_bias or ())
        # A word is spelled with other tokens at the start of a text than after a space.
        spellings = [space + word.lstrip() for word in parameters.bad_words or () for space in ("", " ")]
        words = self.reader.tokenizer.encode(spellings, add_special_tokens=False) if spellings else []
        ends = frozenset(each for each in self._end_tokens | stop_tokens if 0 <= each < self._token_limit)
        shaping = Shaping(
            penalties=(parameters.repetition_penalty, parameters.presence_penalty, parameters.frequency_penalty),
            min_p=parameters.min_p if samples else 0,
            top_k=parameters.top_k if samples and 0 < parameters.top_k < self._token_limit else 0,
            top_p=parameters.top_p if samples else 1,
            biases=dict(parameters.logit_bias or {}),
            allowed=None if allowed is None else self._token_ids("allowed_token_ids", allowed),
            bad_words=tuple({tuple(word) for word in words if word and max(word) < self._token_limit}),
            min_tokens=parameters.min_tokens,
            end_tokens=ends if parameters.min_tokens else frozenset(),
            masked=parameters.structured_outputs is not None,
        )
        if shaping.allowed is not None and shaping.allowed <= shaping.barred(()):
            raise RequestError("allowed_token_ids leaves no token to sample, given bad_words and min_tokens.")
        return None if shaping == Shaping() else shaping

    def _token_ids(self, name: str, tokens: Iterable[int]) -> frozenset[int]:
        for token in tokens:
            check_integer(RequestError, f"A token id in {name}", token, 0, self._token_limit - 1)
        return frozenset(map(int, tokens))

    def _count(self, name: str, asked: int | None) -> int | None:
        count = self.reader.vocabulary if asked == -1 else asked
        if count is not None and count > self._most_logprobs:
            raise RequestError(f"{name} asks for {count} tokens, and max_logprobs allows {self._most_logprobs}.")
        return count
