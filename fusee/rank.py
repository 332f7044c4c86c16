"""The program of a rank that fusee starts: `python -m fusee.rank SOCKET`."""

import gc
import os
import socket
import sys

from fusee.framing import exit_when_closed

if __name__ == "__main__":
    exit_when_closed(connection := socket.socket(fileno=int(sys.argv[1])))
    gc.disable()
    from fusee.models.encoder import FamilyEncoder
    from fusee.runtime.rank_worker import work

    os._exit(work(connection, None, FamilyEncoder))
