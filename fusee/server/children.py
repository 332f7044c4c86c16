"""What every process that the server forks does first."""

import ctypes
import os
import signal
import socket
from collections.abc import Iterable

PR_SET_PDEATHSIG = 1
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


def become_child(parent: int, inherited: Iterable[socket.socket]) -> None:
    """End with the parent, however it ends, and not before: a signal to the whole group must let requests drain."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    for each in inherited:
        each.close()
