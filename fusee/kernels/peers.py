"""Exchange rows with the other ranks, through memory that all of them map.

Each rank has a mailbox: int64 counters [program, turn], then slots [program, turn, sender]. Program p talks only to
program p of the other ranks. It writes into their slots, adds 1 to their counters, and waits until all have added to
its own. Exchanges alternate between two turns: a rank can begin exchange n + 2 only after all have announced n + 1,
so all have finished reading n.
"""

import torch
import triton
import triton.language as tl

from fusee import config
from fusee.kernels.values import ANY, Value

PROGRAMS, SLOT_BYTES = tl.constexpr(128), tl.constexpr(2**15)
MOST_RANKS, COUNTER_BYTES = tl.constexpr(config.MOST_RANKS), tl.constexpr(PROGRAMS.value * 2 * 8)
MOST_POLLS = 2**26  # half a minute or more

MAILBOXES = Value("mailboxes", (ANY,), torch.int64)  # each rank's address
# This rank's number; the polls that a wait may take; 1 once a wait has run out; then each program's exchanges so far.
PEER_STATE = Value("peer_state", (ANY,), torch.int64)
RANK, POLLS, FAULT, COUNTS = map(tl.constexpr, range(4))


def mailbox_bytes(ranks: int) -> int:
    return int(COUNTER_BYTES.value + PROGRAMS.value * 2 * ranks * SLOT_BYTES.value)


def first_state(rank: int, polls: int = MOST_POLLS) -> torch.Tensor:
    return torch.tensor([rank, polls, 0] + [0] * PROGRAMS.value)


@triton.jit
def slot(peers, owner, sender, number, like, RANKS: tl.constexpr):
    """In the owner's mailbox, where the sender's row of exchange `number` goes, as a pointer of the type of `like`."""
    place = COUNTER_BYTES + ((tl.program_id(0) * 2 + number % 2) * RANKS + sender) * SLOT_BYTES
    return tl.multiple_of((tl.load(peers[0] + owner) + place).to(like.dtype), 16)


@triton.jit
def next_exchange(peers):
    return tl.load(peers[1] + COUNTS + tl.program_id(0), volatile=True) + 1


@triton.jit
def meet(peers, number, RANKS: tl.constexpr):
    """Tell all ranks that this program's rows are written, and wait until theirs are.

    A rank whose wait ran out has wrong sums from then on. It announces nothing more, so that no other rank uses them.
    """
    mailboxes, state = peers
    ranks, place = tl.arange(0, MOST_RANKS), tl.program_id(0) * 2 + number % 2
    counters = tl.load(mailboxes + ranks, ranks < RANKS, 0).to(state.dtype) + place
    own, due = tl.load(mailboxes + tl.load(state + RANK)).to(state.dtype) + place, (number + 1) // 2 * RANKS
    polls, sound = tl.load(state + POLLS), tl.atomic_add(state + FAULT, 0, sem="relaxed") == 0
    tl.debug_barrier()  # every thread's stores come before the release
    if sound:
        tl.atomic_add(counters, 1, ranks < RANKS, sem="release", scope="sys")
        arrived = tl.atomic_add(own, 0, sem="acquire", scope="sys")
        while (arrived < due) & (polls > 0):
            arrived, polls = tl.atomic_add(own, 0, sem="acquire", scope="sys"), polls - 1
        if arrived < due:
            tl.store(state + FAULT, 1)
    tl.store(state + COUNTS + tl.program_id(0), number)
    tl.debug_barrier()
