"""From a request's bytes to a checked job. This keeps no state, so a large body can be read in another process."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from fusee.config import MISTRAL
from fusee.errors import RequestError, SettingsError, check_integer, too_long
from fusee.generation import Checked, Generation
from fusee.inputs.chat import Rendered
from fusee.inputs.media_parts import media_data, web_addresses
from fusee.inputs.prompts import Prompt
from fusee.runtime.order import Thinking
from fusee.sampling_params import BeamSearchParams, SamplingParams, StructuredOutputsParams
from fusee.server import bodies
from fusee.server.bodies import Chat, Completion, Generating
from fusee.server.constraints import ToolUse, structure_of, tool_use_of
from fusee.server.failures import ApiError
from fusee.server.options import THINKING_MARKERS, ServerOptions

MOST_LOGPROBS = 2**24  # in one reply
SAMPLING_FIELDS = tuple(
    each.name for each in dataclasses.fields(SamplingParams) if each.name in Generating.__struct_fields__
)
# Beams are ranked by the model's own log-probabilities, and end only at an end token.
NOT_WITH_BEAMS = (
    *("presence_penalty", "frequency_penalty", "logit_bias", "allowed_token_ids", "bad_words", "min_tokens"),
    *("stop", "stop_token_ids", "structured_outputs"),
)


class Shown(NamedTuple):
    """What the reply is to hold."""

    stream: bool
    usage: bool  # as a stream's last chunk
    running_usage: bool  # in every chunk
    token_ids: bool
    ids_as_tokens: bool
    prompt_logprobs: bool
    output: bool  # not with max_tokens 0
    reasoning: bool


class Job(NamedTuple):
    prompts: list[Prompt]
    checked: Checked
    beams: BeamSearchParams | None
    shown: Shown
    request_id: str | None
    echoes: list[str] | None = None  # for each prompt, the text that opens the reply
    tools: ToolUse | None = None
    thinking: Thinking | None = None

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.checked.parameters.n

    def most_logprobs(self, max_model_len: int) -> int:
        (parameters, sampling, _), lengths = self.checked, [len(prompt.tokens) for prompt in self.prompts]
        outputs = sum(min(parameters.max_tokens or 0, max_model_len - length) for length in lengths)
        tops = (outputs, sampling.logprobs), (sum(lengths), sampling.prompt_logprobs)
        return parameters.n * sum(count * (top + 1) for count, top in tops if top is not None)


class HasMedia(Exception):
    """Read this body again in a worker, with the content of these web addresses."""

    @property
    def urls(self) -> list[str]:
        return list(self.args)


class Intake:
    def __init__(
        self, generation: Generation, options: ServerOptions, defaults: Mapping[str, Any], media_folder: object = None
    ) -> None:
        self._generation, self._reader, self._options, self._defaults = generation, generation.reader, options, defaults
        self._tokenizer, self._media_folder = self._reader.tokenizer, media_folder
        self._markers = THINKING_MARKERS[options.reasoning_parser] if options.reasoning_parser else ()
        if self._tokenizer.kind == MISTRAL:
            assert self._tokenizer.mistral_chat  # loaded now, since that takes a second
        self._marker_ids = self._tokenizer.ids_of(self._markers)
        if len(self._marker_ids) < len(self._markers):
            raise SettingsError(
                f"This --reasoning-parser needs the tokens {self._markers}, and the tokenizer lacks one."
            )

    def completion(self, data: bytes) -> Job:
        asked = self._convert(bodies.parse(data), Completion)
        several = isinstance(asked.prompt, list) and asked.prompt and isinstance(asked.prompt[0], str | list)
        given = list(asked.prompt) if several else [asked.prompt]
        prompts = self._prompts(
            asked, [{"prompt" if isinstance(each, str) else "prompt_token_ids": each} for each in given]
        )
        logprobs = None if asked.logprobs is False else asked.logprobs
        job = self._job(asked, prompts, 16, logprobs, structure_of(asked))
        if not asked.echo:
            return job
        echoes = [
            self._tokenizer.decode(tokens.tolist(), False) if text is None or asked.truncate_prompt_tokens else text
            for text, tokens, *_ in prompts
        ]
        return job._replace(echoes=echoes)

    def chat(self, data: bytes, fetched: Mapping[str, bytes] | None = None) -> Job:
        asked = self._convert(bodies.parse(data), Chat)
        if asked.top_logprobs and not asked.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.")
        (tools, structure), chat = tool_use_of(asked, self._options), self._render(asked)
        if asked.max_completion_tokens is not None:
            asked.max_tokens = asked.max_completion_tokens
        logprobs = asked.top_logprobs if asked.logprobs else None
        job = self._job(asked, self._chat_prompts(asked, chat, fetched), None, logprobs, structure)
        last = asked.messages[-1]
        repeats = asked.echo and last["role"] == "assistant" and isinstance(last.get("content"), str)
        thinking = self._thinking(chat.text, last.get("content") if asked.continue_final_message else None)
        return job._replace(echoes=[last["content"]] if repeats else None, tools=tools, thinking=thinking)

    def tokenize(self, data: bytes, fetched: Mapping[str, bytes] | None = None) -> bytes:
        fields = bodies.parse(data)
        spells = fields.pop("return_token_strs", False)
        asked = self._convert(fields, Chat) if "messages" in fields else self._convert(fields, Completion)
        chat = self._render(asked) if isinstance(asked, Chat) else None
        text = chat.text if chat else getattr(asked, "prompt", None)
        if not isinstance(text, str):
            raise RequestError("prompt must be a string.")
        self._reader.check_size("The prompt", text)
        if isinstance(asked, Chat) and chat and (chat.parts or chat.tokens):
            tokens = self._chat_prompts(asked, chat, fetched)[0].tokens.tolist()
        else:
            (tokens,) = self._tokenizer.encode([text], asked.add_special_tokens)
        spellings = [*map(self._tokenizer.backend.id_to_token, tokens)] if spells else None
        reply = {"count": len(tokens), "max_model_len": self._reader.max_model_len, "tokens": tokens}
        return msgspec.json.encode(reply | {"token_strs": spellings})

    def detokenize(self, data: bytes) -> bytes:
        tokens, size = self._convert(bodies.parse(data), bodies.Detokenize).tokens, self._reader.vocabulary
        for token in (min(tokens, default=0), max(tokens, default=0)):
            check_integer(RequestError, "A token id in tokens", token, 0, max(size, self._tokenizer.id_limit) - 1)
        return msgspec.json.encode({"prompt": self._tokenizer.decode(tokens, skip_special_tokens=False)})

    def _convert[Kind: bodies.Body](self, fields: dict[str, Any], kind: type[Kind]) -> Kind:
        asked = bodies.convert(fields, kind)
        if asked.model:
            check_model(self._options, asked.model)
        return asked

    def _render(self, asked: Chat) -> Rendered:
        if asked.chat_template is not None and not self._options.trust_request_chat_template:
            raise RequestError("A chat_template in a request is a program, and needs --trust-request-chat-template.")
        variables = dict(self._options.default_chat_template_kwargs)
        if asked.reasoning_effort:
            variables |= {
                "reasoning_effort": asked.reasoning_effort,
                "enable_thinking": asked.reasoning_effort != "none",
            }
        variables |= {"tools": asked.tools or None, "documents": asked.documents, **asked.chat_template_kwargs}
        variables |= {name: getattr(asked, name) for name in ("add_generation_prompt", "continue_final_message")}
        template = asked.chat_template or self._options.chat_template
        return self._reader.render(asked.messages, template, self._options.chat_template_content_format, variables)

    def _chat_prompts(self, asked: Chat, chat: Rendered, fetched: Mapping[str, bytes] | None) -> list[Prompt]:
        if chat.parts and fetched is None:
            raise HasMedia(*web_addresses(chat.parts))
        data = media_data(chat.parts, fetched or {}, self._media_folder)
        return self._prompts(
            asked, [chat.fields | {"multi_modal_data": data, "mm_processor_kwargs": asked.mm_processor_kwargs}]
        )

    def _thinking(self, text: str, continued: object) -> Thinking | None:
        """Templates open the thoughts for the model, close them to turn thinking off, or leave both to the model."""
        if not self._markers:
            return None
        start, end = self._markers
        is_open = text.rfind(start) > text.rfind(end)
        begun = is_open and (text.rstrip().endswith(start) or continued is not None)
        if not begun and (continued or text.rstrip().endswith(end)):
            return None
        return Thinking(self._marker_ids[0], self._marker_ids[1], begun)

    def _prompts(self, asked: Completion | Chat, given: list[dict[str, Any]]) -> list[Prompt]:
        choices, most = len(given) * (asked.n or 1), self._options.max_open_requests
        if choices > most:
            raise RequestError(f"n times the number of prompts is {choices}, and --max-open-requests is {most}.")
        keep, count = slice(None), asked.truncate_prompt_tokens
        if count is not None:
            count = max(self._reader.max_model_len - (asked.max_tokens or 1), 1) if count == -1 else count
            check_integer(RequestError, "truncate_prompt_tokens", count, 1, self._reader.max_model_len)
            keep = slice(-count, None) if asked.truncation_side == "left" else slice(count)
        prompts = [each | {"cache_salt": asked.cache_salt} for each in given]
        return self._reader.read(prompts, asked.add_special_tokens, keep)

    def _job(
        self,
        asked: Completion | Chat,
        prompts: list[Prompt],
        usual_max_tokens: int | None,
        logprobs: int | None,
        structure: StructuredOutputsParams | None,
    ) -> Job:
        max_tokens = asked.max_tokens
        room, longest = prompts[0].longest or self._reader.max_model_len, max(len(prompt.tokens) for prompt in prompts)
        if max_tokens is not None and longest + max_tokens > room:
            raise too_long("The request", f"{longest} tokens of prompt and max_tokens {max_tokens}", room)
        if asked.best_of not in (None, asked.n or 1):
            raise RequestError("fusee does not support a best_of that differs from n.")
        if asked.stream and asked.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed.")
        given = {name: value for name in SAMPLING_FIELDS if (value := getattr(asked, name)) is not None}
        given |= {"logprobs": logprobs, "structured_outputs": structure, "stop": asked.stop or None}
        only_scores = max_tokens == 0 and isinstance(asked, Completion)
        most = self._defaults.get("max_tokens") if usual_max_tokens is None else usual_max_tokens
        given["max_tokens"] = 1 if only_scores else (most or room) if max_tokens is None else max_tokens
        if asked.echo and isinstance(asked, Completion) and logprobs is not None:
            given.setdefault("prompt_logprobs", logprobs)
        parameters, usage = SamplingParams(**{**self._defaults, **given}), asked.stream_options
        as_ids = asked.return_tokens_as_token_ids
        shown = Shown(
            stream=asked.stream,
            usage=bool(usage.include_usage or self._options.enable_force_include_usage),
            running_usage=bool(usage.include_usage and usage.continuous_usage_stats),
            token_ids=asked.return_token_ids,
            ids_as_tokens=self._options.return_tokens_as_token_ids if as_ids is None else as_ids,
            prompt_logprobs=asked.prompt_logprobs is not None,
            output=not only_scores,
            reasoning=not isinstance(asked, Chat) or asked.include_reasoning,
        )
        beams = self._beams(asked, parameters) if asked.use_beam_search else None
        job = Job(prompts, self._generation.check(parameters), beams, shown, asked.request_id)
        if (count := job.most_logprobs(room)) > MOST_LOGPROBS:
            raise RequestError(
                f"The reply could hold {count} log-probabilities, and the limit is {MOST_LOGPROBS}. "
                "Lower max_tokens or n, or send fewer prompts."
            )
        return job

    def _beams(self, asked: Generating, parameters: SamplingParams) -> BeamSearchParams:
        self._generation.check_beams()
        refused = [name for name in NOT_WITH_BEAMS if getattr(parameters, name)]
        refused += ["repetition_penalty"] * (asked.repetition_penalty not in (None, 1))
        if refused := refused + ["prompt_logprobs"] * (parameters.prompt_logprobs is not None):
            raise RequestError(f"use_beam_search cannot be combined with {', '.join(refused)}.")
        if not 0 <= (parameters.logprobs or 0) <= 2 * parameters.n:
            raise RequestError(f"With use_beam_search, logprobs may be at most twice n, not {parameters.logprobs}.")
        most = min(parameters.max_tokens or 1, self._reader.max_model_len)
        return BeamSearchParams(parameters.n, most, parameters.ignore_eos, length_penalty=asked.length_penalty)


def check_model(options: ServerOptions, name: str) -> None:
    if name not in options.served_model_name:
        served = options.served_model_name[0]
        raise ApiError(
            404, f"The model {name!r:.200} does not exist. This server has {served!r}, and no LoRA.", "model"
        )
