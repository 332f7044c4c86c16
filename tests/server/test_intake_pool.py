import asyncio
import contextlib
import os
import traceback
from concurrent.futures import BrokenExecutor

import psutil
import pytest

from fusee.server.intake import Intake
from fusee.server.intake_pool import SMALL_BYTES, IntakePool
from tests.server.test_intake import INTAKE
from tests.support.processes import are_gone
from tests.support.serving import wait_for

LARGE = b" " * (SMALL_BYTES + 1)


@pytest.fixture
def started():
    before, pool = psutil.Process().children(), IntakePool(INTAKE, [], False)
    workers = [child for child in psutil.Process().children() if child not in before]
    yield pool, workers
    for worker in workers:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()


def die_while_answering(*_):
    """In a worker: begin a result of 1,000 bytes, in the form of multiprocessing's pipes."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    results = next(frame.f_locals["result_queue"] for frame in frames if "result_queue" in frame.f_locals)
    os.write(results._writer.fileno(), (1000).to_bytes(4))
    os._exit(1)


def test_a_pool_that_lost_a_worker_ends_the_others_and_refuses_at_once(started):
    pool, workers = started
    workers[0].kill()
    wait_for(lambda: are_gone(workers), 30)
    with pytest.raises(BrokenExecutor):
        asyncio.run(pool.read(Intake.tokenize, LARGE))


def test_half_a_result_is_not_waited_for(started):
    async def read():
        pool.on_death(lambda: deaths.append(True))
        await asyncio.wait_for(pool.read(die_while_answering, LARGE), 30)

    pool, deaths = started[0], []
    with pytest.raises(BrokenExecutor):
        asyncio.run(read())
    assert deaths == [True]
