"""The matrix product of the references, arranged for speed on a CPU."""

from collections.abc import Callable

import torch
from torch.nn import functional

NARROW_ROWS = 3  # up to here a product is bound by reading the weights, so 16-bit weights are used as they are
WIDENED_ELEMENTS = 2**19  # weights widened to fp32 at a time: few enough to stay in the CPU's cache


def cpu_product(rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """[1, rows, depth] @ [columns, depth].T, as a new contiguous fp32 tensor."""
    count = rows.shape[1]
    if (
        count == 1
        or weight.is_cuda
        or (weight.dtype != torch.float32 and (count <= NARROW_ROWS or _has_instructions(weight.dtype)))
    ):
        return functional.linear(rows.to(weight.dtype), weight).float()
    # Without 16-bit instructions, torch multiplies row by row. Widening the weights is many times faster.
    return chunked_product(rows, len(weight), lambda some: weight[some].float())


def chunked_product(rows: torch.Tensor, columns: int, widen: Callable[[slice], torch.Tensor]) -> torch.Tensor:
    """`widen` gives some rows of the weight in fp32."""
    inputs, (_, count, depth) = rows[0].float(), rows.shape
    chunk = columns if rows.is_cuda else max(WIDENED_ELEMENTS // depth, count)
    if count >= 256:
        result = inputs.new_empty(count, columns)
        for start in range(0, columns, chunk):
            torch.mm(inputs, widen(slice(start, start + chunk)).T, out=result[:, start : start + chunk])
        return result[None]
    result = inputs.new_empty(columns, count)  # with few rows, BLAS is faster with the weights on the left
    for start in range(0, columns, chunk):
        torch.mm(widen(slice(start, start + chunk)), inputs.T, out=result[start : start + chunk])
    return result.T.contiguous()[None]


def _has_instructions(dtype: torch.dtype) -> bool:
    capabilities = torch.cpu.get_capabilities()
    names = ("avx512_bf16", "amx_bf16", "bf16") if dtype == torch.bfloat16 else ("amx_fp16", "fp16_arith")
    return any(capabilities.get(name) for name in names)
