"""Start the server's processes. The engine's is forked first, so that each imports its own libraries meanwhile."""

import functools
import gc
import multiprocessing
import os
import resource
import signal
import socket
import ssl
import sys
from typing import Any

from fusee.config import Settings
from fusee.errors import EngineError, SettingsError
from fusee.server.children import become_child
from fusee.server.options import ServerOptions
from fusee.waking import wake_gpu


def serve(settings: Settings, options: ServerOptions) -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        from fusee.startup import follow_unless_first

        follow_unless_first(settings)
    tls, listener = _tls(options), _bind(options)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # until there are requests to drain
    gc.disable()
    line, engine_line = socket.socketpair()
    arguments = settings, engine_line, os.getpid(), [listener, line]
    try:
        multiprocessing.get_context("fork").Process(target=_engine, args=arguments).start()
        engine_line.close()
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads would not survive a fork
        from fusee.server.front import run_front

        run_front(settings, options, listener, tls, line, functools.partial(_preparer, settings))
    finally:
        for child in multiprocessing.active_children():
            child.kill()
            child.join()


def _preparer(settings: Settings, origin: Any) -> Any:
    """This imports torch. Only the workers use it, but they are forked from here, and so share the time and memory."""
    import torch

    from fusee.models.preparer import Preparer

    torch.set_num_threads(1)
    return Preparer(origin, settings.mm_processor_kwargs)


def _engine(settings: Settings, line: socket.socket, parent: int, inherited: list[socket.socket]) -> None:
    become_child(parent, inherited)
    wake_gpu(settings.tensor_parallel_size)
    from fusee.server.step_loop import run_engine

    try:
        run_engine(settings, line)
    except EngineError as error:
        print(f"fusee: {error}", file=sys.stderr, flush=True)
    except BaseException as error:  # then exit at once: nothing that holds the device is worth waiting for
        sys.excepthook(type(error), error, error.__traceback__)
    os._exit(1)


def _bind(options: ServerOptions) -> socket.socket:
    """It listens only once the engine is ready, but a port that is taken is reported now."""
    listener = socket.socket(socket.AF_INET6 if ":" in options.host else socket.AF_INET)
    address = options.host.strip("[]"), options.port
    try:
        try:
            listener.bind(address)  # had a free port been bound with SO_REUSEADDR, Linux would let others join it
        except OSError:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # closed connections may linger on it
            listener.bind(address)
    except (OSError, TypeError) as error:
        raise SettingsError(f"Cannot listen on {options.host!r}, port {options.port}: {error}") from error
    # While this is set and nobody listens, a second server could bind too. It is set again just before listening.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    return listener


def _tls(options: ServerOptions) -> ssl.SSLContext | None:
    if not options.ssl_certfile:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile)
    except OSError as error:
        raise SettingsError(f"Cannot load --ssl-certfile and --ssl-keyfile: {error}") from error
    return context
