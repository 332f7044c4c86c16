"""Ordering between launches, and between the programs of one launch.

With programmatic dependent launch (PDL) a kernel starts while earlier ones still run. So every program
calls `wait_for_inputs`, even one with no work. Before that call it writes nothing, and reads only what
no kernel writes: weights, constants and the host's step inputs.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fusee.kernels.instructions import scratch
from fusee.kernels.values import Value


@triton.jit
def start_next_launch(PDL: tl.constexpr):
    if PDL:
        gdc_launch_dependents()


@triton.jit
def wait_for_inputs(PDL: tl.constexpr):
    if PDL:
        gdc_wait()


@triton.jit
def prefetch(addresses, PDL: tl.constexpr):
    """Pull each address's 128-byte line into L2. Safe before the wait for any memory, as L2 is never stale."""
    if PDL:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [addresses], tl.int32, is_pure=False, pack=1)


@triton.jit
def arrives_last(counter, expected):
    """True in the last of `expected` programs, which may then read what the others stored.

    That program combines the parts in a fixed order, so results do not depend on timing.
    """
    tl.debug_barrier()  # every thread's stores come before the one thread's release
    last = tl.atomic_add(counter, 1) == expected - 1
    if last:
        tl.store(counter, 0)
    return last


def arrival_counters(count: int) -> Value:
    """Counters for `arrives_last`. They start at zero, and each use leaves them there."""
    return scratch("arrivals", (count,), torch.int32)
