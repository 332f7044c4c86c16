"""Check prompts, and give each its token ids."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusee.errors import RequestError
from fusee.inputs.tokenizer import Tokenizer

PromptType: TypeAlias = str | Mapping[str, Any] | Sequence[int]


class Prompt(NamedTuple):
    text: str | None
    tokens: np.ndarray  # int32


class PromptReader(NamedTuple):
    tokenizer: Tokenizer
    vocabulary: int
    max_model_len: int

    def read(self, prompts: Sequence[PromptType], add_special_tokens: bool = True) -> list[Prompt]:
        names = ["The prompt"] if len(prompts) == 1 else [f"Prompt {index}" for index in range(len(prompts))]
        given = [self._unpack(name, prompt) for name, prompt in zip(names, prompts, strict=True)]
        texts = [text for text, tokens in given if tokens is None]
        encoded = iter(self.tokenizer.encode(texts, add_special_tokens) if texts else ())
        return [
            Prompt(text, self._check(name, next(encoded) if tokens is None else tokens))
            for name, (text, tokens) in zip(names, given, strict=True)
        ]

    def _unpack(self, name: str, prompt: PromptType) -> tuple[Any, Any]:
        """The text and the token ids, of which one may be None."""
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        for field, value in prompt.items():
            if field not in ("prompt", "prompt_token_ids") and value is not None:
                raise RequestError(f"{name} has the field {field!r:.60}, which fusee does not support.")
        text, tokens = prompt.get("prompt"), prompt.get("prompt_token_ids")
        if tokens is not None:
            return text, tokens
        if not isinstance(text, str):
            raise RequestError(f"{name} must be a string, or a dict with prompt or prompt_token_ids.")
        if not text:
            raise RequestError(f"{name} is empty.")
        # Tokenizing takes time and memory, so a text that cannot fit is refused without it.
        most = self.max_model_len
        if len(text) > 8 * most and len(text) > self.tokenizer.longest_token * most:
            raise RequestError(f"{name} is too long: it has {len(text)} characters, and max_model_len is {most}.")
        return text, None

    def _check(self, name: str, given: Any) -> np.ndarray:
        try:
            tokens = np.asarray(given)
        except ValueError:  # ragged lists
            tokens = np.asarray(None)
        if tokens.size == 0:
            raise RequestError(f"{name} is empty.")
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
            raise RequestError(f"{name} must be a string, or have a flat list of integers as prompt_token_ids.")
        if len(tokens) >= self.max_model_len:
            raise RequestError(
                f"{name} is too long: it has {len(tokens)} tokens, and max_model_len is {self.max_model_len}, "
                "which must leave room for at least one token of output."
            )
        for token in (tokens.min(), tokens.max()):
            if not 0 <= token < self.vocabulary:
                raise RequestError(f"{name} has {token} in prompt_token_ids; the vocabulary has {self.vocabulary} ids.")
        return tokens.astype(np.int32)
