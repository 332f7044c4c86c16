"""Build transformers' module for a job on the meta device, ready to be traced."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

from fusee.errors import CheckpointError, SettingsError, UnsupportedModelError, summary
from fusee.inputs.media_items import ENCODER, MediaForm
from fusee.kernels.values import Value
from fusee.models.families import modality_of
from fusee.models.families.family import Family, family_of
from fusee.models.quantization import scheme_of
from fusee.models.rotary_table import is_rotary, tabulate_rotary
from fusee.models.tensor_names import stored_recipes
from fusee.program.job import Job
from fusee.program.recipes import Constant, Recipe

LARGEST_BUFFER = 2**26
OWN_ATTENTION = "This model computes attention in its own code, such as for ALiBi, and not by transformers' interface."
RECURRENT_LAYERS = frozenset({"conv", "hybrid", "linear_attention", "mamba", "recurrent"})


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
    """`attention` is the name under which our functions for attention, masks and experts are registered."""
    scheme, config = scheme_of(job.config), read_config(job.config, job.remote_code)
    _refuse_recurrence(config)
    max_model_len, family = _length(config, job.max_model_len), family_of(job.config)
    trusted = runs_own_code(config)
    try:
        with torch.device("meta"):
            if family:
                module = family.build(config, job.dtype, attention)
            else:
                options = {"dtype": job.dtype, "attn_implementation": attention, "trust_remote_code": trusted}
                module = AutoModelForCausalLM.from_config(config, **options).eval()
        for each in module.modules():
            if hasattr(each, "has_gate"):
                each.config._experts_implementation_internal = attention
    except Exception as error:  # the model's own code may fail in any way
        if isinstance(error, KeyError) and error.args == (attention,):
            raise UnsupportedModelError(OWN_ATTENTION) from error
        raise UnsupportedModelError(f"Cannot build this {config.model_type} model: {summary(error)}") from error
    constants, recipes = _computed_buffers(module), stored_recipes(module, job.tensors, scheme)
    constants |= tabulate_rotary(module, max_model_len, family.decoder if family else "")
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
        fields = json.dumps({name: value for name, value in given.items() if name != "quantization_config"})
        own = None if kind in CONFIG_MAPPING else AutoConfig.from_pretrained(remote_code, trust_remote_code=True)
        with tempfile.TemporaryDirectory(prefix="fusee-") as folder:  # only from a file may the fields pick the class
            Path(folder, "config.json").write_text(fields)
            config = (AutoConfig if own is None else type(own)).from_pretrained(folder, trust_remote_code=False)
        config.name_or_path = "" if own is None else own.name_or_path  # where the model's code is found
        return config
    except Exception as error:
        raise CheckpointError(f"transformers refuses config.json: {' '.join(str(error).split())}") from error


def runs_own_code(config: Any) -> bool:
    """Of a config from `read_config`. transformers' own class is preferred to a checkpoint's."""
    return config.model_type not in CONFIG_MAPPING


def _refuse_recurrence(config: Any) -> None:
    kinds = getattr(config.get_text_config(), "layer_types", None)
    is_stateful = getattr(MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None), "_is_stateful", False)
    if RECURRENT_LAYERS.intersection(kinds) if kinds else is_stateful:
        raise UnsupportedModelError("This model has state-space or recurrent layers, and fusee keeps no such state.")
    if getattr(config, "recurrent_kv_cache_mode", "per_loop") != "per_loop":  # a trace has no cache to show it
        raise UnsupportedModelError("This model's loops share one KV cache, and fusee keeps one for each loop.")


def _length(config: Any, wanted: int | None) -> int:
    config = config.get_text_config()
    longest = getattr(config, "max_position_embeddings", None)
    if not isinstance(longest, int) or longest < 2:
        raise UnsupportedModelError("config.json gives no max_position_embeddings, as for a model with ALiBi.")
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("linear", "yarn"):  # these stretch the trained length, and configs may not say so
        trained = rope.get("original_max_position_embeddings") or longest
        longest = max(longest, int(trained * (rope.get("factor") or 1)))
    if wanted is not None and wanted > longest:
        raise SettingsError(f"max_model_len is {wanted}, but this model handles at most {longest} tokens.")
    return wanted or longest


def _computed_buffers(module: Any) -> dict[str, torch.Tensor]:
    """Those that are in no checkpoint, such as an embedding's scale. transformers fills them in as it loads."""
    stored, buffers = module.state_dict().keys(), {}
    for name, buffer in list(module.named_buffers()):
        owner, _, attribute = name.rpartition(".")
        holder, is_small = module.get_submodule(owner), buffer.numel() <= LARGEST_BUFFER
        if name not in stored and buffer.is_floating_point() and is_small and not is_rotary(holder):
            buffers[name] = holder, attribute, buffer
            setattr(holder, attribute, torch.full_like(buffer, torch.nan, device="cpu"))
    for each in module.modules() if buffers else ():
        vars(each).pop("_is_hf_initialized", None)
    if buffers:
        module.initialize_weights()
    values = {name: getattr(holder, attribute) for name, (holder, attribute, _) in buffers.items()}
    for holder, attribute, buffer in buffers.values():
        setattr(holder, attribute, buffer)
    return {name: value for name, value in values.items() if not value.isnan().any()}
