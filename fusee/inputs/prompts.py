"""Check prompts, and give each its token ids."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusee.errors import RequestError
from fusee.inputs.tokenizer import Tokenizer

PromptType: TypeAlias = str | Mapping[str, Any] | Sequence[int]

FIELDS = "prompt", "prompt_token_ids", "cache_salt"
LONGEST_TEXT = 2**21


class Prompt(NamedTuple):
    text: str | None
    tokens: np.ndarray  # int32
    salt: bytes  # 32 bytes; only prompts with the same one share cached pages


class PromptReader(NamedTuple):
    tokenizer: Tokenizer
    vocabulary: int
    max_model_len: int

    def read(
        self, prompts: Sequence[PromptType], add_special_tokens: bool = True, keep: slice = slice(None)
    ) -> list[Prompt]:
        """`keep` truncates each prompt's tokens."""
        names = ["The prompt"] if len(prompts) == 1 else [f"Prompt {index}" for index in range(len(prompts))]
        given = [self._unpack(name, prompt, keep != slice(None)) for name, prompt in zip(names, prompts, strict=True)]
        texts = [text for text, tokens, _ in given if tokens is None]
        encoded = iter(self.tokenizer.encode(texts, add_special_tokens) if texts else ())
        return [
            Prompt(text, self._check(name, next(encoded) if tokens is None else tokens, keep), salt)
            for name, (text, tokens, salt) in zip(names, given, strict=True)
        ]

    def _unpack(self, name: str, prompt: PromptType, truncates: bool) -> tuple[Any, Any, bytes]:
        """The text and the token ids, of which one may be None; and the salt."""
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        for field, value in prompt.items():
            if field not in FIELDS and value is not None:
                raise RequestError(f"{name} has the field {field!r:.60}, which fusee does not support.")
        text, tokens, word = map(prompt.get, FIELDS)
        if word is not None and not (isinstance(word, str) and word):
            raise RequestError(f"cache_salt must be a string that is not empty, not {word!r:.60}.")
        # A hash of its own kind, so that no salt can equal the key of a page.
        salt = hashlib.blake2s(word.encode(errors="surrogatepass")).digest() if word else bytes(32)
        if tokens is not None:
            return text, tokens, salt
        if not isinstance(text, str):
            raise RequestError(f"{name} must be a string, or a dict with prompt or prompt_token_ids.")
        if not text:
            raise RequestError(f"{name} is empty.")
        # Tokenizing takes time and memory, so a text that cannot fit is refused without it.
        most = self.max_model_len
        if not truncates and len(text) > 8 * most and len(text) > self.tokenizer.longest_token * most:
            raise too_long(name, f"{len(text)} characters", most)
        self.check_size(name, text)
        return text, None, salt

    def check_size(self, name: str, text: str) -> None:
        """Tokenizing takes about 200 bytes of memory for each of the text."""
        if len(text) > (most := max(LONGEST_TEXT, 16 * self.max_model_len)):
            raise too_long(name, f"{len(text)} characters, of which up to {most} are read", self.max_model_len)

    def _check(self, name: str, given: Any, keep: slice) -> np.ndarray:
        # numpy would pad each item to the longest string among them, so a small list could take all memory.
        nested = isinstance(given, list | tuple) and not {str, list, tuple}.isdisjoint(map(type, given))
        try:
            tokens = np.asarray(None if nested else given)
        except ValueError:  # ragged lists
            tokens = np.asarray(None)
        if tokens.size == 0:
            raise RequestError(f"{name} is empty.")
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
            raise RequestError(f"{name} must be a string, or have a flat list of integers as prompt_token_ids.")
        if len(tokens := tokens[keep]) >= self.max_model_len:
            raise too_long(name, f"{len(tokens)} tokens", self.max_model_len)
        for token in (tokens.min(), tokens.max()):
            if not 0 <= token < self.vocabulary:
                raise RequestError(f"{name} has {token} in prompt_token_ids; the vocabulary has {self.vocabulary} ids.")
        return tokens.astype(np.int32)


def too_long(name: str, size: str, most: int) -> RequestError:
    """Clients that shorten a conversation and try again look for the words of the second sentence."""
    return RequestError(
        f"{name} is too long: it has {size}, and max_model_len is {most}. "
        f"This model's maximum context length is {most} tokens, for the prompt and at least one token of output."
    )
