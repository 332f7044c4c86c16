"""Find each of a module's tensors in a checkpoint, by transformers' own table of renamings and conversions."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from fusee.errors import CheckpointError, UnsupportedModelError
from fusee.models.quantization import Scheme
from fusee.program.job import STORED_DTYPES, TensorHeader
from fusee.program.recipes import Concatenated, Recipe, Stored

# The conversions that only put matrices one after another: into a stack; into one matrix; or by turns into a stack.
JOINING = [("MergeModulelist", 0)], [("Concatenate", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]


def stored_recipes(module: Any, headers: Mapping[str, TensorHeader], scheme: Scheme | None) -> dict[str, Recipe]:
    """A tied tensor is read under its own name if it is stored there too."""
    transposed, tensors = _as_linear_layers(module), module.state_dict(keep_vars=True)
    renamed, converted = _conversions(module, headers)
    aliases: dict[int, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        aliases[id(tensor)].append(name)
    recipes: dict[str, Recipe] = {}
    for name, tensor in tensors.items():
        (owner, _, attribute), shape = name.rpartition("."), tuple(tensor.shape)
        if isinstance(tensor, torch.nn.Parameter) and name != aliases[id(tensor)][0]:  # untie: tracing keeps one name
            setattr(module.get_submodule(owner), attribute, torch.nn.Parameter(torch.empty_like(tensor)))
        is_linear = attribute == "weight" and isinstance(module.get_submodule(owner), torch.nn.Linear)
        layers = (scheme.find(each, shape, headers) for each in _spellings([owner], module) if scheme and is_linear)
        names = [name, *aliases[id(tensor)]]
        names = [*filter(None, map(renamed.get, names)), *_spellings(names, module)]
        if layer := next(filter(None, layers), None):
            recipes[name] = layer
        elif name in converted:
            recipes[name] = _joined(name, shape, headers, *converted[name])
        elif stored := next((each for each in names if each in headers), None):
            recipes[name] = _stored(stored, shape, headers[stored], name in transposed)
        elif scheme and len(shape) == 3:
            raise UnsupportedModelError("This checkpoint's experts are quantised, and fusee's take 16 or 32 bits.")
        else:
            raise CheckpointError(f"The checkpoint lacks the tensor {name}, or names it in a way fusee does not know.")
    return recipes


def _as_linear_layers(module: torch.nn.Module) -> set[str]:
    """transformers' Conv1D is a linear layer that stores its weight transposed. Returns the names of those weights."""
    layers = {name: each for name, each in module.named_modules() if isinstance(each, Conv1D)}
    for name, layer in layers.items():
        module.set_submodule(name, torch.nn.Linear(layer.nx, layer.nf, device="meta", dtype=layer.weight.dtype))
    return {f"{name}.weight" for name in layers}


def _conversions(module: Any, headers: Mapping[str, TensorHeader]) -> tuple[dict[str, str], dict[str, Any]]:
    """By the module's name: the stored one; or the converter, and the stored names that each of its patterns takes."""
    transforms, state = get_model_conversion_mapping(module), module.state_dict()
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    renamed, converted = {}, dict[str, Any]()
    for stored in sorted(headers, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(stored, renamings, converters, module.base_model_prefix, state)
        if pattern is None:
            renamed[name] = stored
        else:
            converter = by_pattern[pattern]
            _, sources = converted.setdefault(name, (converter, {each: [] for each in converter.source_patterns}))
            sources[pattern].append(stored)
    return renamed, converted


def _joined(
    name: str,
    shape: tuple[int, ...],
    headers: Mapping[str, TensorHeader],
    converter: Any,
    sources: Mapping[str, list[str]],
) -> Concatenated:
    steps = [(type(each).__name__, getattr(each, "dim", None)) for each in converter.operations]
    if steps not in JOINING:
        raise UnsupportedModelError(f"transformers converts {name} by {steps[0][0]} as it loads, and fusee cannot.")
    if {len(each) for each in sources.values()} != {shape[0] if len(shape) == 3 else 1}:
        raise CheckpointError(f"The checkpoint lacks some of the tensors that make up {name}.")
    parts = [stored for group in zip(*sources.values(), strict=True) for stored in group]
    rows = [shape[1] // len(sources) if len(shape) == 3 else headers[each].shape[0] for each in parts]
    if sum(rows) != math.prod(shape[:-1] or shape):
        raise CheckpointError(f"The tensors that make up {name} do not add up to the shape {shape}.")
    widths = shape[-1:] if len(shape) > 1 else ()
    return Concatenated(
        tuple(_stored(each, (count, *widths), headers[each]) for each, count in zip(parts, rows, strict=True))
    )


def _stored(name: str, shape: tuple[int, ...], header: TensorHeader, transposed: bool = False) -> Stored:
    if header.shape != (expected := shape[::-1] if transposed else shape):
        raise CheckpointError(f"{name} has the shape {header.shape}; config.json implies {expected}.")
    if header.dtype not in STORED_DTYPES:
        raise UnsupportedModelError(f"{name} is stored as {header.dtype}, which fusee does not read.")
    return Stored(name, header.interleaved, transposed)


def _spellings(names: list[str], module: torch.nn.Module) -> list[str]:
    """Also as saved without the head, and as saved when the language model held its head."""
    bare = [each.removeprefix(f"{module.base_model_prefix}.") for each in names]
    return names + bare + [f"language_model.{each.replace('language_model.', 'model.', 1)}" for each in bare]
