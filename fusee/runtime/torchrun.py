"""Ranks that torchrun has started, perhaps on several machines. The first process leads, and the others call it."""

import datetime
import os
import secrets
import socket
import time
from typing import NamedTuple

from torch import distributed

from fusee.errors import EngineError, SettingsError

MEETING_SECONDS = 1800  # the leader may be downloading or compiling
TOKEN_BYTES = 32


class Place(NamedTuple):
    rank: int
    local_ranks: int


def place_among(ranks: int) -> Place | None:
    """None unless torchrun has started this process as one of several."""
    started = int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 1
    if ranks == 1 or started == 1:
        return None
    if started != ranks:
        raise SettingsError(f"torchrun started {started} processes, but tensor_parallel_size is {ranks}.")
    return Place(*(int(os.environ[name]) for name in ("RANK", "LOCAL_WORLD_SIZE")))


def shared_store() -> distributed.Store:
    """torchrun's own. Its keys outlive a restart of the ranks, so each start has its own."""
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = distributed.TCPStore(host, port, timeout=datetime.timedelta(seconds=MEETING_SECONDS))
    return distributed.PrefixStore(f"fusee/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def await_followers(ranks: int) -> list[socket.socket]:
    """A connection from each rank but the first. The port is open only until they have all called."""
    store, tokens = shared_store(), [secrets.token_bytes(TOKEN_BYTES) for _ in range(1, ranks)]
    with socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))) as probe:
        family, (host, *_) = probe.family, probe.getsockname()
    # Where its own name means loopback to a machine, it cannot tell by which address the others know it.
    host = "" if host.startswith(("127.", "::1")) and int(os.environ["LOCAL_WORLD_SIZE"]) < ranks else host
    found: dict[bytes, socket.socket] = {}
    deadline = time.monotonic() + MEETING_SECONDS
    with socket.create_server((host, 0), family=family) as listener:
        for rank, token in enumerate(tokens, 1):
            store.set(f"call {rank}", f"{listener.getsockname()[1]} {token.hex()}")
        while len(found) < len(tokens):
            listener.settimeout(max(deadline - time.monotonic(), 0.001))
            try:
                connection, _ = listener.accept()
            except TimeoutError:
                raise EngineError(f"Only {len(found) + 1} of {ranks} ranks came within {MEETING_SECONDS} s.") from None
            if (token := _token_of(connection)) in tokens:
                found[token] = _tuned(connection)
            else:
                connection.close()
    return [found[token] for token in tokens]


def call_leader(rank: int) -> socket.socket:
    port, token = shared_store().get(f"call {rank}").decode().split()
    connection = socket.create_connection((os.environ["MASTER_ADDR"], int(port)))
    connection.sendall(bytes.fromhex(token))
    return _tuned(connection)


def _token_of(connection: socket.socket) -> bytes:
    connection.settimeout(5)
    try:
        return connection.recv(TOKEN_BYTES)
    except OSError:
        return b""


def _tuned(connection: socket.socket) -> socket.socket:
    """Send at once, and notice within seconds if the other machine has gone silent."""
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (("NODELAY", 1), ("KEEPIDLE", 2), ("KEEPINTVL", 1), ("KEEPCNT", 6)):
        connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{option}"), value)
    return connection
