"""The passes, in the order they run: first raise spellings to named operations, then fuse those."""

from fusee.passes.clean import clean
from fusee.passes.fuse_attention import fuse_attention
from fusee.passes.fuse_products import fuse_epilogues, fuse_prologues
from fusee.passes.merge_gated import merge_gated
from fusee.passes.merge_rowwise import merge_rowwise
from fusee.passes.raise_linear import raise_linear
from fusee.passes.raise_rotary import raise_rotary
from fusee.passes.raise_rowwise import raise_gathers, raise_norms, raise_pointwise

PASSES = (
    clean,
    raise_norms,
    raise_rotary,
    raise_gathers,
    raise_pointwise,
    raise_linear,
    merge_rowwise,
    fuse_attention,
    clean,
    merge_gated,
    fuse_epilogues,
    fuse_prologues,
)
