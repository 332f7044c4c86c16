"""Turn a conversation into a prompt with the model's chat template.

This sets Jinja up as transformers does. Importing transformers' own renderer would add over a second to a start.
"""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jinja2.ext
import jinja2.sandbox

from fusee.config import CONTENT_FORMATS, MISTRAL, PLAIN
from fusee.errors import RequestError, SettingsError, summary
from fusee.inputs.media_parts import Part, media_part
from fusee.inputs.tokenizer import Tokenizer

type Conversation = Sequence[Mapping[str, Any]]

CUT = "\U0010fffdcut here "  # marks the end of a message to continue; its space shows whether the template trims
PROBE = "a-message-to-try-the-template"


class GenerationBlocks(jinja2.ext.Extension):
    """Templates mark the assistant's text for training with {% generation %}. Here that has no effect."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        parser.stream.skip()
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class Rendered(NamedTuple):
    text: str
    parts: list[Part]  # its images and clips
    tokens: list[int] | None = None  # if those are not simply the text's

    @property
    def fields(self) -> dict[str, Any]:
        """As a prompt, less its media."""
        return {"prompt": self.text, "prompt_token_ids": self.tokens}


def render_chat(
    tokenizer: Tokenizer,
    conversation: Conversation,
    template: str | None,
    marker: str = "",
    content_format: str = "auto",
    /,
    **options: Any,
) -> Rendered:
    """`options` are those of transformers' `apply_chat_template`, and any variable that the template reads.

    `marker` is written for an image or a clip if the template is given only text.
    """
    named, is_mistrals = tokenizer.chat_templates, template is None and tokenizer.kind == MISTRAL
    if template is None:
        template = named.get("tool_use" if options.get("tools") and "tool_use" in named else "default")
    if template is None:
        raise RequestError("This model has no chat template. Give one (chat_template), or send a plain prompt.")
    if not isinstance(conversation, list | tuple) or not conversation:
        raise RequestError("A conversation must be a list of at least one message.")
    if content_format not in CONTENT_FORMATS:
        raise RequestError(
            f"chat_template_content_format must be one of {CONTENT_FORMATS}, not {content_format!r:.60}."
        )
    template, continues = named.get(template, template), options.pop("continue_final_message", False)
    if continues and options.get("add_generation_prompt"):
        raise RequestError("continue_final_message needs add_generation_prompt=False.")
    messages = [_plain(each, template) for each in conversation]
    media = [part for message in messages for part in message["content"] if isinstance(part, Part)]
    if is_mistrals:
        tokens = tokenizer.mistral_chat.encode(messages, options.get("tools"), continues)
        return Rendered(tokenizer.decode(tokens, skip_special_tokens=False), media, tokens)
    if continues:
        parts = messages[-1]["content"]
        parts.append(parts.pop() + CUT if parts and isinstance(parts[-1], str) else CUT)
    forms = content_format != "openai", content_format == "openai"
    if content_format == "auto" and (marker or tokenizer.kind != PLAIN):
        forms = _forms(template)
    for message in messages:
        message["content"] = _content(message, marker, *forms)
    variables = {**tokenizer.special_tokens, "tools": None, "documents": None, **options, "messages": messages}
    try:
        text = _compiled(template).render(variables)
    except Exception as error:  # a template is a program, and may fail in any way
        raise RequestError(f"The chat template refused the conversation: {summary(error)}") from error
    if not continues:
        return Rendered(text, media)
    kept, found, rest = text.rpartition(CUT.rstrip())
    if not found:
        raise RequestError("The chat template leaves out the final message, so it cannot be continued.")
    return Rendered(kept if rest.startswith(" ") else kept.rstrip(), media)


def check_template(template: str) -> None:
    try:
        _compiled(template)
    except jinja2.TemplateSyntaxError as error:
        raise SettingsError(f"The chat template has an error in line {error.lineno}: {error.message}") from error
    if "messages" not in template:
        raise SettingsError("The chat template never reads `messages`.")


@functools.lru_cache(maxsize=16)
def _compiled(template: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationBlocks, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes HTML
    functions = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.datetime.now().strftime(form)}
    return environment.from_string(template, functions)


@functools.lru_cache(maxsize=16)
def _forms(template: str) -> tuple[bool, bool]:
    """Whether it writes out a content that is a string, and one that is a list of parts. Some drop either silently."""

    def writes(content: object) -> bool:
        try:
            text = _compiled(template).render(
                messages=[{"role": "user", "content": content}], bos_token="", eos_token=""
            )
        except Exception:
            return False
        return PROBE in text and repr(PROBE) not in text

    return writes(PROBE), writes([_listed(PROBE)])


def _content(message: Mapping[str, Any], marker: str, takes_text: bool, takes_parts: bool) -> Any:
    """A template prints a list as Python where it expects text, and many expect parts only from the user."""
    parts = message["content"]
    is_text = all(isinstance(each, str) for each in parts) and (len(parts) <= 1 or message["role"] != "user")
    if takes_parts and not (takes_text and is_text):
        return [*map(_listed, parts)]
    return "\n".join(each if isinstance(each, str) else marker for each in parts)


def _listed(part: str | Part) -> dict[str, str]:
    """With the further keys that the first templates of Pixtral and Qwen2-Audio read."""
    if isinstance(part, str):
        return {"type": "text", "text": part, "content": part}
    return {"type": part.modality, part.modality: ""}


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _plain(message: Any, template: str) -> dict[str, Any]:
    """As templates expect it, from the form in which OpenAI's clients send it. Its content is left as a list."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"A message must be a dict with a role and a content, not {message!r:.60}.")
    content = message.get("content")
    if content is None and message["role"] not in ("assistant", "tool"):
        raise RequestError(f"A message with the role {message['role']!r:.60} has no content.")
    parts = content if isinstance(content, list | tuple) else ["" if content is None else content]
    plain = {name: value for name, value in message.items() if value is not None and value != []}
    plain["content"] = [*map(_part, parts)]
    if plain["role"] == "developer" and "developer" not in template:
        plain["role"] = "system"
    if "reasoning" in plain:
        plain.setdefault("reasoning_content", plain["reasoning"])
    if "tool_calls" in plain:
        calls = plain["tool_calls"]
        plain["tool_calls"] = [*map(_plain_call, calls if isinstance(calls, list | tuple) else [None])]
    return plain


def _part(part: Any) -> str | Part:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
    if media := media_part(part):
        return media
    raise RequestError(f"A message's content must be text, images or audio, not {part!r:.60}.")


def _plain_call(call: Any) -> dict[str, Any]:
    """With its arguments as an object. A template would quote their JSON a second time."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        raise RequestError(f"tool_calls must be a list of objects that each have a function, not {call!r:.60}.")
    arguments = function.get("arguments") or {}
    try:
        function = {**function, "arguments": json.loads(arguments) if isinstance(arguments, str) else arguments}
    except ValueError as error:
        raise RequestError(f"The arguments of a call in tool_calls are not valid JSON: {error}.") from None
    return {**call, "function": function} if "function" in call else function
