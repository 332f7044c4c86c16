"""What only a GPU can show: real shapes, CUDA graphs, dependent launch, and its memory."""

import dataclasses
import functools
import gc
import re

import psutil
import pytest
import torch

from fusee import LLM, SamplingParams
from fusee.cache.codec import encode
from fusee.errors import CapacityError
from fusee.kernels.collectives import AllReduce
from fusee.passes.order import enabled_passes
from fusee.program.plan_executor import WHOLE
from fusee.program.program import BodyBucket
from fusee.program.targets import find_target
from fusee.runtime.rank_group import RankGroup
from tests.support.accuracy import Reference, greedy_run, on_ranks, open_for_logits, random_prompts
from tests.support.checkpoints import LLAMA_1B, QWEN_72B, QWEN_HALF_B, write_checkpoint
from tests.support.faults import FAULTS, planted
from tests.support.interpreter import poison_cache
from tests.support.quantized import write_quantized
from tests.support.uncapturable import UNCAPTURABLE

pytestmark = pytest.mark.gpu

POOL = dict(max_model_len=32768, kv_cache_memory_bytes=3 * 2**30)
SMALL = dict(max_num_seqs=4, max_num_batched_tokens=64)


@pytest.fixture(scope="module", params=[("qwen2", QWEN_HALF_B), ("llama", LLAMA_1B)], ids=["0.5B", "1B"])
def real_shapes(request, tmp_path_factory):
    family, shapes = request.param
    return write_checkpoint(tmp_path_factory.mktemp(family), family, **shapes)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_accuracy_at_real_shapes(real_shapes, dtype, record_property):
    reference = Reference(real_shapes, dtype)
    batches = [[200], [40, 700], [30] * 3, [30] * 7, [3] * 5 + [90] * 6, [20] * 30, [9] * 60, [5] * 120, [4] * 200]
    batches.append([32760, 50])
    with open_for_logits(real_shapes, dtype=dtype, **POOL) as llm:
        poison_cache(llm.engine.runner)
        for seed, lengths in enumerate(batches):  # each kind of product and of attention
            runs = greedy_run(llm, random_prompts(lengths, 30000, seed), 8 if len(lengths) < 20 else 2)
            record_property(f"errors at batch {len(lengths)}", reference.check_16_bits(runs[:3] + runs[3:][-3:]))
        for seed, fault in enumerate(FAULTS, 100):
            with planted(fault):
                runs = greedy_run(llm, random_prompts([200], 30000, seed), 8)
            with pytest.raises(AssertionError, match=r"error .* against"):
                reference.check_16_bits(runs)


def test_graphs_and_dependent_launch_change_no_bit_at_any_context(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, "qwen2", **QWEN_HALF_B | dict(num_hidden_layers=4, vocab_size=1000))
    (tokens,) = random_prompts([32768], 1000)
    edges = [64, 128, 192, 256, 384, 512, 1024, 2048, 4096, 8192, 8256, 16384, 24576, 32765]
    batches = [[tokens[: edge - 3]] for edge in edges]  # each decodes across its edge
    batches += [[tokens[:30000], *random_prompts(range(60, 60 + count), 1000, count)] for count in (1, 4, 16, 64, 130)]

    def run(**settings):
        with open_for_logits(tmp_path, **POOL, **settings) as llm:
            poison_cache(llm.engine.runner)
            return [each for prompts in batches for each in greedy_run(llm, prompts, 6)]

    with_graphs, eager = run(), run(enforce_eager=True)
    in_turn = dataclasses.replace(find_target(), dependent_launch=False)
    monkeypatch.setattr("fusee.startup.find_target", lambda: in_turn)
    for other in (eager, run()):
        assert all(torch.equal(first, second) for (_, first), (_, second) in zip(with_graphs, other, strict=True))
    assert len(with_graphs[len(edges) - 1][0]) == 32768
    Reference(tmp_path, torch.bfloat16).check_16_bits(with_graphs[: len(edges) + 2])


def test_four_layers_of_the_72b_at_32k_on_one_rank_and_two(tmp_path, record_property):
    write_checkpoint(tmp_path, "qwen2", **QWEN_72B | dict(num_hidden_layers=4, vocab_size=8192))
    torch.cuda.empty_cache()
    prompts, runs = random_prompts([32760, 50, 7], 8192), []
    for ranks in (1, 2):  # prefill goes through the process group, and decode through the fused kernel in graphs
        with open_for_logits(tmp_path, **POOL | on_ranks(ranks), max_num_seqs=4, max_num_batched_tokens=4096) as llm:
            runs.append(greedy_run(llm, prompts, 8))
    reference = Reference(tmp_path, torch.bfloat16)
    record_property("errors", [reference.check_16_bits(each) for each in runs])


@pytest.mark.parametrize("disabled", [(), ("direct_collectives",)], ids=["symmetric memory", "nccl"])
def test_a_group_on_nccl_which_one_gpu_allows_only_with_one_rank(tiny_llama, disabled, empty_cache, monkeypatch):
    def passes(job):
        for_two = enabled_passes(dataclasses.replace(job, ranks=2))
        return [(name, functools.partial(each, ranks=1) if name == "shard" else each) for name, each in for_two]

    def group(program, checkpoint, settings, encoder):
        assert sum(isinstance(each, AllReduce) for _, each in program.body) == 5
        runner = RankGroup(settings, on_gpu=True)
        runner.load(encode(program), checkpoint)
        return runner

    monkeypatch.setattr("fusee.compiler.pipeline.enabled_passes", passes)
    monkeypatch.setattr("fusee.startup.make_runner", group)
    with open_for_logits(tiny_llama, dtype="float32", disable_pass=disabled, **SMALL) as llm:
        Reference(tiny_llama).check_fp32(greedy_run(llm, random_prompts([100, 7]), 8))


def test_yarn_at_128k(tmp_path, record_property):
    rope = dict(rope_type="yarn", rope_theta=1e6, factor=4.0, original_max_position_embeddings=32768)
    shapes = dict(hidden_size=256, num_attention_heads=4, max_position_embeddings=32768)
    write_checkpoint(tmp_path, "qwen2", rope_parameters=rope, **shapes)
    with open_for_logits(tmp_path, max_num_seqs=2, kv_cache_memory_bytes=2**29) as llm:
        poison_cache(llm.engine.runner)
        runs = greedy_run(llm, random_prompts([131056]), 16)
    assert len(runs[0][0]) == 131072
    record_property("errors", Reference(tmp_path, torch.bfloat16).check_16_bits(runs))


def test_pages_past_32_bit_offsets(tmp_path):
    write_checkpoint(tmp_path, "llama", num_hidden_layers=1, head_dim=128)
    with open_for_logits(tmp_path, dtype="float16", max_model_len=512, kv_cache_memory_bytes=9 * 2**30, **SMALL) as llm:
        llm.engine._scheduler.pages.pool._blank.reverse()  # hand out the last pages first
        assert llm.engine.runner.tensors["cache_0"].numel() > 2**32
        Reference(tmp_path, torch.float16).check_16_bits(greedy_run(llm, random_prompts([200, 9]), 8))


@pytest.mark.parametrize(
    ("name", "dtype"), [("awq", torch.float16), ("gptq act-order", torch.bfloat16)], ids=["awq", "gptq"]
)
def test_4_bit_weights_at_the_7bs_shapes(tmp_path, name, dtype, record_property):
    shapes = dict(hidden_size=3584, intermediate_size=18944, num_attention_heads=28, num_key_value_heads=4)
    source = write_checkpoint(tmp_path / "source", "qwen2", **shapes, num_hidden_layers=1, vocab_size=1000)
    folder, dense = write_quantized(source, tmp_path, name, 128)
    reference = Reference(dense, dtype)
    with open_for_logits(folder, dtype=dtype, max_num_batched_tokens=1024, kv_cache_memory_bytes=2**28) as llm:
        for seed, lengths in enumerate([[600], [9] * 2, [30] * 8, [9] * 30, [5] * 60, [4] * 200]):
            runs = greedy_run(llm, random_prompts(lengths, 1000, seed), 4)
            record_property(f"errors at batch {len(lengths)}", reference.check_16_bits(runs[:3] + runs[3:][-3:]))


def test_a_program_of_several_pieces(tmp_path):
    write_checkpoint(tmp_path, "llama", hidden_act=UNCAPTURABLE)
    with open_for_logits(tmp_path, dtype="float32", **SMALL) as llm:
        actions = llm.engine.runner._executor.actions[WHOLE, BodyBucket(1, True)]
        assert len(actions) == 5  # three graphs around a call in each of two layers
        Reference(tmp_path).check_fp32(greedy_run(llm, random_prompts([100, 7]), 8))


def test_engines_leave_nothing_behind(tiny_llama):
    def use(**settings):
        with LLM(tiny_llama, **dict(max_num_seqs=4, max_num_batched_tokens=300) | settings) as llm:
            llm.generate("x" * 280, SamplingParams(logprobs=2), use_tqdm=False)
        return llm

    use()  # the driver keeps what it loads on first use
    baseline, children = torch.cuda.memory_reserved(), psutil.Process().children()
    gc.disable()
    try:
        kept = [use(), use(enforce_eager=True)]
        with pytest.raises(CapacityError) as failure:
            use(kv_cache_memory_bytes=10**5, max_model_len=1024)
        kept += [failure, use(), use()]
        assert torch.cuda.memory_reserved() <= baseline
    finally:
        gc.enable()
    assert psutil.Process().children() == children


def test_the_pool_fits_the_share_of_memory_and_errors_say_what_would(tmp_path):
    write_checkpoint(tmp_path, "llama", max_position_embeddings=2**20, num_hidden_layers=8, head_dim=128)
    gc.collect()  # or what earlier tests left could be freed between the two readings below
    total = torch.cuda.mem_get_info()[1]
    with pytest.raises(CapacityError, match=r"does not fit.*gpu_memory_utilization"):
        LLM(tmp_path, gpu_memory_utilization=2**28 / total, max_model_len=64, **SMALL)
    with pytest.raises(CapacityError, match="would fit") as failure:
        LLM(tmp_path, gpu_memory_utilization=2**31 / total, max_model_len=2**20, **SMALL)
    length, before = int(re.search(r"max_model_len=(\d+)", str(failure.value))[1]), torch.cuda.memory_reserved()
    with LLM(tmp_path, gpu_memory_utilization=2**31 / total, max_model_len=length, **SMALL) as llm:
        assert 2**30 < torch.cuda.memory_reserved() - before < 2**31
        assert len(llm.generate("hello", use_tqdm=False)[0].outputs[0].token_ids) > 0
