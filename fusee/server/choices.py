"""Turn one choice's tokens into what a reader gets: thoughts, content and tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fusee.generation import Generation
from fusee.inputs.prompts import Prompt
from fusee.server.intake import Job
from fusee.server.messages import Ended
from fusee.server.tool_parsers import MARKERS, Call, ToolParser


@dataclass(slots=True)
class Delta:
    content: str = ""
    reasoning: str = ""
    calls: Sequence[Call] = ()
    tokens: Sequence[int] = ()
    scores: list[Any] = field(default_factory=list)  # for each token, in the form of the reply


class Choice:
    def __init__(self, generation: Generation, job: Job, prompt: Prompt) -> None:
        self._generation, self._thinking = generation, job.thinking
        markers = generation.reader.tokenizer.ids_of(MARKERS.get(job.tools.form, ())) if job.tools else []
        self._text = generation.text(prompt, job.checked.parameters, frozenset([*markers, *(job.thinking or ())[:2]]))
        self._tools = job.tools and ToolParser(job.tools)
        self.count = 0  # of tokens, up to the one that ends the choice
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None

    def advance(self, tokens: list[int], ended: Ended | None) -> Delta:
        """`ended` comes with the last tokens. A stop string may end the choice before them."""
        end_token = tokens[-1] if ended and ended.with_end_token else None
        spoken, before = tokens if end_token is None else tokens[:-1], self._text.count
        delta = Delta()
        if self._thinking:
            spoken = self._think(spoken, delta)
        if self._text.extend(spoken) or ended:
            self._text.finish(() if end_token is None else [end_token], end_token is not None)
            self.finish_reason = "stop" if self._text.stop or not ended else ended.reason
            self.stop_reason = self._generation.stop_reason(self._text, end_token)
        if self._thinking:
            delta.reasoning += self._text.take()
        else:
            delta.content = self._text.take()
        if self._tools:
            delta.content, delta.calls = self._tools.push(delta.content, last=self.finish_reason is not None)
        delta.tokens, self.count = tokens[: self._text.count - before], self._text.count
        return delta

    def _think(self, tokens: list[int], delta: Delta) -> list[int]:
        """Take in the markers among the tokens and what lies between them, and return the rest.

        This goes by token, as the grammar does. Text that only spells a marker ends no thought.
        """
        assert self._thinking
        start, end, begun = self._thinking
        if tokens and not begun:
            self._thinking = self._thinking._replace(begun=True) if tokens[0] == start else None
            return tokens if self._thinking is None else self._think(self._mark(tokens, 0, delta), delta)
        if end in tokens and not self._text.stop:
            self._thinking = None
            return self._mark(tokens, tokens.index(end), delta)
        return tokens

    def _mark(self, tokens: list[int], at: int, delta: Delta) -> list[int]:
        self._text.extend(tokens[: at + 1])
        self._text.finish(())
        delta.reasoning += self._text.take().removesuffix(self._generation.token_text(tokens[at]))
        return tokens[at + 1 :]
