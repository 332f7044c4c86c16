"""mistral-common's preprocessing for Pixtral, behind the call that transformers' processor takes."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from mistral_common.protocol.instruct.chunk import ImageChunk
from mistral_common.tokens.tokenizers.image import ImageEncoder
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from PIL import Image


class MistralProcessor:
    image_token = "[IMG]"

    def __init__(self, tekken: Path) -> None:
        encoder = MistralTokenizer.from_file(tekken).instruct_tokenizer.image_encoder
        if encoder is None:
            raise ValueError(f"{tekken.name} has no settings for images.")
        self._config, self._tokens = encoder.image_config, encoder.special_ids

    def __call__(
        self, images: Sequence[Image.Image], size: Mapping[str, int] | None = None, **_: Any
    ) -> dict[str, Any]:
        config = dataclasses.replace(self._config, max_image_size=size["longest_edge"]) if size else self._config
        result = ImageEncoder(config, self._tokens)(ImageChunk(image=images[0]))
        return {"input_ids": torch.tensor([result.tokens]), "pixel_values": torch.from_numpy(result.image)[None]}
