import json
import re

import pytest

from fusee import LLM, SamplingParams
from fusee.errors import RequestError
from fusee.sampling_params import StructuredOutputsParams as Structure

SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "grün"]}, "code": {"type": "string", "pattern": "^[a-z]{4}$"}},
    "required": ["colour", "code"],
    "additionalProperties": False,
}
DOCUMENT = r'\{"colour": ?"(red|grün)", ?"code": ?"[a-z]{4}"\}'
CONSTRAINTS = [
    (Structure(json=SCHEMA, disable_any_whitespace=True), DOCUMENT),
    (Structure(json=json.dumps(SCHEMA), disable_any_whitespace=True), DOCUMENT),
    (Structure(regex=r"[0-9]{3}-(漢|🦩){2}"), r"[0-9]{3}-(漢|🦩){2}"),
    (Structure(choice=['"a" | "b"', "🦩\n", "/x/"]), r'"a" \| "b"|🦩\n|/x/'),
    (Structure(grammar='root ::= "(" [xy] ")"'), r"\([xy]\)"),
    (Structure(grammar='start: "a" /[0-9]/'), r"a[0-9]"),
]
PAGE_BYTES = 2 * 2 * 2 * 64 * 16 * 4


@pytest.fixture(scope="module")
def llm(tiny_llama):
    cramped = dict(max_model_len=192, max_num_seqs=4, max_num_batched_tokens=48, kv_cache_memory_bytes=4 * PAGE_BYTES)
    with LLM(tiny_llama, dtype="float32", **cramped) as llm:
        yield llm


def test_each_kind_is_enforced_beside_free_requests_and_through_preemption(llm):
    free = SamplingParams(seed=1, max_tokens=30, ignore_eos=True)
    asked = [SamplingParams(structured_outputs=each, max_tokens=90, n=3, seed=2, top_p=0.99) for each, _ in CONSTRAINTS]
    prompts = [[index] * 60 for index in range(len(asked) + 1)]
    first, *results = llm.generate(prompts, [free, *asked], use_tqdm=False)
    for (_, pattern), result in zip(CONSTRAINTS, results, strict=True):
        assert all(re.fullmatch(pattern, each.text) and each.finish_reason == "stop" for each in result.outputs)
    assert first.outputs == llm.generate(prompts[:1], free, use_tqdm=False)[0].outputs
    assert results[0].outputs == llm.generate(prompts[1:2], asked[0], use_tqdm=False)[0].outputs


def test_a_json_object_streams(llm):
    closing = llm.get_tokenizer().encode("}", add_special_tokens=False)[0]
    asked = SamplingParams(structured_outputs=Structure(json_object=True), logit_bias={closing: 100}, seed=0)
    assert json.loads("".join(llm.stream("hi", asked))) == {}


def test_a_request_whose_bars_leave_the_grammar_nothing_ends_in_an_error(llm):
    asked = SamplingParams(structured_outputs=Structure(choice=["ab"]), bad_words=["b"], logprobs=0)
    (output,) = llm.generate("hi", asked, use_tqdm=False)[0].outputs
    assert (output.text, output.finish_reason, len(output.logprobs)) == ("a", "error", 1)


CHAIN = range(7000)  # long enough to overflow an ordinary stack


def test_a_long_chain_of_rules_compiles(llm):
    grammar = "start: r0\n" + "".join(f"r{each}: r{each + 1}\n" for each in CHAIN) + f'r{len(CHAIN)}: "a"'
    (result,) = llm.generate("hi", SamplingParams(structured_outputs=Structure(grammar=grammar)), use_tqdm=False)
    assert result.outputs[0].text == "a"


def nested(depth):
    return json.loads('{"type": "array", "items": ' * depth + "{}" + "}" * depth)


@pytest.mark.parametrize(
    "constraint",
    [
        dict(json={"type": "string", "pattern": "(["}),
        dict(json={"type": "array", "uniqueItems": True}),
        dict(json={"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}),
        dict(json="{"),
        dict(json=nested(400)),
        dict(json={"description": "x" * 2**20}),
        dict(json={"$ref": "#/$defs/0", "$defs": {each: {"items": {"$ref": f"#/$defs/{each + 1}"}} for each in CHAIN}}),
        dict(grammar="start: " + '"a"' * 2**16),
        dict(regex="(["),
        dict(grammar="root ::= missing"),
        dict(choice=[]),
        dict(regex="a", choice=["a"]),
        dict(),
    ],
    ids=range(13),
)
def test_a_constraint_that_cannot_be_enforced_is_refused(llm, constraint):
    with pytest.raises(RequestError, match=r"structured_outputs|choice"):
        llm.generate("hi", SamplingParams(structured_outputs=Structure(**constraint)))
