"""Turn generated tokens into text, at once or as they come."""

import functools
from collections.abc import Sequence

import numpy as np

from fusee.inputs.tokenizer import Tokenizer

BROKEN = "\ufffd"  # what a decoder gives for part of a character
CONTEXT_TOKENS = 5


class Detokenizer:
    """A token's text depends on what precedes it (a leading space, the bytes of a character), so context is kept."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] | np.ndarray, skip_special: bool = True) -> None:
        self._decode = functools.partial(tokenizer.decode, skip_special_tokens=skip_special)
        self._held: list[int] = []
        self.pending = ""  # the whole characters among what is held back
        # A character has at most four bytes, so one of four tails starts on a whole one.
        tails = [list(map(int, prompt[-CONTEXT_TOKENS - extra :])) for extra in range(4)]
        self._context = next((tail for tail in tails if not self._decode(tail).startswith(BROKEN)), tails[0])

    def push(self, tokens: Sequence[int], last: bool = False) -> str:
        """The text that these tokens complete. Part of a character is held back until the `last` call."""
        self._held += tokens
        before, after = self._decode(self._context), self._decode(self._context + self._held)
        start = next((each for each in (before, before.rstrip(BROKEN)) if after.startswith(each)), None)
        text = self._decode(self._held) if start is None else after[len(start) :]  # broken bytes can spoil the context
        if not last and (not text or text.endswith(BROKEN)):
            self.pending = text.rstrip(BROKEN)
            return ""
        self._context, self._held, self.pending = self._held, [], ""
        return text
