"""Llama 3.2 Vision: an image takes one token, and some layers attend to its keys and values.

In two places this follows Meta's reference, from which transformers departs. docs/media.md describes them.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from fusee.inputs.images import read_image
from fusee.inputs.media_items import Given
from fusee.kernels.traced import CROSS_MASK
from fusee.models.families.family import Family, Processed, layer_elements


class Mllama(Family):
    architecture = "MllamaForConditionalGeneration"
    cross = True

    def build(self, config: Any, dtype: torch.dtype, attention: str) -> Any:
        warnings.filterwarnings("ignore", "`hidden_state` is deprecated.*Mllama")  # transformers warns of its own call
        model = super().build(config, dtype, attention)
        model.model.vision_model.transformer.register_forward_hook(_list_inputs_of_layers)
        return model

    def decoder_inputs(self, decoder: Any, embeddings: torch.Tensor, picks: torch.Tensor) -> dict[str, Any]:
        """Our attention gives zeros to a row that sees no image, and the model masks its MLP."""
        return {
            "inputs_embeds": embeddings,
            "cross_attention_states": embeddings.new_empty(1, 2, embeddings.shape[-1]),  # only their shape is read
            "cross_attention_mask": CROSS_MASK,
            "full_text_row_masked_out_mask": (picks >= 0).to(embeddings.dtype)[:, None, :, None],
        }

    def encoder_parts(self, config: Any) -> Sequence[str]:
        layers = (f"{self.decoder}.layers.{index}.cross_attn" for index in config.text_config.cross_attention_layers)
        hoisted = (f"{layer}.{part}" for layer in layers for part in ("k_proj", "k_norm", "v_proj"))
        return "model.vision_model", "model.multi_modal_projector", *hoisted

    def activations(self, config: Any) -> int:
        tower, text = config.vision_config, config.text_config
        patches: int = tower.max_num_tiles * ((tower.image_size // tower.patch_size) ** 2 + 8)
        kept = tower.num_hidden_layers + tower.num_global_layers + 3 * len(tower.intermediate_layers_indices)
        keys: int = (
            len(text.cross_attention_layers) * text.hidden_size * text.num_key_value_heads // text.num_attention_heads
        )
        layers = layer_elements(patches, tower.hidden_size, tower.intermediate_size, kept)
        return layers + patches * (3 * patches + 6 * keys)  # a mask, and copies of the keys and values

    def process(self, processor: Any, config: Any, source: object, options: Mapping[str, Any]) -> Processed:
        result = processor.image_processor([[read_image(source)]], return_tensors="pt")
        tiles, vision = int(result["aspect_ratio_mask"].sum()), config.vision_config
        rows = tiles * ((vision.image_size // vision.patch_size) ** 2 + 1)
        facts = tiles, int(result["aspect_ratio_ids"][0, 0])
        return Processed([config.image_token_id], result["pixel_values"], rows, facts)

    def encode(self, model: Any, items: Sequence[Given]) -> Iterator[torch.Tensor]:
        layers = [each.cross_attn for each in model.get_submodule(self.decoder).layers if hasattr(each, "cross_attn")]
        for pixels, rows, (tiles, shape) in items:
            real = (torch.arange(pixels.shape[2], device=pixels.device) < tiles).long()[None, None]
            features = model.model.vision_model(pixels, real.new_full((1, 1), shape), real).last_hidden_state
            states = model.model.multi_modal_projector(features.flatten(0, -2)[:rows])
            yield torch.stack([_keys_and_values(layer, states) for layer in layers])


def _keys_and_values(attention: Any, states: torch.Tensor) -> torch.Tensor:
    keys, values = (
        each(states).unflatten(1, (-1, attention.head_dim)) for each in (attention.k_proj, attention.v_proj)
    )
    return torch.stack((attention.k_norm(keys), values), 1)


def _list_inputs_of_layers(tower: Any, inputs: Any, output: Any) -> None:
    output.hidden_states = inputs[0], *output.hidden_states[-len(tower.layers) :]
