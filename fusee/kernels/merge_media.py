"""Put an encoder's rows in place of the embeddings of the tokens that stand for them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fusee.kernels.instructions import Bucket, Instruction, blocks, launch
from fusee.kernels.ordering import start_next_launch, wait_for_inputs
from fusee.kernels.values import ANY, TOKENS, Operand, Step, Value

MEDIA_ROWS = "media_rows"  # [max_tokens, width]: those that this step takes, which the runner has gathered
BLOCK = 1024


class MergeMedia(NamedTuple):
    embeddings: Operand  # [1, tokens, width]
    picks: Operand  # [1, tokens]: one of the media rows, or -1

    @property
    def rows(self) -> Value:
        return Value(MEDIA_ROWS, (ANY, self.embeddings.width), self.embeddings.dtype)

    def reference(self, step: Step) -> torch.Tensor:
        picks = step[self.picks]
        return torch.where(picks[..., None] < 0, step[self.embeddings], step[self.rows][picks.clamp(min=0)])

    def plan(self, output: Value, bucket: Bucket) -> list[Instruction]:
        grid, arguments = (bucket.sizes[TOKENS], blocks(output.width, BLOCK)), (*self, self.rows, output)
        return [launch(merge_media, bucket, grid, arguments, WIDTH=output.width, BLOCK=BLOCK)]


@triton.jit
def merge_media(embeddings, picks, rows, output, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    start_next_launch(PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pick, inside = tl.load(picks + row).to(tl.int64), columns < WIDTH
    wait_for_inputs(PDL)
    own = tl.load(embeddings + row * WIDTH + columns, inside)
    encoded = tl.load(rows + pick * WIDTH + columns, inside & (pick >= 0), 0.0)
    tl.store(output + row * WIDTH + columns, tl.where(pick >= 0, encoded, own), inside)
