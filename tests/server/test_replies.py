"""Reasoning, automatic tool calls, limits and metrics, on a tiny model that is made to say what the test needs."""

import gzip
import json
import re

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.scripted import forcing
from tests.support.serving import ON_CPU, serving, wait_for

TOOLS = [{"type": "function", "function": {"name": "f"}}]
TEMPLATE = "{{ messages[-1].content }}{{ opening }}"
CALL = '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>'


@pytest.fixture(scope="module")
def server(tiny):
    parsers = "--enable-auto-tool-choice", "--tool-call-parser=hermes", "--reasoning-parser=qwen3"
    limits = "--max-body-bytes=100k", "--max-open-requests=40", "--client-timeout=2"
    others = "--enable-log-requests", "--max-log-len=9", '--allowed-origins=["https://app.example"]'
    with serving(*tiny, *parsers, *limits, *others, "--chat-template", TEMPLATE, **ON_CPU) as server:
        yield server


def answers(server, opening="", **fields):
    """Thoughts, content, calls and the finish reason, which must not depend on streaming."""
    extra = {"chat_template_kwargs": {"opening": opening}, **fields}
    asked = dict(model="tiny", messages=[{"role": "user", "content": "?"}], extra_body=extra)
    state = ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(stream=True, **asked):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot
    results = []
    for (choice,) in (server.client.chat.completions.create(**asked).choices, streamed.choices):
        message = choice.message
        calls = [(each.function.name, each.function.arguments) for each in message.tool_calls or ()]
        results.append((getattr(message, "reasoning", ""), message.content or "", calls, choice.finish_reason))
    assert results[0] == results[1]
    return results[0]


@pytest.mark.parametrize(
    ("opening", "text", "fields", "expected"),
    [
        ("", "<think>Hm.</think>Sure.\n</s>", {}, ("Hm.", "Sure.\n", [], "stop")),
        ("<think>\n", "Hm.</think>Sure.\n", {}, ("Hm.", "Sure.\n", [], "length")),
        ("", "<think>Hm.", {}, ("Hm.", "", [], "length")),
        ("", "Hm.</think>", {}, ("", "Hm.</think>", [], "length")),
        ("", "<think>Hm.</think>Sure.\n", {"stop": "</think>"}, ("Hm.", "", [], "stop")),
        (
            "",
            "<think>Hm.</think>Sure.\n",
            {"stop": "a long one", "include_reasoning": False},
            ("", "Sure.\n", [], "length"),
        ),
        ("", f"<think></think>Sure.\n{CALL}</s>", {"tools": TOOLS}, ("", "Sure.", [("f", '{"a": 1}')], "tool_calls")),
        ("", f"<think>{CALL}</think></s>", {"tools": TOOLS}, (CALL, "", [], "stop")),
    ],
    ids=range(8),
)
def test_thoughts_content_and_calls_are_told_apart(server, tokenizer_of_pieces, opening, text, fields, expected):
    assert answers(server, opening, **forcing(tokenizer_of_pieces[0], text), **fields) == expected


@pytest.mark.parametrize(
    ("opening", "text", "thoughts"),
    [
        ("", "<think>Hm.</s></think>", "Hm."),
        ("<think>", "</s>Hm.</think>", "Hm."),
        ("<think></think>", "<think>Hm.", ""),
    ],
)
def test_a_constraint_binds_the_answer_and_no_end_token_escapes_it(
    server, tokenizer_of_pieces, opening, text, thoughts
):
    forced = forcing(tokenizer_of_pieces[0], text) | dict(allowed_token_ids=None, max_tokens=20, repetition_penalty=1e6)
    reasoning, content, _, reason = answers(server, opening, **forced, guided_regex="[0-9]{3}")
    assert (reasoning, reason) == (thoughts, "stop") and re.fullmatch("[0-9]{3}", content)


def test_a_request_that_can_sample_nothing_gets_an_error_also_in_a_stream(server):
    asked = dict(prompt="a", guided_choice=["abcdefghijklmnopqrstuvwxyz"], bad_words=["z"], max_tokens=99)
    assert server.call("/v1/completions", asked)[0] == 500
    _, reply = server.call("/v1/completions", asked | {"stream": True})
    error = reply if isinstance(reply, dict) else json.loads(reply.split(b"data: ")[-2])
    assert "No token could be sampled" in error["error"]["message"]


def test_a_constraint_that_fails_says_why(server):
    def refusal(**fields):
        status, reply = server.call("/v1/completions", {"prompt": "a", **fields})
        assert status == 400
        return reply["error"]["message"]

    before = server.metric("request_success_total", finished_reason="error")
    wide = {"properties": {f"p{index}": {} for index in range(1500)}, "type": "object", "additionalProperties": False}
    asked = dict(guided_json=wide, bad_words=["}"], temperature=0, max_tokens=99)
    assert re.fullmatch("structured_outputs cannot be enforced: .*items.*", refusal(**asked))
    assert refusal(guided_regex=r"[^\s\S]") == "structured_outputs does not compile: no text can match it"
    assert server.metric("request_success_total", finished_reason="error") == before + 1


def test_limits_and_broken_bodies(server):
    big = json.dumps({"prompt": "a" * 100_000}).encode()
    for body, headers, status, message in (
        (big, {}, 413, "--max-body-bytes, which is 100000"),
        (iter([big]), {}, 413, "--max-body-bytes"),
        (gzip.compress(big), {"Content_Encoding": "gzip"}, 413, "--max-body-bytes"),
        (json.dumps({"prompt": "a" * 90_000}), {}, 400, "too long"),
        (b"[" * 50_000, {}, 400, "JSON object"),
        (b'{"prompt": "a", "user": ' + b"[" * 40_000 + b"]" * 40_000 + b"}", {}, 400, "JSON object"),
        (b'{"prompt": "\xff"}', {}, 400, "UTF-8"),
        (b'{"prompt": "a"', {"Content_Length": "99"}, 408, "did not arrive"),
        (b'{"prompt": "a"}', {"Origin": "https://other.example"}, 415, "application/json"),
    ):
        got, reply = server.call("/v1/completions", body, **headers)
        assert (got, reply["error"]["code"]) == (status, status) and message in reply["error"]["message"]
    assert "embeddings" in server.call("/v1/embeddings", {})[1]["error"]["message"]
    assert "/v1/responses" in server.call("/v1/responses", {})[1]["error"]["message"]


def test_a_full_queue_refuses_and_a_reader_that_stalls_is_dropped(server):
    endless = dict(prompt="a", n=40, max_tokens=1000, ignore_eos=True, stream=True, logprobs=20)
    with server.open(endless):
        wait_for(lambda: server.metric("num_requests_running"))
        status, reply = server.call("/v1/completions", {"prompt": "a"})
        assert (status, reply["error"]["type"]) == (429, "TooManyRequestsError")
        wait_for(lambda: server.call("/v1/completions", {"prompt": "a"})[0] == 200)
        wait_for(server.is_idle)


def test_request_ids_origins_and_the_log(server):
    prompt = {"prompt": "1\n34567890 private", "max_tokens": 1, "padding": " " * 20_000}
    _, reply = server.call("/v1/completions", prompt, X_Request_Id="mine")
    assert (reply["id"], server.last_headers["X-Request-Id"]) == ("cmpl-mine", "mine")
    assert "Request 'mine': ['1\\n3456789']" in server.log
    server.call("/v1/completions", prompt | {"request_id": "a\r\nInjected: 1"})
    assert "Injected" not in server.last_headers
    for origin, allowed in (("https://app.example",) * 2, ("https://other.example", None)):
        server.call("/v1/completions", method="OPTIONS", Origin=origin)
        assert server.last_headers["Access-Control-Allow-Origin"] == allowed


def test_metrics_count_what_was_served(server):
    names = "prompt_tokens_total", "generation_tokens_total", "time_to_first_token_seconds_count"
    names += "inter_token_latency_seconds_count", "e2e_request_latency_seconds_count", "request_generation_tokens_sum"
    wait_for(server.is_idle)
    before = [server.metric(name, model_name="tiny") for name in names]
    asked = dict(prompt=[[1, 2, 3], [4]], max_tokens=5, ignore_eos=True, prompt_logprobs=0, return_token_ids=True)
    first, _ = server.call("/v1/completions", asked)[1]["choices"]
    assert [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [4, 10, 2, 8, 2, 10]
    assert (first["prompt_token_ids"], len(first["token_ids"])) == ([1, 2, 3], 5)
    assert [each and list(each) for each in first["prompt_logprobs"]] == [None, ["2"], ["3"]]
