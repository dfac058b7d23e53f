"""A command, on this host or over SSH. Each parameter stays inside its argument."""

import os
import selectors
import shlex
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from shutil import which

from ismstream.files.stores.store import Store
from ismstream.model.errors import Misconfigured
from ismstream.model.parent_death import dying_with_parent

_SHOWN = 400  # of the last bytes that a failed command printed
_LOOK_SECONDS = 0.02


def find_program(name: str, folder: Path) -> str:
    if found := which(str(folder / name) if "/" in name else name):
        return found
    raise Misconfigured(
        f"there is no program {name}",
        "Put it on the PATH, or make it executable and write its path, such as ./load.sh.",
    )


def _watch(program: str, seconds: float, read: Callable[[], bytes], status: Callable[[], int | None]) -> None:
    """`read` waits briefly for output. It is never read to its end, which a child of the command may hold open."""
    deadline, tail = time.monotonic() + seconds, b""
    while True:
        ended, output = status(), read()
        tail = (tail + output)[-_SHOWN:]
        late = time.monotonic() > deadline
        if ended == 0:
            return
        if late or (ended is not None and not output):
            break
    said = " ".join(tail.decode(errors="replace").split())
    outcome = f"did not end within {seconds:g} s (timeout)" if ended is None else f"ended with status {ended}"
    raise Misconfigured(f"{program} {outcome}{f': {said}' if said else ''}", "Correct the cause; it is then run again.")


def run_here(arguments: list[str], seconds: float, folder: Path) -> None:
    command = dying_with_parent(find_program(arguments[0], folder), *arguments[1:])
    with (
        subprocess.Popen(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as process,
        selectors.DefaultSelector() as selector,
    ):
        assert process.stdout is not None
        pipe = selector.register(process.stdout, selectors.EVENT_READ).fd

        def read() -> bytes:
            ready = selector.select(_LOOK_SECONDS)
            if ready and not (output := os.read(pipe, 2**16)):
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_LOOK_SECONDS)
            return output if ready else b""

        try:
            _watch(arguments[0], seconds, read, process.poll)
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)


def run_there(arguments: list[str], seconds: float, system: str, store: Store) -> None:
    from ismstream.files.stores.sftp import SftpStore, ssh_errors

    with ssh_errors():
        transport = store.ssh.get_transport() if isinstance(store, SftpStore) else None
        if transport is None:
            raise ConnectionError("there is no SSH connection")
        with transport.open_session() as channel:
            channel.set_combine_stderr(True)
            # SSH hands the server's shell one line, so every argument is quoted for it.
            place = f"cd {shlex.quote(store.address.directory)} && " if store.address.directory else ""
            channel.exec_command(f"{place}exec {shlex.join(arguments)}")
            channel.shutdown_write()

            def read() -> bytes:
                if not channel.recv_ready():
                    channel.status_event.wait(_LOOK_SECONDS)
                return channel.recv(2**16) if channel.recv_ready() else b""

            def status() -> int | None:
                if not channel.exit_status_ready():
                    return None
                if channel.recv_exit_status() == -1 and not transport.is_active():
                    raise ConnectionError("the connection was lost while the command ran")
                return channel.recv_exit_status()

            _watch(f"{arguments[0]} on {system}", seconds, read, status)
