"""Find tool calls in a model's text as it grows. The result does not depend on how the text is cut into pieces.

A form is a generator that reads the text, and yields whenever it needs more. What is not a whole, valid call
is given back as content.
"""

import re
from collections.abc import Callable, Generator, Mapping
from types import MappingProxyType
from typing import NamedTuple

import msgspec

from fusee.server.constraints import ToolUse

type Reading[Result] = Generator[None, None, Result]

# These may be special tokens, which must then reach the text.
MARKERS = MappingProxyType(
    {"hermes": ("<tool_call>", "</tool_call>"), "llama": ("<|python_tag|>",), "mistral": ("[TOOL_CALLS]", "[ARGS]")}
)
SPACE, NAME = re.compile(r"\s*"), re.compile(r"[\w.-]*")
BETWEEN_BRACKETS, IN_STRING = re.compile(r'[^"{}\[\]]*'), re.compile(r'[^"\\]*')


class Call(NamedTuple):
    name: str | None  # None if this continues the last call's arguments
    arguments: str


class Spelled(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()


class ToolParser:
    def __init__(self, use: ToolUse) -> None:
        self.use = use
        self._text, self._at, self._ended = "", 0, False
        self._taken: list[str] = []  # read, but not yet known to be content or a call
        self._space: list[str] = []  # content that is dropped if a call follows
        self._content: list[str] = []
        self._calls: list[Call] = []
        self._count, self._after_call = 0, False
        self._reading = FORMS[use.form](self)

    def push(self, text: str, last: bool) -> tuple[str, list[Call]]:
        """The content and the calls that are now certain."""
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last
        next(self._reading, None)
        content, calls = "".join(self._content + (self._space if last else [])), self._calls
        self._content, self._calls = [], []
        return content, calls

    def take(self, count: int) -> str:
        self._taken.append(text := self._text[self._at : self._at + count])
        self._at += len(text)
        return text

    def peek(self, count: int) -> Reading[str]:
        """Fewer characters only at the end."""
        while len(self._text) - self._at < count and not self._ended:
            yield
        return self._text[self._at : self._at + count]

    def run_of(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Take the longest run of a class of characters."""
        parts = []
        while (yield from self.peek(1)) and (run := pattern.match(self._text, self._at)) and run[0]:
            parts.append(self.take(len(run[0])))
        return "".join(parts)

    def skip(self, literal: str) -> Reading[bool]:
        """Take white space, and then the literal if it follows."""
        yield from self.run_of(SPACE)
        for count in range(1, len(literal) + 1):
            if (yield from self.peek(count)) != literal[:count]:
                return False
        return bool(self.take(len(literal)))

    def object_text(self) -> Reading[str]:
        """Take white space, and a JSON object up to its closing brace. It may be invalid, or cut off."""
        if not (yield from self.skip("{")):
            return ""
        first, depth, in_string = len(self._taken) - 1, 1, False
        while depth:
            yield from self.run_of(IN_STRING if in_string else BETWEEN_BRACKETS)
            if not (mark := self.take(1)):
                break
            if mark == "\\":
                self.take(len((yield from self.peek(1))))
            in_string ^= mark == '"'
            depth += (mark in "{[") - (mark in "}]")
        return "".join(self._taken[first:])

    def content_until(self, marker: str | None) -> Reading[bool]:
        """All up to the marker is content, and so is what was taken before. True once the marker is taken."""
        while not marker or (found := self._text.find(marker, self._at)) < 0:
            rest = self._text[self._at :]
            starts = range(1, 0 if self._ended else len(marker or ""))
            self.take(len(rest) - max((size for size in starts if rest.endswith((marker or "")[:size])), default=0))
            self._say()
            if self._ended:
                return False
            yield
        self.take(found - self._at)
        self._say()
        return bool(self.take(len(marker)))

    def call(self, name: str | None, arguments: str) -> None:
        """What was taken is this call."""
        self._count += name is not None
        if self.use.parallel or self._count == 1:
            self._calls.append(Call(name, arguments))
        self.drop()

    def drop(self) -> None:
        self._taken, self._space, self._after_call = [], [], True

    def unread(self) -> str:
        return self._text[self._at :]

    def _say(self) -> None:
        text, self._taken = "".join(self._taken), []
        text = text.lstrip() if self._after_call else text
        if spoken := text.rstrip():
            self._content += [*self._space, spoken]
            self._space, self._after_call = [], False
        self._space.append(text[len(spoken) :])


def _spelled_call(parser: ToolParser, must_be_offered: bool = False) -> Reading[bool]:
    """{"name": ..., "arguments": {...}}, where some models say "parameters"."""
    try:
        spelled = msgspec.json.decode((yield from parser.object_text()), type=Spelled)
        given = bytes(spelled.arguments or spelled.parameters).decode()
        arguments = msgspec.json.decode(given) if given.startswith('"') else given  # some quote the object
    except (msgspec.MsgspecError, RecursionError):
        return False
    if must_be_offered and not (given and spelled.name in parser.use.names):
        return False
    return _accept(parser, spelled.name, "{}" if arguments in ("", "null") else arguments)


def _accept(parser: ToolParser, name: str, arguments: str) -> bool:
    try:
        msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
    except (msgspec.MsgspecError, RecursionError):
        return False
    if name:
        parser.call(name, arguments)
    return bool(name)


def _calls_of_list(parser: ToolParser) -> Reading[None]:
    """After its opening bracket."""
    while (yield from _spelled_call(parser)):
        if not (yield from parser.skip(",")):
            if (yield from parser.skip("]")):
                parser.drop()
            return
        parser.drop()


def _hermes(parser: ToolParser) -> Reading[None]:
    opening, closing = MARKERS["hermes"]
    while (yield from parser.content_until(opening)):
        if (yield from _spelled_call(parser)) and (yield from parser.skip(closing)):
            parser.drop()


def _llama(parser: ToolParser) -> Reading[None]:
    """Calls open the text, with or without the marker. So an answer in JSON must not be taken for one."""
    marked = yield from parser.skip(*MARKERS["llama"])
    while (yield from _spelled_call(parser, must_be_offered=not marked)):
        if (yield from parser.skip(";")):
            parser.drop()
    yield from parser.content_until(None)


def _mistral(parser: ToolParser) -> Reading[None]:
    """After the marker comes a list of calls, or in later models a name and its arguments."""
    opening, before_arguments = MARKERS["mistral"]
    while (yield from parser.content_until(opening)):
        if (yield from parser.skip("[")):
            yield from _calls_of_list(parser)
        else:
            name = yield from parser.run_of(NAME)
            yield from parser.skip(before_arguments)
            _accept(parser, name, (yield from parser.object_text()))


def _list(parser: ToolParser) -> Reading[None]:
    """What the grammar for tool_choice "required" allows."""
    if (yield from parser.skip("[")):
        yield from _calls_of_list(parser)
    yield from parser.content_until(None)


def _named(parser: ToolParser) -> Reading[None]:
    """A grammar makes the whole text the arguments, so they are passed on as they come."""
    name: str | None = parser.use.names[0]
    while (yield from parser.peek(1)):
        parser.call(name, parser.take(len(parser.unread())))
        name = None


FORMS: Mapping[str, Callable[[ToolParser], Reading[None]]] = MappingProxyType(
    {"hermes": _hermes, "llama": _llama, "mistral": _mistral, "list": _list, "named": _named}
)
