"""Faults planted in the decode steps' inputs, which the accuracy check must notice."""

from unittest import mock

from fusee.kernels.step_inputs import PAGE_TABLES, POSITIONS, PREFILL_TILES
from fusee.runtime.step_builder import build_step


def lose_a_block(inputs):
    inputs[PAGE_TABLES.name][1] = inputs[PAGE_TABLES.name][0]


def shift_positions(inputs):
    inputs[POSITIONS.name] = inputs[POSITIONS.name] + 1


FAULTS = [lose_a_block, shift_positions]


def planted(fault):
    def faulty(*arguments):
        inputs = build_step(*arguments)
        if not len(inputs[PREFILL_TILES.name]):
            fault(inputs)
        return inputs

    return mock.patch("fusee.runtime.engine.build_step", faulty)
