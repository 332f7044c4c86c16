"""The passes, in the order they run: first raise spellings to named operations, then fuse those."""

from collections.abc import Callable, Collection
from typing import TypeAlias

from torch import fx

from fusee.errors import SettingsError
from fusee.passes.clean import clean
from fusee.passes.fuse_products import fuse_epilogues, fuse_prologues
from fusee.passes.fuse_qkv import fuse_qkv
from fusee.passes.lower_attention import lower_attention
from fusee.passes.merge_gated import merge_gated
from fusee.passes.merge_rowwise import merge_rowwise
from fusee.passes.raise_linear import raise_linear
from fusee.passes.raise_rotary import raise_rotary
from fusee.passes.raise_rowwise import raise_gathers, raise_norms, raise_pointwise

Pass: TypeAlias = Callable[[fx.Graph], int]

PASSES: tuple[Pass, ...] = (
    clean,
    raise_norms,
    raise_rotary,
    raise_gathers,
    raise_pointwise,
    raise_linear,
    lower_attention,
    clean,
    merge_rowwise,
    fuse_qkv,
    merge_gated,
    fuse_epilogues,
    fuse_prologues,
)
OPTIONAL = tuple(each.__name__ for each in PASSES if each not in (clean, lower_attention))


def enabled_passes(disabled: Collection[str]) -> list[Pass]:
    for name in disabled:
        if name not in OPTIONAL:
            raise SettingsError(f"{name!r} is not an optional pass. Those are: {', '.join(OPTIONAL)}.")
    return [each for each in PASSES if each.__name__ not in disabled]
