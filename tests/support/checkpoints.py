"""Checkpoints with seeded random weights that leave no branch silent, and with sharp attention."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

BEGIN, END = 256, 257
TINY = dict(
    hidden_size=96,
    intermediate_size=168,
    num_hidden_layers=2,
    num_attention_heads=6,
    num_key_value_heads=2,
    vocab_size=301,
    max_position_embeddings=1024,
)
GROUPED = dict(hidden_size=192, intermediate_size=160, head_dim=32)  # every product's inputs come in 32s
QWEN_HALF_B = dict(
    hidden_size=896,
    intermediate_size=4864,
    num_hidden_layers=24,
    num_attention_heads=14,
    num_key_value_heads=2,
    vocab_size=151936,
    max_position_embeddings=32768,
    tie_word_embeddings=True,
    rope_parameters=dict(rope_type="default", rope_theta=1e6),
)
LLAMA3_ROPE = dict(rope_type="llama3", rope_theta=5e5, factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0)
LLAMA_1B = dict(
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=128256,
    max_position_embeddings=131072,
    tie_word_embeddings=True,
    rope_parameters=dict(LLAMA3_ROPE, original_max_position_embeddings=8192),
)
QWEN_72B = dict(
    hidden_size=8192,
    intermediate_size=29568,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
    vocab_size=152064,
    max_position_embeddings=32768,
    rope_parameters=dict(rope_type="default", rope_theta=1e6),
)
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def byte_tokenizer():
    """One token a byte. It adds a begin token, and so does its chat template."""
    vocabulary = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BEGIN)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE)


def write_checkpoint(folder, family, shard_size="50GB", **changes):
    special = dict(bos_token_id=BEGIN, eos_token_id=END, pad_token_id=None)
    config = AutoConfig.for_model(family, **TINY | special | changes)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        torch.manual_seed(0)
        model = randomize(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), config)
    model.save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def randomize(model, config):
    for name, parameter in model.named_parameters():
        parameter.normal_(*_mean_and_deviation(name, parameter, config))
    return model


def _mean_and_deviation(name, parameter, config):
    if parameter.ndim <= 1:
        return (0.0, 0.2) if "bias" in name else (1.0, 0.2)
    inputs = parameter.shape[-1] if "experts" in name else parameter[0].numel()
    unit = (len(parameter) if ".c_" in name else inputs) ** -0.5  # keeps the scale of the input
    if any(each in name for each in ("q_proj", "k_proj", "qkv_proj", "c_attn")):
        return 0.0, 1.6 * unit  # scores then have a deviation near 2.6, so a few keys take most of the weight
    if "experts.down_proj" in name:  # or the few rows where rounding picks another expert would be all of the error
        return 0.0, unit * unit * config.num_hidden_layers**-0.5
    if any(each in name for each in ("embed", "lm_head", "wte", "wpe")):
        return 0.0, 4 * unit
    if any(each in name for each in ("o_proj", "down_proj", "c_proj")):  # or depth would amplify all rounding
        return 0.0, unit * unit * 8 * config.num_hidden_layers**-0.5
    return 0.0, unit
