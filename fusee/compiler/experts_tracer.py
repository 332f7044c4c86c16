"""The function that transformers calls for a layer's experts while it is traced. What it does not know, it refuses."""

from typing import Any

import torch
from transformers.integrations.moe import ExpertsInterface

from fusee.errors import UnsupportedModelError
from fusee.kernels.expression import FUNCTIONS
from fusee.kernels.traced import TRACED_EXPERTS

ACTIVATIONS = "silu", "gelu", "gelu_tanh", "relu"


class ExpertsTracer:
    def __init__(self, name: str) -> None:
        self._activations: dict[torch.nn.Module, str] = {}
        ExpertsInterface.register(name, self._mix)

    def read(self, model: torch.nn.Module) -> None:
        """Before tracing, since this tries each gate on real numbers."""
        for experts in model.modules():
            if hasattr(experts, "_apply_gate") and hasattr(experts, "has_gate"):
                self._activations[experts] = _activation(experts)

    def _mix(self, experts: Any, rows: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        routes = torch.cat((top_k_index.float(), top_k_weights.float()), -1)
        weights = experts.gate_up_proj, experts.down_proj
        return TRACED_EXPERTS(rows.view(1, *rows.shape), routes[None], *weights, self._activations[experts]).view(
            rows.shape
        )


def _activation(experts: Any) -> str:
    for name, present in (("biases", experts.has_bias), ("transposed weights", experts.is_transposed)):
        if present:
            raise UnsupportedModelError(f"This model's experts have {name}, and fusee's do not.")
    magnitudes = torch.logspace(-2, 4, 61)  # large enough to show any clamp
    gates, ups = torch.cartesian_prod(*[torch.cat((-magnitudes, magnitudes))] * 2).T[:, None]
    gated = experts._apply_gate(torch.cat((gates, ups), -1)) if experts.has_gate else None
    for name in ACTIVATIONS if gated is not None else ():
        if torch.allclose(gated / ups, FUNCTIONS[name][0](gates), rtol=1e-5, atol=1e-5):
            return name
    raise UnsupportedModelError(f"This model's experts are not gated by one of {', '.join(ACTIVATIONS)}.")
