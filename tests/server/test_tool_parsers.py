import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as some

from fusee.server.constraints import ToolUse
from fusee.server.tool_parsers import ToolParser

FORMS = some.sampled_from(["hermes", "llama", "mistral", "list"])
F, G = '{"name": "f", "arguments": {"a": 1.10}}', '{"name": "g", "parameters": {"b": "}\\"</tool_call>"}}'
CALL_F, CALL_G = ("f", '{"a": 1.10}'), ("g", '{"b": "}\\"</tool_call>"}')


def parse(form, pieces, parallel=True):
    parser = ToolParser(ToolUse(form, ["f", "g"], parallel))
    results = [parser.push(piece, last=index == len(pieces)) for index, piece in enumerate(pieces, 1)]
    return "".join(content for content, _ in results), [tuple(call) for _, calls in results for call in calls]


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        ("hermes", f"Sure.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n", "Sure.", [CALL_F, CALL_G]),
        ("hermes", f"<tool_call>{F}", "", [CALL_F]),
        ("hermes", '<tool_call>{"name": "f"}</tool_call> Done. ', "Done. ", [("f", "{}")]),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', "", [("f", '{"a": 1}')]),
        ("hermes", f"<tool_call>{F[:-3]}", None, []),
        ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>', None, []),
        ("hermes", " a < b <tool_ca", None, []),
        ("llama", f"<|python_tag|>{G}; {F}", "", [CALL_G, CALL_F]),
        ("llama", f" {G}", "", [CALL_G]),
        ("llama", '{"name": "Paris", "parameters": {}}', None, []),
        ("llama", '{"name": "f"}', None, []),
        ("llama", f"Call {F}", None, []),
        ("mistral", f"[TOOL_CALLS] [{F}, {G}]", "", [CALL_F, CALL_G]),
        ("mistral", 'Well.[TOOL_CALLS]f[ARGS]{"a": 1.10}[TOOL_CALLS]g{}', "Well.", [CALL_F, ("g", "{}")]),
        ("mistral", "[TOOL_CALLS] [1]", None, []),
        ("list", f"[{F}, {G[:9]}", G[:9], [CALL_F]),
    ],
    ids=range(16),
)
def test_calls_are_found_and_anything_else_is_content(form, text, content, calls):
    assert parse(form, [text]) == parse(form, text) == (text if content is None else content, calls)


def test_content_and_whole_calls_do_not_wait_for_the_end():
    parser = ToolParser(ToolUse("hermes", ["f"], True))
    assert [parser.push(each, False) for each in ("Hi <", "b <tool_call>", F)] == [
        ("Hi", []),
        (" <b", []),
        ("", [CALL_F]),
    ]


def test_only_the_first_call_counts_without_parallel_calls():
    assert parse("llama", [f"{F};{G}"], parallel=False) == ("", [CALL_F])


PARTS = ["<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", F, G, F[:20], *'{}[]",;\\ \n<f漢']


@given(FORMS, some.lists(some.sampled_from(PARTS), max_size=12).map("".join), some.data())
def test_any_text_parses_the_same_however_it_is_cut_and_none_is_lost(form, text, data):
    cuts = [0, *sorted(data.draw(some.lists(some.integers(0, len(text))))), len(text)]
    content, calls = parse(form, [text])
    assert parse(form, [text[start:end] for start, end in itertools.pairwise(cuts)]) == (content, calls)
    assert all(name and isinstance(json.loads(arguments), dict) for name, arguments in calls)
    assert calls or content == text


VALUES = some.recursive(
    some.text() | some.integers() | some.none(), lambda inner: some.lists(inner, max_size=3), max_leaves=5
)


@given(some.lists(some.dictionaries(some.text(), VALUES, max_size=3), min_size=1, max_size=3), some.booleans())
def test_any_arguments_come_back_as_written(arguments, escaped):
    calls = [("f", json.dumps(each, ensure_ascii=escaped)) for each in arguments]
    spelled = [f'{{"name": "f", "arguments": {each}}}' for _, each in calls]
    for form, text in (
        ("hermes", "".join(f"<tool_call>{each}</tool_call>" for each in spelled)),
        ("llama", "; ".join(spelled)),
        ("mistral", f"[TOOL_CALLS][{','.join(spelled)}]"),
    ):
        assert parse(form, text) == ("", calls)
