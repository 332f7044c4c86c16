"""Read a checkpoint in Mistral's own layout as if it were in Hugging Face's."""

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from fusee.errors import CheckpointError, UnsupportedModelError
from fusee.program.job import TensorHeader

PARAMETERS, WEIGHTS = "params.json", "consolidated.safetensors"
LONGEST = 128_000  # where params.json does not say, as in vLLM
TEXT_FIELDS = MappingProxyType(
    {
        "dim": "hidden_size",
        "hidden_dim": "intermediate_size",
        "n_layers": "num_hidden_layers",
        "n_heads": "num_attention_heads",
        "n_kv_heads": "num_key_value_heads",
        "norm_eps": "rms_norm_eps",
        **{name: name for name in ("head_dim", "rope_theta", "vocab_size")},
    }
)
OTHER_TEXT_FIELDS = "max_position_embeddings", "max_seq_len", "sliding_window", "tied_embeddings", "vision_encoder"
VISION_FIELDS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("image_size", "patch_size", "rope_theta"),
)
OTHER_VISION_FIELDS = (
    *("adapter_bias", "image_break_token_id", "image_end_token_id", "image_token_id", "max_image_size"),
    "num_channels",
)
# In order. The vision tower's layers keep more of Mistral's names than the decoder's.
RENAMES = (
    (r"\.w([qkvo])\.", r".\1_proj."),
    *((rf"\.w{number}\.", f".{name}_proj.") for number, name in enumerate(("gate", "down", "up"), 1)),
    (r"^(layers\.\d+)\.attention\.", r"\1.self_attn."),
    (r"^(layers\.\d+)\.feed_forward\.", r"\1.mlp."),
    (r"^(layers\.\d+)\.attention_norm\.", r"\1.input_layernorm."),
    (r"^(layers\.\d+)\.ffn_norm\.", r"\1.post_attention_layernorm."),
    (r"^tok_embeddings\.", "embed_tokens."),
    (r"^(layers|norm|embed_tokens)\.", r"{decoder}\1."),
    (r"^output\.", "lm_head."),
    (r"^vision_encoder\.", "vision_tower."),
    (r"^vision_language_adapter\.w_in\.", "multi_modal_projector.linear_1."),
    (r"^vision_language_adapter\.w_out\.", "multi_modal_projector.linear_2."),
)


def config_of(given: Mapping[str, Any]) -> dict[str, Any]:
    _check_fields(given, TEXT_FIELDS, OTHER_TEXT_FIELDS)
    tied = {"tie_word_embeddings": bool(given.get("tied_embeddings"))}
    text = {
        **{theirs: given[name] for name, theirs in TEXT_FIELDS.items()},
        "model_type": "mistral",
        "max_position_embeddings": given.get("max_position_embeddings") or given.get("max_seq_len") or LONGEST,
        "sliding_window": given.get("sliding_window"),
        **tied,
    }
    if not (vision := given.get("vision_encoder")):
        return text
    _check_fields(vision, (*VISION_FIELDS, "image_token_id"), OTHER_VISION_FIELDS)
    tower = {name: vision[name] for name in VISION_FIELDS} | {"model_type": "pixtral", "hidden_act": "silu"}
    return {
        "model_type": "llava",
        "text_config": text,
        "vision_config": tower,
        "image_token_index": vision["image_token_id"],
        "multimodal_projector_bias": vision.get("adapter_bias", True),
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "full",
        **tied,
    }


def renamed[Entry](by_name: Mapping[str, Entry]) -> dict[str, Entry]:
    decoder = "language_model." if any(name.startswith("vision_encoder.") for name in by_name) else ""

    def rename(name: str) -> str:
        for old, new in RENAMES:
            name = re.sub(old, new.format(decoder=decoder), name)
        return name

    return {rename(name): entry for name, entry in by_name.items()}


def renamed_headers(headers: Mapping[str, TensorHeader], config: Mapping[str, Any]) -> dict[str, TensorHeader]:
    """Mistral's rotary turns neighbouring channels together, and transformers' the two halves of a head."""
    result, text, tower = renamed(headers), config.get("text_config", config), config.get("vision_config")
    for name in [name for name in result if re.search(r"\.[qk]_proj\.", name)]:
        in_tower = tower and name.startswith("vision_tower.")
        size = tower["hidden_size"] // tower["num_attention_heads"] if tower and in_tower else text["head_dim"]
        result[name] = result[name]._replace(interleaved=size)
    return result


def _check_fields(given: Mapping[str, Any], needed: Any, optional: Any) -> None:
    if missing := [name for name in needed if name not in given]:
        raise CheckpointError(f"{PARAMETERS} lacks {missing[0]!r}.")
    if unknown := [name for name, value in given.items() if name not in (*needed, *optional) and value]:
        raise UnsupportedModelError(
            f"{PARAMETERS} has {unknown[0]!r}, which fusee does not read. Try this model in Hugging Face's layout."
        )
