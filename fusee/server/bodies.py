"""The bodies of requests, and their decoding. A null counts as a field that is left out."""

import codecs
import functools
import logging
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from fusee import vllm_arguments
from fusee.errors import RequestError

logger = logging.getLogger(__name__)


class Body(Struct, kw_only=True):
    model: str = ""


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Generating(Body, kw_only=True):
    """Fields that are None here take the model's default, or that of `SamplingParams`."""

    n: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None

    max_tokens: int | None = None
    best_of: int | None = None
    use_beam_search: bool = False
    length_penalty: float = 1.0
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"
    cache_salt: str | None = None

    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    stream: bool = False
    stream_options: StreamOptions = field(default_factory=StreamOptions)
    echo: bool = False
    request_id: str | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None


class Completion(Generating, kw_only=True):
    prompt: str | list[Any]
    logprobs: int | bool | None = None
    add_special_tokens: bool = True


class Chat(Generating, kw_only=True):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template: str | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)


class Detokenize(Body, kw_only=True):
    tokens: list[int]


def parse(data: bytes) -> dict[str, Any]:
    try:
        fields = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=dict[str, Any])
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise RequestError(f"The body must be a JSON object in UTF-8: {error}") from None
    return {name: value for name, value in fields.items() if value is not None}


def convert[Kind: Body](fields: dict[str, Any], kind: type[Kind]) -> Kind:
    """As in vLLM, a number may come as a string, and a field that nobody defines is ignored."""
    table = vllm_arguments.HTTP
    if others := sorted(fields.keys() - kind.__struct_fields__ - table.harmless):
        table.screen({name: fields[name] for name in others if name in table.neutral or name.startswith("guided_")})
        for name in [each for each in others if each not in table.neutral][:8]:
            _warn_once(name[:60])
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        raise RequestError(f"{error!s:.300}".replace("`$.", "`")) from None


@functools.lru_cache(maxsize=256)
def _warn_once(name: str) -> None:
    logger.warning("Ignoring the unknown request field %r.", name)
