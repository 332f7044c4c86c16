"""4-bit checkpoints against transformers on the weights that they stand for."""

import hashlib
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from fusee import LLM
from fusee.errors import CheckpointError, SettingsError, UnsupportedModelError
from fusee.kernels.linear import Linear
from tests.support.accuracy import Reference, greedy_run, open_for_logits, random_prompts
from tests.support.checkpoints import GROUPED, write_checkpoint
from tests.support.interpreter import interpreted_runner
from tests.support.programs import program_of
from tests.support.quantized import FORMATS, packed, write_quantized

SMALL = dict(max_num_seqs=3, max_num_batched_tokens=32)
# Of the tensors that the formats' makers give for the layer below: AutoAWQ 0.2.9 (WQLinear_GEMM.from_linear),
# AutoGPTQ 0.7.1 (QuantLinear.pack), GPTQModel 7.7.0 (pack_original) and compressed-tensors 0.21.0 (pack_to_int32).
MAKERS_DIGESTS = {
    "awq": "e4e17823e12482f9",
    "gptq symmetric": "c56e36bbbfd31421",
    "gptq act-order": "3ac9311e4e0c080b",
    "gptq by GPTQModel": "379dbd558823c525",
    "gptq v2": "769f08a7afb0264a",
    "compressed symmetric": "5543a613686cfbc3",
    "compressed act-order": "7b31b56c176cb474",
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("qwen2"), "qwen2", **GROUPED)


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": config["quantization_config"] | changes})
    )


@pytest.mark.parametrize("name", FORMATS)
def test_these_tests_pack_a_layer_as_the_formats_makers_do(name):
    outputs, inputs, groups = torch.arange(32)[:, None], torch.arange(64), torch.arange(2)
    codes = (outputs * outputs + 3 * inputs + outputs * inputs // 5) % 16
    zeros = (5 * outputs + 7 * groups) % 15 + (name == "gptq act-order")
    scales, group_of = (
        ((1 + outputs + 32 * groups) / 64).half(),
        (inputs * 27 % 64 if "act-order" in name else inputs) // 32,
    )
    tensors = packed(name, codes, scales, zeros * 0 + 8 if "symmetric" in name else zeros, group_of)
    content = b"".join(tensors[part].contiguous().numpy().tobytes() for part in sorted(tensors))
    assert hashlib.sha256(content).hexdigest()[:16] == MAKERS_DIGESTS[name]


@pytest.mark.parametrize(
    ("name", "group", "kept", "disabled"),
    [
        *((name, 32, (), ()) for name in FORMATS),
        ("gptq act-order", 128, (), ()),  # the last group is short
        ("gptq v2", 4096, (), ()),  # one group a row
        ("awq", 32, ("k_proj", "up_proj"), ()),
        ("compressed act-order", 32, (), ("pack_weights",)),
    ],
)
def test_each_format_in_fp32(source, tmp_path, name, group, kept, disabled):
    folder, dense = write_quantized(source, tmp_path, name, group, kept)
    with open_for_logits(folder, dtype="float32", disable_pass=disabled, **SMALL) as llm:
        Reference(dense).check_fp32(
            greedy_run(llm, random_prompts([40, 5]), 4) + greedy_run(llm, random_prompts([3]), 3)
        )


def test_the_gpu_plan_in_16_bits(tmp_path, monkeypatch):
    source = write_checkpoint(tmp_path / "source", "qwen2", **GROUPED | dict(num_hidden_layers=1, hidden_size=96))
    folder, dense = write_quantized(source, tmp_path, "gptq act-order")
    if not torch.cuda.is_available():
        monkeypatch.setattr("fusee.startup.make_runner", interpreted_runner)
    with open_for_logits(folder, dtype="float16", quantization="gptq_marlin", **SMALL) as llm:
        Reference(dense, torch.float16).check_16_bits(greedy_run(llm, random_prompts([20]), 2))


def test_packed_weights_keep_the_fusions_and_take_a_quarter_of_the_memory(source, tmp_path):
    programs = [program_of(folder) for folder in write_quantized(source, tmp_path, "gptq act-order")]
    assert [type(each) for _, each in programs[0].body] == [type(each) for _, each in programs[1].body]
    products = [each for _, each in programs[0].body if isinstance(each, Linear)]
    assert all(8 * each.weight.width == each.shape[1] and each.packing for each in products)


def test_a_quantize_config_beside_the_config_counts(source, tmp_path):
    folder, dense = write_quantized(source, tmp_path, "gptq symmetric")
    shutil.copy(dense / "config.json", folder)
    (folder / "quantize_config.json").write_text(json.dumps(dict(bits=4, group_size=32, desc_act=False)))
    with open_for_logits(folder, dtype="float32", **SMALL) as llm:
        Reference(dense).check_fp32(greedy_run(llm, random_prompts([9]), 2))


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("awq", dict(quant_method="fp8"), UnsupportedModelError, "quantised by 'fp8'"),
        ("awq", dict(version="GEMV"), UnsupportedModelError, "awq in the format 'gemv'"),
        ("awq", dict(quant_method="gptq", version=None), CheckpointError, "qweight is .* in 4 bits it has the shape"),
        ("gptq v2", dict(bits=8), UnsupportedModelError, "gptq with 8 bits"),
        ("gptq v2", dict(checkpoint_format="marlin"), UnsupportedModelError, "format 'marlin'"),
        ("gptq act-order", dict(desc_act=False), CheckpointError, "g_idx does not put the inputs into groups in order"),
        ("compressed symmetric", dict(format="float-quantized"), UnsupportedModelError, "format 'float-quantized'"),
        ("compressed symmetric", dict(kv_cache_scheme={"num_bits": 8}), UnsupportedModelError, "kv_cache_scheme"),
    ],
    ids=range(8),
)
def test_other_formats_are_refused_by_name(source, tmp_path, name, changes, error, message):
    folder, _ = write_quantized(source, tmp_path, name)
    edit_config(folder, **changes)
    with pytest.raises(error, match=message):
        LLM(folder, **SMALL)


def test_a_setting_that_contradicts_the_checkpoint_is_refused(source):
    with pytest.raises(SettingsError, match="'awq', but this checkpoint is not quantised"):
        LLM(source, quantization="awq")


def test_products_that_order_their_inputs_differently_are_not_merged_wrongly(source, tmp_path):
    folder, _ = write_quantized(source, tmp_path, "gptq act-order")
    tensors, name = load_file(folder / "model.safetensors"), "model.layers.1.self_attn.k_proj.g_idx"
    save_file(tensors | {name: tensors[name].flip(0)}, folder / "model.safetensors")
    with pytest.raises(UnsupportedModelError, match="--disable-pass fuse_qkv"):
        LLM(folder, **SMALL)
