"""The program of a rank that fusee starts: `python -m fusee.rank SOCKET FOLDER`."""

import gc
import os
import shutil
import socket
import sys

from fusee.framing import exit_when_closed


def leave(status: int) -> None:
    if not status:  # the caller has gone, and one that was killed could not remove the folder where the ranks met
        shutil.rmtree(sys.argv[2], ignore_errors=True)
    os._exit(status)


if __name__ == "__main__":
    exit_when_closed(connection := socket.socket(fileno=int(sys.argv[1])), leave)
    gc.disable()
    from fusee.models.encoder import FamilyEncoder
    from fusee.runtime.rank_worker import work

    leave(work(connection, None, FamilyEncoder))
