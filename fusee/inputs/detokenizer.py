"""Turn generated tokens into text, at once or as they come."""

import functools
from collections.abc import Collection, Sequence

import numpy as np

from fusee.inputs.tokenizer import Tokenizer

BROKEN = "\ufffd"  # what a decoder gives for part of a character
CONTEXT_TOKENS = 5
PATIENCE = 32  # tries in a row that complete no text, before they are spaced out


class Detokenizer:
    """A token's text depends on what precedes it (a leading space, the bytes of a character), so context is kept."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] | np.ndarray, hidden: Collection[int] = ()) -> None:
        self._decode, self._hidden = functools.partial(tokenizer.decode, skip_special_tokens=False), hidden
        self._held: list[int] = []
        self._failures = self._next_try = 0
        self.pending = ""  # the whole characters among what is held back
        self._prompt = prompt

    @functools.cached_property
    def _context(self) -> list[int]:
        """Found on first use, so that a large batch does not wait for it to start."""
        shown = [token for token in map(int, self._prompt[-CONTEXT_TOKENS - 3 :]) if token not in self._hidden]
        # A character has at most four bytes, so one of four tails starts on a whole one.
        tails = [shown[-CONTEXT_TOKENS - extra :] for extra in range(4)]
        return next((tail for tail in tails if not self._decode(tail).startswith(BROKEN)), tails[0])

    def push(self, tokens: Sequence[int], last: bool = False) -> str:
        """The text that these tokens complete. Part of a character is held back until the `last` call."""
        self._held += [token for token in tokens if token not in self._hidden]
        if not self._held or (len(self._held) < self._next_try and not last):
            return ""
        before, after = self._decode(self._context), self._decode(self._context + self._held)
        if not after.startswith(before):
            before = before.rstrip(BROKEN)
        # Broken bytes can spoil the context.
        text = after[len(before) :] if after.startswith(before) else self._decode(self._held)
        if not last and (not text or text.endswith(BROKEN)):
            self.pending, self._failures = text.rstrip(BROKEN), self._failures + 1
            if self._failures > PATIENCE:  # or endless broken bytes would take quadratic time
                self._next_try = len(self._held) * 9 // 8
            return ""
        self._context, self._held, self.pending = self._held, [], ""
        self._failures = self._next_try = 0
        return text
