"""Size the KV pool from the memory that is there, and say what would fit when the model does not."""

import logging

from fusee.config import MOST_ITEMS, Settings
from fusee.errors import CapacityError, gibibytes
from fusee.inputs.media_items import MOST_PAGES_A_PROMPT
from fusee.kernels.collectives import AllGather
from fusee.kernels.values import SAMPLES, TOKENS
from fusee.program.program import Plan, Program
from fusee.runtime.media_store import media_bytes, rows_in_a_page
from fusee.runtime.page_tables import Capacity
from fusee.runtime.runner import seat_bytes

logger = logging.getLogger(__name__)

DRIVER_BYTES = 768 * 2**20  # kept for graphs, cuBLAS, weights on their way in, and kernels that load late
CACHED_BATCHES = 4  # the pool need not exceed this many full batches of full-length requests


def step_bytes(program: Program, plan: Plan) -> int:
    """What a GPU needs besides the weights and the KV cache."""
    most = {TOKENS: program.max_tokens, SAMPLES: program.max_sequences}
    gathered = [output.bytes(most) for output, each in program.body + program.tail if isinstance(each, AllGather)]
    copies = 3 * (program.logits.bytes(most) + max(gathered, default=0))  # for log-probabilities and the process group
    return plan.arena_bytes + DRIVER_BYTES + seat_bytes(program) + media_bytes(program) + copies


def check_model_fits(program: Program, working: int, usable: int, remedy: str) -> None:
    if program.weight_bytes + working > usable:
        raise CapacityError(
            f"The model does not fit: its weights take {gibibytes(program.weight_bytes)} and a step "
            f"{gibibytes(working)}, but only {gibibytes(max(usable, 0))} can be used. {remedy}"
        )


def size_pool(program: Program, settings: Settings, usable: int, remedy: str, preferred: int | None = None) -> Capacity:
    """The pool takes `usable` bytes, or only `preferred` if one full-length request fits in that."""
    sizes = program.max_model_len, program.max_sequences, program.max_tokens, program.page_size, program.windows
    capacity = Capacity(*sizes, 0, rows_in_a_page(program), program.cross_groups)
    needed, asked = capacity.pages_for(program.max_model_len), settings.kv_cache_memory_bytes
    if asked is None:
        most = CACHED_BATCHES * program.max_sequences * needed
        most += program.max_sequences * MOST_PAGES_A_PROMPT * bool(program.cross_groups)  # an image takes one token
        most += program.max_sequences * MOST_ITEMS * bool(program.media)  # and any item at least a page
        most = most if preferred is None else min(most, max(needed, preferred // program.page_bytes))
        pages = min(usable // program.page_bytes, most + 1)
    elif asked <= usable:
        pages, remedy = asked // program.page_bytes, "Raise kv_cache_memory_bytes."
    else:
        raise CapacityError(f"kv_cache_memory_bytes is {asked}, but only {max(usable, 0)} bytes can be used. {remedy}")
    pages = max(min(pages, 2**31 // program.page_size), 1)  # slots are int32
    longest = capacity._replace(pages=pages).longest_beside()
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
