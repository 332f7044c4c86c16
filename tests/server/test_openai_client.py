"""The official client against a real server process and SmolLM2-135M-Instruct."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest
import torch
from transformers import AutoTokenizer

from tests.support.accuracy import DEVICE, Reference
from tests.support.serving import REAL_MODEL, serving, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of the completions route

LENGTH, KEY = 2048, "s3cret"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STORY = "A fusee is a cone that evens out the pull of a clock's spring as it runs down. " * 4
CITY = {"$defs": {"City": {"enum": ["Paris", "Rome"]}}, "properties": {"city": {"$ref": "#/$defs/City"}}}
UNIT = {"$defs": {"City": {"enum": ["UTC"]}}, "properties": {"zone": {"$ref": "#/$defs/City"}}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "parameters": schema | {"required": [*schema["properties"]], "additionalProperties": False},
        },
    }
    for name, schema in (("weather", CITY), ("time", UNIT))
]


@pytest.fixture(scope="module")
def server():
    sizes = "--max_model_len", "2K", "--max-num-seqs=8", "--max-num-batched-tokens=64", "--kv-cache-memory-bytes=256M"
    names = "--served-model-name", "smol", "alias", "--enable-prompt-tokens-details", "--dtype=float32"
    with serving(f"--model={REAL_MODEL}", *sizes, *names, key=KEY, VLLM_API_KEY=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(REAL_MODEL)


@pytest.fixture(scope="module")
def model():
    return Reference(REAL_MODEL).exact


def complete(server, prompt="The capital of France is", extra=None, **fields):
    return server.client.completions.create(
        model="smol", prompt=prompt, extra_body=extra, **{"temperature": 0, **fields}
    )


def chat(server, messages=QUESTION, extra=None, **fields):
    fields = {"temperature": 0, "max_tokens": 40, **fields}
    return server.client.chat.completions.create(model="alias", messages=messages, extra_body=extra, **fields)


def pieces(stream):
    return [chunk.choices[0].text for chunk in stream]


def test_a_batch_of_prompts_and_a_chat_equal_transformers(server, tokenizer, model):
    prompts = ["The capital of France is", "def fibonacci(n):"]
    templated = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    given = [*tokenizer(prompts)["input_ids"], templated]
    made = [model.generate(torch.tensor([each], device=DEVICE), max_new_tokens=10)[0, len(each) :] for each in given]
    expected = tokenizer.batch_decode(made, skip_special_tokens=True)
    for prompt in (prompts, given[:2]):
        reply = complete(server, prompt, max_tokens=10, n=2)
        assert [(each.index, each.text) for each in reply.choices] == [
            (index, expected[index // 2]) for index in range(4)
        ]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(given[0] + given[1]), 40)
    reply = chat(server, max_tokens=10, logprobs=True, top_logprobs=2)
    (choice,), usage = reply.choices, reply.usage
    assert (choice.message.content, choice.finish_reason, reply.model) == (expected[2], "stop", "smol")
    assert (usage.prompt_tokens, usage.total_tokens) == (len(templated), len(templated) + len(made[2]))
    assert [each.token for each in choice.logprobs.content] == [tokenizer.decode(each) for each in made[2]]
    assert all(
        each.top_logprobs[0].logprob == each.logprob > each.top_logprobs[1].logprob for each in choice.logprobs.content
    )
    first, *chunks = chat(server, max_tokens=10, stream=True)
    assert first.choices[0].delta.role == "assistant" and chunks[-1].choices[0].finish_reason == "stop"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected[2]
    assert server.call("/tokenize", {"messages": QUESTION})[1]["tokens"] == templated
    assert server.call("/detokenize", {"tokens": given[0]})[1] == {"prompt": prompts[0]}


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [("ou", " f", "stop"), ("r, fi", " fou", "stop"), (", six!", " four, five, six", "length")],
    ids=["inside a token", "over three tokens", "held until the limit"],
)
def test_stop_strings(server, stop, text, reason):
    asked = dict(prompt="Count: one, two, three,", max_tokens=5, stop=stop)
    (choice,), chunks = complete(server, **asked).choices, list(complete(server, stream=True, **asked))
    assert (
        (choice.text, choice.finish_reason)
        == (text, reason)
        == ("".join(pieces(chunks)), chunks[-1].choices[0].finish_reason)
    )


def test_characters_split_over_tokens(server):
    forced = {"guided_choice": ["🦩漢字"]}
    streamed = pieces(complete(server, extra=forced, stream=True))
    assert "".join(streamed) == "🦩漢字" == complete(server, extra=forced).choices[0].text
    *tokens, _ = chat(server, extra=forced, logprobs=True).choices[0].logprobs.content
    assert len(tokens) > 3 and b"".join(bytes(each.bytes) for each in tokens).decode() == "🦩漢字"


def test_scoring_twice(server, tokenizer, model):
    tokens = tokenizer.encode(STORY)
    logits = model(torch.tensor([tokens], device=DEVICE)).logits[0, :-1].log_softmax(-1)
    for _ in range(2):
        reply = complete(server, STORY, echo=True, logprobs=1, max_tokens=0)
        (choice,) = reply.choices
        first, *scores = choice.logprobs.token_logprobs
        assert (choice.text, first, reply.usage.completion_tokens) == (STORY, None, 0)
        assert scores == pytest.approx(logits[range(len(logits)), tokens[1:]].tolist(), abs=1e-3)
        assert [max(each.values()) for each in choice.logprobs.top_logprobs[1:]] == pytest.approx(
            logits.max(-1).values.tolist(), abs=1e-3
        )
        assert all(
            STORY.startswith(*each) for each in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True)
        )


def test_only_the_same_salt_finds_a_cached_prompt(server):
    replies = [complete(server, STORY, {"cache_salt": salt}, max_tokens=1) for salt in "aba"]
    assert [each.usage.prompt_tokens_details.cached_tokens for each in replies] == [0, 0, 64]


@pytest.mark.parametrize("seed", [0, 123])
def test_seeds(server, seed):
    def texts(**fields):
        return [each.text for each in complete(server, "Once", temperature=1.2, max_tokens=6, **fields).choices]

    alone = texts(seed=seed, n=4)
    with ThreadPoolExecutor(7) as pool:
        others = [pool.submit(texts) for _ in range(7)]
        assert texts(seed=seed, n=4) == alone and len(set(alone)) == 4
    assert len({other.result()[0] for other in others}) > 1


def test_usage_is_streamed_only_when_asked_for(server):
    assert all(chunk.choices and chunk.usage is None for chunk in complete(server, max_tokens=3, stream=True))
    *chunks, last = complete(server, max_tokens=3, stream=True, stream_options={"include_usage": True})
    assert all(chunk.choices and chunk.usage is None for chunk in chunks)
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == ([], 5, 3)


def test_bad_requests_are_named_and_harm_no_other(server):
    broken = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "string", "pattern": "(["}}}
    expected = complete(server, max_tokens=12).choices[0].text
    beside = complete(server, max_tokens=12, stream=True)
    for fields, message in (
        (dict(prompt=[1, 49152]), "49152 in prompt_token_ids; the vocabulary has 49152"),
        (dict(logit_bias={"50000": 1}), "logit_bias .* 0 to 49151, not 50000"),
        (dict(prompt=[1] * LENGTH, max_tokens=1), "prompt is too long: it has 2048 tokens, and max_model_len is 2048"),
        (dict(prompt=[1] * 2040, max_tokens=9), "2040 tokens of prompt and max_tokens 9, and max_model_len is 2048"),
        (dict(extra={"response_format": broken}), "does not compile"),
        (dict(extra={"response_format": broken}, stream=True), "does not compile"),
    ):
        with pytest.raises(openai.BadRequestError, match=message):
            complete(server, **fields)
    with pytest.raises(openai.NotFoundError, match="'other' does not exist"):
        server.client.completions.create(model="other", prompt="a")
    assert "".join(pieces(beside)) == expected == complete(server, max_tokens=12).choices[0].text


def test_a_response_format(server):
    class Answer(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=12)
        is_large: bool

    reply = server.client.chat.completions.parse(model="smol", messages=QUESTION, response_format=Answer, temperature=0)
    assert reply.choices[0].message.parsed.city == "Paris"


def test_a_required_call_and_the_turn_after_it(server):
    reply = chat(server, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, n=2)
    assert {each.finish_reason for each in reply.choices} == {"tool_calls"}
    (call,), (other,) = (each.message.tool_calls for each in reply.choices)
    valid = [("weather", {"city": "Paris"}), ("weather", {"city": "Rome"}), ("time", {"zone": "UTC"})]
    assert call.id != other.id and (call.function.name, json.loads(call.function.arguments)) in valid
    turns = [
        *QUESTION,
        reply.choices[0].message.model_dump(),
        {"role": "tool", "tool_call_id": call.id, "content": "9"},
    ]
    assert chat(server, turns, tools=TOOLS, tool_choice="none", max_tokens=3).choices[0].message.content


def test_a_named_call_streams(server):
    named = {"type": "function", "function": {"name": "time"}}
    with server.client.chat.completions.stream(
        model="smol", messages=QUESTION, tools=TOOLS, tool_choice=named
    ) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("time", '{"zone": "UTC"}')


def test_beams_equal_those_of_transformers(server, tokenizer, model):
    given = tokenizer("The best city is", return_tensors="pt").to(DEVICE)
    expected = model.generate(**given, num_beams=3, num_return_sequences=3, max_new_tokens=4)[:, 4:]
    reply = complete(server, "The best city is", {"use_beam_search": True}, n=3, max_tokens=4, logprobs=1)
    assert [each.text for each in reply.choices] == tokenizer.batch_decode(expected)
    assert all("".join(each.logprobs.tokens) == each.text for each in reply.choices)
    (scored,) = complete(server, "The best city is", max_tokens=1, logprobs=1).choices
    for each in reply.choices:
        assert scored.text in each.logprobs.top_logprobs[0] and all(len(top) <= 2 for top in each.logprobs.top_logprobs)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU ends the prefill before the client can leave")
def test_a_client_that_goes_away_while_queued_in_prefill_or_in_decode(server):
    before = server.metric("request_success_total", finished_reason="abort")
    endless = dict(max_tokens=2000, ignore_eos=True, prompt="a")
    with server.open(endless | dict(n=8, stream=True)) as decoding:
        decoding.recv(1)
        with server.open(endless):
            wait_for(lambda: server.metric("num_requests_waiting"))
        wait_for(lambda: not server.metric("num_requests_waiting"))
        assert server.metric("num_requests_running") == 8
    wait_for(server.is_idle)
    rows = server.metric("iteration_tokens_total_sum")
    with server.open(dict(prompt=list(range(2000)), max_tokens=40, ignore_eos=True)):
        wait_for(lambda: server.metric("num_requests_running"))
    wait_for(server.is_idle)
    assert server.metric("iteration_tokens_total_sum") - rows < 2000
    assert server.metric("request_success_total", finished_reason="abort") == before + 10


def test_every_route_but_two_needs_the_key(server):
    from fusee.server import routes

    paths = re.findall(r'"(/[\w/]+)', open(routes.__file__).read())  # noqa: SIM115
    assert {"/v1/completions", "/tokenize", "/version", "/v1/embeddings"} < set(paths)
    for path in {*paths, "/", "/health/../version"}:
        for method, key in (("GET", ""), ("POST", "Bearer wrong"), ("OPTIONS", KEY)):
            status, _ = server.call(path, method=method, Authorization=key)
            assert status == (401 if path not in ("/health", "/metrics") else 200 if method == "GET" else 405)
    assert [(each.id, each.max_model_len) for each in server.client.models.list()] == [
        ("smol", LENGTH),
        ("alias", LENGTH),
    ]
    assert "France" not in server.log and KEY not in server.log
