"""SmolVLM and Idefics3: an image is cut into square tiles, and each tile gives a fixed number of rows."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from fusee.inputs.images import read_image
from fusee.inputs.media_items import Given
from fusee.models.families.family import Family, Processed, layer_elements

LONGEST_EDGE = 4096  # the processor's own limit
TILES_AT_ONCE = 17  # of one square image, by default


class Idefics3(Family):
    architecture = "Idefics3ForConditionalGeneration"
    decoder = "model.text_model"
    options = "size", "do_image_splitting"

    def longest_edge(self, config: Any) -> int:
        return LONGEST_EDGE

    def encoder_parts(self, config: Any) -> Sequence[str]:
        return "model.vision_model", "model.connector"

    def activations(self, config: Any) -> int:
        tower = config.vision_config
        patches = TILES_AT_ONCE * (tower.image_size // tower.patch_size) ** 2
        return layer_elements(patches, tower.hidden_size, tower.intermediate_size)

    def process(self, processor: Any, config: Any, source: object, options: Mapping[str, Any]) -> Processed:
        # Tiles are whole, so there is no padding, and no need for its mask.
        fixed = {"add_special_tokens": False, "do_pad": False, "return_tensors": "pt"}
        result = processor(text=processor.image_token, images=[read_image(source)], **fixed, **options)
        tokens, tiles = result["input_ids"][0].tolist(), result["pixel_values"][0]
        side = config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor
        return Processed(tokens, tiles, len(tiles) * side**2)

    def encode(self, model: Any, items: Sequence[Given]) -> Iterator[torch.Tensor]:
        groups = torch.cat([each.values for each in items]).split(TILES_AT_ONCE)
        rows = torch.cat([model.model.connector(model.model.vision_model(tiles).last_hidden_state) for tiles in groups])
        yield from rows.flatten(0, 1).split([each.rows for each in items])
