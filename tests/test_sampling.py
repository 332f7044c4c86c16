"""Sampling parameters through `LLM`, against their definitions applied to transformers' logits."""

import json
import shutil
from collections import Counter

import pytest
import torch

from fusee import LLM, SamplingParams
from fusee.errors import RequestError
from tests.support.accuracy import DEVICE, Reference, random_prompts
from tests.support.checkpoints import END, write_checkpoint
from tests.support.interpreter import interpreted_runner
from tests.support.scripted import forcing

TOKENS = 258  # of the tokenizer; the model's vocabulary is padded to 301
PAGE_BYTES = 2 * 2 * 2 * 64 * 16 * 4
# So little room that requests are cut into chunks, and preempted.
CRAMPED = dict(dtype="float32", max_model_len=192, max_num_seqs=4, max_num_batched_tokens=48)


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, kv_cache_memory_bytes=4 * PAGE_BYTES, **CRAMPED) as llm:
        yield llm


@pytest.fixture(scope="module")
def logits_of(tiny_llama):
    model = Reference(tiny_llama).exact.requires_grad_(False)
    return lambda tokens: model(torch.tensor([tokens], device=DEVICE)).logits[0].cpu()


def complete(llm, prompt, **parameters):
    return llm.generate([prompt], SamplingParams(**parameters), use_tqdm=False)[0].outputs[0]


def greedy_by_definition(logits_of, prompt, asked, words):
    output = []
    while len(output) < asked.max_tokens:
        scores, counts = logits_of(prompt + output)[-1, :TOKENS], Counter(output)
        for token, bias in (asked.logit_bias or {}).items():
            scores[token] += bias
        for token in {*prompt, *output}:
            scores[token] *= asked.repetition_penalty ** (-1 if scores[token] > 0 else 1)
            scores[token] -= asked.frequency_penalty * counts[token] + asked.presence_penalty * (token in counts)
        ends = [END, *(asked.stop_token_ids or ())]
        barred = [word[-1] for word in words if output[len(output) + 1 - len(word) :] == word[:-1]]
        barred += ends if len(output) < asked.min_tokens else []
        allowed = [token for token in asked.allowed_token_ids or range(TOKENS) if token not in barred]
        output.append(allowed[scores[allowed].argmax()])
        if output[-1] in ends:
            break
    return output


def test_penalties_biases_and_bars_in_one_cramped_batch(llm, logits_of):
    encode = llm.get_tokenizer().encode
    letters = encode("abc", add_special_tokens=False)
    variants = [
        dict(repetition_penalty=0.5),
        dict(frequency_penalty=-0.4, presence_penalty=2),
        dict(allowed_token_ids=letters, frequency_penalty=2, logit_bias={letters[0]: 5, 3: 100}),
        dict(),
        dict(logit_bias={END: 100, 9: 90}, min_tokens=11, stop_token_ids=[9]),
        dict(allowed_token_ids=letters, bad_words=["aa", "bb", "cc", "aba", "cac"], presence_penalty=1),
        dict(allowed_token_ids=letters, bad_words=["a", "b"]),
    ]
    asked = [SamplingParams(temperature=0, max_tokens=20, **each) for each in variants]
    prompts = random_prompts([50, 55, 60, 58, 61, 57, 3])
    for prompt, parameters, result in zip(prompts, asked, llm.generate(prompts, asked, use_tqdm=False), strict=True):
        words = [encode(word, add_special_tokens=False) for word in parameters.bad_words]
        assert result.outputs[0].token_ids == greedy_by_definition(logits_of, prompt, parameters, words)


def test_draws_follow_the_exact_truncated_distribution(llm, logits_of):
    chances, order = (logits_of([1, 2])[-1, :TOKENS].double() / 3).softmax(0).sort(descending=True)
    chances = chances[:12][chances[:12].cumsum(0) - chances[:12] < 0.8 * chances[:12].sum()]
    asked = SamplingParams(n=1500, temperature=3, top_k=12, top_p=0.8, max_tokens=1, seed=5)
    counts = Counter(each.token_ids[0] for each in llm.generate([[1, 2]], asked, use_tqdm=False)[0].outputs)
    assert set(counts) == set(order[: len(chances)].tolist()) and 3 < len(chances) <= 10
    expected = 1500 * chances / chances.sum()
    drawn = torch.tensor([counts[token] for token in order[: len(chances)].tolist()])
    assert ((drawn - expected) ** 2 / expected).sum() < 27.88  # chi-squared with up to 9 degrees of freedom, at 0.999


def test_choices_differ_repeat_under_a_seed_and_never_pick_padding(llm):
    asked = SamplingParams(n=4, temperature=50, top_p=0.99, seed=0, max_tokens=40, ignore_eos=True)
    others = [SamplingParams(temperature=50, max_tokens=40, ignore_eos=True)] * 7
    (alone,), together = (
        llm.generate("hi", asked, use_tqdm=False),
        llm.generate(["hi"] * 8, [*others, asked], use_tqdm=False),
    )
    assert alone.outputs == together[-1].outputs and [each.index for each in alone.outputs] == [0, 1, 2, 3]
    assert len({tuple(each.token_ids) for each in alone.outputs}) == 4
    assert max(token for result in together for each in result.outputs for token in each.token_ids) < TOKENS


def test_stop_strings_end_a_request_the_same_streamed_or_not(llm):
    forced = forcing(llm.get_tokenizer(), "abcd漢")
    for extra, text, reason, count in (
        (dict(stop=["xy", "bcd"]), "a", "bcd", 4),
        (dict(stop="bcd", include_stop_str_in_output=True), "abcd", "bcd", 4),
        (dict(stop=["abcd", "c"]), "ab", "c", 3),
        (dict(stop="d漢!"), "abcd漢", None, 7),
        (dict(stop=["b", "漢"], min_tokens=2), "abcd", "漢", 7),
        (dict(stop_token_ids=forced["allowed_token_ids"][2:3]), "ab", forced["allowed_token_ids"][2], 3),
    ):
        output = complete(llm, [200], **forced, **extra)
        assert (output.text, output.stop_reason, len(output.token_ids)) == (text, reason, count)
        assert output.finish_reason == ("length" if reason is None else "stop")
        assert "".join(llm.stream([200], SamplingParams(**forced, **extra))) == text


def test_special_tokens_are_in_the_text_only_when_asked_for(llm):
    asked = dict(allowed_token_ids=[END], ignore_eos=True, max_tokens=2)
    assert [complete(llm, [1], skip_special_tokens=skip, **asked).text for skip in (True, False)] == ["", "</s></s>"]


def check_prompt_scores(llm, logits_of, lengths, tolerance, count=9):
    prompts = random_prompts(lengths, seed=3)
    asked = [
        SamplingParams(prompt_logprobs=index % 3, logprobs=1, max_tokens=count, temperature=0)
        for index in range(len(lengths))
    ]
    for prompt, parameters, result in zip(prompts, asked, llm.generate(prompts, asked, use_tqdm=False), strict=True):
        output = result.outputs[0]
        expected = logits_of(prompt + output.token_ids).log_softmax(-1)
        assert result.prompt_logprobs[0] is None and len(result.prompt_logprobs) == len(prompt)
        positions = zip(prompt[1:] + output.token_ids, result.prompt_logprobs[1:] + output.logprobs, strict=True)
        for index, (token, scores) in enumerate(positions):
            top = parameters.prompt_logprobs if index < len(prompt) - 1 else 1
            assert next(iter(scores)) == token and len(scores) == top + (scores[token].rank > top)
            assert [each.logprob for each in scores.values()] == pytest.approx(
                expected[index, list(scores)], abs=tolerance
            )


def test_every_prompt_token_but_the_first_is_scored_also_when_the_prefix_is_cached(llm, logits_of):
    for _ in range(2):
        check_prompt_scores(llm, logits_of, [60, 62, 1, 130, 59], 1e-3)


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the tests above run the plan")
def test_prompt_scores_from_the_gpu_plan_in_the_interpreter(tiny_llama, logits_of, monkeypatch):
    monkeypatch.setattr("fusee.startup.make_runner", interpreted_runner)
    with LLM(tiny_llama, **CRAMPED | dict(max_num_batched_tokens=8)) as llm:
        check_prompt_scores(llm, logits_of, [11], 1e-3, count=2)


def test_the_models_generation_config_supplies_the_defaults(tiny_llama, tmp_path):
    shutil.copytree(tiny_llama, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(json.dumps({"top_k": 1, "max_new_tokens": 5, "top_p": None}))
    with LLM(tmp_path, **CRAMPED) as llm, LLM(tmp_path, generation_config="vllm", **CRAMPED) as plain:
        assert llm.generate("hi", use_tqdm=False)[0].outputs[0] == complete(llm, "hi", temperature=0, max_tokens=5)
        assert plain.get_default_sampling_params() == SamplingParams()


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (dict(logit_bias={"258": 1}), "logit_bias must be an integer from 0 to 257, not 258"),
        (dict(logit_bias={1: float("nan")}), "logit_bias"),
        (dict(stop_token_ids=[-1]), "stop_token_ids"),
        (dict(allowed_token_ids=[]), "leaves no token"),
        (dict(allowed_token_ids=[END], min_tokens=1), "leaves no token"),
        (dict(stop=[""]), "stop"),
        (dict(stop=["a"] * 1025), "up to 1024"),
        (dict(top_p=0), "top_p"),
        (dict(n=0), "n must"),
        (dict(min_tokens=17), "more than max_tokens"),
        (dict(prompt_logprobs=21), "prompt_logprobs asks for 21"),
    ],
    ids=range(11),
)
def test_values_out_of_range_are_named(llm, bad, message):
    with pytest.raises(RequestError, match=message):
        complete(llm, "hi", **bad)


@pytest.mark.gpu
def test_truncation_on_a_real_vocabulary(tmp_path):
    write_checkpoint(tmp_path, "llama", vocab_size=151936)
    with LLM(tmp_path, max_num_seqs=64, max_num_batched_tokens=64, max_model_len=64) as llm:
        llm.engine.token_limit = llm._generation._token_limit = 151665
        asked = SamplingParams(n=64, temperature=9, top_k=5, max_tokens=8, logprobs=0, ignore_eos=True)
        outputs = llm.generate("hi", asked, use_tqdm=False)[0].outputs
    ranks = Counter(each.rank for output in outputs for position in output.logprobs for each in position.values())
    assert set(range(1, 6)) <= set(ranks) and sum(ranks[rank] for rank in range(1, 6)) > 0.98 * 512 and max(ranks) <= 7
