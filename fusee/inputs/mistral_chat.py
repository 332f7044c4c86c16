"""Encode a conversation with mistral-common. It writes control tokens as ids, so no text can spell one."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from PIL import Image

from fusee.config import TEKKEN
from fusee.errors import RequestError, summary

CALL_ID_LENGTH = 9  # the only one that Mistral's models take


class MistralChat:
    def __init__(self, tekken: bytes) -> None:
        with tempfile.TemporaryDirectory(prefix="fusee-") as folder:  # it reads only files
            (file := Path(folder, TEKKEN)).write_bytes(tekken)
            self._tokenizer = MistralTokenizer.from_file(file)

    def encode(self, messages: Sequence[Mapping[str, Any]], tools: Any, continues: bool) -> list[int]:
        """With one placeholder for each image. A message's content is a list of texts and media."""
        try:
            given = [*map(_message, messages)]
            given[-1] |= {"prefix": True} if continues else {}
            request = ChatCompletionRequest(messages=given, tools=tools or None)
            tokens: list[int] = self._tokenizer.encode_chat_completion(request).tokens
        except Exception as error:  # pydantic's, and its own of several kinds
            raise RequestError(f"mistral-common refused the conversation: {summary(error)}") from error
        images = self._tokenizer.instruct_tokenizer.image_encoder
        return [each for each in tokens if not images or each != images.special_ids.img_end]


def _message(message: Mapping[str, Any]) -> dict[str, Any]:
    """An image of one pixel stands in for each, and gives one placeholder and an end token."""
    parts = [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else {"type": "image", "image": Image.new("RGB", (1, 1))}
        for each in message["content"]
    ]
    result = {"role": message["role"], "content": parts[0].get("text", parts) if len(parts) == 1 else parts}
    if calls := message.get("tool_calls"):
        result["tool_calls"] = [{"id": each["id"][-CALL_ID_LENGTH:], "function": each["function"]} for each in calls]
    if "tool_call_id" in message:
        result["tool_call_id"] = message["tool_call_id"][-CALL_ID_LENGTH:]
    return result
