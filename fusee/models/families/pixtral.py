"""Pixtral, in LLaVA's classes: an image keeps its shape, and each patch gives one row."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

from fusee.errors import UnsupportedModelError
from fusee.inputs.images import read_image
from fusee.inputs.media_items import Given
from fusee.models.families.family import Family, Processed, batches, layer_elements

PATCHES_AT_ONCE = 8192
# cuDNN builds a kernel for each new length, which takes longer than encoding an image.
BACKENDS = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH


class Pixtral(Family):
    architecture = "LlavaForConditionalGeneration"
    encoder_attention = "fusee_by_image"
    options = ("size",)

    def build(self, config: Any, dtype: torch.dtype, attention: str) -> Any:
        if (tower := config.vision_config.model_type) != "pixtral" or config.vision_feature_select_strategy != "full":
            raise UnsupportedModelError(f"Of LLaVA's kind, fusee runs Pixtral alone. This has a {tower} tower.")
        AttentionInterface.register(self.encoder_attention, _attend_by_image)
        return super().build(config, dtype, attention)

    def encoder_parts(self, config: Any) -> Sequence[str]:
        return "model.vision_tower", "model.multi_modal_projector"

    def activations(self, config: Any) -> int:
        tower = config.vision_config
        patches = max(PATCHES_AT_ONCE, (tower.image_size // tower.patch_size) ** 2)
        layers = layer_elements(patches, tower.hidden_size, tower.intermediate_size, tower.num_hidden_layers)
        return layers + patches * (patches + 3 * int(config.text_config.hidden_size))  # a mask, and the projector

    def process(self, processor: Any, config: Any, source: object, options: Mapping[str, Any]) -> Processed:
        fixed = {"add_special_tokens": False, "return_tensors": "pt"}
        result = processor(text=processor.image_token, images=[read_image(source)], **fixed, **options)
        pixels = result["pixel_values"][0]
        rows = pixels[0].numel() // config.vision_config.patch_size**2
        return Processed(result["input_ids"][0].tolist(), pixels, rows)

    def encode(self, model: Any, items: Sequence[Given]) -> Iterator[torch.Tensor]:
        for batch in batches(items, PATCHES_AT_ONCE):
            sizes, lengths = [tuple(each.values.shape[1:]) for each in batch], [each.rows for each in batch]
            height, width = map(max, zip(*sizes, strict=True))
            pixels = batch[0].values.new_zeros(len(batch), 3, height, width)
            for canvas, (values, *_) in zip(pixels, batch, strict=True):
                canvas[:, : values.shape[1], : values.shape[2]] = values
            yield from model.model.get_image_features(pixels, image_sizes=sizes, lengths=lengths).pooler_output


def _attend_by_image(_: Any, *given: Any, scaling: float, lengths: Sequence[int], **__: Any) -> tuple[Any, None]:
    """transformers would attend over all images at once under a mask, which costs the square of their patches."""
    queries, keys, values = (each.split(lengths, 2) for each in given[:3])
    with sdpa_kernel(list(BACKENDS)):
        heads = zip(queries, keys, values, strict=True)
        mixed = [functional.scaled_dot_product_attention(*each, scale=scaling).transpose(1, 2) for each in heads]
    return torch.cat(mixed, 1), None
