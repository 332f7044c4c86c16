"""A request's text as it grows: cut at a stop string, and held back while it may still become one."""

from collections.abc import Sequence

from fusee.inputs.detokenizer import Detokenizer


class OutputText:
    def __init__(self, detokenizer: Detokenizer, stops: Sequence[str], keep_stop: bool, min_tokens: int) -> None:
        self._detokenizer, self._stops, self._keep_stop, self._min_tokens = detokenizer, stops, keep_stop, min_tokens
        self._reach = max(map(len, stops), default=1) - 1  # how far back a match can begin
        self._tail = ""  # the last `_reach` characters, which are not yet settled
        self.pieces: list[str] = []  # settled text; only ever appended to
        self.count = 0  # tokens taken in
        self.stop: str | None = None

    def push(self, token: int) -> bool:
        """True if the token completes a stop string."""
        self.count += 1
        text, old = self._tail + self._detokenizer.push([token]), len(self._tail)
        seen = text + self._detokenizer.pending  # a token can end a stop string, and begin a character
        stops = self._stops if self.count > self._min_tokens else ()
        starts = [(seen.find(stop, max(old + 1 - len(stop), 0)), stop) for stop in stops]
        if found := [(start + len(stop), start, stop) for start, stop in starts if start >= 0]:
            end, start, self.stop = min(found)
            text, settled = seen[: end if self._keep_stop else start], end
        else:
            settled = max(len(text) - self._reach, 0)
        self.pieces.append(text[:settled])
        self._tail = text[settled:]
        return self.stop is not None

    def finish(self, tokens: Sequence[int]) -> None:
        """Settle the rest. `tokens` are those that were not pushed, and belong to the text."""
        if self.stop is None:
            self.pieces.append(self._tail + self._detokenizer.push(tokens, last=True))
