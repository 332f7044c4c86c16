"""Decode and preprocess items with a family's processor, on any thread or in any process."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import AutoProcessor

from fusee.config import MISTRAL, TEKKEN
from fusee.errors import CheckpointError, FuseeError, RequestError, SettingsError, summary
from fusee.inputs.media import Prepared, prepared
from fusee.inputs.media_items import EncoderInput, MediaOrigin
from fusee.models.families.family import family_of
from fusee.models.module import read_config
from fusee.torch_modes import plain_thread_modes


class Preparer:
    def __init__(self, origin: MediaOrigin, options: Mapping[str, Any] | None) -> None:
        """`options` are the engine's mm_processor_kwargs."""
        self._form, self._options, given = origin.form, dict(options or {}), json.loads(origin.form.config)
        family, self._config = family_of(given), read_config(given)
        assert family is not None
        self._family = family
        try:
            family.check_options(self._config, self._options)
        except RequestError as error:
            raise SettingsError(str(error)) from None
        try:
            if origin.tokenizer_kind == MISTRAL:
                from fusee.models.families.mistral_processor import MistralProcessor

                self._processor: Any = MistralProcessor(Path(origin.folder, TEKKEN))
            else:
                self._processor = AutoProcessor.from_pretrained(origin.folder, mistral_format=False)
        except Exception as error:  # the loaders raise anything
            raise CheckpointError(f"Cannot load the processor in {origin.folder}: {summary(error)}") from error

    @plain_thread_modes()
    def __call__(self, source: object, options: Mapping[str, Any]) -> Prepared:
        self._family.check_options(self._config, options)
        try:
            tokens, values, rows, facts = self._family.process(
                self._processor, self._config, source, {**self._options, **options}
            )
        except FuseeError:
            raise
        except Exception as error:  # such as for an image so thin that it is resized to nothing
            raise RequestError(f"The model's processor refuses it: {summary(error)}") from error
        if (count := list(tokens).count(self._form.placeholder)) != (1 if self._form.cross else rows) or not rows:
            raise RequestError(f"The model's processor gives {count} tokens for it, and its encoder {rows} rows.")
        values = values.to(getattr(torch, self._form.encoder_dtype)).contiguous()
        bits = values.view(torch.int16 if values.itemsize == 2 else torch.int32).numpy()
        return prepared(tokens, EncoderInput(bits, rows, facts))
