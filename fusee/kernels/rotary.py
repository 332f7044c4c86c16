"""Rotary embedding. It has no kernel of its own: it is meant to end in a product's epilogue."""

from typing import NamedTuple

import torch

from fusee.kernels.instructions import Bucket, Call, Instruction
from fusee.kernels.values import Operand, Step, Value


class Angles(NamedTuple):
    table: Operand  # [positions, head size]: the cosines of half a head, then the sines
    positions: Operand  # [1, tokens]

    def turns(self, step: Step) -> torch.Tensor:
        """[1, tokens, 1, head size / 2] complex numbers: multiplying by one turns a pair of channels."""

        def look_up() -> torch.Tensor:
            return torch.complex(*step[self.table][step[self.positions]].chunk(2, -1))[:, :, None]

        return step.once(self, look_up)


class Rotary(NamedTuple):
    """Turn channel i of each head together with channel i + head size / 2."""

    source: Operand  # [1, heads, tokens, head size]
    angles: Angles

    def reference(self, step: Step) -> torch.Tensor:
        turned = torch.complex(*step[self.source].float().chunk(2, -1)) * self.angles.turns(step).transpose(1, 2)
        return torch.cat((turned.real, turned.imag), -1)

    def plan(self, output: Value, bucket: Bucket) -> list[Instruction]:
        return [Call(self, output)]
