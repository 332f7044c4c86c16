"""Turn generated tokens into text, at once or as they come."""

from collections.abc import Sequence

from fusee.inputs.tokenizer import Tokenizer

BROKEN = "\ufffd"  # what a decoder gives for part of a character
CONTEXT_TOKENS = 5


class Detokenizer:
    """A token's text depends on what precedes it (a leading space, the bytes of a character), so context is kept."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._held: list[int] = []
        # A character has at most four bytes, so one of four tails starts on a whole one.
        tails = [list(prompt[-CONTEXT_TOKENS - extra :]) for extra in range(4)]
        self._context = next((tail for tail in tails if not tokenizer.decode(tail).startswith(BROKEN)), tails[0])

    def push(self, tokens: Sequence[int], last: bool = False) -> str:
        """The text that these tokens complete. Part of a character is held back until the `last` call."""
        self._held += tokens
        before, after = self._tokenizer.decode(self._context), self._tokenizer.decode(self._context + self._held)
        text = after.removeprefix(before if after.startswith(before) else before.rstrip(BROKEN))
        if not last and (not text or text.endswith(BROKEN)):
            return ""
        self._context, self._held = self._held, []
        return text
