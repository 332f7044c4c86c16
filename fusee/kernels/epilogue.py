"""What happens to a tile of a product before it is stored. Every product kernel ends in `finish`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fusee.kernels.expression import VALUE, Expression, load_each
from fusee.kernels.kv_cache import LayerCache, PageForm, store_in_cache
from fusee.kernels.rotary import Angles
from fusee.kernels.values import Operand, Step, Value


@dataclass(frozen=True)
class EpilogueForm:
    """The compile-time facts of an Epilogue."""

    columns: int  # of the product
    width: int  # of the output
    biased: bool
    paired: bool
    rotated_columns: int
    caches: bool
    page: PageForm | None


class Epilogue(NamedTuple):
    """Add the bias, then either apply the expression, or split the product into queries, keys and values.

    Columns that are used together are adjacent, because their weight rows were interleaved at load time.
    """

    bias: Operand | None = None
    expression: Expression = VALUE
    paired: bool = False  # the expression takes columns 2i and 2i + 1 as its two values
    cache: LayerCache | None = None  # the last columns are keys and values, and go here; the output is the queries
    angles: Angles | None = None  # with a cache: turn each pair of query and key columns

    def reference(self, step: Step, product: torch.Tensor) -> torch.Tensor:
        """`product` is a contiguous fp32 [1, rows, columns], and is overwritten."""
        if self.bias is not None:
            product += step[self.bias]
        if self.cache is None:
            values = (product[..., 0::2].contiguous(), product[..., 1::2]) if self.paired else (product,)
            result: torch.Tensor = self.expression.evaluate(step, values)
            return result
        page = self.cache.page
        if self.angles is not None:
            pairs = torch.view_as_complex(product.view(*product.shape[:2], -1, page.head_size // 2, 2))
            pairs[:, :, : -page.heads].mul_(self.angles.turns(step))
        queries = product.shape[-1] - 2 * page.heads * page.head_size
        self.cache.write(step, product[..., queries:])
        return product[..., :queries]

    def pointers(self, output: Value) -> tuple[Any, ...]:
        """The `epilogue` argument of the kernels. The output stands in for absent operands."""
        cache = (self.cache.storage, self.cache.slots) if self.cache else (output, output)
        angles = self.angles or (output, output)
        operands = self.expression.operands
        return output, self.bias or output, *cache, *angles, operands("matrix"), operands("vector")

    def constants(self, columns: int, output: Value) -> dict[str, Any]:
        page = self.cache.page if self.cache else None
        rotated = columns - page.heads * page.head_size if page and self.angles else 0
        form = EpilogueForm(columns, output.width, self.bias is not None, self.paired, rotated, bool(page), page)
        return {"FORM": form, "EPILOGUE": self.expression.numbered()}


@triton.jit
def output_columns(block, FORM: tl.constexpr, COLUMNS: tl.constexpr):
    if FORM.paired:
        columns = block * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
    else:
        columns = block * COLUMNS + tl.arange(0, COLUMNS)
    return columns[None, :]


@triton.jit
def fetch_fixed(epilogue, rows, real, block, FORM: tl.constexpr, COLUMNS: tl.constexpr):
    """Load what no kernel writes, for `rows` [n, 1] and one block of columns. Safe before the wait."""
    _, bias, _, cache_slots, table, positions, _, vectors = epilogue
    columns = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    biases, slots, cosines, sines = 0.0, 0, 0.0, 0.0
    if FORM.biased:
        biases = tl.load(bias + columns, columns < FORM.columns, 0.0).to(tl.float32)
    if FORM.caches:
        slots = tl.load(cache_slots + rows, real, -1)
    if FORM.rotated_columns > 0:
        HALF: tl.constexpr = FORM.page.head_size // 2
        pairs = block * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]
        angles = table + tl.load(positions + rows, real, 0) * (2 * HALF) + pairs % HALF
        turned = pairs < FORM.rotated_columns // 2  # values turn by an angle of zero
        cosines, sines = tl.load(angles, turned, 1.0), tl.load(angles + HALF, turned, 0.0)
    outputs = output_columns(block, FORM, COLUMNS)
    return biases, slots, cosines, sines, load_each(vectors, outputs, outputs < FORM.width)


@triton.jit
def fetch_matrices(epilogue, rows, real, block, FORM: tl.constexpr, COLUMNS: tl.constexpr):
    """Load the activations that the expression reads. Only after the wait."""
    outputs = output_columns(block, FORM, COLUMNS)
    return load_each(epilogue[6], rows.to(tl.int64) * FORM.width + outputs, real & (outputs < FORM.width))


@triton.jit
def split_pairs(tile):
    return tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))


@triton.jit
def finish(tile, epilogue, fixed, matrices, rows, real, block, FORM: tl.constexpr, EPILOGUE: tl.constexpr):
    """Store an fp32 tile [n, columns] of the product."""
    biases, slots, cosines, sines, vectors = fixed
    columns = output_columns(block, FORM, tile.shape[1])
    if FORM.biased:
        tile += biases
    if FORM.rotated_columns > 0:
        first, second = split_pairs(tile)
        tile = tl.reshape(tl.join(first * cosines - second * sines, second * cosines + first * sines), tile.shape)
    if FORM.paired:
        result = EPILOGUE(split_pairs(tile), matrices, vectors)
    else:
        result = EPILOGUE((tile,), matrices, vectors)
    tl.store(epilogue[0] + rows.to(tl.int64) * FORM.width + columns, result, real & (columns < FORM.width))
    if FORM.caches:
        cached = (columns >= FORM.width) & (columns < FORM.columns)
        PAGE: tl.constexpr = FORM.page
        store_in_cache(epilogue[2], slots, columns - FORM.width, result, cached, PAGE)


@triton.jit
def fetch_and_finish(tile, epilogue, rows, real, block, FORM: tl.constexpr, EPILOGUE: tl.constexpr):
    fixed = fetch_fixed(epilogue, rows, real, block, FORM, tile.shape[1])
    matrices = fetch_matrices(epilogue, rows, real, block, FORM, tile.shape[1])
    finish(tile, epilogue, fixed, matrices, rows, real, block, FORM, EPILOGUE)
