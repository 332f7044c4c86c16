"""Measure each product's and each attention's candidate tiles on the card.

Launches overlap, so a tile is timed where it will run: among its neighbours, in a stretch of real layers.
"""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from fusee.compiler.buckets import decode_sizes
from fusee.compiler.build import binary_of, compile_kernels, fits
from fusee.kernels.attention import Attention
from fusee.kernels.instructions import Bucket, Choice, Instruction, Kernel, Launch, Target
from fusee.kernels.linear import Linear
from fusee.program.program import Program, Statement, plan_statements
from fusee.program.testbed import Card, Testbed

CONTEXT = 512
LAYERS = 6  # enough that their weights do not stay in L2
MARGIN = 0.995  # a tile must win by more than the noise


def tune_tiles(program: Program, target: Target) -> dict[Hashable, Any]:
    """The tiles that beat the rule's, by the key of their choice."""
    attentions = [index for index, (_, operation) in enumerate(program.body) if isinstance(operation, Attention)]
    stretches = program.body[: attentions[LAYERS] if len(attentions) > LAYERS else None], program.tail
    weights: dict[str, torch.Tensor] = {}
    tuned: dict[Hashable, Any] = {}
    with Card(target) as card:
        sizes = decode_sizes(program.max_sequences)
        buckets = [Testbed(program, card, rows, 1).bucket for rows in sizes]
        usable = _load_candidates(card, [*stretches[0], *stretches[1]], buckets)
        for rows in sizes:
            testbed = Testbed(program, card, rows, CONTEXT, weights=weights)
            for statements in stretches:
                for choice in _choices(statements, testbed.bucket):
                    plans = [_plan(statements, testbed.bucket, tuned | {choice.key: tile}) for tile in choice.tiles]
                    times = {
                        tile: card.microseconds(testbed.actions(plan))
                        for tile, plan in zip(choice.tiles, plans, strict=True)
                        if all(each.kernel in usable for each in plan if isinstance(each, Launch))
                    }
                    best = min(times, key=times.__getitem__, default=choice.tiles[0])
                    if times and times[best] < MARGIN * times.get(choice.tiles[0], float("inf")):
                        tuned[choice.key] = best
    torch.cuda.empty_cache()
    return tuned


def _load_candidates(card: Card, statements: Sequence[Statement], buckets: Sequence[Bucket]) -> set[Kernel]:
    """Build them all at once, and load those that fit the card."""
    instructions = [each for bucket in buckets for each in _plan(statements, bucket, {})]
    for bucket in buckets:
        for choice in _choices(statements, bucket):
            instructions += [
                each for tile in choice.tiles[1:] for each in _plan(statements, bucket, {choice.key: tile})
            ]
    built = compile_kernels(instructions, card.target)
    binaries = {kernel: binary_of(each, card.target) for kernel, each in built.items() if fits(each, card.target)}
    card.load(binaries)
    return set(binaries)


def _choices(statements: Sequence[Statement], bucket: Bucket) -> list[Choice]:
    choices = [each.choice(output, bucket) for output, each in statements if isinstance(each, Linear | Attention)]
    return [choice for choice in dict.fromkeys(choices) if len(choice.tiles) > 1]


def _plan(statements: Sequence[Statement], bucket: Bucket, tuned: Mapping[Hashable, Any]) -> Sequence[Instruction]:
    return plan_statements(statements, dataclasses.replace(bucket, tuned=tuned))
