"""The exchange kernels, with ranks that truly run at once: as streams of one GPU, or as interpreting processes."""

import dataclasses
import multiprocessing

import pytest
import torch

from fusee.compiler.build import build_kernels
from fusee.kernels import peers
from fusee.kernels.collectives import AllGather, AllReduce
from fusee.kernels.expression import VALUE, Expression, leaf
from fusee.kernels.instructions import Bucket
from fusee.kernels.splits import Split
from fusee.kernels.values import TOKENS, Value
from fusee.program.binding import as_bytes, bind
from tests.support.interpreter import SMALL_CARD, interpret
from tests.support.operations import DTYPES, GPU, TOLERANCES, assert_close

ROWS, WIDTH, ROUNDS = 5, 200, 300 if GPU else 3
BUCKET = Bucket(dataclasses.replace(GPU or SMALL_CARD, multiprocessors=2), {TOKENS: ROWS}, 8)
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def on_ranks(instructions, given, running=None, polls=peers.MOST_POLLS):
    """`given` has each rank's tensors. The instructions come in rounds, so that slots are used again."""
    place = torch.Tensor.cuda if GPU else lambda tensor: tensor.clone().share_memory_()
    mailboxes = [place(torch.zeros(peers.mailbox_bytes(len(given)), dtype=torch.uint8)) for _ in given]
    addresses = {peers.MAILBOXES.name: torch.tensor([each.data_ptr() for each in mailboxes])}
    ranks = [
        {
            name: place(each)
            for name, each in (own | addresses | {peers.PEER_STATE.name: peers.first_state(rank, polls)}).items()
        }
        for rank, own in enumerate(given)
    ]

    def actions(tensors, launcher):
        return bind(instructions, {name: as_bytes(each) for name, each in tensors.items()}, BUCKET.sizes, launcher)[
            0
        ].actions

    if GPU:
        from fusee.program.cubin_launcher import CubinLauncher

        binaries, launchers = (
            build_kernels(instructions, GPU),
            [CubinLauncher(torch.cuda.Stream(), GPU.dependent_launch) for _ in given],
        )
        for launcher in launchers:
            launcher.load(binaries)
        torch.cuda.synchronize()
        for turn in zip(*map(actions, ranks[:running], launchers), strict=True):
            for action in turn:
                action()
        torch.cuda.synchronize()
    else:
        start = multiprocessing.get_context("fork").Process
        processes = [
            start(target=lambda own=own: [each() for each in actions(own, interpret)]) for own in ranks[:running]
        ]
        for process in processes:
            process.start()
        assert [process.join() or process.exitcode for process in processes] == [0] * len(processes)
    return [{name: each.cpu() for name, each in own.items()} for own in ranks], [each.cpu() for each in mailboxes]


def rows_named(name, dtype, width=WIDTH):
    return Value(name, (1, TOKENS, width), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("ranks", "shots"), [(2, 1), (3, 1), (3, 2)])
def test_all_ranks_get_the_same_bits_of_the_sum_and_its_norm(ranks, shots, dtype):
    torch.manual_seed(0)
    gain, residual = Value("gain", (WIDTH,), dtype), rows_named("residual", dtype)
    common = {"gain": torch.randn(WIDTH).to(dtype), "residual": torch.randn(1, ROWS, WIDTH).to(dtype)}
    parts = torch.randn(ROUNDS, ranks, 1, ROWS, WIDTH).to(dtype)
    given, instructions = [dict(common) for _ in range(ranks)], []
    for turn in range(ROUNDS):
        for rank, own in enumerate(given):
            own |= {f"part {turn}": parts[turn, rank], f"output {turn}": torch.zeros_like(parts[0, 0])}
        norm = 1e-5, Expression("mul", (leaf("vector", gain), VALUE))
        operation = AllReduce(rows_named(f"part {turn}", dtype), ranks, *([residual, *norm] if turn else []))
        instructions += operation.plan_with(shots, rows_named(f"output {turn}", dtype), BUCKET)
    (first, *others), _ = on_ranks(instructions, given)
    totals = parts.double().sum(1)
    assert_close(first["output 0"], totals[0], TOLERANCES[dtype])
    for turn, total in enumerate(totals[1:] + common["residual"], 1):
        assert_close(first[f"part {turn}"], total, TOLERANCES[dtype])
        assert_close(
            first[f"output {turn}"], torch.rms_norm(total, [WIDTH], common["gain"].double(), 1e-5), TOLERANCES[dtype]
        )
        assert all(
            torch.equal(first[name], each[name]) for each in others for name in (f"part {turn}", f"output {turn}")
        )


def test_a_gather_leaves_out_the_padding():
    split, whole = Split((0, 4500, 0), (4500, 301, 0), 4512), torch.randn(1, ROWS, 4801).half()
    shares = [torch.full((1, ROWS, split.size), torch.nan).half() for _ in split.starts]
    for rank, share in enumerate(shares):
        share[..., : split.counts[rank]] = whole[..., split.own(rank)]
    operation = AllGather(rows_named("share", torch.half, split.size), split, direct=True)
    instructions = operation.plan(rows_named("output", torch.half, 4801), BUCKET)
    ranks, _ = on_ranks(instructions, [{"share": each, "output": torch.zeros_like(whole)} for each in shares])
    assert all(torch.equal(each["output"], whole) for each in ranks)


def test_a_rank_that_waits_in_vain_says_so_and_announces_nothing_more():
    instructions = AllReduce(rows_named("part", torch.half), 2).plan_with(1, rows_named("output", torch.half), BUCKET)
    given = [{name: torch.ones(1, ROWS, WIDTH).half() for name in ("part", "output")}] * 2
    (first, _), (_, mailbox) = on_ranks(instructions * 3, given, running=1, polls=10)
    assert first[peers.PEER_STATE.name][peers.FAULT.value] == 1
    assert 1 <= mailbox[: peers.COUNTER_BYTES.value].view(torch.int64).sum() <= 2  # each program's first, at most
