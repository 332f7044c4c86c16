"""Orders of events that a real engine gives only by chance."""

import asyncio
from unittest.mock import Mock

import pytest

from fusee.framing import Unframer, framed
from fusee.server.engine_link import EngineLink
from fusee.server.failures import ApiError
from fusee.server.forms import CompletionForm
from fusee.server.messages import Ended, FromEngine, Step
from fusee.server.reply import TURN, Reply, Service
from tests.server.test_intake import GENERATION, OPTIONS, completion


def test_a_sample_that_fails_while_other_requests_have_their_turn_is_never_decoded():
    async def stream():
        link, load = EngineLink(Unframer(FromEngine), Mock()), (0, 0, 0, 0)
        link.connection_made(Mock())
        reply = Reply(Service(OPTIONS, GENERATION, link, Mock()), completion(n=2, stream=True), CompletionForm, "a", 0)
        link.data_received(framed(Step(0, load, 1, [0] * TURN + [1], [65] * (TURN + 1))))
        failure = Step(0, load, 1, [1], [-1], ended=[Ended(1, "error", False)])
        asyncio.get_running_loop().call_soon(link.data_received, framed(failure))
        await anext(reply.chunks())

    with pytest.raises(ApiError, match="No token could be sampled"):
        asyncio.run(stream())
