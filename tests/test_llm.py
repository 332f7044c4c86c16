import dataclasses
import gc
import json
import pickle
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from fusee import LLM, SamplingParams
from fusee.errors import CapacityError, EngineError, RequestError, SettingsError
from fusee.outputs import Logprob
from fusee.runtime.scheduler import Scheduler
from tests.support.checkpoints import BEGIN
from tests.support.interpreter import poison

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
SMALL = dict(dtype="float32", max_model_len=256, max_num_seqs=8, max_num_batched_tokens=64)


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, **SMALL) as llm:
        yield llm


def tokens(llm, prompts, parameters=GREEDY):
    return [each.outputs[0].token_ids for each in llm.generate(prompts, parameters, use_tqdm=False)]


def test_outputs_have_vllms_fields(llm, capsys):
    first, second = llm.generate(["hi", {"prompt_token_ids": [5, 6]}], GREEDY)
    assert "2/2" in capsys.readouterr().err
    assert (first.prompt, first.prompt_token_ids[0], first.finished, first.num_cached_tokens) == ("hi", BEGIN, True, 0)
    assert (second.prompt, second.prompt_token_ids, int(second.request_id)) == (None, [5, 6], int(first.request_id) + 1)
    (output,) = first.outputs
    assert (output.index, len(output.token_ids), output.finish_reason, output.logprobs) == (0, 8, "length", None)
    assert output.text == llm.reader.tokenizer.decode(output.token_ids) == "".join(llm.stream("hi", GREEDY))


def test_each_way_to_give_a_prompt_agrees(llm):
    ids = llm.get_tokenizer().encode("hi")
    forms = ["hi", {"prompt": "hi"}, {"prompt_token_ids": ids}, {"prompt_token_ids": np.array(ids)}, ids]
    assert [tokens(llm, form)[0] for form in forms] == tokens(llm, forms) == tokens(llm, ["hi"] * 5)
    assert llm.generate([], use_tqdm=False) == []


def test_logprobs_hold_the_sampled_token_and_the_likeliest(llm):
    asked = [SamplingParams(temperature=3, seed=1, logprobs=count, ignore_eos=True) for count in (3, 0, None)]
    three, none, unasked = (each.outputs[0] for each in llm.generate(["hi"] * 3, asked, use_tqdm=False))
    assert unasked.logprobs is None and [list(each) for each in none.logprobs] == [[each] for each in none.token_ids]
    for token, position in zip(three.token_ids, three.logprobs, strict=True):
        ranked = sorted(position.values(), key=lambda each: -each.logprob)
        assert next(iter(position)) == token and len(position) == 3 + (position[token].rank > 3)
        assert [each.rank for each in ranked[:3]] == [1, 2, 3] and ranked[0].logprob < 0
        assert position[token].decoded_token == llm.reader.tokenizer.decode([token], skip_special_tokens=False)
    total = sum(position[token].logprob for token, position in zip(three.token_ids, three.logprobs, strict=True))
    assert three.cumulative_logprob == pytest.approx(total) == none.cumulative_logprob


@pytest.mark.parametrize("seed", [0, 123])
def test_a_seed_gives_the_same_tokens_alone_and_in_company(llm, seed):
    seeded, free = (SamplingParams(temperature=4, seed=each, ignore_eos=True) for each in (seed, None))
    together = tokens(llm, ["hi"] * 8, [free] * 5 + [seeded] + [free] * 2)
    assert tokens(llm, "hi", seeded) == tokens(llm, "hi", seeded) == [together[5]]
    assert len({tuple(each) for each in together}) == 8


def test_the_engines_seed_repeats_unseeded_requests(tiny_llama):
    first, second = (tokens(LLM(tiny_llama, seed=7, **SMALL), "hi", SamplingParams(temperature=4)) for _ in range(2))
    assert first == second


def test_an_end_token_stops_the_request_and_is_not_in_the_text(llm, tiny_llama, tmp_path):
    (free,) = tokens(llm, "hi")
    shutil.copytree(tiny_llama, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [free[3]]}))
    with LLM(tmp_path, **SMALL) as ending:
        (output,) = ending.generate("hi", SamplingParams(temperature=0), use_tqdm=False)[0].outputs
        assert output.token_ids == free[: free.index(free[3]) + 1] and tokens(ending, "hi") == [free]
        assert (output.finish_reason, output.stop_reason) == ("stop", free[3])
        assert output.text == llm.reader.tokenizer.decode(output.token_ids[:-1])
        assert output.text == "".join(ending.stream("hi", SamplingParams(temperature=0)))


def test_chat_applies_the_template_with_one_begin_token(llm):
    plain, parts = (
        [{"role": "user", "content": "{{ hi }}"}],
        [{"role": "user", "content": [{"type": "text", "text": "x"}]}],
    )
    first, second = llm.chat([plain, parts], GREEDY, use_tqdm=False)
    assert (first.prompt, second.prompt) == ("<s>user: {{ hi }}\nassistant:", "<s>user: x\nassistant:")
    assert first.prompt_token_ids.count(BEGIN) == 1
    assert tokens(llm, first.prompt) == [first.outputs[0].token_ids]
    assert "".join(llm.stream(plain, GREEDY)) == llm.chat(plain, GREEDY, use_tqdm=False)[0].outputs[0].text
    with pytest.raises(RequestError, match="takes only text"):
        llm.chat([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}])


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "Prompt 1 is empty"),
        ({"prompt_token_ids": []}, "Prompt 1 is empty"),
        ({"prompt_token_ids": [1] * 256}, "256 tokens, and max_model_len is 256"),
        ("x" * 10**7, "10000000 characters"),
        ({"prompt_token_ids": [301]}, "301 in prompt_token_ids; the vocabulary has 301"),
        ({"prompt_token_ids": [-1]}, "-1 in prompt_token_ids"),
        ({"prompt_token_ids": [1.5]}, "integers"),
        ({"prompt_token_ids": [[1], [1, 2]]}, "integers"),
        ({"prompt": "hi", "prompt_embeds": []}, "prompt_embeds"),
        ("\ud800", "Unicode"),
        (None, "must be a string"),
    ],
    ids=range(11),
)
def test_a_bad_prompt_is_named_and_harms_nothing(llm, prompt, message):
    before = tokens(llm, "hi")
    with pytest.raises(RequestError, match=message):
        tokens(llm, ["hi", prompt])
    assert tokens(llm, "hi") == before


def test_output_stops_at_the_models_length(llm):
    assert [len(each) for each in tokens(llm, [[1] * 255, [1] * 250])] == [1, 6]


@pytest.mark.parametrize(
    "bad", [dict(temperature=-1), dict(temperature=float("nan")), dict(max_tokens=0), dict(seed=1.5), dict(best_of=2)]
)
def test_bad_sampling_parameters_are_refused_by_name(bad):
    assert SamplingParams(detokenize=True, top_p=None) == SamplingParams()
    with pytest.raises(RequestError, match=next(iter(bad))):
        SamplingParams(**bad)


def test_limits_on_a_call_are_stated(llm):
    with pytest.raises(RequestError, match="21 tokens, and max_logprobs allows 20"):
        tokens(llm, "hi", SamplingParams(logprobs=21))
    with pytest.raises(RequestError, match="2 prompts, but 1"):
        tokens(llm, ["a", "b"], [GREEDY])


@pytest.mark.parametrize(
    "bad",
    [
        dict(quantization="awq"),
        dict(max_modle_len=5),
        dict(dtype="int8"),
        dict(max_model_len=1025),
        dict(enforce_eager="no"),
    ],
)
def test_bad_settings_are_refused_by_name(tiny_llama, bad):
    with pytest.raises(SettingsError, match=next(iter(bad))):
        LLM(tiny_llama, **bad)


def test_harmless_vllm_arguments_cost_one_log_line(tiny_llama, caplog):
    LLM(tiny_llama, enable_chunked_prefill=False, swap_space=4, tensor_parallel_size=1, **SMALL).close()
    assert [each.message for each in caplog.records if each.name == "fusee.vllm_arguments"] == [
        "Ignoring enable_chunked_prefill, swap_space: no effect on results in fusee."
    ]


def test_an_interrupt_leaves_no_unwritten_page_in_the_prefix_cache(llm, tiny_llama):
    prompt = list(range(100, 230))
    with (
        mock.patch.object(llm.engine.runner, "run_body", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        tokens(llm, prompt)
    with LLM(tiny_llama, enable_prefix_caching=False, **SMALL) as fresh:
        assert tokens(llm, prompt) == tokens(fresh, prompt)
        assert [each.generate(prompt, use_tqdm=False)[0].num_cached_tokens for each in (llm, fresh)] == [128, 0]


def test_a_stream_that_an_interrupt_elsewhere_cuts_off_says_so(llm):
    next(stream := llm.stream("hi", SamplingParams(max_tokens=200, ignore_eos=True)))
    with (
        mock.patch.object(llm.engine.runner, "run_body", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        tokens(llm, "other")
    with pytest.raises(EngineError, match="cut off"):
        list(stream)


def test_a_dropped_stream_frees_its_seat(llm):
    stream = llm.stream("hi", SamplingParams(max_tokens=200, ignore_eos=True))
    next(stream)
    stream.close()
    assert not llm.engine.load.running


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_stream_that_the_collector_ends_inside_a_step_harms_no_other_request(llm, elsewhere):
    def admit_and_close(*given):
        admitted = admit(*given)
        thread.submit(stream.close).result(10) if elsewhere else stream.close()
        return admitted

    admit, expected = Scheduler._admit, tokens(llm, ["a", "b"])
    next(stream := llm.stream("hi", SamplingParams(max_tokens=200, ignore_eos=True)))
    with ThreadPoolExecutor(1) as thread, mock.patch.object(Scheduler, "_admit", admit_and_close):
        assert tokens(llm, ["a", "b"]) == expected
    assert (llm.engine.load.running, llm.engine.load.cache_usage) == (0, 0)


def test_threads_may_share_an_engine(llm):
    prompts = [f"prompt {index}" for index in range(12)]
    with ThreadPoolExecutor(4) as pool:
        assert [each[0] for each in pool.map(lambda prompt: tokens(llm, prompt), prompts)] == tokens(llm, prompts)


def test_logits_that_are_not_finite_end_only_their_request(tiny_llama):
    with LLM(tiny_llama, **SMALL) as llm:
        (expected,) = tokens(llm, [[1, 2]])
        broken = next(token for token in range(3, 99) if token not in expected)
        poison(next(each for name, each in llm.engine.runner.tensors.items() if "embed" in name)[broken])
        bad, good = (each.outputs[0] for each in llm.generate([[broken], [1, 2]], GREEDY, use_tqdm=False))
    assert (bad.finish_reason, bad.token_ids, good.token_ids) == ("error", [], expected)


def test_close_frees_every_tensor_without_the_garbage_collector(tiny_llama):
    gc.disable()
    try:
        llm = LLM(tiny_llama, **SMALL)
        tokens(llm, "hi")
        with pytest.raises(CapacityError):
            LLM(tiny_llama, kv_cache_memory_bytes=1, **SMALL)
        held = [weakref.ref(each) for name, each in llm.engine.runner.tensors.items() if "table" not in name]
        llm.close()
        llm.close()
        assert len(held) > 10 and not any(each() is not None for each in held)
    finally:
        gc.enable()
    with pytest.raises(EngineError, match="closed"):
        tokens(llm, "hi")


def test_a_logprob_is_a_dataclass_that_the_collector_does_not_track():
    logprob = Logprob(-1.5, 2)
    assert dataclasses.asdict(logprob) == {"logprob": -1.5, "rank": 2, "decoded_token": None}
    assert pickle.loads(pickle.dumps(logprob)) == logprob and not gc.is_tracked(logprob)
