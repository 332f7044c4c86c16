"""A mixture of gated experts: both products, the activation between them, and the weighted sum."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fusee.kernels.cpu_product import cpu_product
from fusee.kernels.epilogue import Epilogue, fetch_and_finish
from fusee.kernels.expression import Expression
from fusee.kernels.instructions import Bucket, Instruction, Target, blocks, launch, power_of_two, scratch
from fusee.kernels.linear_tiles import MatrixTile, expert_vector_tile, grouped_tile
from fusee.kernels.ordering import start_next_launch, wait_for_inputs
from fusee.kernels.routing import route_of, sort_choices
from fusee.kernels.values import Operand, Step, Value

LONGEST_VECTOR = 32768


@dataclass(frozen=True)
class ExpertForm:
    """Of one of the two products."""

    experts: int
    chosen: int
    depth: int
    is_second: bool  # it reads a row for each choice, where the first reads one for each token


class Experts(NamedTuple):
    source: Operand  # [1, tokens, width]
    routes: Operand
    first: Operand  # [experts * 2 * inner width, width], with each gate row before its up row
    second: Operand  # [experts * width, inner width]
    activation: Expression  # of a gate's and an up's value
    epilogue: Epilogue = Epilogue()  # of the sum

    @property
    def experts(self) -> int:
        return int(self.second.shape[0] // self.source.width)

    def reference(self, step: Step) -> torch.Tensor:
        rows, (experts, weights) = step[self.source][0], step[self.routes][0].chunk(2, -1)
        first, second = (step[each].unflatten(0, (self.experts, -1)) for each in (self.first, self.second))
        total, gate = rows.new_zeros(rows.shape, dtype=torch.float32), Epilogue(None, self.activation, paired=True)
        for expert in experts.unique().int().tolist():
            tokens, places = (experts == expert).nonzero(as_tuple=True)
            inner = gate.reference(step, cpu_product(rows[None, tokens], first[expert]))
            total.index_add_(0, tokens, cpu_product(inner, second[expert])[0] * weights[tokens, places, None])
        return self.epilogue.reference(step, total[None])

    def plan(self, output: Value, bucket: Bucket) -> list[Instruction]:
        """With few tokens each choice reads its own weights. With more, an expert's choices share one reading."""
        tokens, chosen = output.rows(bucket.sizes), self.routes.width // 2
        is_few = tokens == 1 or 4 * tokens * chosen <= self.experts
        return self.plan_with(is_few and max(output.width, self.second.width) <= LONGEST_VECTOR, output, bucket)

    def plan_with(self, as_vectors: bool, output: Value, bucket: Bucket) -> list[Instruction]:
        tokens, chosen, width, dtype = output.rows(bucket.sizes), self.routes.width // 2, output.width, self.first.dtype
        inner = scratch("inner", (tokens * chosen, self.second.width), dtype)
        parts = output if as_vectors else scratch("product", (tokens * chosen, width), dtype)
        products = [
            (self.source, self.first, Epilogue(None, self.activation, paired=True), inner),
            (inner, self.second, self.epilogue if as_vectors else Epilogue(), parts),
        ]
        groups = (
            scratch("expert_counts", (self.experts,), torch.int32),
            scratch("order", (tokens * chosen,), torch.int32),
        )
        instructions: list[Instruction] = []
        for source, weight, epilogue, result in products:
            columns, form = (
                weight.shape[0] // self.experts,
                ExpertForm(self.experts, chosen, source.width, source is inner),
            )
            constants: dict[str, Any] = epilogue.constants(columns, result) | {"SHAPE": form}
            operands = source, weight, epilogue.pointers(result)
            if as_vectors:
                vector = expert_vector_tile(source.width, form.is_second)
                grid = blocks(columns, vector.columns), result.rows(bucket.sizes)
                constants |= {"COLUMNS": vector.columns, "DEPTH": vector.depth}
                instructions.append(
                    launch(expert_vectors, bucket, grid, (*operands, self.routes), vector.warps, **constants)
                )
                continue
            tile = self._tile(tokens * chosen, columns, bucket.target)
            grid = blocks(columns, tile.columns), min(tokens * chosen, tokens * chosen // tile.rows + self.experts)
            constants |= {"TILE": tile, "PADDED": power_of_two(self.experts)}
            instructions.append(
                launch(expert_tiles, bucket, grid, (*operands, *groups), tile.warps, tile.stages, **constants)
            )
        if as_vectors:
            return instructions
        sorted_, block = (self.routes, *groups, tokens * chosen), 256 if tokens * chosen <= 1024 else 4096
        constants = self.epilogue.constants(width, output) | {"CHOSEN": chosen, "COLUMNS": 1024}
        summed = parts, self.routes, self.epilogue.pointers(output)
        return [
            launch(sort_choices, bucket, (self.experts,), sorted_, max(block // 512, 1), CHOSEN=chosen, BLOCK=block),
            *instructions,
            launch(sum_experts, bucket, (tokens, blocks(width, 1024)), summed, **constants),
        ]

    def _tile(self, choices: int, columns: int, target: Target) -> MatrixTile:
        return grouped_tile(blocks(choices, self.experts), columns, self.first.dtype, target)


@triton.jit
def expert_vectors(
    source, weight, epilogue, routes,
    FORM: tl.constexpr, EPILOGUE: tl.constexpr, SHAPE: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A few columns of the first product for one choice, or of the second for one token, summed over its choices."""
    start_next_launch(PDL)
    block, row = tl.program_id(0), tl.program_id(1)
    columns = tl.minimum(block * COLUMNS + tl.arange(0, COLUMNS), FORM.columns - 1)[:, None]
    depths = tl.arange(0, DEPTH)[None, :]
    SUMMED: tl.constexpr = SHAPE.chosen if SHAPE.is_second else 1
    wait_for_inputs(PDL)
    sums = tl.zeros((COLUMNS, DEPTH), tl.float32)
    for place in tl.static_range(SUMMED):
        choice = row * SUMMED + place
        chosen = route_of(routes, choice, SHAPE.chosen)
        addresses = weight + (tl.load(chosen).to(tl.int64) * FORM.columns + columns) * SHAPE.depth + depths
        weights = tl.load(addresses, depths < SHAPE.depth, 0.0, eviction_policy="evict_first")
        start = source + (choice if SHAPE.is_second else choice // SHAPE.chosen) * SHAPE.depth
        inputs = tl.load(start + depths, depths < SHAPE.depth, 0.0).to(tl.float32)
        if SHAPE.is_second:
            inputs *= tl.load(chosen + SHAPE.chosen)
        sums += weights.to(tl.float32) * inputs
    rows = row + tl.zeros((1, 1), tl.int64)
    fetch_and_finish(tl.sum(sums, 1)[None, :], epilogue, rows, rows >= 0, block, FORM, EPILOGUE)


@triton.jit
def expert_tiles(
    source, weight, epilogue, counts, order,
    FORM: tl.constexpr, EPILOGUE: tl.constexpr, SHAPE: tl.constexpr, TILE: tl.constexpr, PADDED: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A tensor-core product on some of one expert's choices. The result has a row for each choice."""
    start_next_launch(PDL)
    block, index, experts = tl.program_id(0), tl.program_id(1), tl.arange(0, PADDED)
    columns = tl.minimum(block * TILE.columns + tl.arange(0, TILE.columns), FORM.columns - 1)[:, None]
    wait_for_inputs(PDL)
    sizes = tl.load(counts + experts, experts < SHAPE.experts, 0)
    tiles = tl.cdiv(sizes, TILE.rows)
    is_earlier = tl.cumsum(tiles, 0) <= index
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert < SHAPE.experts:
        lanes = (index - tl.sum(tl.where(is_earlier, tiles, 0))) * TILE.rows + tl.arange(0, TILE.rows)[:, None]
        real = lanes < tl.load(counts + expert)
        choices = tl.load(order + tl.sum(tl.where(is_earlier, sizes, 0)) + lanes, real, 0)
        input_rows = source + (choices if SHAPE.is_second else choices // SHAPE.chosen).to(tl.int64) * SHAPE.depth
        weight_rows = weight + (expert.to(tl.int64) * FORM.columns + columns) * SHAPE.depth
        TALL: tl.constexpr = TILE.columns if TILE.transposed else TILE.rows
        total = tl.full((TALL, TILE.rows * TILE.columns // TALL), 0.0, tl.float32)
        STEPS: tl.constexpr = (SHAPE.depth + TILE.depth - 1) // TILE.depth
        for step in range(STEPS):
            at = step * TILE.depth + tl.arange(0, TILE.depth)[None, :]
            if SHAPE.depth % TILE.depth == 0:
                inputs, weights = tl.load(input_rows + at, real, 0.0), tl.load(weight_rows + at)
            else:
                inputs = tl.load(input_rows + at, real & (at < SHAPE.depth), 0.0)
                weights = tl.load(weight_rows + at, at < SHAPE.depth, 0.0)
            if TILE.transposed:
                total = tl.dot(weights, tl.trans(inputs), total, input_precision="ieee")
            else:
                total = tl.dot(inputs, tl.trans(weights), total, input_precision="ieee")
        fetch_and_finish(tl.trans(total) if TILE.transposed else total, epilogue, choices, real, block, FORM, EPILOGUE)


@triton.jit
def sum_experts(
    parts, routes, epilogue,
    FORM: tl.constexpr, EPILOGUE: tl.constexpr, CHOSEN: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    start_next_launch(PDL)
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    wait_for_inputs(PDL)
    total = tl.zeros((1, COLUMNS), tl.float32)
    for place in tl.static_range(CHOSEN):
        part = tl.load(parts + (row * CHOSEN + place) * FORM.columns + columns, columns < FORM.columns, 0.0)
        total += part.to(tl.float32) * tl.load(route_of(routes, row * CHOSEN + place, CHOSEN) + CHOSEN)
    rows = row + tl.zeros((1, 1), tl.int64)
    fetch_and_finish(total, epilogue, rows, rows >= 0, block, FORM, EPILOGUE)
