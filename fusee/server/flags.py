"""The command line of `fusee serve`, which takes what `vllm serve` takes."""

import argparse
import dataclasses
import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

from fusee import vllm_arguments
from fusee.config import CONTENT_FORMATS
from fusee.errors import SettingsError, summary
from fusee.flag_types import count, json_object
from fusee.server.options import THINKING_MARKERS, TOOL_FORMATS, ServerOptions

UNIMPLEMENTED = vllm_arguments.ENGINE, vllm_arguments.SERVER
SHORT_FLAGS = MappingProxyType(
    {
        "compilation_config": "-cc",
        "data_parallel_size": "-dp",
        "optimization_level": "-O",
        "pipeline_parallel_size": "-pp",
    }
)
LISTS = "cudagraph_capture_sizes", "lora_modules"
DOTTED = re.compile(r"(--[\w-]+|-cc)(\.[\w-]+)+")
SWITCHES = (
    "async_",
    "calculate_",
    "disable_",
    "enable_",
    "language_",
    "log_error_",
    "skip_",
    "use_",
)  # how the names of flags with no value begin


def add_server_flags(add: Callable[..., Any]) -> None:
    def switch(flag: str, text: str) -> None:
        add(flag, action=argparse.BooleanOptionalAction, help=text)

    add("model", nargs="?", help="a hub name or a checkpoint's folder")
    add("--model", dest="model_flag", metavar="MODEL", help="the same, as a flag")
    add("--hf-token", metavar="TOKEN", help="for a private model (default: HF_TOKEN)")
    add("--config", metavar="FILE", help="a YAML file of flags; the command line wins")
    add("--host", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=int, help="default: 8000")
    add("--root-path", metavar="PATH", help="serve every route under this prefix too")
    add("--api-key", nargs="+", metavar="KEY", help="require one of these keys (default: VLLM_API_KEY)")
    add("--allowed-origins", type=_origins, metavar="JSON", help="web pages that may call, such as '[\"*\"]'")
    add("--ssl-certfile", metavar="FILE", help="serve HTTPS with this certificate")
    add("--ssl-keyfile", metavar="FILE", help="its key, unless that file holds it")
    add("--served-model-name", nargs="+", metavar="NAME", help="names for the model (default: MODEL)")
    add("--chat-template", metavar="FILE", help="a Jinja template, or its text, in place of the model's")
    add("--chat-template-content-format", choices=CONTENT_FORMATS, help="give it a message as text, or as its parts")
    add("--default-chat-template-kwargs", type=json_object, metavar="JSON", help="variables for the template")
    switch("--trust-request-chat-template", "let requests bring their own template")
    switch("--enable-auto-tool-choice", "let the model decide whether to call tools")
    add("--tool-call-parser", choices=TOOL_FORMATS, help="the form in which the model writes calls")
    add("--reasoning-parser", choices=THINKING_MARKERS, help="split the model's thoughts from its answer")
    switch("--return-tokens-as-token-ids", "name tokens in log-probabilities token_id:N")
    switch("--enable-prompt-tokens-details", "report cached tokens in usage")
    switch("--enable-force-include-usage", "end every stream with its usage")
    switch("--enable-log-requests", "log each request's prompts and parameters")
    add("--max-log-len", type=_from_zero, metavar="N", help="the most characters or ids of a prompt to log")
    switch("--disable-log-stats", "log no throughput line")
    add("--max-body-bytes", type=count, metavar="N", help="default: 16M")
    add("--max-open-requests", type=count, metavar="N", help="running and waiting choices together (default: 16384)")
    add(
        "--client-timeout",
        type=count,
        metavar="SECONDS",
        help="for a body to arrive or a reader to read (default: 120)",
    )
    add("--step-timeout", type=count, metavar="SECONDS", help="until a step counts as hung (default: 60; CPU 1800)")
    add("--shutdown-timeout", type=_from_zero, metavar="SECONDS", help="for open requests to finish (default: 25)")
    for name in _unimplemented_names():
        flags = ["--" + name.replace("_", "-"), *filter(None, [SHORT_FLAGS.get(name)])]
        if name.startswith(SWITCHES) and name != "disable_access_log_for_endpoints":
            add(*flags, action=argparse.BooleanOptionalAction, help=argparse.SUPPRESS)
        else:
            add(*flags, nargs="+" if name in LISTS else None, help=argparse.SUPPRESS)


def with_config(arguments: Sequence[str]) -> list[str]:
    """The arguments after `serve`, with those of a --config file before them."""
    arguments = _without_dots(arguments)
    finder = argparse.ArgumentParser("fusee serve", add_help=False, allow_abbrev=False)
    finder.add_argument("--config")
    if (path := finder.parse_known_args(arguments)[0].config) is None:
        return list(arguments)
    import yaml

    try:
        fields = yaml.safe_load(Path(path).expanduser().read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise SettingsError(f"Cannot read --config {path}: {' '.join(str(error).split())}") from error
    if not isinstance(fields, dict):
        raise SettingsError(f"--config {path} must map flags to values, as in `port: 8000`.")
    words = [word for name, value in fields.items() for word in _words(str(name).lstrip("-").replace("_", "-"), value)]
    return [*words, f"--config={path}", *arguments]  # that flag ends a list before it


def server_options(given: argparse.Namespace, unknown: Sequence[str]) -> ServerOptions:
    """Also settles `given.model`."""
    if unknown:
        flags = [word.partition("=")[0] for word in unknown if word.startswith("-")]
        raise SettingsError(f"fusee serve does not support {', '.join(flags or unknown)}.")
    values = {name: value for name, value in vars(given).items() if value is not None}
    for table in UNIMPLEMENTED:
        table.screen({name: _literal(values[name]) for name in _unimplemented_names(table) if name in values})
    given.model = given.model or given.model_flag
    if not given.model:
        raise SettingsError("Name a model: fusee serve MODEL")
    if given.hf_token:
        os.environ["HF_TOKEN"] = given.hf_token
    values.setdefault("served_model_name", [given.model])
    values.setdefault("api_key", list(filter(None, [os.environ.get("VLLM_API_KEY")])))
    if given.chat_template is not None:
        values["chat_template"] = _template(given.chat_template)
    return ServerOptions(
        **{each.name: values[each.name] for each in dataclasses.fields(ServerOptions) if each.name in values}
    )


def _unimplemented_names(*tables: vllm_arguments.Unimplemented) -> list[str]:
    names = {name for table in tables or UNIMPLEMENTED for name in (*table.harmless, *table.neutral)}
    return sorted(names - ServerOptions.__dataclass_fields__.keys())


def _without_dots(arguments: Sequence[str]) -> list[str]:
    """As in vLLM, `--flag.a.b=1 --flag.c 2` stands for `--flag='{"a": {"b": 1}, "c": 2}'`."""
    kept, objects, words = [], dict[str, Any](), iter(arguments)
    for word in words:
        name, sign, value = word.partition("=")
        if not DOTTED.fullmatch(name):
            kept.append(word)
            continue
        flag, _, path = name.partition(".")
        *outer, key = flag, *path.replace("-", "_").split(".")
        inner = objects
        for each in outer:
            if not isinstance(inner := inner.setdefault(each, {}), dict):
                raise SettingsError(f"{name} sets a key of {each}, which is not an object.")
        if (given := value if sign else next(words, "--")).startswith("--"):
            raise SettingsError(f"{name} needs a value.")
        inner[key] = _literal(given.lower() if given in ("True", "False") else given)
    if both := objects.keys() & {word.partition("=")[0] for word in kept}:
        raise SettingsError(f"Give {min(both)} as JSON or key by key, not both.")
    return [*kept, *(f"{flag}={json.dumps(fields)}" for flag, fields in objects.items())]


def _words(name: str, value: Any) -> list[str]:
    if value is None or value == []:
        return []
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    if isinstance(value, dict) or (isinstance(value, list) and name == "allowed-origins"):
        return [f"--{name}={json.dumps(value, default=str)}"]
    return [f"--{name}", *map(str, value)] if isinstance(value, list) else [f"--{name}={value}"]


def _literal(value: Any) -> Any:
    try:
        return None if value == "None" else json.loads(value)
    except (TypeError, ValueError):
        return value


def _template(given: str) -> str:
    from fusee.inputs.chat import check_template

    try:
        text = given if "{" in given else Path(given).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"Cannot read --chat-template {given} as UTF-8 text: {summary(error)}") from error
    check_template(text)
    return text


def _origins(text: str) -> list[str]:
    origins = _literal(text)
    if not isinstance(origins, list) or not all(isinstance(each, str) for each in origins):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON list of strings")
    return origins


def _from_zero(text: str) -> int:
    return 0 if text == "0" else count(text)
