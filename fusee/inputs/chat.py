"""Turn a conversation into a prompt with the model's chat template."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from fusee.errors import RequestError, summary
from fusee.inputs.tokenizer import Tokenizer

Conversation: TypeAlias = Sequence[Mapping[str, Any]]


def render_chat(tokenizer: Tokenizer, conversation: Conversation, template: str | None, **options: Any) -> str:
    """`options` are those of transformers' `apply_chat_template`, and any variable that the template reads."""
    from transformers.utils.chat_template_utils import render_jinja_template

    named = tokenizer.chat_templates
    if template is None:
        template = named.get("tool_use" if options.get("tools") and "tool_use" in named else "default")
    if template is None:
        raise RequestError("This model has no chat template. Pass chat_template, or use generate.")
    if not isinstance(conversation, list | tuple) or not conversation:
        raise RequestError("A conversation must be a list of at least one message.")
    messages = [_plain(message) for message in conversation]
    variables = {**tokenizer.special_tokens, **options}
    try:
        texts, _ = render_jinja_template([messages], chat_template=named.get(template, template), **variables)
    except Exception as error:  # a template is a program, and may fail in any way
        raise RequestError(f"The chat template refused the conversation: {summary(error)}") from error
    return str(texts[0])


def _plain(message: Any) -> dict[str, Any]:
    """With its content as one string. A template for text would print a list of parts as Python."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"A message must be a dict with a role and a content, not {message!r:.60}.")
    content = message.get("content")
    if content is None and not message.get("tool_calls"):
        raise RequestError(f"A message with the role {message['role']!r:.60} has no content.")
    parts = content if isinstance(content, list | tuple) else ["" if content is None else content]
    texts: list[Any] = [
        part.get("text") if isinstance(part, Mapping) and part.get("type") == "text" else part for part in parts
    ]
    for text in texts:
        if not isinstance(text, str):
            raise RequestError(f"A message's content must be text, not {text!r:.60}.")
    return {**message, "content": "\n".join(texts)}
