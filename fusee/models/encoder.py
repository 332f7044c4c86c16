"""A family's encoder, as the runtime is handed it."""

import json
from collections.abc import Iterator, Mapping, Sequence

import torch

from fusee.inputs.media_items import Given, MediaForm
from fusee.models.rotary_table import is_rotary


class FamilyEncoder:
    def __init__(self, form: MediaForm) -> None:
        self._form = form

    def attach(self, weights: Mapping[str, torch.Tensor]) -> None:
        """Build the module around these. They may still be filling, which hides the time that its imports take."""
        from fusee.models.families.family import family_of
        from fusee.models.module import read_config

        family = family_of(config := json.loads(self._form.config))
        assert family is not None
        first = next(iter(weights.values()))
        self._family = family
        with torch.device("meta"):
            self._model = family.build(read_config(config), first.dtype, family.encoder_attention)
        self._model.load_state_dict(weights, strict=False, assign=True)
        for name, module in list(self._model.named_modules()):
            if is_rotary(module):  # its frequencies are in no checkpoint
                self._model.set_submodule(name, type(module)(module.config).to(first.device))

    def encode(self, items: Sequence[Given]) -> Iterator[torch.Tensor]:
        # cuDNN plans a convolution anew for each shape, and rounds fp32 to fewer bits.
        with torch.backends.cudnn.flags(enabled=False):
            yield from self._family.encode(self._model, items)
