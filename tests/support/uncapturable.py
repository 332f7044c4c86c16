"""An activation that waits for the device, as an operator that no CUDA graph can hold."""

import torch
from transformers.activations import ACT2FN

UNCAPTURABLE = "waiting_softsign"


@torch.library.custom_op("tests::softsign", mutates_args=(), tags=(torch.Tag.pointwise, torch.Tag.cudagraph_unsafe))
def softsign(x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.softsign(x.cpu()).to(x.device)


softsign.register_fake(torch.empty_like)


class WaitingSoftsign(torch.nn.Module):
    def forward(self, x):
        return softsign(x)


ACT2FN[UNCAPTURABLE] = WaitingSoftsign
