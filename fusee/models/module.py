"""Build transformers' module for a job on the meta device, ready to be traced."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

from fusee.errors import CheckpointError, SettingsError, UnsupportedModelError, summary
from fusee.inputs.media_items import ENCODER, MediaForm
from fusee.kernels.values import Value
from fusee.models.families import modality_of
from fusee.models.families.family import Family, family_of
from fusee.models.quantization import Scheme, scheme_of
from fusee.models.rotary_table import tabulate_rotary
from fusee.program.job import STORED_DTYPES, Job
from fusee.program.recipes import Constant, Recipe, Stored


class Model(NamedTuple):
    module: Any
    recipes: dict[str, Recipe]  # by the name of a parameter or buffer
    constants: dict[str, torch.Tensor]
    max_model_len: int
    family: Family | None  # of a model with an encoder
    media: MediaForm | None = None  # unless that is left out

    @property
    def encoder_weights(self) -> dict[Value, Recipe]:
        if self.family is None or self.media is None:
            return {}
        dtype, parts = getattr(torch, self.media.encoder_dtype), self.family.encoder_parts(self.module.config)
        return {
            Value(ENCODER + name, tuple(tensor.shape), dtype): self.recipes[name]
            for name, tensor in self.module.state_dict().items()
            if name.startswith(tuple(f"{part}." for part in parts))
        }


def build_model(job: Job, attention: str) -> Model:
    """`attention` is the name under which our attention and mask functions are registered."""
    scheme, config = scheme_of(job.config), read_config(job.config, job.remote_code)
    max_model_len, family = _length(config, job.max_model_len), family_of(job.config)
    trusted = job.remote_code is not None and config.model_type not in CONFIG_MAPPING
    try:
        with torch.device("meta"):
            if family:
                module = family.build(config, job.dtype, attention)
            else:
                module = AutoModelForCausalLM.from_config(
                    config, dtype=job.dtype, attn_implementation=attention, trust_remote_code=trusted
                ).eval()
    except Exception as error:  # the model's own code may fail in any way
        raise UnsupportedModelError(f"Cannot build this {config.model_type} model: {summary(error)}") from error
    recipes = _stored_recipes(module, job, scheme)
    constants = tabulate_rotary(module, max_model_len, family.decoder if family else "")
    model = Model(module, recipes | {name: Constant(name) for name in constants}, constants, max_model_len, family)
    if family is None or not job.takes_media:
        return model
    dtype = job.dtype if job.target else torch.float32  # most CPUs multiply 16-bit numbers many times slower
    modality, text = str(modality_of(job.config)), config.get_text_config()
    item = modality, getattr(config, f"{modality}_token_id"), family.marker, family.cross
    rows = text.hidden_size, text.num_key_value_heads, str(dtype).removeprefix("torch.")
    return model._replace(media=MediaForm(json.dumps(job.config), *item, *rows, family.activations(config)))


def read_config(given: Mapping[str, Any], remote_code: Path | None = None) -> Any:
    kind = str(given.get("model_type"))
    if kind not in CONFIG_MAPPING and remote_code is None:
        remedy = " Pass trust_remote_code to run the checkpoint's code." if "auto_map" in given else ""
        raise UnsupportedModelError(f"transformers does not know the model_type {kind!r} in config.json.{remedy}")
    try:
        own = None if kind in CONFIG_MAPPING else AutoConfig.from_pretrained(remote_code, trust_remote_code=True)
        fields = {name: value for name, value in given.items() if name != "quantization_config"}
        config = (CONFIG_MAPPING[kind] if own is None else type(own)).from_dict(copy.deepcopy(fields))
        config.name_or_path = "" if own is None else own.name_or_path  # where the model's code is found
        return config
    except Exception as error:
        raise CheckpointError(f"transformers refuses config.json: {' '.join(str(error).split())}") from error


def _length(config: Any, wanted: int | None) -> int:
    config = config.get_text_config()
    longest = getattr(config, "max_position_embeddings", None)
    if not isinstance(longest, int) or longest < 2:
        raise UnsupportedModelError("config.json gives no max_position_embeddings, so the model's length is unknown.")
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("linear", "yarn"):  # these stretch the trained length, and configs may not say so
        trained = rope.get("original_max_position_embeddings") or longest
        longest = max(longest, int(trained * (rope.get("factor") or 1)))
    if wanted is not None and wanted > longest:
        raise SettingsError(f"max_model_len is {wanted}, but this model handles at most {longest} tokens.")
    return wanted or longest


def _stored_recipes(module: torch.nn.Module, job: Job, scheme: Scheme | None) -> dict[str, Recipe]:
    """Find each parameter in the checkpoint. A tied one is read under its own name if it is stored there too."""
    tensors = module.state_dict(keep_vars=True)
    aliases: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        aliases.setdefault(id(tensor), []).append(name)
    recipes: dict[str, Recipe] = {}
    for name, tensor in tensors.items():
        owner, _, attribute = name.rpartition(".")
        if isinstance(tensor, torch.nn.Parameter) and name != aliases[id(tensor)][0]:  # untie: tracing keeps one name
            setattr(module.get_submodule(owner), attribute, torch.nn.Parameter(torch.empty_like(tensor)))
        is_linear = attribute == "weight" and isinstance(module.get_submodule(owner), torch.nn.Linear)
        owners = _spellings([owner], module) if scheme and is_linear else []
        layers = (scheme.find(each, tuple(tensor.shape), job.tensors) for each in owners if scheme)
        if layer := next(filter(None, layers), None):
            recipes[name] = layer
            continue
        names = _spellings([name, *aliases[id(tensor)]], module)
        stored = next((each for each in names if each in job.tensors), None)
        if stored is None:
            raise CheckpointError(f"The checkpoint lacks the tensor {name}, or names it in a way fusee does not know.")
        header = job.tensors[stored]
        if header.shape != tuple(tensor.shape):
            raise CheckpointError(f"{stored} has the shape {header.shape}; config.json implies {tuple(tensor.shape)}.")
        if header.dtype not in STORED_DTYPES:
            raise UnsupportedModelError(f"{stored} is stored as {header.dtype}, which fusee does not read.")
        recipes[name] = Stored(stored, header.interleaved)
    return recipes


def _spellings(names: list[str], module: torch.nn.Module) -> list[str]:
    """Also as saved without the head, and as saved when the language model held its head."""
    bare = [each.removeprefix(f"{module.base_model_prefix}.") for each in names]
    inners = "model.", "model.model."  # transformers 5.17 saves Qwen2-Audio with the second
    nested = [f"language_model.{each.replace('language_model.', inner, 1)}" for inner in inners for each in bare]
    return names + bare + nested
