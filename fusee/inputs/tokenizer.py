"""A checkpoint's tokenizer and chat templates, as transformers resolves them."""

import functools
import importlib.util
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import tokenizers

from fusee.config import MISTRAL, PLAIN, TEKKEN
from fusee.errors import CheckpointError, RequestError, SettingsError, summary

if TYPE_CHECKING:
    from fusee.inputs.mistral_chat import MistralChat

FILES = BACKEND, REST, OWN = "tokenizer.json", "tokenizer_rest.json", "tokenizer_tekken.json"
# A byte-level vocabulary spells a visible byte as itself, and the others, in order, as the letters from U+0100 on.
VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
BYTE_OF_LETTER = MappingProxyType(
    {chr(byte): byte for byte in VISIBLE}
    | {chr(letter): byte for letter, byte in enumerate(sorted({*range(256)} - {*VISIBLE}), 256)}
)


@dataclass(frozen=True)
class Tokenizer:
    backend: tokenizers.Tokenizer
    chat_templates: Mapping[str, str]  # by name: "default", and for some models "tool_use"
    special_tokens: Mapping[str, Any]  # "bos_token" and the like, which templates may use
    id_limit: int  # one past the greatest id. Ids may have gaps, so this is not the vocabulary's size.
    kind: str = PLAIN
    tekken: bytes = b""  # the file, for Mistral's kind

    def encode(self, texts: Sequence[str], add_special_tokens: bool) -> list[list[int]]:
        try:
            for text in texts:
                text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"The prompt is not valid Unicode: {error}.") from None
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        begin = self.special_token_id("bos_token")
        # A text that spells the begin token itself does not get a second one from the tokenizer.
        return [
            each.ids[1:] if each.ids[:2] == [begin, begin] and each.special_tokens_mask[0] else each.ids
            for each in encodings
        ]

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        text: str = self.backend.decode(tokens, skip_special_tokens=skip_special_tokens)
        return text

    def token_text(self, token: int) -> str:
        """As it reads after other text. Some decoders strip a space from the start."""
        context, text = self._plain_start
        return self.decode([*context, token], skip_special_tokens=False).removeprefix(text)

    def token_bytes(self, token: int) -> list[int]:
        """Exact also for a token that holds part of a character."""
        text, spelling = self.token_text(token), self.backend.id_to_token(token) or ""
        if "\ufffd" in text and re.fullmatch("<0x[0-9A-F]{2}>", spelling):
            return [int(spelling[1:-1], 16)]
        if "\ufffd" in text and all(each in BYTE_OF_LETTER for each in spelling):
            return [BYTE_OF_LETTER[each] for each in spelling]
        return list(text.encode())

    def ids_of(self, tokens: Sequence[str]) -> list[int]:
        """Of those that are in the vocabulary."""
        return [each for each in map(self.backend.token_to_id, tokens) if each is not None]

    def special_token_id(self, role: str) -> int | None:
        token = self.special_tokens.get(role)
        return None if token is None else self.backend.token_to_id(token)

    @functools.cached_property
    def _plain_start(self) -> tuple[list[int], str]:
        tokens = self.backend.encode("a", add_special_tokens=False).ids
        return tokens, self.decode(tokens, skip_special_tokens=False)

    @functools.cached_property
    def mistral_chat(self) -> "MistralChat":
        from fusee.inputs.mistral_chat import MistralChat

        return MistralChat(self.tekken)

    @functools.cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(token for token, added in self.backend.get_added_tokens_decoder().items() if added.special)

    @functools.cached_property
    def longest_token(self) -> int:
        """An upper bound on the characters in one token."""
        return max(map(len, self.backend.get_vocab()))


def to_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    rest = [
        dict(tokenizer.chat_templates),
        dict(tokenizer.special_tokens),
        tokenizer.id_limit,
        tokenizer.kind,
        tokenizer.backend.encode_special_tokens,
    ]
    return {BACKEND: tokenizer.backend.to_str().encode(), REST: json.dumps(rest).encode(), OWN: tokenizer.tekken}


def from_files(files: Mapping[str, bytes]) -> Tokenizer:
    backend = tokenizers.Tokenizer.from_buffer(files[BACKEND])
    templates, special_tokens, id_limit, kind, backend.encode_special_tokens = json.loads(files[REST])
    return Tokenizer(backend, templates, special_tokens, id_limit, kind, files[OWN])


def transformers_tokenizer(folder: Path, kind: str, trust_remote_code: bool) -> Any:
    """transformers' own tokenizer object. It mends known faults of tokenizer.json, so that is not read directly."""
    import transformers

    if kind == MISTRAL and not importlib.util.find_spec("mistral_common"):
        raise SettingsError("Mistral's tokenizer needs mistral-common. Install fusee with its extra: fusee[mistral].")
    try:
        if kind == MISTRAL:
            return _from_tekken(folder / TEKKEN)
        options = {"trust_remote_code": trust_remote_code, "mistral_format": False}
        if kind == PLAIN:
            return transformers.AutoTokenizer.from_pretrained(folder, **options)
        processor = transformers.AutoProcessor.from_pretrained(folder, **options)
        processor.tokenizer.chat_template = processor.chat_template or processor.tokenizer.chat_template
        return processor.tokenizer
    except Exception as error:  # the loaders raise anything from KeyError to a bare Exception
        raise CheckpointError(f"Cannot load the tokenizer in {folder}: {summary(error)}") from error


def _from_tekken(file: Path) -> Any:
    """The same vocabulary in the library that streams and grammars use."""
    from mistral_common.integrations.chat_templates.chat_templates import convert_tokenizer_to_chat_template
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    converted = convert_tekken_tokenizer(str(file), convert_tokenizer_to_chat_template(str(file)))
    converted.add_bos_token = True
    return converted


def load_tokenizer(folder: Path, kind: str, trust_remote_code: bool) -> Tokenizer:
    resolved = transformers_tokenizer(folder, kind, trust_remote_code)
    backend = getattr(resolved, "backend_tokenizer", None)
    # With its files missing, transformers makes a tokenizer of nothing but the special tokens.
    if backend is None or backend.get_vocab_size() <= len(resolved.added_tokens_decoder) + 1:
        raise CheckpointError(f"{folder} has no usable tokenizer: it needs a tokenizer.json.")
    backend.no_truncation()
    backend.no_padding()
    templates = resolved.chat_template or {}
    named = {"default": templates} if isinstance(templates, str) else templates
    limit, tekken = max(backend.get_vocab().values()) + 1, (folder / TEKKEN).read_bytes() if kind == MISTRAL else b""
    return Tokenizer(backend, named, resolved.special_tokens_map, limit, kind, tekken)
