"""Read a rectangle of a 4-bit layer in any format, and give it in fusee's packed layout or as floats."""

import torch

from fusee.errors import CheckpointError
from fusee.kernels.instructions import blocks
from fusee.kernels.packed import SMALLEST_GROUP, pack_groups, pack_words, unpack
from fusee.program.quantized_layouts import LAYOUTS
from fusee.program.recipes import Quantized
from fusee.runtime.tensor_reader import TensorReader


class QuantizedReader:
    """All its matrices are [outputs, inputs or groups], whatever the format's order."""

    def __init__(self, reader: TensorReader, layer: Quantized, rows: slice, columns: slice) -> None:
        self._reader, self._layer, self._layout, self._rows = reader, layer, LAYOUTS[layer.layout], rows
        self._first, self._last, _ = columns.indices(layer.shape[1])

    def order(self) -> torch.Tensor:
        """The inputs, sorted by group."""
        layer, inputs = self._layer, torch.arange(self._layer.shape[1])
        if not self._has(self._layout.group_of):
            return inputs
        name = f"{layer.module}.{self._layout.group_of}"
        group_of = self._reader.stage(name, slice(None), slice(None)).flatten().long()
        order = group_of.argsort(stable=True) if layer.scattered else inputs
        if not torch.equal(group_of[order], inputs // layer.group):
            what = f"groups of {layer.group}" if layer.scattered else "groups in order, as its config says (desc_act)"
            raise CheckpointError(f"{name} does not put the inputs into {what}.")
        return order

    def words(self, group: int) -> torch.Tensor:
        layout, order = self._layout, self.order()
        if layout.packs_outputs:
            codes = self._by_output(self._matrix(layout.codes, _eighths(self._rows), slice(self._first, self._last)))
        else:
            words = self._matrix(layout.codes, self._rows, slice(self._first // 8, self._last // 8))
            codes = self._nibbles(words).flatten(1)
        return pack_words(codes[:, order.to(codes.device)] if self._layer.scattered else codes, group)

    def groups(self, group: int) -> torch.Tensor:
        """Cut to the size `group`, which divides the layer's own."""
        layout, every = self._layout, slice(None)
        scales = self._matrix(layout.scales, self._rows, every)
        zeros = torch.full_like(scales, 8, dtype=torch.uint8)
        if self._has(layout.zeros):
            words = self._matrix(layout.zeros, _eighths(self._rows), every)
            zeros = self._by_output(words + 0x11111111 if layout.zero_offset == "word" else words)
            zeros = (zeros + 1) & 15 if layout.zero_offset == "nibble" else zeros
        own = torch.arange(self._first, self._last, group, device=scales.device) // self._layer.group
        return pack_groups(scales, zeros)[:, own]

    def floats(self) -> torch.Tensor:
        weights = unpack(self.words(SMALLEST_GROUP), self.groups(SMALLEST_GROUP))
        return weights[:, self.order().argsort().to(weights.device)] if self._layer.scattered else weights

    def _has(self, part: str) -> bool:
        return f"{self._layer.module}.{part}" in self._reader.checkpoint.headers

    def _matrix(self, part: str, outputs: slice, others: slice) -> torch.Tensor:
        name = f"{self._layer.module}.{part}"
        if self._layout.outputs_first:
            return self._reader.read(name, outputs, others)
        return self._reader.read(name, others, outputs).T.contiguous()

    def _nibbles(self, words: torch.Tensor) -> torch.Tensor:
        """uint8 [*words.shape, 8], with neighbours in order."""
        pairs = words.flatten().view(torch.uint8).view(*words.shape, 4)
        return torch.stack([(pairs[..., at // 2] >> at % 2 * 4) & 15 for at in self._layout.nibbles], -1)

    def _by_output(self, words: torch.Tensor) -> torch.Tensor:
        skipped = self._rows.start % 8
        return self._nibbles(words).mT.flatten(0, 1)[skipped : skipped + self._rows.stop - self._rows.start]


def _eighths(rows: slice) -> slice:
    return slice(rows.start // 8, blocks(rows.stop, 8))
