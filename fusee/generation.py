"""From a prompt and its sampling parameters to the engine's requests, and from those to an output."""

import functools
import itertools
import random
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from fusee.collector import collector_paused
from fusee.config import Settings
from fusee.errors import RequestError, check_integer
from fusee.inputs.detokenizer import Detokenizer
from fusee.inputs.output_text import OutputText
from fusee.inputs.prompts import Prompt, PromptReader
from fusee.outputs import BeamSearchOutput, BeamSearchSequence, CompletionOutput, Logprob, RequestOutput
from fusee.runtime.beam_search import BeamSearch
from fusee.runtime.engine import Engine
from fusee.runtime.request import Request, Scores
from fusee.runtime.shaping import Shaping
from fusee.sampling_params import BeamSearchParams, SamplingParams

COLDEST = 1e-5  # a lower temperature is greedy, as in vLLM


class Checked(NamedTuple):
    """Sampling parameters in this model's terms. Many prompts may share them."""

    parameters: SamplingParams
    fields: dict[str, Any]  # of a Request
    constrain: Callable[[], Any] | None  # makes a request's constraint


class Choice(NamedTuple):
    request: Request
    text: OutputText
    keeps_end_token: bool


class Generation:
    def __init__(self, settings: Settings, reader: PromptReader, engine: Engine) -> None:
        self._reader, self._end_tokens, self._token_limit = reader, engine.end_tokens, engine.token_limit
        most = settings.max_logprobs
        self._most_logprobs = reader.vocabulary if most == -1 else min(most, reader.vocabulary)
        self._seeds, self._request_ids = random.Random(settings.seed), itertools.count()
        self._token_text = functools.cache(lambda token: reader.tokenizer.decode([token], skip_special_tokens=False))

    def check(self, parameters: SamplingParams) -> Checked:
        if not isinstance(parameters, SamplingParams):
            raise RequestError(f"sampling_params must be fusee's SamplingParams, not {parameters!r:.60}.")
        parameters.check()
        stop_tokens = self._token_ids("stop_token_ids", parameters.stop_token_ids or ())
        fields = {
            "temperature": parameters.temperature if parameters.temperature >= COLDEST else 0.0,
            "ignore_eos": parameters.ignore_eos,
            "logprobs": self._count("logprobs", parameters.logprobs),
            "prompt_logprobs": self._count("prompt_logprobs", parameters.prompt_logprobs),
            "shaping": self._shaping(parameters, stop_tokens),
            "stop_tokens": stop_tokens,
        }
        asked = parameters.structured_outputs
        return Checked(parameters, fields, self._grammars.compile(asked) if asked else None)

    def begin(self, prompt: Prompt, checked: Checked, streams: bool = False) -> list[Choice]:
        """One request for each of the `n` choices. They share the prompt's pages through the prefix cache."""
        parameters, longest, choices = checked.parameters, self._reader.max_model_len, []
        limit = min(len(prompt.tokens) + int(parameters.max_tokens or longest), longest)
        seed = self._seeds.getrandbits(64) if parameters.seed is None else int(parameters.seed)
        keep = parameters.include_stop_str_in_output
        for index in range(parameters.n):
            request = Request(prompt.tokens, limit, seed=(seed + index) % 2**64, **checked.fields)
            request.prompt_logprobs = None if index else request.prompt_logprobs
            request.constraint = checked.constrain and checked.constrain()
            detokenizer = Detokenizer(self._reader.tokenizer, prompt.tokens, parameters.skip_special_tokens)
            text = OutputText(detokenizer, parameters.stop or (), keep, parameters.min_tokens)
            request.watcher = text.push if streams or parameters.stop else None
            choices.append(Choice(request, text, keep))
        return choices

    def settle(self, choice: Choice) -> list[int]:
        """Complete a finished choice's text, and return its tokens. An end token is among those, not in the text."""
        request, text, keeps_end_token = choice
        tokens: list[int] = request.tokens[request.prompt_length :].tolist()
        text.finish(tokens[text.count : None if keeps_end_token or request.end_token is None else -1])
        return tokens

    @collector_paused()
    def output(self, prompt: Prompt, choices: list[Choice]) -> RequestOutput:
        completions, first = [self._completion(*each) for each in enumerate(choices)], choices[0].request
        scores = None if first.prompt_logprobs is None else [None, *map(self._logprobs, first.prompt_scores)]
        name = str(next(self._request_ids))
        return RequestOutput(
            name, prompt.text, prompt.tokens.tolist(), scores, completions, True, first.cached_tokens or 0
        )

    @collector_paused()
    def beam_output(self, search: BeamSearch, asked: BeamSearchParams) -> BeamSearchOutput:
        sequences, tokenizer = [], self._reader.tokenizer
        for beam in search.result():
            tokens = beam.tokens[: -1 if beam.ended and not asked.include_stop_str_in_output else None].tolist()
            reason = "stop" if beam.ended else "error" if search.failed else "length"
            text, scores = tokenizer.decode(tokens, skip_special_tokens=False), [*map(self._logprobs, beam.history)]
            end = int(beam.tokens[-1]) if beam.ended else None
            sequences.append(BeamSearchSequence(tokens, scores, beam.logprob, text, reason, end))
        return BeamSearchOutput(sequences)

    @functools.cached_property
    def _grammars(self) -> Any:
        """Made on first use, since it indexes the whole vocabulary."""
        from fusee.runtime.grammar import Grammars

        tokenizer, vocabulary, _ = self._reader
        return Grammars(tokenizer.backend.to_str(), tokenizer.id_limit, vocabulary, self._end_tokens)

    def _completion(self, index: int, choice: Choice) -> CompletionOutput:
        request, tokens = choice.request, self.settle(choice)
        completion = CompletionOutput(index, "".join(choice.text.pieces), tokens, None, None, request.finish_reason)
        is_own_end = request.end_token == self._reader.tokenizer.special_token_id("eos_token")
        completion.stop_reason = choice.text.stop or (None if is_own_end else request.end_token)
        if request.logprobs is not None:
            completion.logprobs = [self._logprobs(scores) for scores in request.scores]
            completion.cumulative_logprob = sum(float(scores.values[0]) for scores in request.scores)
        return completion

    def _logprobs(self, scores: Scores) -> dict[int, Logprob]:
        ranks = [scores.rank, *range(1, len(scores.tokens))]
        entries = zip(scores.tokens.tolist(), scores.values.tolist(), ranks, strict=True)
        return {token: Logprob(value, rank, self._token_text(token)) for token, value, rank in entries}

    def _shaping(self, parameters: SamplingParams, stop_tokens: frozenset[int]) -> Shaping | None:
        allowed, samples = parameters.allowed_token_ids, parameters.temperature >= COLDEST
        self._token_ids("logit_bias", parameters.logit_bias or ())
        # A word is spelled with other tokens at the start of a text than after a space.
        spellings = [space + word.lstrip() for word in parameters.bad_words or () for space in ("", " ")]
        words = self._reader.tokenizer.encode(spellings, add_special_tokens=False) if spellings else []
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
        count = self._reader.vocabulary if asked == -1 else asked
        if count is not None and count > self._most_logprobs:
            raise RequestError(f"{name} asks for {count} tokens, and max_logprobs allows {self._most_logprobs}.")
        return count
