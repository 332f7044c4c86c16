"""How each 4-bit format lays out a linear layer. All hold eight codes in an int32, and a scale for each group."""

from types import MappingProxyType
from typing import NamedTuple

from fusee.kernels.instructions import blocks


class Layout(NamedTuple):
    # The names of its tensors.
    codes: str
    scales: str
    zeros: str  # always packed along the outputs
    group_of: str  # each input's group, if they are not in order

    outputs_first: bool = False  # the order of the axes
    packs_outputs: bool = False  # codes are packed along the outputs, and not along the inputs
    nibbles: tuple[int, ...] = tuple(range(8))  # where each of eight neighbours stands in its word
    zero_offset: str = ""  # zero points are stored less one: each "nibble" alone, or the "word" with borrows
    zeros_are_optional: bool = False  # without them, 8 stands for zero

    def shapes(self, outputs: int, inputs: int, groups: int) -> dict[str, tuple[int, ...]]:
        codes = (blocks(outputs, 8), inputs) if self.packs_outputs else (outputs, inputs // 8)
        matrices = {self.codes: codes, self.scales: (outputs, groups), self.zeros: (blocks(outputs, 8), groups)}
        return {name: shape[:: 1 if self.outputs_first else -1] for name, shape in matrices.items()} | {
            self.group_of: (inputs,)
        }


GPTQ = Layout("qweight", "scales", "qzeros", "g_idx")
COMPRESSED = Layout("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx", outputs_first=True)
LAYOUTS = MappingProxyType(
    {
        "awq": GPTQ._replace(packs_outputs=True, nibbles=(0, 4, 1, 5, 2, 6, 3, 7)),
        "gptq": GPTQ._replace(zero_offset="nibble"),  # AutoGPTQ
        "gptq_by_word": GPTQ._replace(zero_offset="word"),  # GPTQModel
        "gptq_v2": GPTQ,
        "compressed": COMPRESSED._replace(zeros_are_optional=True),
        "compressed_with_zeros": COMPRESSED,
    }
)
