"""The JSON of a choice, as the completions route and the chat route give it."""

import itertools
import secrets
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

from fusee.generation import Generation
from fusee.runtime.request import ListedScores
from fusee.server.choices import Choice, Delta
from fusee.server.intake import Job

LOWEST = -9999.0  # JSON has no infinity


class Form:
    prefix: str  # of the reply's id
    kinds: tuple[str, str]  # the `object` of a whole reply, and of a chunk
    scores_echo: bool

    def __init__(self, generation: Generation, job: Job) -> None:
        self._generation, self._job, self._top = generation, job, job.checked.sampling.logprobs
        self._name = "token_id:{}".format if job.shown.ids_as_tokens else generation.token_text

    def score(self, scores: ListedScores) -> Any:
        """One position's log-probabilities, as an item of `Delta.scores`."""
        raise NotImplementedError

    def opening(self, index: int) -> dict[str, Any] | None:
        """What a stream sends for a choice before its first text."""
        return None

    def entry(self, index: int, delta: Delta, choice: Choice) -> dict[str, Any]:
        """An item of `choices`: the next piece in a stream, and otherwise the whole."""
        raise NotImplementedError

    def place_prompt_facts(self, reply: dict[str, Any], entry: dict[str, Any], facts: dict[str, Any]) -> None:
        raise NotImplementedError

    def _ending(self, delta: Delta, choice: Choice) -> dict[str, Any]:
        ending = {"finish_reason": choice.finish_reason, "stop_reason": choice.stop_reason}
        return ending | {"token_ids": delta.tokens} if self._job.shown.token_ids else ending

    def _likeliest(self, scores: ListedScores) -> list[tuple[int, float]]:
        tokens, values, _ = scores
        pairs = zip(tokens[1 : 1 + (self._top or 0)], values[1:], strict=False)
        return [(token, max(value, LOWEST)) for token, value in pairs]


class CompletionForm(Form):
    prefix, kinds, scores_echo = "cmpl", ("text_completion", "text_completion"), True

    def __init__(self, generation: Generation, job: Job) -> None:
        super().__init__(generation, job)
        self._offsets: dict[int, int] = {}  # by choice

    def score(self, scores: ListedScores) -> tuple[str, float | None, dict[str, float] | None]:
        (token, *_), values, _ = scores
        if not values:  # a prompt's first token
            return self._name(token), None, None
        own, top = max(values[0], LOWEST), dict[str, float]()
        for each, value in (*self._likeliest(scores), (token, own)):
            top.setdefault(self._name(each), value)  # parts of characters all have the same name
        return self._name(token), own, top

    def entry(self, index: int, delta: Delta, choice: Choice) -> dict[str, Any]:
        logprobs = None
        if self._top is not None:
            names, values, tops = ([each[part] for each in delta.scores] for part in range(3))
            *offsets, self._offsets[index] = itertools.accumulate(map(len, names), initial=self._offsets.get(index, 0))
            logprobs = {"text_offset": offsets, "token_logprobs": values, "tokens": names, "top_logprobs": tops}
        return {"index": index, "text": delta.content, "logprobs": logprobs, **self._ending(delta, choice)}

    def place_prompt_facts(self, reply: dict[str, Any], entry: dict[str, Any], facts: dict[str, Any]) -> None:
        entry |= facts


class ChatForm(Form):
    prefix, kinds, scores_echo = "chatcmpl", ("chat.completion", "chat.completion.chunk"), False

    def __init__(self, generation: Generation, job: Job) -> None:
        super().__init__(generation, job)
        self._calls = Counter[int]()  # by choice

    def score(self, scores: ListedScores) -> dict[str, Any]:
        top = [self._described(*each) for each in self._likeliest(scores)]
        return self._described(scores[0][0], max(scores[1][0], LOWEST)) | {"top_logprobs": top}

    def opening(self, index: int) -> dict[str, Any]:
        return {"index": index, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}

    def entry(self, index: int, delta: Delta, choice: Choice) -> dict[str, Any]:
        job, calls = self._job, self._tool_calls(index, delta) if delta.calls else []
        message: dict[str, Any] = {"content": delta.content} if delta.content else {}
        if not job.shown.stream:
            message = {"role": "assistant", "content": delta.content or (None if calls or delta.reasoning else "")}
        if delta.reasoning and job.shown.reasoning:  # vLLM has had both names
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        if calls:
            message["tool_calls"] = calls
        entry = {"index": index, "delta" if job.shown.stream else "message": message, **self._ending(delta, choice)}
        if choice.finish_reason == "stop" and self._calls[index] and job.tools and job.tools.form != "named":
            entry["finish_reason"] = "tool_calls"
        entry["logprobs"] = None if self._top is None else {"content": delta.scores}
        return entry

    def place_prompt_facts(self, reply: dict[str, Any], entry: dict[str, Any], facts: dict[str, Any]) -> None:
        reply |= facts

    def _described(self, token: int, logprob: float) -> dict[str, Any]:
        return {"token": self._name(token), "logprob": logprob, "bytes": self._generation.token_bytes(token)}

    def _tool_calls(self, index: int, delta: Delta) -> list[dict[str, Any]]:
        calls: list[dict[str, Any]] = []
        for name, arguments in delta.calls:
            if name is not None:
                self._calls[index] += 1
                calls.append({"id": _call_id(), "type": "function", "function": {"name": name, "arguments": ""}})
            elif not calls:
                calls.append({"function": {"arguments": ""}})
            calls[-1]["function"]["arguments"] += arguments
            if self._job.shown.stream:
                calls[-1]["index"] = self._calls[index] - 1
        return calls


def joined(deltas: Sequence[Delta]) -> Delta:
    content, reasoning = "".join(each.content for each in deltas), "".join(each.reasoning for each in deltas)
    lists = ([item for each in deltas for item in getattr(each, name)] for name in ("calls", "tokens", "scores"))
    return Delta(content, reasoning, *lists)


def _call_id() -> str:
    """Mistral's templates accept only nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
