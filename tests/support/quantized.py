"""Write a checkpoint in each 4-bit format, and beside it the weights that it stands for."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file


def _compressed(symmetric):
    weights = dict(num_bits=4, type="int", strategy="group", symmetric=symmetric)
    return dict(quant_method="compressed-tensors", format="pack-quantized", config_groups={"all": {"weights": weights}})


GPTQ = dict(quant_method="gptq", bits=4, sym=False, desc_act=False)
FORMATS = {
    "awq": dict(quant_method="awq", bits=4, version="gemm", zero_point=True),
    "gptq symmetric": GPTQ | dict(sym=True),
    "gptq act-order": GPTQ | dict(desc_act=True),
    "gptq by GPTQModel": GPTQ | dict(meta={"quantizer": ["gptqmodel:2.0.0"]}),
    "gptq v2": GPTQ | dict(checkpoint_format="gptq_v2"),
    "compressed symmetric": _compressed(True),
    "compressed act-order": _compressed(False),
}


def words_of(codes, order=range(8)):
    """Eight neighbours of the last axis to a word. Nibble i holds the one at order[i]."""
    return (codes.long().unflatten(-1, (-1, 8))[..., list(order)] << torch.arange(0, 32, 4)).sum(-1).int()


def packed(name, codes, scales, zeros, group_of):
    """The format's tensors, from codes [outputs, inputs], and scales and zero points [outputs, groups]."""
    if name == "awq":
        order = 0, 2, 4, 6, 1, 3, 5, 7
        return dict(qweight=words_of(codes.T, order), scales=scales.T, qzeros=words_of(zeros.T, order))
    if name.startswith("gptq"):
        stored = words_of(zeros.T) - (0 if name == "gptq v2" else 0x11111111)
        return dict(qweight=words_of(codes).T, scales=scales.T, qzeros=stored, g_idx=group_of.int())
    tensors = dict(weight_packed=words_of(codes), weight_scale=scales, weight_shape=torch.tensor(codes.shape))
    return (
        tensors
        if "symmetric" in name
        else tensors | dict(weight_zero_point=words_of(zeros.T).T, weight_g_idx=group_of.int())
    )


def quantize(name, weight, group):
    outputs, inputs = weight.shape
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))  # the same for q, k and v
    group_of = (order if "act-order" in name else torch.arange(inputs)) // group
    largest = torch.zeros(outputs, -(-inputs // group)).scatter_reduce(
        1, group_of.expand_as(weight), weight.abs(), "amax"
    )
    scales = (largest / 7).clamp(min=1e-4).half()
    lowest = 1 if name == "gptq act-order" else 0  # AutoGPTQ cannot store a zero point of 0
    zeros = torch.randint(7, 10, scales.shape).where(
        torch.rand(scales.shape) < 0.98, torch.randint(lowest, 16, scales.shape)
    )
    zeros = torch.full_like(zeros, 8) if "symmetric" in name else zeros
    codes = ((weight / scales[:, group_of]).round() + zeros[:, group_of]).clamp(0, 15)
    return packed(name, codes, scales, zeros, group_of), (codes - zeros[:, group_of]) * scales[:, group_of]


def write_quantized(source, folder, name, group=32, kept=()):
    """Returns the packed checkpoint's folder and its dense twin's. Layers whose names end in `kept` stay dense."""
    torch.manual_seed(0)
    dense, tensors = load_file(source / "model.safetensors"), {}
    for key, weight in dense.items():
        if (module := key.removesuffix(".weight")).endswith("_proj") and not module.endswith(kept):
            parts, dense[key] = quantize(name, weight.float(), group)
            tensors |= {f"{module}.{part}": each.contiguous() for part, each in parts.items()}
        else:
            tensors[key] = weight
    config, described = json.loads((source / "config.json").read_text()), json.loads(json.dumps(FORMATS[name]))
    (described["config_groups"]["all"]["weights"] if "config_groups" in described else described)["group_size"] = group
    for twin, content, extra in (("packed", tensors, {"quantization_config": described}), ("dense", dense, {})):
        shutil.copytree(source, folder / twin, ignore=shutil.ignore_patterns("*.safetensors"))
        save_file(content, folder / twin / "model.safetensors", metadata={"format": "pt"})
        (folder / twin / "config.json").write_text(json.dumps(config | extra))
    return folder / "packed", folder / "dense"
