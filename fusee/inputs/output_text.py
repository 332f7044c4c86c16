"""A request's text as it grows: cut at a stop string, and held back while it may still become one."""

from collections.abc import Sequence

from fusee.inputs.detokenizer import Detokenizer


class OutputText:
    def __init__(self, detokenizer: Detokenizer, stops: Sequence[str], keep_stop: bool, min_tokens: int) -> None:
        self._detokenizer, self._stops, self._keep_stop, self._min_tokens = detokenizer, stops, keep_stop, min_tokens
        self._reach = max(map(len, stops), default=1) - 1  # how far back a match can begin
        self._tail = ""  # the last `_reach` characters, which are not yet settled
        self.pieces: list[str] = []  # settled text
        self.count = 0  # tokens taken in
        self.stop: str | None = None

    def push(self, token: int) -> bool:
        """True if the token completes a stop string."""
        self.count += 1
        text, old = self._tail + self._detokenizer.push([token]), len(self._tail)
        seen = text + self._detokenizer.pending  # a token can end a stop string, and begin a character
        stops = self._stops if self.count > self._min_tokens else ()
        starts = [(seen.find(stop, max(old + 1 - len(stop), 0)), stop) for stop in stops if stop in seen]
        if found := [(start + len(stop), start, stop) for start, stop in starts if start >= 0]:
            end, start, self.stop = min(found)
            text, settled = seen[: end if self._keep_stop else start], end
        else:
            settled = max(len(text) - self._reach, 0)
        self.pieces.append(text[:settled])
        self._tail = text[settled:]
        return self.stop is not None

    def extend(self, tokens: Sequence[int]) -> bool:
        """As `push` for each token, up to the one that completes a stop string."""
        if self._stops:
            return self.stop is not None or any(map(self.push, tokens))
        self.count += len(tokens)
        self.pieces.append(self._detokenizer.push(tokens))
        return False

    def take(self) -> str:
        """The settled text, which is then forgotten."""
        pieces, self.pieces = self.pieces, []
        return "".join(pieces)

    def finish(self, tokens: Sequence[int], with_end_token: bool = False) -> None:
        """Settle all, after the `tokens` that were not pushed. An end token is treated like a stop string."""
        if self.stop is None:
            spoken = tokens[:-1] if with_end_token and not self._keep_stop else tokens
            self.pieces.append(self._tail + self._detokenizer.push(spoken, last=True))
            self.count, self._tail = self.count + len(tokens), ""
