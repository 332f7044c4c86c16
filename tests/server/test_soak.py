"""Good, bad and abandoned requests from 64 clients, on a KV cache so small that requests are preempted.

FUSEE_SOAK_REQUESTS=5000 gives the long form.
"""

import asyncio
import contextlib
import json
import os
import random
import re

import aiohttp
import psutil

from tests.support.serving import serving, wait_for

REQUESTS, CLIENTS, ROUNDS = int(os.environ.get("FUSEE_SOAK_REQUESTS", "320")), 64, 5
PAGE_BYTES = 2 * 2 * 2 * 64 * 16 * 4
KINDS = [
    dict(ignore_eos=True),
    dict(ignore_eos=True, n=3, top_p=0.9, logprobs=2, frequency_penalty=1),
    dict(ignore_eos=True, use_beam_search=True, n=3, max_tokens=8),
    dict(ignore_eos=True, echo=True, logprobs=1),
    dict(stop=["a", "e"]),
    dict(guided_regex="[a-c]{9}", max_tokens=12),
]
BAD = [{"prompt": [301]}, {"prompt": []}, {"prompt": "a", "guided_regex": "(["}, {"prompt": "a" * 20_000}, {"n": "x"}]


async def good(session, body):
    async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
        text = await response.text()
    replies = [json.loads(each[6:]) for each in text.split("\n\n")[:-2]] if body["stream"] else [json.loads(text)]
    choices = [choice for reply in replies for choice in reply["choices"]]
    assert sorted(each["index"] for each in choices if each["finish_reason"]) == list(range(body.get("n", 1)))
    if "ignore_eos" in body:
        assert replies[-1]["usage"]["completion_tokens"] == body["max_tokens"] * body.get("n", 1)
    if "guided_regex" in body:
        assert re.fullmatch(body["guided_regex"], "".join(each["text"] for each in choices))


async def client(session, seeds):
    for draw in map(random.Random, seeds):
        prompt = [draw.randrange(3)] * draw.randint(40, 64) + [draw.randrange(256) for _ in range(draw.randint(1, 60))]
        body = dict(prompt=prompt, max_tokens=draw.randint(1, 40), stream=draw.random() < 0.5) | draw.choice(KINDS)
        body["stream_options"], fate = {"include_usage": True}, draw.random()
        if fate < 0.1:
            data = json.dumps(draw.choice(BAD))[: draw.choice([None, None, -1])]
            async with session.post("/v1/completions", data=data) as response:
                assert (response.status, (await response.json())["error"]["code"]) == (400, 400)
        elif fate < 0.3:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(good(session, body), 10 ** draw.uniform(-3, 0.5))
        else:
            await good(session, body)


async def soak(url, seeds):
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout(total=300)) as session:
        await asyncio.gather(*(client(session, seeds) for _ in range(CLIENTS)))


def test_no_request_hangs_or_fails_and_nothing_leaks(tiny):
    with serving(*tiny, "--max-model-len=256", f"--kv-cache-memory-bytes={20 * PAGE_BYTES}") as server:
        processes, readings, size = [psutil.Process(server.process.pid), server.engine], [], REQUESTS // ROUNDS
        for first in range(0, REQUESTS, size):
            asyncio.run(soak(server.url, iter(range(first, first + size))))
            wait_for(server.is_idle)
            readings.append([(each.memory_info().rss / 2**20, each.num_fds()) for each in processes])
        counts = server.metric("num_preemptions_total"), server.metric("request_success_total", finished_reason="abort")
        print(f"Preemptions and aborted choices: {counts}. MiB and open files of both processes, by round: {readings}")
        assert all(counts) and not server.metric("request_success_total", finished_reason="error")
        for (memory, files), (last_memory, last_files) in zip(readings[1], readings[-1], strict=True):
            assert last_memory - memory < 20 and last_files <= files + 2
