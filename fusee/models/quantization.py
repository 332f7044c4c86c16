"""Recognise a 4-bit checkpoint from its config and its tensors' headers."""

from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

from fusee.errors import CheckpointError, SettingsError, UnsupportedModelError
from fusee.kernels.instructions import blocks
from fusee.program.job import STORED_DTYPES, TensorHeader
from fusee.program.quantized_layouts import LAYOUTS
from fusee.program.recipes import Quantized


class Scheme(NamedTuple):
    layout: str
    groups: tuple[int, ...]  # the sizes that the config names
    scattered: bool  # whether the tensors that give each input's group matter

    def find(self, module: str, shape: tuple[int, ...], tensors: Mapping[str, TensorHeader]) -> Quantized | None:
        """None if this module was left as it was."""
        layout = LAYOUTS[self.layout]
        if f"{module}.{layout.codes}" not in tensors or len(shape) != 2:
            return None
        (outputs, inputs), scales = shape, tensors.get(f"{module}.{layout.scales}")
        if scales is None or len(scales.shape) != 2 or scales.dtype not in STORED_DTYPES or not all(scales.shape):
            raise CheckpointError(f"{module}.{layout.scales} is missing, or is not a matrix of floats.")
        count = scales.shape[layout.outputs_first]
        group = next((each for each in self.groups if each > 0 and blocks(inputs, each) == count), inputs // count)
        if group % 32 or inputs % 32 or blocks(inputs, group or 1) != count:
            _refuse(f"has {count} groups for the {inputs} inputs of {module}; fusee needs multiples of 32 inputs")
        for part, expected in layout.shapes(outputs, inputs, count).items():
            header = tensors.get(f"{module}.{part}")
            if header is None and (part == layout.group_of or (part == layout.zeros and layout.zeros_are_optional)):
                continue
            if header is None or header.shape != expected or (part != layout.scales and header.dtype != "I32"):
                raise CheckpointError(
                    f"{module}.{part} is {header or 'missing'}; in 4 bits it has the shape {expected}."
                )
        scattered = self.scattered and count > 1 and f"{module}.{layout.group_of}" in tensors
        return Quantized(module, self.layout, (outputs, inputs), group, scattered)


def scheme_of(config: Mapping[str, Any]) -> Scheme | None:
    given = config.get("quantization_config")
    if not given:
        return None
    method = method_of(config)
    if method == "compressed-tensors":
        return _compressed_tensors(given)
    if method not in ("awq", "gptq"):
        _refuse(f"is quantised by {method!r}")
    if (bits := given.get("bits", given.get("w_bit", 4))) != 4:
        _refuse(f"is {method} with {bits} bits")
    names = ("checkpoint_format", "format", "version")
    usual = "marlin" if given.get("is_marlin_format") else "gemm" if method == "awq" else "gptq"
    form = next((str(given[name]).lower() for name in names if given.get(name)), usual)
    groups = _sizes([given.get("group_size"), given.get("q_group_size")])
    if (method, form) == ("awq", "gemm") and given.get("zero_point", True):
        return Scheme("awq", groups, False)
    if method != "gptq" or form not in ("gptq", "gptq_v2"):
        _refuse(f"is {method} in the format {form!r}" + " with no zero points" * (not given.get("zero_point", True)))
    by_word = form == "gptq" and "gptqmodel" in str(given.get("meta", "")).lower()
    return Scheme("gptq_by_word" if by_word else form, groups, bool(given.get("desc_act")))


def method_of(config: Mapping[str, Any]) -> str | None:
    given = config.get("quantization_config")
    if given and not isinstance(given, Mapping):
        raise CheckpointError("quantization_config in config.json must be an object.")
    return str(given.get("quant_method")).lower() if given else None


def check_method(config: Mapping[str, Any], asked: str | None) -> None:
    """`asked` is vLLM's name, which may add the kernel."""
    if asked is not None and asked.removesuffix("_marlin") != (method := method_of(config)):
        raise SettingsError(f"quantization is {asked!r}, but this checkpoint is {method or 'not quantised'}.")


def _compressed_tensors(given: Mapping[str, Any]) -> Scheme:
    groups = list((given.get("config_groups") or {}).values())
    for form in {given.get("format"), *(each.get("format") for each in groups)} - {None, "pack-quantized"}:
        _refuse(f"is compressed-tensors in the format {form!r}")
    for name in ("kv_cache_scheme", "transform_config"):
        if given.get(name):
            _refuse(f"is compressed-tensors with a {name}")
    if (given.get("sparsity_config") or {}).get("format", "dense") != "dense":
        _refuse("is compressed-tensors with a sparse format")
    for each in groups:
        weights = each.get("weights") or {}
        kind = f"{weights.get('type', 'int')}{weights.get('num_bits')} weights by {weights.get('strategy')}"
        if kind not in ("int4 weights by group", "int4 weights by channel"):
            _refuse(f"is compressed-tensors with {kind}")
        if each.get("input_activations") or each.get("output_activations"):
            _refuse("is compressed-tensors with quantised activations")
    symmetric = any(each["weights"].get("symmetric", True) for each in groups)
    layout = "compressed_with_zeros" if groups and not symmetric else "compressed"
    return Scheme(layout, _sizes([each["weights"].get("group_size") for each in groups]), True)


def _sizes(given: list[Any]) -> tuple[int, ...]:
    return tuple(each for each in given if isinstance(each, int))


def _refuse(what: str) -> NoReturn:
    raise UnsupportedModelError(f"This checkpoint {what}. fusee runs 4-bit AWQ, GPTQ and compressed-tensors (W4A16).")
