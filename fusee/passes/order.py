"""The passes, in the order they run: first raise spellings to named operations, then fuse those."""

import functools
from collections.abc import Callable

from torch import fx

from fusee.errors import SettingsError
from fusee.passes.clean import clean
from fusee.passes.fuse_collectives import direct_collectives, fuse_all_reduce
from fusee.passes.fuse_products import fuse_epilogues, fuse_prologues
from fusee.passes.fuse_qkv import fuse_qkv
from fusee.passes.lower_attention import lower_attention
from fusee.passes.lower_experts import lower_experts, raise_routing
from fusee.passes.merge_gated import merge_gated
from fusee.passes.merge_rowwise import merge_rowwise
from fusee.passes.pack_weights import pack_weights
from fusee.passes.raise_linear import lift_products, raise_linear
from fusee.passes.raise_rotary import raise_rotary
from fusee.passes.raise_rowwise import raise_gathers, raise_norms, raise_pointwise
from fusee.passes.shard import shard
from fusee.passes.simplify import simplify
from fusee.passes.split_projections import split_projections
from fusee.program.job import Job

type Pass = Callable[..., int]

PASSES: tuple[Pass, ...] = (
    simplify,
    lift_products,
    clean,
    lower_experts,
    raise_routing,
    raise_norms,
    raise_rotary,
    raise_gathers,
    raise_pointwise,
    raise_linear,
    split_projections,
    lower_attention,
    clean,
    shard,
    merge_rowwise,
    fuse_all_reduce,
    direct_collectives,
    fuse_qkv,
    merge_gated,
    fuse_epilogues,
    fuse_prologues,
    pack_weights,
)
OPTIONAL = tuple(
    each.__name__ for each in PASSES if each not in (simplify, clean, lower_experts, lower_attention, shard)
)


def enabled_passes(job: Job) -> list[tuple[str, Callable[[fx.Graph], int]]]:
    """With their names. Those for several ranks or for 4-bit weights are left out where they have no work."""
    for name in job.disabled_passes:
        if name not in OPTIONAL:
            raise SettingsError(f"{name!r} is not an optional pass. Those are: {', '.join(OPTIONAL)}.")
    idle = [shard, fuse_all_reduce, direct_collectives] * (job.ranks == 1)
    idle += [pack_weights] * (not job.config.get("quantization_config"))
    chosen = [each for each in PASSES if each.__name__ not in job.disabled_passes and each not in idle]
    return [(each.__name__, functools.partial(shard, ranks=job.ranks) if each is shard else each) for each in chosen]
