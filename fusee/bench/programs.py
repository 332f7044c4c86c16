"""The program to measure. Only its shapes are needed, so no weights are read."""

from pathlib import Path

from fusee.bench.shapes import config_of, is_named_shape, random_weights
from fusee.cache.codec import decode
from fusee.cache.store import Store
from fusee.config import Settings
from fusee.errors import SettingsError
from fusee.kernels.instructions import Target
from fusee.models.checkpoint import Checkpoint, open_checkpoint
from fusee.models.jobs import make_job, require_one_rank
from fusee.program.job import STORED_DTYPES, TensorHeader
from fusee.program.program import BodyBucket, Program
from fusee.startup import fetch_program


def program_for(settings: Settings, target: Target) -> Program:
    """From the cache, so that tuned tiles are the ones measured."""
    require_one_rank(settings, "This command")
    if is_named_shape(settings.model):
        config, spelling = config_of(settings.model), {dtype: name for name, dtype in STORED_DTYPES.items()}
        weights = random_weights(config, "meta")
        headers = {
            name: TensorHeader(tuple(each.shape), spelling.get(each.dtype, "I32")) for name, each in weights.items()
        }
        checkpoint = Checkpoint(Path(), config, headers, {}, {}, Path())
    else:
        checkpoint = open_checkpoint(settings, headers_only=True)
    program: Program = decode(fetch_program(Store(), make_job(checkpoint, settings, target), settings).files)
    return program


def bucket_for(program: Program, rows: int, prefill: bool) -> BodyBucket:
    """The bucket that a step of this many rows is padded to."""
    assert program.plan is not None
    kind = [each for each in program.plan.bodies if each.decode_only != prefill and not each.contexts]
    fitting = [each for each in kind if not prefill or each.tokens <= program.max_model_len]
    if not fitting or rows > fitting[-1].tokens:
        limit = "max_num_batched_tokens or max_model_len" if prefill else "max_num_seqs"
        raise SettingsError(f"{rows} rows are more than a step holds. Ask for fewer, or raise {limit}.")
    return next(each for each in fitting if each.tokens >= rows)
