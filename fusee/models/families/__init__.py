"""The models that take images or audio. Each has one adapter, which is imported only when it is needed."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

# model_type: (modality, adapter)
FAMILIES = MappingProxyType(
    {
        "idefics3": ("image", "idefics3:Idefics3"),
        "llava": ("image", "pixtral:Pixtral"),
        "mllama": ("image", "mllama:Mllama"),
        "qwen2_audio": ("audio", "qwen2_audio:Qwen2Audio"),
    }
)


def modality_of(config: Mapping[str, Any]) -> str | None:
    return FAMILIES[kind][0] if (kind := str(config.get("model_type"))) in FAMILIES else None
