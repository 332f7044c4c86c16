"""Check prompts, and give each its token ids."""

import array
import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusee.config import Settings
from fusee.errors import RequestError, too_long
from fusee.inputs.chat import Conversation, Rendered, render_chat
from fusee.inputs.media import MediaReader, Prepare, as_list, shared
from fusee.inputs.media_items import Item, MediaForm
from fusee.inputs.tokenizer import Tokenizer

type PromptType = str | Mapping[str, Any] | Sequence[int]

FIELDS = "prompt", "prompt_token_ids", "cache_salt"
MEDIA_FIELDS = "multi_modal_data", "mm_processor_kwargs", "multi_modal_uuids"  # items are known by content, not by name
LONGEST_TEXT = 2**21


class Prompt(NamedTuple):
    text: str | None
    tokens: np.ndarray  # int32
    salt: bytes  # 32 bytes; only prompts with the same one share cached pages
    media: tuple[Item, ...] = ()
    longest: int | None = None  # the length that it can reach, if its media leave less than max_model_len

    @property
    def media_bytes(self) -> int:
        return sum(each.input.bits.nbytes for each in self.media)


class PromptReader(NamedTuple):
    tokenizer: Tokenizer
    vocabulary: int
    max_model_len: int
    media: MediaReader | None = None

    def read(
        self, prompts: Sequence[PromptType], add_special_tokens: bool = True, keep: slice = slice(None)
    ) -> list[Prompt]:
        """`keep` truncates each prompt's tokens."""
        return [each if isinstance(each, Prompt) else each() for each in self.begin(prompts, add_special_tokens, keep)]

    def begin(
        self, prompts: Sequence[PromptType], add_special_tokens: bool = True, keep: slice = slice(None)
    ) -> list[Prompt | Callable[[], Prompt]]:
        """The quick part of reading. For a prompt with media it gives the rest as a call, which any thread may make."""
        names = ["The prompt"] if len(prompts) == 1 else [f"Prompt {index}" for index in range(len(prompts))]
        given = [self._unpack(name, prompt, keep != slice(None)) for name, prompt in zip(names, prompts, strict=True)]
        texts = [text for text, tokens, _ in given if tokens is None]
        encoded = iter(self.tokenizer.encode(texts, add_special_tokens) if texts else ())
        begun, prepare = list[Prompt | Callable[[], Prompt]](), self.media and shared(self.media.prepare)
        for name, prompt, (text, tokens, salt) in zip(names, prompts, given, strict=True):
            sources, options = self._sources(name, prompt) if isinstance(prompt, Mapping) else ([], {})
            plain = Prompt(text, self._check(name, next(encoded) if tokens is None else tokens, keep), salt)
            if sources and keep != slice(None):
                raise RequestError("A prompt with media cannot be truncated.")
            if self.media:
                self.media.check_placeholders(name, plain.tokens, len(sources))
            begun.append(
                functools.partial(self._with_media, name, plain, sources, options, prepare) if sources else plain
            )
        return begun

    def with_media(
        self, form: MediaForm, settings: Settings, prepare: Prepare, longest_beside: Callable[[Sequence[int]], int]
    ) -> "PromptReader":
        marker = form.marker.format(self.tokenizer.backend.id_to_token(form.placeholder))
        return self._replace(
            media=MediaReader(form, marker, settings.most_items(form.modality), prepare, longest_beside)
        )

    def render(self, conversation: Conversation, template: str | None, form: str, variables: Any) -> Rendered:
        """Too many items are refused here, before any is fetched."""
        marker = self.media.marker if self.media else ""
        rendered = render_chat(self.tokenizer, conversation, template, marker, form, **variables)
        for modality, count in Counter(each.modality for each in rendered.parts).items():
            self._check_count("The conversation", modality, count)
        return rendered

    def _check_count(self, name: str, modality: str, count: int) -> None:
        if self.media is None:
            raise RequestError(
                f"{name} has {modality!r:.60} input, but this model takes only text, or limit_mm_per_prompt is 0."
            )
        self.media.check_count(name, modality, count)

    def _sources(self, name: str, prompt: Mapping[str, Any]) -> tuple[list[object], Mapping[str, Any]]:
        data, options = (dict[str, Any]() if prompt.get(field) is None else prompt[field] for field in MEDIA_FIELDS[:2])
        if not isinstance(data, Mapping) or not isinstance(options, Mapping):
            raise RequestError(f"{name} must have dicts as multi_modal_data and mm_processor_kwargs.")
        sources: list[object] = []
        for modality, given in data.items():
            if listed := as_list(modality, given):
                self._check_count(name, modality, len(listed))
                sources += listed
        return sources, options

    def _with_media(self, name: str, plain: Prompt, *given: Any) -> Prompt:
        assert self.media is not None
        tokens, items, longest = self.media.read(name, plain.tokens, self.max_model_len, *given)
        return plain._replace(tokens=tokens, media=items, longest=longest)

    def _unpack(self, name: str, prompt: PromptType, truncates: bool) -> tuple[Any, Any, bytes]:
        """The text and the token ids, of which one may be None; and the salt."""
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        for field, value in prompt.items():
            if field not in FIELDS + MEDIA_FIELDS and value is not None:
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
        try:  # for a list, numpy is slower, and would pad each item to the longest string among them
            tokens = np.asarray(array.array("q", given) if isinstance(given, list | tuple) else given)
        except (TypeError, ValueError, OverflowError):
            tokens = np.asarray(None)
        if tokens.size == 0:
            raise RequestError(f"{name} is empty.")
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu" or isinstance(given[0], bool):
            raise RequestError(f"{name} must be a string, or have a flat list of integers as prompt_token_ids.")
        if len(tokens := tokens[keep]) >= self.max_model_len:
            raise too_long(name, f"{len(tokens)} tokens", self.max_model_len)
        own = tokens[tokens != self.media.form.placeholder] if self.media else tokens  # which may lie past the others
        for token in (own.min(initial=0), own.max(initial=0)):
            if not 0 <= token < self.vocabulary:
                raise RequestError(f"{name} has {token} in prompt_token_ids; the vocabulary has {self.vocabulary} ids.")
        return tokens.astype(np.int32)
