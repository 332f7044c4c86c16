"""The ways in which a request can bind its output, brought into one: `StructuredOutputsParams`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fusee.errors import RequestError
from fusee.sampling_params import StructuredOutputsParams
from fusee.server.bodies import Chat, Generating
from fusee.server.options import TOOL_FORMATS, ServerOptions

KINDS = "json", "regex", "choice", "grammar"
# With free white space a model can fill its whole budget with it.
PLAIN_SPACING = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}


class ToolUse(NamedTuple):
    form: str  # of the text: a key of `tool_parsers.FORMS`
    names: Sequence[str]  # of the tools on offer
    parallel: bool


def structure_of(asked: Generating) -> StructuredOutputsParams | None:
    outputs = dict(asked.structured_outputs or {})
    compact = outputs.pop("disable_any_whitespace", None)  # no constraint itself, so it may go with any
    given = {f"guided_{kind}": {kind: getattr(asked, f"guided_{kind}")} for kind in KINDS}
    given |= {"structured_outputs": outputs, "response_format": _format(asked.response_format)}
    given = {
        field: {name: each for name, each in kinds.items() if each is not None and (each is not False or name in KINDS)}
        for field, kinds in given.items()
    }
    if len(fields := [field for field, kinds in given.items() if kinds]) > 1:
        raise RequestError(f"A request may have one constraint, and this has {' and '.join(fields)}.")
    if not fields:
        return None
    known = StructuredOutputsParams.__dataclass_fields__
    if unknown := [name for name in given[fields[0]] if name not in known]:
        raise RequestError(f"fusee does not support structured_outputs.{unknown[0]:.60}.")
    return StructuredOutputsParams(**given[fields[0]], disable_any_whitespace=bool(compact))


def tool_use_of(asked: Chat, options: ServerOptions) -> tuple[ToolUse | None, StructuredOutputsParams | None]:
    """How to find calls in the text, and what binds the text."""
    structure, tools = structure_of(asked), dict(map(_tool, asked.tools or ()))
    choice = asked.tool_choice or "auto"
    if choice == "none" or (choice == "auto" and not tools):
        return None, structure
    if choice == "auto":
        if not options.enable_auto_tool_choice:
            raise RequestError('tool_choice "auto" needs the flags --enable-auto-tool-choice and --tool-call-parser.')
        form = TOOL_FORMATS[options.tool_call_parser or ""]
        return None if structure else ToolUse(form, list(tools), asked.parallel_tool_calls), structure
    if not tools:
        raise RequestError("tool_choice asks for a call, but the request has no tools.")
    if structure and not _format(asked.response_format):  # that one describes an answer, and there will be none
        raise RequestError("A request may have one constraint, and a tool_choice that forces a call is one.")
    if choice == "required":
        calls = {"type": "array", "items": {"anyOf": [_call(index, *each) for index, each in enumerate(tools.items())]}}
        schema = calls | {"minItems": 1} | ({} if asked.parallel_tool_calls else {"maxItems": 1})
        return ToolUse("list", list(tools), True), StructuredOutputsParams(json=schema | PLAIN_SPACING)
    if isinstance(choice, str):
        raise RequestError(f'tool_choice must be "none", "auto", "required" or name a function, not {choice!r:.60}.')
    if (name := _tool(choice)[0]) not in tools:
        raise RequestError(f"tool_choice names {name!r:.60}, which is not among the tools.")
    return ToolUse("named", [name], False), StructuredOutputsParams(json=tools[name] | PLAIN_SPACING)


def _format(asked: Mapping[str, Any] | None) -> dict[str, Any]:
    match asked:
        case None | {"type": "text"}:
            return {}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json": schema}
        case {"type": "json_object", "schema": dict(schema)}:
            return {"json": schema}
        case {"type": "json_object"}:
            return {"json_object": True}
    raise RequestError(
        f"response_format must be of type text, json_object, or json_schema with json_schema.schema, not {asked!r:.80}."
    )


def _tool(tool: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Its name, and the schema of its arguments."""
    match tool:
        case {"function": {"name": str(name)} as function} if name and tool.get("type", "function") == "function":
            parameters = function.get("parameters") or {"additionalProperties": False}
            if isinstance(parameters, dict):
                return name, {"type": "object", **parameters}
    raise RequestError(f"tools and tool_choice need a function with a name, and an object as parameters: {tool!r:.80}")


def _call(index: int, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    own_root = {"$id": f"https://tool.invalid/{index}"}  # so that its "#/$defs/..." still lead to its own definitions
    properties = {"name": {"const": name}, "arguments": arguments | own_root}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
