from fusee.compiler.pipeline import optimize
from fusee.config import Settings
from fusee.models.checkpoint import open_checkpoint
from fusee.startup import make_job
from tests.support.checkpoints import write_checkpoint
from tests.support.interpreter import H100


def optimized(folder, family, dtype="auto", **changes):
    """The program of a tiny model for the H100, before planning."""
    settings = Settings(str(write_checkpoint(folder, family, **changes)), dtype)
    return optimize(make_job(open_checkpoint(settings), settings, H100))
