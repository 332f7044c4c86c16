"""Whole models against transformers: on the references, and on the GPU's plan in the interpreter."""

import pytest
import torch

from tests.support.accuracy import Reference, greedy_run, open_for_logits, random_prompts
from tests.support.checkpoints import LLAMA3_ROPE, write_checkpoint
from tests.support.faults import FAULTS, planted
from tests.support.interpreter import interpreted_runner, poison_cache

WINDOWED = dict(num_hidden_layers=3, use_sliding_window=True, sliding_window=40, max_window_layers=1)
MODELS = {
    "llama": ("llama", dict(rope_parameters=dict(LLAMA3_ROPE, original_max_position_embeddings=64))),
    "llama with biases": ("llama", dict(attention_bias=True, mlp_bias=True, head_dim=20, hidden_act="gelu")),
    "qwen2, tied and sharded": ("qwen2", dict(tie_word_embeddings=True, shard_size="100KB")),
    "qwen2 with windows": ("qwen2", WINDOWED),
    "yarn": ("qwen2", dict(rope_parameters=dict(rope_type="yarn", rope_theta=1e4, factor=4.0))),
    "unfused operators": ("cohere", dict(hidden_act="mish", use_qk_norm=True)),
}


@pytest.mark.parametrize("name", MODELS)
def test_fp32_on_the_default_device(name, tmp_path):
    family, changes = MODELS[name]
    write_checkpoint(tmp_path, family, **changes)
    prompts, reference = random_prompts([1, 300, 63, 17]), Reference(tmp_path)
    with open_for_logits(tmp_path, dtype="float32", max_num_batched_tokens=150, max_num_seqs=3) as llm:
        poison_cache(llm.engine.runner)
        reference.check_fp32(greedy_run(llm, prompts, 6))
        reference.check_fp32(greedy_run(llm, [prompts[1][:270] + prompts[3]], 3))  # from the prefix cache


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_on_the_default_device(tiny_llama, dtype):
    with open_for_logits(tiny_llama, dtype=dtype, max_num_batched_tokens=256, max_num_seqs=4) as llm:
        Reference(tiny_llama, dtype).check_16_bits(greedy_run(llm, random_prompts([200, 5, 70]), 12))


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the tests above run the plan")
@pytest.mark.parametrize("name", ["llama", "qwen2 with windows", "unfused operators"])
def test_the_gpu_plan_in_the_interpreter(name, tmp_path, monkeypatch):
    family, changes = MODELS[name]
    write_checkpoint(tmp_path, family, **changes)
    monkeypatch.setattr("fusee.startup.make_runner", interpreted_runner)
    with open_for_logits(tmp_path, dtype="float16", max_num_batched_tokens=140, max_num_seqs=3) as llm:
        runs = greedy_run(llm, random_prompts([150, 3, 20]), 3)
    Reference(tmp_path, torch.float16).check_16_bits(runs)


@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_catches_a_planted_fault(tiny_llama, fault, on_cpu):
    with open_for_logits(tiny_llama) as llm, planted(fault):
        runs = greedy_run(llm, random_prompts([200]), 8)
    with pytest.raises(AssertionError, match=r"error .* against"):
        Reference(tiny_llama, torch.bfloat16).check_16_bits(runs)
