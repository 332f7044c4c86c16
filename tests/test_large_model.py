"""Qwen2.5-72B's shapes on four ranks, from its tensors' headers alone."""

import itertools
import json
import math

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from fusee.compiler.plan import plan_program
from fusee.program.targets import named_target
from fusee.runtime.memory import step_bytes
from tests.support.checkpoints import QWEN_72B, byte_tokenizer
from tests.support.programs import program_of


def write_headers(folder):
    config = AutoConfig.for_model("qwen2", **QWEN_72B, dtype="bfloat16")
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in AutoModelForCausalLM.from_config(config).state_dict().items()}
    spans = itertools.pairwise(itertools.accumulate((2 * math.prod(each) for each in shapes.values()), initial=0))
    entries = {
        name: dict(dtype="BF16", shape=shape, data_offsets=span)
        for (name, shape), span in zip(shapes.items(), spans, strict=True)
    }
    config.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    header = json.dumps(entries).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    return 2 * sum(map(math.prod, shapes.values()))


def test_the_plan_for_a_real_deployments_flags_fits_80_gb_cards(tmp_path):
    whole = write_headers(tmp_path)
    program = program_of(tmp_path, tensor_parallel_size=4, max_model_len=32768, max_num_batched_tokens=131072)
    assert 1 < 4 * program.weight_bytes / whole < 1.01 and program.caches[0].page.heads == 2
    left = 0.9 * 80e9 - program.weight_bytes - step_bytes(program, plan_program(program, named_target("sm_80")))
    assert left / program.page_bytes * program.page_size > 8 * 32768
