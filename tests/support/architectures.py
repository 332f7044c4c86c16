"""Any causal language model of transformers, shrunk and with random weights, against transformers."""

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from tests.support.checkpoints import BEGIN, END, byte_tokenizer, randomize

WINDOW, LENGTH = 24, 256
# Each is set only where a config has a field of that name.
SIZES = {
    **dict.fromkeys(
        ("hidden_size", "n_embd", "d_model", "dim", "word_embed_proj_dim", "embedding_size", "emb_dim"), 64
    ),
    **dict.fromkeys(("intermediate_size", "n_inner", "ffn_dim", "decoder_ffn_dim", "encoder_ffn_dim", "dff"), 96),
    **dict.fromkeys(("ffn_hidden_size", "intermediate_size_mlp", "dense_intermediate_size"), 96),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 48),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers"), 4),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 8),
    **dict.fromkeys(("num_key_value_heads", "num_experts_per_tok", "moe_k", "moe_topk", "n_group"), 2),
    **dict.fromkeys(("head_dim", "kv_lora_rank", "q_lora_rank", "global_head_dim", "kv_channels"), 16),
    **dict.fromkeys(
        ("v_head_dim", "qk_rope_head_dim", "qk_nope_head_dim", "rotary_dim", "hidden_size_per_layer_input"), 8
    ),
    **dict.fromkeys(("max_position_embeddings", "n_positions", "max_seq_len"), LENGTH),
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), 301),
    **dict.fromkeys(("sliding_window", "attention_chunk_size"), WINDOW),
    **dict(n_input_layers=1, n_recurrent_layers=2, n_output_layers=1, initializer_range=0.5),
    **dict(first_k_dense_replace=1, topk_group=1, num_kv_shared_layers=0, is_decoder=True),
    **dict(bos_token_id=BEGIN, eos_token_id=END, pad_token_id=0, image_token_index=300, n_shared_experts=1),
}
MOST_PARAMETERS = 30_000_000


def shrunk_config(family, **changes):
    """Lists with an entry for each layer keep their different entries, in their order."""
    kind = CONFIG_MAPPING[family]
    usual = kind()
    fields = {name: each for name, each in SIZES.items() if name in vars(usual)}
    if getattr(usual, "sliding_window", 1) is None:
        del fields["sliding_window"]
    if "kv_lora_rank" in fields:  # latent attention
        fields = {name: each for name, each in fields.items() if name != "head_dim"} | {"num_key_value_heads": 4}
    layers = getattr(usual, "num_hidden_layers", None)
    for name, each in vars(usual).items():
        if isinstance(each, list) and len(each) == layers and name not in fields:
            distinct = [entry for index, entry in enumerate(each) if entry not in each[:index]]
            fields[name] = (distinct * 4)[:4]
    for name in kind.sub_configs:
        if (part := getattr(usual, name, None)) is not None and part.model_type in CONFIG_MAPPING:
            fields[name] = shrunk_config(part.model_type).to_dict()
    return kind(**fields | changes)


def write_shrunk(folder, family, **changes):
    config = shrunk_config(family, **changes)
    with torch.device("meta"):
        size = sum(each.numel() for each in AutoModelForCausalLM.from_config(config).parameters())
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    randomize(model, config.get_text_config()).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder
