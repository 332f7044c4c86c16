"""The decoder families that people serve: on the GPU if there is one, and else on the CPU."""

import functools

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from fusee.cli import main
from fusee.kernels.experts import Experts
from fusee.kernels.linear import Linear
from fusee.program.recipes import Share, leaves
from tests.support.accuracy import Reference, greedy_run, on_ranks, open_for_logits, random_prompts
from tests.support.architectures import WINDOW, write_shrunk
from tests.support.interpreter import interpreted_runner, poison_cache
from tests.support.programs import layer_launches, program_of
from tests.support.quantized import write_quantized

LONGROPE = dict(rope_type="longrope", rope_theta=1e4, partial_rotary_factor=0.75, original_max_position_embeddings=64)
LONGROPE |= dict(short_factor=[1.0] * 6, long_factor=[1.0, 1.5, 2, 3, 4, 6])
MULTIPLIERS = dict(embedding_multiplier=3.0, attention_multiplier=0.2, residual_multiplier=0.6, logits_scaling=2.0)
CAPS = dict(attn_logit_softcapping=3.0, final_logit_softcapping=8.0, query_pre_attn_scalar=20)
# name: (model_type, changes, launches a layer at batch 1)
FAMILIES = {
    "qwen3": ("qwen3", {}, 6),
    "mistral": ("mistral", {}, 5),
    "gemma2": ("gemma2", CAPS, 7),
    "gemma3": ("gemma3_text", dict(query_pre_attn_scalar=400), 8),
    "phi3": ("phi3", dict(sliding_window=WINDOW), 5),
    "phi3 with longrope": ("phi3", dict(rope_parameters=LONGROPE, original_max_position_embeddings=64), 6),
    "olmo2": ("olmo2", {}, 8),
    "granite": ("granite", MULTIPLIERS, 5),
    "gpt2": ("gpt2", dict(scale_attn_by_inverse_layer_idx=True), 5),
    "mixtral": ("mixtral", {}, 8),
    "qwen3_moe": ("qwen3_moe", dict(norm_topk_prob=False), 9),
}
SMALL = dict(max_num_seqs=4, max_num_batched_tokens=64, kv_cache_memory_bytes=2**24)
PROMPTS = random_prompts([200, 1, 63, 17])


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def write(name):
        family, changes, _ = FAMILIES[name]
        return write_shrunk(tmp_path_factory.mktemp(family), family, **changes)

    return write


@pytest.mark.parametrize("name", FAMILIES)
def test_fp32_and_bf16_past_the_window_and_the_original_context(folder_of, name, record_property):
    reference = Reference(folder_of(name), torch.bfloat16)
    for dtype, check in (("float32", reference.check_fp32), ("bfloat16", reference.check_16_bits)):
        with open_for_logits(folder_of(name), dtype=dtype, **SMALL) as llm:
            poison_cache(llm.engine.runner)
            record_property(dtype, check(greedy_run(llm, PROMPTS, 40) + greedy_run(llm, PROMPTS[2:3], 16)))


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "phi3"])
def test_two_ranks(folder_of, name):
    with open_for_logits(folder_of(name), dtype="float32", **SMALL | on_ranks(2)) as llm:
        Reference(folder_of(name)).check_fp32(greedy_run(llm, PROMPTS, 4))
    products = [each for _, each in llm.program.body if isinstance(each, Linear | Experts)]
    weights = [each.weight if isinstance(each, Linear) else each.second for each in products]
    whole = [each for each in weights if not isinstance(next(leaves(llm.program.weights[each])), Share)]
    assert len(whole) == {"olmo2": 8, "mixtral": 4, "qwen3_moe": 4}.get(name, 0)  # its attention; their routers


@pytest.mark.parametrize("name", FAMILIES)
def test_launches_a_layer_with_none_left_unfused(folder_of, name):
    assert layer_launches(folder_of(name)) == (FAMILIES[name][2], 0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the tests above run the plan")
@pytest.mark.parametrize("name", ["gemma2", "gemma3", "phi3 with longrope", "olmo2", "gpt2"])
def test_the_gpu_plan_in_the_interpreter(name, tmp_path, monkeypatch):
    family, changes, _ = FAMILIES[name]
    layers = {"layer_types": ["sliding_attention"]} if "gemma" in name else {}
    write_shrunk(tmp_path, family, **changes | layers, **{"n_layer" if family == "gpt2" else "num_hidden_layers": 1})
    monkeypatch.setattr("fusee.startup.make_runner", interpreted_runner)
    with open_for_logits(tmp_path, dtype="float32", max_num_batched_tokens=32, max_num_seqs=1) as llm:
        Reference(tmp_path).check_fp32(greedy_run(llm, random_prompts([30]), 2))


def test_a_config_whose_fields_pick_another_class(tmp_path):
    write_shrunk(tmp_path, "mistral", layer_types=["full_attention", *["sliding_attention"] * 3])
    with open_for_logits(tmp_path, dtype="float32", **SMALL) as llm:
        assert llm.program.windows[:2] == (None, WINDOW)
        Reference(tmp_path).check_fp32(greedy_run(llm, PROMPTS, 4))


def test_attention_is_split_in_all_layers_or_in_none(tmp_path):
    program = program_of(write_shrunk(tmp_path, "cohere2", logit_scale=1.0), tensor_parallel_size=2)
    assert {cache.page.heads for cache in program.caches} == {2}


def test_experts_that_are_stored_stacked(folder_of, tmp_path):
    AutoModelForCausalLM.from_pretrained(write_shrunk(tmp_path, "mixtral")).save_pretrained(
        tmp_path, save_original_format=False
    )
    assert load_file(tmp_path / "model.safetensors")["model.layers.0.mlp.experts.gate_up_proj"].ndim == 3
    with open_for_logits(tmp_path, dtype="float32", **SMALL) as llm:
        Reference(tmp_path).check_fp32(greedy_run(llm, PROMPTS, 4))


def test_fused_projections_in_4_bits(folder_of, tmp_path):
    quantized, dense = write_quantized(folder_of("phi3"), tmp_path, "awq", 32)
    assert all(each.packing for _, each in program_of(quantized).body if isinstance(each, Linear))
    with open_for_logits(quantized, dtype="float32", **SMALL) as llm:
        Reference(dense).check_fp32(greedy_run(llm, PROMPTS, 4))


def test_check_passes_on_real_gpt2(capsys):
    assert main(["check", "openai-community/gpt2", "--length=200", "--max-num-seqs=4"]) == 0
    assert "fusee matches transformers. In float32, on prompts of up to 200 tokens" in capsys.readouterr().out


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_check_names_the_layer_with_a_planted_fault(folder_of, tmp_path, capsys, monkeypatch, dtype):
    folder, flags = folder_of("gemma3"), [f"--dtype={dtype}", "--max-num-seqs=4", "--max-num-batched-tokens=64"]
    assert main(["check", str(folder), *flags]) == 0
    load = AutoModelForCausalLM.from_pretrained

    def with_another_layer(*arguments, **options):
        (model := load(*arguments, **options)).model.layers[1].mlp.up_proj.weight.data.neg_()
        return model

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", with_another_layer)
    assert main(["check", str(folder), *flags]) == 1
    assert "The first layer that differs is 1:" in capsys.readouterr().err
