"""Rotary embedding. It has no kernel of its own: it is meant to end in a product's epilogue, or in SplitHeads."""

from typing import NamedTuple

import torch

from fusee.kernels.instructions import Bucket, Call, Instruction
from fusee.kernels.values import Operand, Step, Value


class Angles(NamedTuple):
    table: Operand  # [positions, turned channels]: the cosines for half of those, then the sines
    positions: Operand  # [1, tokens]

    def turns(self, step: Step) -> torch.Tensor:
        """[1, tokens, 1, turned channels / 2] complex numbers: multiplying by one turns a pair of channels."""

        def look_up() -> torch.Tensor:
            return torch.complex(*step[self.table][step[self.positions]].chunk(2, -1))[:, :, None]

        return step.once(self, look_up)

    def turn(self, step: Step, heads: torch.Tensor) -> torch.Tensor:
        """fp32 [1, tokens, heads, head size]. Channels past the table's width stay as they are."""
        turned = torch.complex(*heads[..., : self.table.width].chunk(2, -1)) * self.turns(step)
        return torch.cat((turned.real, turned.imag, heads[..., self.table.width :]), -1)


class Rotary(NamedTuple):
    """Turn channel i of each head together with channel i + turned channels / 2."""

    source: Operand  # [1, heads, tokens, head size]
    angles: Angles

    def reference(self, step: Step) -> torch.Tensor:
        return self.angles.turn(step, step[self.source].float().transpose(1, 2)).transpose(1, 2).contiguous()

    def plan(self, output: Value, bucket: Bucket) -> list[Instruction]:
        return [Call(self, output)]
