"""A process that loads the roles' libraries once, and forks a role's process on request.

So a start costs one import and not three, and a restart costs none. A request is a role's name with two pipes: one
brings the assignments, and on the other the new process sends its id and then a heartbeat. The console also gets
its listening socket. `multiprocessing`'s fork server would import everything a second time, re-run the main module
of a program that embeds ismstream, and leave its children alive when the supervisor is killed.
"""

import ctypes
import gc
import logging
import os
import pickle
import pkgutil
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from setproctitle import setproctitle

from ismstream.config.kinds import SOURCES, TARGETS
from ismstream.model.dialects import DIALECTS
from ismstream.model.errors import IsmError
from ismstream.model.parent_death import die_with
from ismstream.worker.logs import set_up_logging

log = logging.getLogger("ismstream")
NAME_SIZE = 16
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_ROLES = {
    "producer": "ismstream.supervisor.producer_role:run_producer",
    "processor": "ismstream.processors.role:run_processor",
    "sink": "ismstream.sinks.role:run_sinks",
    "console": "ismstream.console.server:run_console",
    "monitor": "ismstream.console.server:run_monitor",
}


def _beat(pipe: int) -> None:
    try:
        os.write(pipe, b"%d\n" % os.getpid())
        while True:
            time.sleep(1)
            os.write(pipe, b".")
    finally:
        os._exit(1)  # The supervisor is gone.


def _work(role: str, run: Callable[..., None], assignment: int, pulse: int, listener: int | None = None) -> NoReturn:
    from ismstream.worker.context import Context
    from ismstream.worker.metrics import start_counting

    status = 1
    try:
        setproctitle(f"ismstream {role}")
        set_up_logging(role)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        threading.Thread(target=_beat, args=[pulse], daemon=True).start()
        gc.enable()
        pipe = os.fdopen(assignment, "rb")
        context = Context(pickle.load(pipe), None if listener is None else socket.socket(fileno=listener))
        if context.assignment.metrics:
            start_counting(role, context.assignment.metrics)

        def follow() -> None:
            with suppress(EOFError, pickle.UnpicklingError):
                while True:
                    context.follow(pickle.load(pipe))

        threading.Thread(target=follow, daemon=True).start()
        signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=context.stop.set).start())
        run(context)
        status = 0
    except IsmError as error:
        log.error("%s", error)
    except EOFError:
        pass
    except Exception:
        log.exception("unexpected error")
    finally:
        os._exit(status)  # Faust's threads would keep the process alive.


def _keep_freed_memory() -> None:
    """glibc would hand each block's buffers back to the kernel, and have every page of the next one faulted in."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 16 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 32 * 2**20)
        mallopt(_M_ARENA_MAX, 4)  # Each keeps that much.


def main(descriptor: str, *roles: str) -> None:
    _keep_freed_memory()
    gc.disable()  # Importing makes many objects and no garbage.
    runs = {role: pkgutil.resolve_name(_ROLES[role]) for role in roles}
    writers = [f"ismstream.databases.{dialect.writer}" for dialect in DIALECTS.values()]
    for path in (*writers, *SOURCES.built_in.values(), *TARGETS.built_in.values()):  # The roles share their memory.
        pkgutil.resolve_name(path)
    gc.freeze()  # Else every full collection walks the libraries' objects again.
    setproctitle("ismstream fork server")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests, own = socket.socket(fileno=int(descriptor)), os.getpid()
    while True:
        name, pipes, *_ = socket.recv_fds(requests, NAME_SIZE, 3)
        if not name:
            os._exit(0)
        if os.fork() == 0:
            requests.close()
            for pipe in pipes:
                os.set_inheritable(pipe, False)
            role = name.decode().strip()
            _work(role, runs[role], *pipes) if die_with(own) else os._exit(1)
        for pipe in pipes:
            os.close(pipe)


if __name__ == "__main__":
    main(*sys.argv[1:])
