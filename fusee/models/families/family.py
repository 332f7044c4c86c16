"""What an adapter says about its family. Processors and encoders are transformers' own."""

import abc
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import transformers

from fusee.errors import RequestError, check_integer
from fusee.inputs.media_items import Given
from fusee.kernels.traced import TRACED_MERGE
from fusee.models.families import FAMILIES

MOST_IN_A_BATCH = 16  # items are padded to one size, so their rows alone do not bound a batch's memory


class Processed(NamedTuple):
    """One item. `rows` and `facts` are as in `EncoderInput`."""

    tokens: Sequence[int]
    values: torch.Tensor
    rows: int
    facts: tuple[int, ...] = ()


class Family(abc.ABC):
    architecture: ClassVar[str]  # transformers' class
    decoder: ClassVar[str] = "model.language_model"
    encoder_attention: ClassVar[str] = "sdpa"
    options: ClassVar[tuple[str, ...]] = ()  # that mm_processor_kwargs may set
    marker: ClassVar[str] = "{}"  # this and the next as in `MediaForm`
    cross: ClassVar[bool] = False

    def build(self, config: Any, dtype: torch.dtype, attention: str) -> Any:
        kind = getattr(transformers, self.architecture)
        return kind._from_config(config, dtype=dtype, attn_implementation=attention).eval()

    def decoder_inputs(self, decoder: Any, embeddings: torch.Tensor, picks: torch.Tensor) -> dict[str, Any]:
        """While it is traced. `picks` is the step input MEDIA_PICKS."""
        return {"inputs_embeds": TRACED_MERGE(embeddings, picks)}

    def check_options(self, config: Any, options: Mapping[str, Any]) -> None:
        """A request may bring these, so none may make an item cost more than the encoder is built for."""
        for name, value in options.items():
            if name not in self.options:
                allowed = ", ".join(self.options) or "nothing"
                raise RequestError(f"mm_processor_kwargs has {name!r:.60}. For this model it may set {allowed}.")
            if name == "size":
                edge = value.get("longest_edge") if isinstance(value, Mapping) and len(value) == 1 else None
                check_integer(RequestError, 'N in the size {"longest_edge": N}', edge, 1, self.longest_edge(config))

    def longest_edge(self, config: Any) -> int:
        return int(config.vision_config.image_size)

    @abc.abstractmethod
    def encoder_parts(self, config: Any) -> Sequence[str]:
        """The modules that `encode` runs."""

    @abc.abstractmethod
    def activations(self, config: Any) -> int:
        """A bound on the elements that `encode` holds at once, beside its inputs."""

    @abc.abstractmethod
    def process(self, processor: Any, config: Any, source: object, options: Mapping[str, Any]) -> Processed:
        """Decode and preprocess one item."""

    @abc.abstractmethod
    def encode(self, model: Any, items: Sequence[Given]) -> Iterator[torch.Tensor]:
        """For each item [rows, width]; or with `cross`, [layers, rows, 2, key heads, head size]."""


def family_of(config: Mapping[str, Any]) -> Family | None:
    kind = str(config.get("model_type"))
    return pkgutil.resolve_name(f"{__package__}.{FAMILIES[kind][1]}")() if kind in FAMILIES else None


def layer_elements(patches: int, width: int, inner_width: int, kept_layers: int = 0) -> int:
    """What one layer of a tower holds, some of it in fp32, and the earlier layers' outputs that are kept."""
    return patches * ((16 + kept_layers) * width + 3 * inner_width)


def batches(items: Sequence[Given], most_rows: int) -> Iterator[list[Given]]:
    """Launching an encoder can take longer than running it, so small items go together."""
    batch: list[Given] = []
    for item in items:
        if batch and (sum(each.rows for each in batch) + item.rows > most_rows or len(batch) == MOST_IN_A_BATCH):
            yield batch
            batch = []
        batch.append(item)
    yield batch
