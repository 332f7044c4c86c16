"""The server's own settings, under vLLM's names where it has them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from fusee.errors import SettingsError, check_integer

TOOL_FORMATS = MappingProxyType(
    {"hermes": "hermes", "llama3_json": "llama", "llama4_json": "llama", "mistral": "mistral"}
)
THINKING_MARKERS = MappingProxyType(
    {
        **dict.fromkeys(("deepseek_r1", "deepseek_v3", "glm45", "qwen3"), ("<think>", "</think>")),
        "mistral": ("[THINK]", "[/THINK]"),
    }
)


@dataclass(frozen=True)
class ServerOptions:
    """docs/server.md describes each."""

    served_model_name: Sequence[str]
    host: str = "127.0.0.1"
    port: int = 8000
    root_path: str = ""
    api_key: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    ssl_keyfile: str | None = None
    ssl_certfile: str | None = None
    chat_template: str | None = None  # its text
    chat_template_content_format: str = "auto"
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    trust_request_chat_template: bool = False
    enable_auto_tool_choice: bool = False
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    return_tokens_as_token_ids: bool = False
    enable_prompt_tokens_details: bool = False
    enable_force_include_usage: bool = False
    enable_log_requests: bool = False
    max_log_len: int | None = None
    disable_log_stats: bool = False
    max_body_bytes: int = 16 * 2**20
    max_open_requests: int = 16384
    client_timeout: int = 120
    shutdown_timeout: int = 25

    def __post_init__(self) -> None:
        check_integer(SettingsError, "--port", self.port, 0, 65535)
        if self.enable_auto_tool_choice and not self.tool_call_parser:
            raise SettingsError(f"--enable-auto-tool-choice needs --tool-call-parser: {', '.join(TOOL_FORMATS)}.")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise SettingsError("--ssl-keyfile needs --ssl-certfile.")
        if not all(self.api_key):
            raise SettingsError("--api-key is empty. Give a key, or leave the flag out to serve without one.")
        if re.search(r"[\s{}%?#]|//", self.root_path):
            raise SettingsError(f"--root-path must be a plain path, such as /llm, and is {self.root_path!r}.")

    def paths(self, route: str) -> list[str]:
        """Where a route answers. Some proxies take the root path off, and some leave it on."""
        root = self.root_path.strip("/")
        return [route, f"/{root}{route}"] if root else [route]
