"""Request decoding, with no engine."""

import codecs
import json
import pickle
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

from fusee import vllm_arguments
from fusee.config import Settings
from fusee.errors import RequestError
from fusee.framing import Unframer, framed
from fusee.generation import Generation
from fusee.inputs.prompts import PromptReader
from fusee.inputs.tokenizer import Tokenizer
from fusee.server import grammar_trial
from fusee.server.bodies import Chat, Completion
from fusee.server.failures import ApiError
from fusee.server.intake import Intake
from fusee.server.messages import Submit, ToEngine
from fusee.server.options import ServerOptions
from tests.support.checkpoints import BEGIN, END, byte_tokenizer

TEMPLATE = "{{ bos_token }}{{ messages | tojson }}{{ extra }}{{ enable_thinking }}"
TOKENIZER = Tokenizer(byte_tokenizer().backend_tokenizer, {"default": TEMPLATE}, {"bos_token": "<s>"}, 258)
GENERATION = Generation(Settings(""), PromptReader(TOKENIZER, 301, 400), [END], 258)
OPTIONS = ServerOptions(["m"], enable_auto_tool_choice=True, tool_call_parser="hermes", max_open_requests=64)
INTAKE = Intake(GENERATION, OPTIONS, {"top_k": 7, "temperature": 0.5, "max_tokens": 33})
HELLO = [{"role": "user", "content": "hi"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def completion(**fields):
    return INTAKE.completion(json.dumps({"prompt": "hi", **fields}).encode())


def chat(**fields):
    return INTAKE.chat(json.dumps({"messages": HELLO, **fields}).encode())


def test_the_models_defaults_fill_what_is_left_out_or_null():
    first, second = (each.checked.parameters for each in (completion(top_k=None, temperature="0"), chat(unheard_of=1)))
    assert (first.top_k, first.temperature, first.max_tokens) == (7, 0, 16)
    assert (second.top_k, second.temperature, second.max_tokens) == (7, 0.5, 33)


def test_every_entry_point_gives_one_begin_token():
    jobs = completion(), completion(prompt="<s>hi"), chat(), chat(add_special_tokens=True)
    bodies = {"prompt": "hi"}, {"messages": HELLO}
    counted = [json.loads(INTAKE.tokenize(json.dumps(each).encode()))["tokens"] for each in bodies]
    assert [tokens.count(BEGIN) for tokens in (*(job.prompts[0].tokens.tolist() for job in jobs), *counted)] == [1] * 6


def test_messages_reach_the_template_as_it_expects_them():
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "developer", "content": parts, "tool_calls": None},
        {"role": "assistant", "tool_calls": [call]},
    ]
    (prompt,) = chat(
        messages=messages, chat_template_kwargs={"extra": "!", "template": 1}, reasoning_effort="none"
    ).prompts
    assert json.loads(prompt.text.removeprefix("<s>").removesuffix("!False")) == [
        {"role": "system", "content": "a\nb"},
        {"role": "assistant", "content": "", "tool_calls": [call | {"function": {"name": "f", "arguments": {"x": 1}}}]},
    ]


def test_the_options_of_structured_outputs_are_no_second_constraint():
    options = {"json": None, "json_object": False, "disable_any_whitespace": True, "disable_fallback": False}
    for other in (dict(response_format={"type": "json_object"}), dict(guided_json={})):
        assert chat(structured_outputs=options, **other).checked.parameters.structured_outputs.disable_any_whitespace
    assert chat(structured_outputs=options).checked.grammar is None


def test_parts_and_results_as_other_clients_send_them():
    parts = [{"type": kind, "text": "a"} for kind in ("input_text", "output_text")]
    messages = [{"role": "assistant", "content": [*parts, {"type": "refusal", "refusal": "b"}]}, {"role": "tool"}]
    (prompt,) = chat(messages=messages).prompts
    assert [each["content"] for each in json.loads(prompt.text.removeprefix("<s>"))] == ["a\na\nb", ""]


def test_truncation_and_a_body_saved_with_a_byte_order_mark():
    cut = [
        completion(prompt=[*range(250)] * 2, truncate_prompt_tokens=2, truncation_side=each)
        for each in ("left", "right")
    ]
    assert [each.prompts[0].tokens.tolist() for each in cut] == [[248, 249], [0, 1]]
    for name in ("max_tokens", "max_completion_tokens"):
        long = chat(messages=HELLO * 50, truncate_prompt_tokens=-1, **{name: 30})
        assert (len(long.prompts[0].tokens), long.checked.parameters.max_tokens) == (370, 30)
    assert INTAKE.completion(codecs.BOM_UTF8 + '{\r\n"prompt": "é"}\r\n'.encode()).prompts[0].text == "é"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(temperature="warm"), "temperature"),
        (dict(n=65), "is 65, and --max-open-requests is 64"),
        (dict(logprobs=True, top_logprobs=21), "asks for 21 tokens, and max_logprobs allows 20"),
        (dict(top_logprobs=2), "needs logprobs"),
        (dict(stop=["a"] * 1025), "up to 1024"),
        (dict(max_tokens=0), "max_tokens"),
        (dict(best_of=3), "best_of"),
        (dict(functions=[{"name": "f"}]), "functions"),
        (dict(guided_whitespace_pattern=" "), "guided_whitespace_pattern"),
        (dict(structured_outputs={"structural_tag": "a"}), "structured_outputs.structural_tag"),
        (dict(response_format={"type": "json_schema", "json_schema": {}}), "json_schema.schema"),
        (dict(guided_regex="a", response_format={"type": "json_object"}), "guided_regex and response_format"),
        (dict(guided_regex="a", use_beam_search=True), "use_beam_search cannot be combined with structured_outputs"),
        (dict(guided_regex="a", tools=TOOLS, tool_choice="required"), "one constraint"),
        (dict(tool_choice="required"), "no tools"),
        (dict(tools=TOOLS, tool_choice={"function": {"name": "g"}}), "not among the tools"),
        (dict(chat_template="{{ 1 }}"), "--trust-request-chat-template"),
        (dict(messages=[{"role": "user", "content": [{"type": "image_url"}]}]), "image_url"),
    ],
    ids=range(18),
)
def test_what_cannot_be_done_is_refused_by_name(fields, message):
    with pytest.raises(RequestError, match=message):
        chat(**fields)


@pytest.mark.parametrize("wrap", [lambda items: items, lambda items: [items], lambda items: [[items]]], ids=range(3))
def test_texts_in_place_of_token_ids_are_refused_in_little_memory(wrap):
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match="flat list of integers"):
            completion(prompt=wrap([1] * 5000 + ["a" * 5000]))
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


NAMES = sorted({*Chat.__struct_fields__, *Completion.__struct_fields__, *vllm_arguments.HTTP.neutral, "tokens"})
INNER = [
    "type",
    "function",
    "name",
    "parameters",
    "arguments",
    "role",
    "content",
    "text",
    "json",
    "regex",
    "choice",
    "1",
]
WORDS = [*INNER, "", "auto", "required", "json_object", "assistant", "nan", "inf", "\ud800", "٣", "tool_calls"]
LEAVES = some.sampled_from([None, True, False, -1, 0, 1, 2, 0.5, 2**31, 2**64, -(2**70), 1e308, HELLO, TOOLS, *WORDS])
VALUES = LEAVES | some.recursive(
    LEAVES,
    lambda inner: some.lists(inner, max_size=3) | some.dictionaries(some.sampled_from(WORDS), inner, max_size=3),
    max_leaves=6,
)
BODIES = some.dictionaries(some.sampled_from(NAMES), VALUES, max_size=3).map(
    lambda fields: json.dumps({"prompt": "a", "messages": HELLO, "tokens": [1]} | fields).encode()
)


@settings(max_examples=1500)
@given(
    BODIES
    | some.builds(
        lambda body, at, noise: body[:at] + noise + body[at + 1 :],
        BODIES,
        some.integers(0, 99),
        some.binary(max_size=3),
    )
)
def test_any_body_is_refused_cleanly_or_reaches_the_engine_unchanged(body):
    for read in (INTAKE.completion, INTAKE.chat, INTAKE.tokenize, INTAKE.detokenize):
        try:
            job = pickle.loads(pickle.dumps(read(body)))
        except (RequestError, ApiError):
            continue
        if not isinstance(job, bytes):
            parameters, sampling, grammar = job.checked
            orders = [GENERATION.order(each, parameters.max_tokens, parameters.seed) for each in job.prompts]
            submit = Submit(0, orders, parameters.n, sampling, grammar, job.thinking, job.beams)
            assert Unframer(ToEngine).feed(framed(submit)) == [submit]


def test_a_text_or_a_reply_that_would_take_too_much_memory_is_refused(monkeypatch):
    for read in (INTAKE.tokenize, INTAKE.completion):
        with pytest.raises(RequestError, match="up to 2097152 are read"):
            read(json.dumps({"prompt": "a" * (2**21 + 1), "truncate_prompt_tokens": 5}).encode())
    monkeypatch.setattr("fusee.server.intake.MOST_LOGPROBS", 100)
    with pytest.raises(RequestError, match=f"could hold {2 * (3 + 16) * 4} log-probabilities"):
        completion(n=2, echo=True, logprobs=3)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_grammar_that_takes_too_long_never_reaches_the_engine(monkeypatch):
    monkeypatch.setattr(grammar_trial, "SECONDS", 2)
    grammar_trial.try_grammar(completion(guided_regex="a?" * 100).checked.grammar)
    with pytest.raises(RequestError, match="too complex to compile"):
        grammar_trial.try_grammar(completion(guided_regex="a?" * 100_000).checked.grammar)
