"""Qwen2-Audio: a clip of up to 30 s becomes a spectrogram of fixed length, and gives a row for each 40 ms."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fusee.inputs.audio import read_audio
from fusee.inputs.media_items import Given
from fusee.models.families.family import MOST_IN_A_BATCH, Family, Processed, batches, layer_elements

FRAMES_FOR_A_ROW = 3  # the fewest that give one
ROWS_AT_ONCE = 8192


class Float32Window(TorchFunctionMode):
    """The spectrogram's window would take the script's default dtype. Unlike that, a mode is one thread's alone."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fixed = {"dtype": torch.float32} if function is torch.hann_window else {}
        return function(*args, **fixed | (kwargs or {}))


class Qwen2Audio(Family):
    architecture = "Qwen2AudioForConditionalGeneration"
    options = ("sampling_rate",)  # the processor refuses any but its own
    marker = "<|audio_bos|>{}<|audio_eos|>"

    def encoder_parts(self, config: Any) -> Sequence[str]:
        return "model.audio_tower", "model.multi_modal_projector"

    def activations(self, config: Any) -> int:
        tower = config.audio_config
        return layer_elements(MOST_IN_A_BATCH * tower.max_source_positions, tower.d_model, tower.encoder_ffn_dim)

    def process(self, processor: Any, config: Any, source: object, options: Mapping[str, Any]) -> Processed:
        extractor = processor.feature_extractor
        rate = extractor.sampling_rate
        samples = read_audio(source, rate, FRAMES_FOR_A_ROW * extractor.hop_length / rate, extractor.n_samples / rate)
        fixed = {"add_special_tokens": False, "return_tensors": "pt", "sampling_rate": rate}
        with Float32Window():
            result = processor(text=processor.audio_token, audio=[samples], **{**fixed, **options})
        frames = int(result["feature_attention_mask"].sum())
        heard = (frames + 1) // 2  # the encoder halves the length before its layers, and again after them
        return Processed(result["input_ids"][0].tolist(), result["input_features"][0], heard // 2, (heard,))

    def encode(self, model: Any, items: Sequence[Given]) -> Iterator[torch.Tensor]:
        tower = model.model.audio_tower
        for batch in batches(items, ROWS_AT_ONCE):
            spectrograms = torch.stack([each.values for each in batch])
            places = torch.arange(tower.max_source_positions, device=spectrograms.device)
            heard = torch.stack([places < each.facts[0] for each in batch])[:, None, None]
            rows = model.model.multi_modal_projector(tower(spectrograms, attention_mask=heard).last_hidden_state)
            yield from (padded[: each.rows] for padded, each in zip(rows, batch, strict=True))
