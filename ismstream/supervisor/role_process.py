"""The supervisor's handles on the roles' processes."""

import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from queue import SimpleQueue

import psutil

from ismstream.model.parent_death import die_with, dying_with_parent
from ismstream.supervisor.fork_server import NAME_SIZE, main
from ismstream.worker.context import Assignment

log = logging.getLogger("ismstream")
_FROZEN_SECONDS = 25
_LOADING_SECONDS = 120
_STOP_SECONDS = 5
_HEALTHY_SECONDS = 10  # A process that ends sooner is restarted after a growing pause.


class ForkServer:
    """Starts `fork_server.py`. The roles' processes die with the thread that first calls it."""

    def __init__(self, roles: Collection[str], *, may_fork: bool) -> None:
        """`may_fork`: this process has no thread or connection yet, so the fork server can inherit its imports."""
        self._roles = roles
        self._may_fork = may_fork
        self._running: tuple[psutil.Process, socket.socket] | None = None

    def _start(self, requests: socket.socket) -> psutil.Process:
        # In a session of its own, so that Ctrl-C reaches the supervisor alone and it can drain.
        arguments, parent, may_fork, self._may_fork = (
            [str(requests.fileno()), *self._roles],
            os.getpid(),
            self._may_fork,
            False,
        )
        if not may_fork:
            command = dying_with_parent(sys.executable, "-P", "-m", "ismstream.supervisor.fork_server", *arguments)
            return psutil.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[requests.fileno()], start_new_session=True)
        sys.stdout.flush()
        if child := os.fork():
            return psutil.Process(child)
        try:
            os.setsid()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.closerange(3, requests.fileno())
            os.closerange(requests.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
            if die_with(parent):
                main(*arguments)
        except Exception:
            log.exception("unexpected error")
        finally:
            os._exit(1)

    def fork(self, role: str, pipes: list[int]) -> None:
        if self._running is None or self._running[0].status() == psutil.STATUS_ZOMBIE:
            self.close()
            ours, theirs = socket.socketpair()
            with theirs:
                self._running = (self._start(theirs), ours)
        with suppress(ConnectionError):  # The pipes then close, as those of a process that has ended.
            socket.send_fds(self._running[1], [role.encode().ljust(NAME_SIZE)], pipes)

    def close(self) -> None:
        if self._running is not None:
            self._running[0].kill()
            self._running[0].wait()
            self._running[1].close()
        self._running = None


class RoleProcess:
    """One role's process: it is restarted when it ends or freezes, and is sent each new assignment."""

    def __init__(self, role: str, fork_server: ForkServer, *sockets: socket.socket) -> None:
        self._sockets = sockets
        self.role = role
        self._fork_server = fork_server
        self._process: psutil.Process | None = None  # once it has said who it is
        self._pulse: int | None = None
        self._outbox = SimpleQueue[Assignment | None]()
        self._assignment: Assignment | None = None
        self._started = self._heard = self._not_before = self._pause = 0.0

    def start(self) -> None:
        (self._pulse, beat), (outlet, inlet) = os.pipe(), os.pipe()
        os.set_blocking(self._pulse, False)
        self._fork_server.fork(self.role, [outlet, beat, *(one.fileno() for one in self._sockets)])
        self._outbox = SimpleQueue()
        threading.Thread(target=_send_assignments, args=[inlet, self._outbox], daemon=True).start()
        os.close(beat)
        os.close(outlet)
        self._started = self._heard = time.monotonic()

    def _is_alive(self) -> bool:
        """Its pipe closes when it ends."""
        with suppress(BlockingIOError):
            while self._pulse is not None and (beats := os.read(self._pulse, 4096)):
                self._heard = time.monotonic()
                if b"\n" in beats:
                    with suppress(psutil.NoSuchProcess):
                        self._process = psutil.Process(int(beats.partition(b"\n")[0]))
                        log.info("started the %s (process %d)", self.role, self._process.pid)
            return False
        # Unless a handler has forked, and its child holds the pipe.
        return self._process is None or time.monotonic() < self._heard + 2 or self._process.is_running()

    def keep_alive(self, assignment: Assignment) -> None:
        if (
            self._assignment is not None
            and self._assignment is not assignment
            and self._is_outdated(self._assignment, assignment)
        ):
            self.stop()
        now = time.monotonic()
        if self._pulse is not None and not self._is_alive():
            log.warning("the %s has ended; restarting it", self.role)
            self._not_before = now + (0 if now > self._started + _HEALTHY_SECONDS else self._pause)
            self._pause = 0 if now > self._started + _HEALTHY_SECONDS else min(3.0, self._pause + 0.25)
            self.stop()
        elif self._process and now > self._heard + _FROZEN_SECONDS:
            # It may hold a SQLite file's lock, which no server takes away.
            log.warning("the %s has been frozen for %d s; ending it", self.role, _FROZEN_SECONDS)
            with suppress(psutil.NoSuchProcess):
                self._process.kill()
        elif self._pulse is not None and now > self._heard + _LOADING_SECONDS:
            self._fork_server.close()
        if self._pulse is None and now >= self._not_before:
            self.start()
        # Until the tasks are known, only the console has something to do.
        has_work = bool(assignment.revisions or self._sockets)
        if self.role == "processor" and not all(one.is_direct for one in assignment.project.services.values()):
            has_work = bool(assignment.layouts)
        if self._pulse is not None and self._assignment is not assignment and (has_work or self._assignment):
            self._assignment = assignment
            self._outbox.put(assignment)

    def _is_outdated(self, old: Assignment, new: Assignment) -> bool:
        """Faust is slow to take a new topic, and no client follows one that was made again."""
        if self.role == "processor":
            return old.layouts != new.layouts
        return not self._sockets and any(new.layouts.get(name, one) != one for name, one in old.layouts.items())

    def ask_to_stop(self) -> None:
        with suppress(psutil.NoSuchProcess):
            if self._is_alive() and self._process is not None:
                self._process.terminate()

    def stop(self) -> None:
        """Ending a worker is safe at any moment, so one that lingers is killed."""
        if self._pulse is None:
            return
        self.ask_to_stop()
        deadline = time.monotonic() + _STOP_SECONDS
        while self._process and self._is_alive():
            time.sleep(0.01)
            if time.monotonic() > deadline:
                with suppress(psutil.NoSuchProcess):
                    self._process.kill()
        os.close(self._pulse)  # One that is still to be forked ends at its first beat.
        self._outbox.put(None)
        self._process, self._assignment, self._pulse = None, None, None


def _send_assignments(inlet: int, outbox: "SimpleQueue[Assignment | None]") -> None:
    with suppress(BrokenPipeError), os.fdopen(inlet, "wb") as pipe:
        while (assignment := outbox.get()) is not None:
            pipe.write(pickle.dumps(assignment))
            pipe.flush()
