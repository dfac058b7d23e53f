"""A role's process. It reads its orders from standard input, and beats on the pipe named in its arguments."""

import gc
import logging
import os
import pickle
import signal
import sys
import threading
import time

from ismstream.errors import IsmError
from ismstream.roles import Context
from ismstream.runtime.logs import set_up_logging

log = logging.getLogger("ismstream")


def _beat(pipe: int) -> None:
    try:
        while True:
            os.write(pipe, b".")
            time.sleep(1)
    finally:
        os._exit(1)  # The supervisor is gone.


def _work(role: str) -> None:
    gc.disable()  # Importing makes many objects and no garbage.
    # Each role imports only its own libraries, and does so while the broker is still starting.
    if role == "producer":
        from ismstream.producers.role import run_producer as run
    elif role == "processor":
        from ismstream.processors.role import run_processor as run
    else:
        from ismstream.sinks.role import run_sinks as run
    context = Context(pickle.load(sys.stdin.buffer))
    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=context.stop.set).start())
    gc.freeze()  # Else every full collection walks the libraries' objects again.
    gc.enable()
    run(context)


def main(role: str, pipe: str) -> None:
    set_up_logging(role)
    threading.Thread(target=_beat, args=[int(pipe)], daemon=True).start()
    status = 1
    try:
        _work(role)
        status = 0
    except IsmError as error:
        log.error("%s", error)
    except EOFError:
        pass
    except Exception:
        log.exception("unexpected error")
    os._exit(status)  # Faust's threads would keep the process alive.


if __name__ == "__main__":
    main(*sys.argv[1:])
