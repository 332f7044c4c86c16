"""How one request is sampled."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from fusee import vllm_arguments
from fusee.errors import RequestError, check_integer

MOST_CHOICES, WIDEST_BEAM = 16384, 1024
MOST_STRINGS, LONGEST_STRING = 1024, 4096  # of stop strings, and of bad words
# name, least, most. A temperature or a penalty past these would in the end overflow fp32.
RANGES = (
    ("temperature", 0, 1e6),
    ("top_p", 1e-30, 1),
    ("min_p", 0, 1),
    ("presence_penalty", -2, 2),
    ("frequency_penalty", -2, 2),
    ("repetition_penalty", 1e-6, 1e6),
)
INTEGERS = (
    ("n", 1, MOST_CHOICES),
    ("top_k", -1, None),
    ("seed", -(2**63), 2**64 - 1),
    ("max_tokens", 1, None),
    ("min_tokens", 0, None),
    ("logprobs", -1, None),
    ("prompt_logprobs", -1, None),
)


@dataclasses.dataclass(frozen=True)
class StructuredOutputsParams:
    """What the output must match: exactly one of the first five."""

    json: str | Mapping[str, Any] | None = None  # a JSON Schema
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark or GBNF
    json_object: bool | None = None
    disable_any_whitespace: bool = False  # in JSON, allow none that is optional

    def __post_init__(self) -> None:
        kinds = (self.json, self.regex, self.choice, self.grammar, self.json_object or None)
        if sum(each is not None for each in kinds) != 1:
            raise RequestError("structured_outputs needs exactly one of json, regex, choice, grammar and json_object.")
        choices = [""] if self.choice is None else self.choice
        if not isinstance(choices, list | tuple) or not choices or not all(isinstance(each, str) for each in choices):
            raise RequestError(f"choice must be a list of at least one string, not {self.choice!r:.60}.")
        if not isinstance(self.regex, str | None) or not isinstance(self.grammar, str | None):
            raise RequestError("regex and grammar must be strings.")


@dataclasses.dataclass(frozen=True)
class BeamSearchParams:
    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0  # no effect, as in vLLM: beams are ranked by the model's own log-probabilities
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False  # keep the end token among a beam's tokens

    def __post_init__(self) -> None:
        check_integer(RequestError, "beam_width", self.beam_width, 1, WIDEST_BEAM)
        check_integer(RequestError, "max_tokens", self.max_tokens, 1)
        _check_number("length_penalty", self.length_penalty, -10, 10)


@dataclasses.dataclass(init=False, slots=True)  # with slots, assigning an unsupported parameter fails too
class SamplingParams:
    """vLLM's parameters, as keywords. docs/sampling.md describes each."""

    n: int = 1
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | None = None

    def __init__(self, **given: Any) -> None:
        for field in dataclasses.fields(self):
            value = given.pop(field.name, field.default)
            setattr(self, field.name, field.default if value is None and field.name != "max_tokens" else value)
        vllm_arguments.SAMPLING.screen(given)
        self.check()

    def check(self) -> None:
        """Bring the fields into one form, and check them. Runs again for each call, since they may be assigned."""
        self.seed = None if self.seed == -1 else self.seed
        self.logprobs, self.prompt_logprobs = (
            1 if each is True else each for each in (self.logprobs, self.prompt_logprobs)
        )
        self.stop, self.bad_words = _strings("stop", self.stop), _strings("bad_words", self.bad_words)
        for name, least, most in RANGES:
            _check_number(name, getattr(self, name), least, most)
        for name, lowest, highest in INTEGERS:
            if getattr(self, name) is not None or name in ("n", "top_k", "min_tokens"):
                check_integer(RequestError, name, getattr(self, name), lowest, highest)
        for name in ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens"):
            if getattr(self, name) not in (True, False):
                raise RequestError(f"{name} must be True or False, not {getattr(self, name)!r:.60}.")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens is {self.min_tokens}, which is more than max_tokens, {self.max_tokens}.")
        for name in ("allowed_token_ids", "stop_token_ids"):
            if not isinstance(getattr(self, name), list | tuple | set | frozenset | range | None):
                raise RequestError(f"{name} must be a list of token ids, not {getattr(self, name)!r:.60}.")
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise RequestError("structured_outputs must be a fusee.sampling_params.StructuredOutputsParams.")
        if self.structured_outputs and (self.ignore_eos or self.min_tokens):
            raise RequestError("structured_outputs decides where the text ends, so ignore_eos and min_tokens cannot.")
        if self.logit_bias is not None:
            self.logit_bias = _biases(self.logit_bias)

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)


def _check_number(name: str, value: Any, least: float, most: float) -> None:
    if not isinstance(value, Real) or not least <= value <= most:  # type: ignore[operator]
        raise RequestError(f"{name} must be a number from {least:g} to {most:g}, not {value!r:.60}.")


def _strings(name: str, given: Any) -> list[str]:
    strings = [given] if isinstance(given, str) else [] if given is None else given
    if not isinstance(strings, list | tuple) or not all(isinstance(each, str) and each for each in strings):
        raise RequestError(f"{name} must be a list of strings that are not empty, not {given!r:.60}.")
    if len(strings) > MOST_STRINGS or any(len(each) > LONGEST_STRING for each in strings):
        raise RequestError(f"{name} may have up to {MOST_STRINGS} strings of up to {LONGEST_STRING} characters.")
    return list(strings)


def _biases(given: Any) -> dict[int, float]:
    """As in OpenAI's interface, an id may be a string, and a bias counts as at most 100 either way."""
    if not isinstance(given, Mapping):
        raise RequestError(f"logit_bias must map token ids to numbers, not {given!r:.60}.")
    for bias in given.values():
        _check_number("A logit_bias", bias, -float("inf"), float("inf"))
    return {
        int(token) if isinstance(token, str) and token.isdecimal() and len(token) < 20 else token: max(
            -100, min(100, bias)
        )
        for token, bias in given.items()
    }
