"""Structured output on llguidance: compile a constraint, follow a request through it, and compute token masks."""

import functools
import json
from collections.abc import Collection, Sequence
from typing import Any

import llguidance
import llguidance.numpy
import numpy as np

from fusee.errors import RequestError
from fusee.sampling_params import StructuredOutputsParams

LONGEST_GRAMMAR = 2**20  # characters


class Grammars:
    """The constraints of one engine."""

    def __init__(self, tokenizer_json: str, id_limit: int, vocabulary: int, end_tokens: Collection[int]) -> None:
        ends = sorted(each for each in end_tokens if 0 <= each < min(vocabulary, id_limit))
        try:
            if not ends:
                raise ValueError("the model has no end token")
            size = max(vocabulary, id_limit)
            self._tokenizer = llguidance.LLTokenizer(tokenizer_json, size, ends)
        except ValueError as error:
            raise RequestError(f"structured_outputs cannot be used with this tokenizer: {error}") from error
        self._threads = llguidance.LLExecutor()
        self._compiled = functools.lru_cache(maxsize=64)(functools.partial(_compile, self._tokenizer))

    def compile(self, asked: StructuredOutputsParams) -> "functools.partial[Constraint]":
        """A maker of constraints, one for each request."""
        return functools.partial(Constraint, self, self._compiled(_grammar(asked)))

    def masks(self, constraints: Sequence[tuple["Constraint", int]], rows: int) -> np.ndarray:
        """int32 [rows, words], where bit i of a constraint's row allows token i."""
        masks = np.zeros(llguidance.numpy.get_bitmask_shape(rows, self._tokenizer.vocab_size), np.int32)
        llguidance.numpy.fill_next_token_bitmask_par(
            self._threads, [(each.matcher, row) for each, row in constraints], masks
        )
        return masks


class Constraint:
    def __init__(self, grammars: Grammars, start: llguidance.LLMatcher) -> None:
        self.grammars, self._start = grammars, start

    @functools.cached_property
    def matcher(self) -> llguidance.LLMatcher:
        """Copied on first use, so that waiting requests hold none."""
        return self._start.deep_copy()

    def accepts(self, token: int, is_end: bool) -> bool:
        """Take in a token. False if llguidance has hit one of its limits, after which it allows only an end token."""
        return (
            self.matcher.is_accepting() if is_end else self.matcher.consume_token(token)
        ) and not self.matcher.is_error()


def _grammar(asked: StructuredOutputsParams) -> str:
    try:
        if asked.json is not None or asked.json_object:
            schema = {"type": "object"} if asked.json is None else asked.json
            text = _bounded(schema if isinstance(schema, str) else json.dumps(schema))
            options: Any = {"lenient": False} | ({"whitespace_flexible": False} if asked.disable_any_whitespace else {})
            return llguidance.LLMatcher.grammar_from_json_schema(text, overrides=options)
        if asked.choice is not None:
            return _bounded("start: " + " | ".join(json.dumps(each, ensure_ascii=False) for each in asked.choice))
        if asked.regex is not None:
            return llguidance.grammar_from("regex", _bounded(asked.regex))
        return llguidance.grammar_from("grammar", _bounded(asked.grammar or ""))
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError(f"structured_outputs does not compile: {error!s:.400}") from error


def _bounded(text: str) -> str:
    if len(text) > LONGEST_GRAMMAR:
        raise ValueError(f"it has {len(text)} characters, and the limit is {LONGEST_GRAMMAR}")
    text.encode()  # refuses lone surrogates
    return text


def _compile(tokenizer: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
    """A warning means that part of the constraint would be ignored, so it counts as an error."""
    matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0)
    if problems := [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings():
        raise RequestError(f"structured_outputs does not compile: {problems[0]:.400}")
    return matcher
