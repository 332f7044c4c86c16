import pytest
import torch

from fusee.cache.codec import decode
from fusee.cache.entry import read_entry
from fusee.cache.store import Store
from fusee.cli import main
from fusee.compiler import tune
from fusee.compiler.plan import plan_program
from fusee.program.program import BodyBucket
from tests.support.accuracy import Reference, greedy_run, open_for_logits, random_prompts
from tests.support.interpreter import SMALL_CARD, InterpretedCard
from tests.support.programs import optimized


class FondOfWarps(InterpretedCard):
    launcher = staticmethod(lambda launch, memory: launch)

    def microseconds(self, actions):
        return sum(1 / getattr(getattr(each, "kernel", None), "warps", 0.1) for each in actions)


def test_the_fastest_tile_that_fits_is_planned(tmp_path, monkeypatch):
    class Fitting:
        def __contains__(self, kernel):
            return (dict(kernel.constants).get("COLUMNS"), kernel.warps) != (2, 2)

    program = optimized(tmp_path, "llama", num_hidden_layers=1)
    monkeypatch.setattr(tune, "Card", lambda _: FondOfWarps(FondOfWarps()))
    monkeypatch.setattr(tune, "decode_sizes", lambda _: [1])
    monkeypatch.setattr(tune, "_load_candidates", lambda *_: Fitting())
    tuned = tune.tune_tiles(program, SMALL_CARD)
    rule, best = (plan_program(program, SMALL_CARD, each).bodies[BodyBucket(1, True)][2] for each in ({}, tuned))
    assert (rule.kernel.warps, best.kernel.warps) == (1, 2) and best.kernel in Fitting()


@pytest.mark.gpu
def test_tuned_tiles_are_stored_used_and_right(tiny_llama, empty_cache, capsys):
    assert main(["compile", str(tiny_llama), "--tune", "--max-num-seqs", "4", "--max-num-batched-tokens", "32"]) == 0
    tuned = decode(read_entry(Store().entries()[0]).files).plan.tuned
    assert f"tuning changed {len(tuned)} tiles" in capsys.readouterr().out
    with open_for_logits(tiny_llama, max_num_seqs=4, max_num_batched_tokens=32) as llm:
        assert llm.engine.runner._executor._plan.tuned == tuned
        runs = [each for count in (1, 2, 4) for each in greedy_run(llm, random_prompts([70] * count, seed=count), 6)]
    Reference(tiny_llama, torch.bfloat16).check_16_bits(runs)
