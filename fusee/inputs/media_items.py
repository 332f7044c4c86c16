"""Images and clips as plain data, on their way from a prompt to the encoder."""

from typing import Any, NamedTuple

import numpy as np

MOST_ITEMS_A_STEP = 64  # that begin inside a request's rows
MOST_PAGES_A_PROMPT = 2**13  # of cross-attention keys and values
HELD_BYTES = 2**32  # of prepared items that wait or run. Later ones wait for their turn.
PATCH_ELEMENTS = 3 * 16 * 16
FOREVER = 2**31 - 1
ENCODER = "encoder."  # begins the names of its weights in a program


class MediaForm(NamedTuple):
    """What a compiled program takes besides text."""

    config: str  # as JSON. The encoder is built from it.
    modality: str  # "image" or "audio"
    placeholder: int  # the token that stands for an item
    marker: str  # an item in a text, with {} for that token
    cross: bool  # the decoder attends to an item's rows, which are not among its own
    width: int  # of an embedding
    key_heads: int  # over all ranks
    encoder_dtype: str
    activations: int  # a bound on the elements that the encoder holds at once


class MediaOrigin(NamedTuple):
    """All that a process needs to prepare items."""

    form: MediaForm
    folder: str  # with the processor's files
    tokenizer_kind: str


class EncoderInput(NamedTuple):
    bits: np.ndarray  # pixels or a spectrogram, in the encoder's dtype. They are integers, as NumPy has no bfloat16.
    rows: int  # that the encoder gives for them
    facts: tuple[int, ...] = ()  # whatever else it needs

    @property
    def cost(self) -> int:
        """In about the unit of a token. Some encoders read far more than the rows that they give."""
        return max(self.rows, self.bits.size // PATCH_ELEMENTS)


class Given(NamedTuple):
    """The same on the encoder's device."""

    values: Any  # a tensor
    rows: int
    facts: tuple[int, ...]


class Item(NamedTuple):
    key: bytes  # a digest of the input
    input: EncoderInput
    positions: np.ndarray  # int32: the prompt's tokens that stand for it
    end: int  # rows from its first position up to this one need it

    @property
    def start(self) -> int:
        return int(self.positions[0])


def cross_table(pages: np.ndarray, page_size: int, keys: int) -> np.ndarray:
    """For an image of that many keys in `pages` [..., pages, groups]: the slot of each page's last key."""
    last_slots = pages * page_size + page_size - 1
    last_slots[..., -1, :] -= -keys % page_size
    return last_slots
