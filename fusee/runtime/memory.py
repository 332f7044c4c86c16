"""Size the KV pool from the memory that is there, and say what would fit when the model does not."""

import bisect
import logging

from fusee.config import Settings
from fusee.errors import CapacityError
from fusee.program.program import Program
from fusee.runtime.page_tables import Capacity

logger = logging.getLogger(__name__)

CACHED_BATCHES = 4  # the pool need not exceed this many full batches of full-length requests


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**28 else f"{size / 2**20:.2f} MiB"


def check_model_fits(program: Program, working: int, usable: int, remedy: str) -> None:
    if program.weight_bytes + working > usable:
        raise CapacityError(
            f"The model does not fit: its weights take {gibibytes(program.weight_bytes)} and a step "
            f"{gibibytes(working)}, but only {gibibytes(max(usable, 0))} can be used. {remedy}"
        )


def size_pool(program: Program, settings: Settings, usable: int, remedy: str, preferred: int | None = None) -> Capacity:
    """The pool takes `usable` bytes, or only `preferred` if one full-length request fits in that."""
    capacity = Capacity(
        program.max_model_len, program.max_sequences, program.max_tokens, program.page_size, program.windows, 0
    )
    needed, asked = capacity.pages_for(program.max_model_len), settings.kv_cache_memory_bytes
    if asked is None:
        most = CACHED_BATCHES * program.max_sequences * needed
        most = most if preferred is None else min(most, max(needed, preferred // program.page_bytes))
        pages = min(usable // program.page_bytes, most + 1)
    elif asked <= usable:
        pages, remedy = asked // program.page_bytes, "Raise kv_cache_memory_bytes."
    else:
        raise CapacityError(f"kv_cache_memory_bytes is {asked}, but only {max(usable, 0)} bytes can be used. {remedy}")
    pages = max(min(pages, 2**31 // program.page_size), 1)  # slots are int32
    longest = bisect.bisect_right(range(1, program.max_model_len + 1), pages - 1, key=capacity.pages_for)
    if longest < program.max_model_len:
        problem = (
            f"A request of {program.max_model_len} tokens needs {gibibytes((needed + 1) * program.page_bytes)} of KV "
            f"cache, and there is room for {gibibytes(pages * program.page_bytes)}."
        )
        if longest < 2:
            raise CapacityError(f"{problem} {remedy}")
        if settings.max_model_len is not None:
            raise CapacityError(f"{problem} max_model_len={longest} would fit. Or: {remedy}")
        logger.warning("%s Using max_model_len=%d.", problem, longest)
    return capacity._replace(max_model_len=longest, pages=pages)
