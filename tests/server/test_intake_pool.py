import asyncio
from concurrent.futures import BrokenExecutor

import psutil
import pytest

from fusee.server.intake import Intake
from fusee.server.intake_pool import SMALL_BYTES, IntakePool
from tests.server.test_intake import INTAKE
from tests.support.processes import are_gone
from tests.support.serving import wait_for


def test_a_pool_that_lost_a_worker_ends_the_others_and_refuses_at_once():
    before, pool = psutil.Process().children(), IntakePool(INTAKE, [], False)
    workers = [child for child in psutil.Process().children() if child not in before]
    workers[0].kill()
    try:
        wait_for(lambda: are_gone(workers), 30)
    finally:
        for worker in filter(psutil.Process.is_running, workers):
            worker.kill()
    with pytest.raises(BrokenExecutor):
        asyncio.run(pool.read(Intake.tokenize, b" " * (SMALL_BYTES + 1)))
