"""Structured output on llguidance: compile a constraint, follow a request through it, and compute token masks."""

import functools
import json
import os
import threading
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llguidance
import llguidance.numpy
import numpy as np

from fusee.errors import RequestError
from fusee.runtime.order import Thinking
from fusee.runtime.shaping import Masks
from fusee.sampling_params import StructuredOutputsParams

LONGEST, LONGEST_GRAMMAR = 2**20, 2**17  # characters: of any constraint, and of one in Lark or GBNF
MASK_THREADS = 4  # on a virtual machine, waking more can take longer than the masks do
STACK_BYTES = 2**30  # llguidance recurses along chains of rules, and an overflow would end the process
_STACK_SIZE_LOCK = threading.Lock()  # the size is one setting for all new threads


class Grammars:
    """The constraints of one engine. Making this takes up to a second, since it indexes the whole vocabulary."""

    def __init__(self, tokenizer_json: str, size: int, end_tokens: Collection[int], token_limit: int) -> None:
        """`size` covers the ids of both the tokenizer and the model."""
        self._ends = sorted(each for each in end_tokens if 0 <= each < token_limit)
        try:
            if not self._ends:
                raise ValueError("the model has no end token")
            self._tokenizer = llguidance.LLTokenizer(tokenizer_json, size, self._ends)
        except ValueError as error:
            raise RequestError(f"structured_outputs cannot be used with this tokenizer: {error}") from error
        self._threads = llguidance.LLExecutor(min(len(os.sched_getaffinity(0)), MASK_THREADS))
        self._compiled = functools.lru_cache(maxsize=64)(functools.partial(_compile, self._tokenizer))

    def compile(self, grammar: str, thinking: Thinking | None = None) -> "functools.partial[Constraint]":
        """A maker of constraints, one for each request."""
        return functools.partial(Constraint, self, self._compiled(grammar), thinking)

    def masks(self, constraints: Sequence[tuple["Constraint", int]], rows: int) -> Masks:
        """Each constraint comes with its row."""
        shape = llguidance.numpy.get_bitmask_shape(rows, self._tokenizer.vocab_size)
        return Masks(shape, functools.partial(self._write, constraints))

    def _write(self, constraints: Sequence[tuple["Constraint", int]], masks: np.ndarray) -> None:
        bound = [(each.matcher, row) for each, row in constraints if not (each.thinking and each.thinking.begun)]
        if bound:
            llguidance.numpy.fill_next_token_bitmask_par(self._threads, bound, masks)
        for each, row in constraints:
            if each.thinking and each.thinking.begun:  # free, except to end without an answer
                masks[row] = -1
                for token in self._ends:
                    masks.view(np.uint8)[row, token // 8] &= 255 - (1 << token % 8)
            elif each.thinking:
                masks.view(np.uint8)[row, each.thinking.start // 8] |= 1 << each.thinking.start % 8


class Constraint:
    def __init__(self, grammars: Grammars, start: llguidance.LLMatcher, thinking: Thinking | None) -> None:
        self.grammars, self._start = grammars, start
        self.thinking = thinking  # None once the answer has begun

    @functools.cached_property
    def matcher(self) -> llguidance.LLMatcher:
        """Copied on first use, so that waiting requests hold none."""
        return self._start.deep_copy()

    @property
    def problem(self) -> str | None:
        """Why llguidance gave up, if it did."""
        return _reason(self.matcher.get_error()) if self.matcher.is_error() else None

    def accepts(self, token: int, is_end: bool) -> bool:
        """Take in a token. False if llguidance has hit one of its limits, after which it allows only an end token."""
        thinking, self.thinking = self.thinking, None
        if thinking and (thinking.begun or token == thinking.start):
            self.thinking = None if token == thinking.end else thinking._replace(begun=True)
            return True
        fits = self.matcher.is_accepting() if is_end else self.matcher.consume_token(token)
        return fits and not self.matcher.is_error()


def grammar_of(asked: StructuredOutputsParams) -> str:
    try:
        if asked.json is not None or asked.json_object:
            schema = {"type": "object"} if asked.json is None else asked.json
            text = _bounded(schema if isinstance(schema, str) else json.dumps(schema))
            options: Any = {"lenient": False} | ({"whitespace_flexible": False} if asked.disable_any_whitespace else {})
            return llguidance.LLMatcher.grammar_from_json_schema(text, overrides=options)
        if asked.choice is not None:
            choices = " | ".join(json.dumps(each, ensure_ascii=False) for each in asked.choice)
            return _bounded(f"start: CHOICE\nCHOICE: {choices}")
        if asked.regex is not None:
            return llguidance.grammar_from("regex", _bounded(asked.regex))
        return llguidance.grammar_from("grammar", _bounded(asked.grammar or "", LONGEST_GRAMMAR))
    except (ValueError, TypeError, RecursionError) as error:
        raise RequestError(f"structured_outputs does not compile: {error!s:.400}") from error


def _bounded(text: str, most: int = LONGEST) -> str:
    if len(text) > most:
        raise ValueError(f"it has {len(text)} characters, and the limit is {most}")
    text.encode()  # refuses lone surrogates
    return text


def _compile(tokenizer: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
    """A warning means that part of the constraint would be ignored, so it counts as an error."""
    with ThreadPoolExecutor(1) as thread, _STACK_SIZE_LOCK:
        usual = threading.stack_size(STACK_BYTES)
        try:
            made = thread.submit(llguidance.LLMatcher, tokenizer, grammar, log_level=0)
        except RuntimeError as error:  # the system has no room for the thread, which must not end the engine
            raise RequestError(f"structured_outputs cannot be compiled: {error}") from error
        finally:
            threading.stack_size(usual)
    matcher = made.result()
    matcher.compute_bitmask()  # the first is the slowest, and may show that the grammar is too complex
    if problems := [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings():
        raise RequestError(f"structured_outputs does not compile: {_reason(problems[0])}")
    return matcher


def _reason(message: str) -> str:
    """Without the dump of the parser or the stack that llguidance adds."""
    reason = message.partition("\n<state>")[0].partition("\n<backtrace>")[0]
    return "no text can match it" if reason == "NoExtensionBias" else reason[:400]
