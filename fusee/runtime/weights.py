"""Make a program's weights from a checkpoint's files."""

import contextlib

import torch
from safetensors import SafetensorError, safe_open

from fusee.errors import CheckpointError, summary
from fusee.models.checkpoint import Checkpoint
from fusee.program.program import Program
from fusee.program.recipes import Constant, Recipe, Stored, make_tensor


def load_weights(program: Program, checkpoint: Checkpoint, device: torch.device) -> dict[str, torch.Tensor]:
    made: dict[tuple[Recipe, torch.dtype], torch.Tensor] = {}  # tied weights share a tensor
    try:
        with contextlib.ExitStack() as stack:
            files = {path: stack.enter_context(safe_open(path, "pt")) for path in set(checkpoint.files.values())}

            def read(source: Stored | Constant) -> torch.Tensor:
                if isinstance(source, Constant):
                    return program.constants[source.name].to(device)
                # Always a copy: a mapped file that is overwritten later would change the weights under us.
                tensor: torch.Tensor = files[checkpoint.files[source.name]].get_tensor(source.name)
                return tensor.to(device, copy=True)

            for weight, recipe in program.weights.items():
                if (recipe, weight.dtype) not in made:
                    made[recipe, weight.dtype] = make_tensor(recipe, read).to(weight.dtype).contiguous()
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"Cannot read the weights in {checkpoint.folder}: {summary(error)}") from error
    return {weight.name: made[recipe, weight.dtype] for weight, recipe in program.weights.items()}
