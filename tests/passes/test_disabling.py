import pytest

from fusee import LLM
from fusee.errors import SettingsError
from fusee.passes.order import OPTIONAL
from tests.support.accuracy import Reference, greedy_run, open_for_logits, random_prompts
from tests.support.checkpoints import write_checkpoint
from tests.support.programs import optimized


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With a dense layer and one of experts, so that every pass has work."""
    experts = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=24, shared_expert_intermediate_size=40)
    return write_checkpoint(tmp_path_factory.mktemp("qwen2"), "qwen2_moe", mlp_only_layers=[0], **experts)


@pytest.mark.parametrize("names", [*((name,) for name in OPTIONAL), OPTIONAL], ids=[*OPTIONAL, "all"])
def test_outputs_stay_right_with_a_pass_off(folder, names):
    with open_for_logits(folder, dtype="float32", disable_pass=names, max_num_seqs=2, max_num_batched_tokens=16) as llm:
        Reference(folder).check_fp32(greedy_run(llm, random_prompts([40, 5]), 4))


def test_a_pass_that_is_off_does_not_run(tmp_path):
    assert len(optimized(tmp_path, "llama", disable_pass=["fuse_prologues"]).body) == 12 + 4  # two norms a layer


def test_a_pass_that_is_needed_or_unknown_cannot_be_disabled(folder):
    for name in ("lower_attention", "fuse_qvk"):
        with pytest.raises(SettingsError, match=f"'{name}' is not an optional pass.*fuse_qkv"):
            LLM(folder, disable_pass=name)
