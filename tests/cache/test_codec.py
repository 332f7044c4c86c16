import dataclasses
import json

import pytest
import torch

from fusee.cache.codec import TABLE, decode, encode
from fusee.compiler.plan import plan_program
from fusee.kernels.instructions import Launch
from fusee.program.program import Binary
from tests.support.interpreter import H100
from tests.support.programs import optimized


def test_a_planned_program_comes_back_the_same(tmp_path):
    program = optimized(tmp_path, "qwen3", head_dim=16, hidden_act="mish")
    plan = plan_program(program, H100, {(1, 96, 168, False): None})
    binaries = {
        each.kernel: Binary("name", b"\x7fELF", 32, 0) for each in plan.instructions if isinstance(each, Launch)
    }
    program = dataclasses.replace(program, plan=dataclasses.replace(plan, binaries=binaries))
    copy = decode(encode(program))
    assert repr(dataclasses.replace(copy, constants={})) == repr(dataclasses.replace(program, constants={}))
    torch.testing.assert_close(copy.constants, program.constants, rtol=0, atol=0)


def test_equal_numbers_of_different_types_stay_apart():
    numbers = ((1,), (1.0,), (True,), (0.0,), (-0.0,), ("1",), (float("-inf"),))
    assert repr(decode(encode(numbers))) == repr(numbers)


def test_only_listed_classes_are_written_or_made():
    with pytest.raises(TypeError, match="set"):
        encode({1})
    with pytest.raises(KeyError):
        decode(encode(None) | {TABLE: json.dumps(["1", ["eval", 0]]).encode()})
