import pytest
import torch
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaModel

from fusee.errors import UnsupportedModelError
from tests.support.accuracy import Reference, greedy_run, open_for_logits, random_prompts
from tests.support.checkpoints import write_checkpoint
from tests.support.programs import optimized, program_of

MIXING = {
    "running sum": lambda x: x.cumsum(1),
    "mean over tokens": lambda x: x - x.mean(1, keepdim=True),
    "mean over everything": lambda x: x - x.mean(),
    "softmax over tokens, transposed": lambda x: x.transpose(1, 2).softmax(-1).transpose(1, 2),
    "shift": lambda x: x.roll(1, 1),
    "reversal": lambda x: x.flip(1),
    "first token": lambda x: x + x[:, 0][:, None],
    "convolution": lambda x: functional.conv1d(x.transpose(1, 2), x.new_ones(96, 96, 3), padding=1).transpose(1, 2),
    "token by token product": lambda x: (x @ x.transpose(1, 2)) @ x,
    "reshape across tokens": lambda x: x.flatten().softmax(0).view(x.shape),
    "row number": lambda x: x * torch.arange(x.shape[1], device=x.device, dtype=x.dtype)[:, None],
    "top tokens": lambda x: x + x.topk(1, 1).values,
    "sorted tokens": lambda x: x.sort(1).values,
    "gather along tokens": lambda x: x.gather(1, (x > 0).long()),
    "maximum of all": lambda x: x - x.max(),
    "row count": lambda x: x / x.shape[1],
}


def add_to_each_mlp(monkeypatch, change):
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: change(forward(self, x)))


@pytest.mark.parametrize("name", MIXING)
def test_mixing_tokens_outside_attention_is_refused(name, tmp_path, monkeypatch):
    add_to_each_mlp(monkeypatch, MIXING[name])
    with pytest.raises(UnsupportedModelError, match="mix tokens outside attention"):
        optimized(tmp_path, "llama", num_hidden_layers=1)


@pytest.mark.parametrize(
    "change",
    [lambda x: (x[..., :4].mul_(2), x)[1], lambda x: (x.view(-1, 96), x.mul_(2))[0].view(x.shape)],
    ids=["through a view", "under a view"],
)
def test_a_change_that_another_view_would_show_is_refused(tmp_path, monkeypatch, change):
    add_to_each_mlp(monkeypatch, change)
    with pytest.raises(UnsupportedModelError, match="in place"):
        optimized(tmp_path, "llama", num_hidden_layers=1)


def test_a_rotary_module_that_was_changed_after_it_was_made(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, "llama")
    monkeypatch.setattr(LlamaModel, "post_init", lambda self: setattr(self.rotary_emb, "attention_scaling", 1.3))
    with pytest.raises(UnsupportedModelError, match="more than its config"):
        program_of(tmp_path)


def test_the_same_operators_run_along_other_axes(tmp_path, monkeypatch, empty_cache):
    def along_channels(x):
        return x.transpose(1, 2).softmax(1).transpose(1, 2) + x.unflatten(2, (8, 12)).cumsum(-1).mul_(2).flatten(2)

    add_to_each_mlp(monkeypatch, along_channels)
    with open_for_logits(write_checkpoint(tmp_path, "llama"), dtype="float32", max_num_batched_tokens=16) as llm:
        Reference(tmp_path).check_fp32(greedy_run(llm, random_prompts([30, 5]), 3))


def test_a_model_may_compute_with_its_initializer_range(tmp_path, monkeypatch, empty_cache):
    plain = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: plain(self, x) / self.config.initializer_range)
    with open_for_logits(write_checkpoint(tmp_path, "llama", initializer_range=0.5), dtype="float32") as llm:
        Reference(tmp_path).check_fp32(greedy_run(llm, random_prompts([30]), 3))


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("gpt_oss", dict(head_dim=16, num_local_experts=4), "experts have biases"),
        ("mamba", {}, "state-space"),
        ("llama", dict(recurrent_kv_cache_mode="last_loop"), "loops share one KV cache"),
        ("bloom", dict(max_position_embeddings=None), "ALiBi"),
        ("deepseek_v3", dict(num_key_value_heads=6, q_lora_rank=8, kv_lora_rank=8), "latent attention"),
        ("llama", dict(is_causal=False), "neither causal nor a sliding window"),
        ("llama", dict(head_dim=512), "head size is 512"),
    ],
)
def test_attention_that_is_not_understood_is_refused(tmp_path, family, changes, reason):
    with pytest.raises(UnsupportedModelError, match=reason):
        optimized(tmp_path, family, num_hidden_layers=1, **changes)
