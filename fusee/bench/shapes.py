"""Checkpoints with real models' shapes and seeded random weights. Their output is noise, at the real model's cost."""

import itertools
import json
import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

QWEN2 = dict(
    architectures=["Qwen2ForCausalLM"],
    model_type="qwen2",
    rms_norm_eps=1e-6,
    rope_theta=1e6,
    max_position_embeddings=32768,
)
LLAMA3 = dict(
    architectures=["LlamaForCausalLM"],
    model_type="llama",
    rms_norm_eps=1e-5,
    rope_theta=5e5,
    max_position_embeddings=131072,
    vocab_size=128256,
    num_attention_heads=32,
    num_key_value_heads=8,
)
LLAMA3_ROPE = dict(rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=8192)
QWEN_7B = dict(
    QWEN2,
    hidden_size=3584,
    intermediate_size=18944,
    num_hidden_layers=28,
    num_attention_heads=28,
    num_key_value_heads=4,
    vocab_size=152064,
    tie_word_embeddings=False,
)
AWQ: dict[str, Any] = dict(quant_method="awq", bits=4, group_size=128, version="gemm", zero_point=True)
CONFIGS: Mapping[str, dict[str, Any]] = {
    "tiny": dict(
        QWEN2,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        vocab_size=32768,
        tie_word_embeddings=True,
    ),
    "qwen2.5-0.5b": dict(
        QWEN2,
        hidden_size=896,
        intermediate_size=4864,
        num_hidden_layers=24,
        num_attention_heads=14,
        num_key_value_heads=2,
        vocab_size=151936,
        tie_word_embeddings=True,
    ),
    "llama-3.2-1b": dict(
        LLAMA3,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        tie_word_embeddings=True,
        rope_scaling=dict(LLAMA3_ROPE, factor=32.0),
    ),
    "llama-3.1-8b": dict(
        LLAMA3,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        tie_word_embeddings=False,
        rope_scaling=dict(LLAMA3_ROPE, factor=8.0),
    ),
    "qwen3-0.6b": dict(
        QWEN2,
        architectures=["Qwen3ForCausalLM"],
        model_type="qwen3",
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        vocab_size=151936,
        tie_word_embeddings=True,
    ),
    "gemma-3-1b": dict(
        QWEN2,
        architectures=["Gemma3ForCausalLM"],
        model_type="gemma3_text",
        hidden_size=1152,
        intermediate_size=6912,
        num_hidden_layers=26,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=256,
        sliding_window=512,
        sliding_window_pattern=6,
        vocab_size=262144,
        tie_word_embeddings=True,
    ),
    "qwen2.5-7b": QWEN_7B,
    "qwen2.5-7b-awq": dict(QWEN_7B, torch_dtype="float16", quantization_config=AWQ),
    # Qwen3-30B-A3B cut to 12 of its 48 layers, so that it is written and loaded in seconds
    "qwen3-moe-12l": dict(
        QWEN2,
        architectures=["Qwen3MoeForCausalLM"],
        model_type="qwen3_moe",
        hidden_size=2048,
        intermediate_size=6144,
        moe_intermediate_size=768,
        num_hidden_layers=12,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        vocab_size=151936,
        tie_word_embeddings=False,
    ),
}
EOS = "<|end|>"


def write_tokenizer(folder: Path, size: int) -> None:
    """Bytes, then letter strings (bare and after a space) by length, then the end token."""
    vocab = {byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    merges = []
    words = (
        space + "".join(letters)
        for length in itertools.count(1)
        for space in ("Ġ", "")
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
    )
    for word in itertools.islice((w for w in words if len(w) > 1), size - 1 - len(vocab)):
        vocab[word] = len(vocab)
        merges.append((word[:-1], word[-1]))
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([EOS])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    settings = dict(tokenizer_class="PreTrainedTokenizerFast", eos_token=EOS, chat_template=template)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def random_weights(config: dict[str, Any], device: str) -> dict[str, torch.Tensor]:
    """On the meta device, only their shapes."""
    rng, home = (None, device) if device == "meta" else (torch.Generator(device).manual_seed(0), "cpu")
    dtype = getattr(torch, config["torch_dtype"])
    hidden = config["hidden_size"]
    head = config.get("head_dim", hidden // config["num_attention_heads"])
    q, kv = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    weights: dict[str, torch.Tensor] = {}

    def normal(name: str, *shape: int, mean: float = 0.0, std: float = 0.02) -> None:
        values = torch.randn(shape, generator=rng, device=device) * std + mean
        weights[name] = values.to(dtype).to(home)

    def linear(name: str, outputs: int, inputs: int) -> None:
        if "quantization_config" not in config:
            return normal(f"{name}.weight", outputs, inputs)
        groups = inputs // AWQ["group_size"]
        for part, rows in (("qweight", inputs), ("qzeros", groups)):
            weights[f"{name}.{part}"] = (
                torch.randint(-(2**31), 2**31 - 1, (rows, outputs // 8), generator=rng, device=device).int().to(home)
            )
        normal(f"{name}.scales", groups, outputs, mean=0.002, std=0.0002)

    def mlp(name: str, inner: int) -> None:
        linear(f"{name}.gate_proj", inner, hidden)
        linear(f"{name}.up_proj", inner, hidden)
        linear(f"{name}.down_proj", hidden, inner)

    normal("model.embed_tokens.weight", config["vocab_size"], hidden)
    normal("model.norm.weight", hidden, mean=1.0)
    if not config["tie_word_embeddings"]:
        normal("lm_head.weight", config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        normal(f"{layer}.input_layernorm.weight", hidden, mean=1.0)
        normal(f"{layer}.post_attention_layernorm.weight", hidden, mean=1.0)
        for name, outputs in (("q", q), ("k", kv), ("v", kv)):
            linear(f"{layer}.self_attn.{name}_proj", outputs, hidden)
            if config["model_type"] == "qwen2":
                normal(f"{layer}.self_attn.{name}_proj.bias", outputs)
        linear(f"{layer}.self_attn.o_proj", hidden, q)
        if config["model_type"] in ("qwen3", "qwen3_moe", "gemma3_text"):
            normal(f"{layer}.self_attn.q_norm.weight", head, mean=1.0)
            normal(f"{layer}.self_attn.k_norm.weight", head, mean=1.0)
        if config["model_type"] == "gemma3_text":
            normal(f"{layer}.pre_feedforward_layernorm.weight", hidden)
            normal(f"{layer}.post_feedforward_layernorm.weight", hidden)
        if config["model_type"] == "qwen3_moe":
            linear(f"{layer}.mlp.gate", config["num_experts"], hidden)
            for expert in range(config["num_experts"]):
                mlp(f"{layer}.mlp.experts.{expert}", config["moe_intermediate_size"])
        else:
            mlp(f"{layer}.mlp", config["intermediate_size"])
    return weights


def config_of(name: str) -> dict[str, Any]:
    config = dict(hidden_act="silu", torch_dtype="bfloat16") | CONFIGS[name]
    return config | dict.fromkeys(("bos_token_id", "eos_token_id"), CONFIGS[name]["vocab_size"] - 1)


def is_named_shape(model: str) -> bool:
    return model in CONFIGS and not Path(model).is_dir()


def write_checkpoint(name: str, folder: Path) -> None:
    config, device = config_of(name), "cuda" if torch.cuda.is_available() else "cpu"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    write_tokenizer(folder, config["vocab_size"])
    save_file(random_weights(config, device), folder / "model.safetensors", metadata={"format": "pt"})
