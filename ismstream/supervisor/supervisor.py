"""`ismstream run`: keeps the broker and the roles' processes alive, and drains them at the end."""

import logging
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from filelock import FileLock, Timeout

from ismstream.config.loader import unread_files
from ismstream.config.project import Project
from ismstream.model.errors import WrongCall
from ismstream.supervisor.broker import Broker
from ismstream.supervisor.clusters import configured_cluster
from ismstream.supervisor.http_endpoint import open_endpoint
from ismstream.supervisor.idle import is_delivered, is_settled
from ismstream.supervisor.reconciler import Reconciler
from ismstream.supervisor.role_process import ForkServer, RoleProcess
from ismstream.supervisor.scheduled_verify import ScheduledVerify
from ismstream.worker.context import Assignment

log = logging.getLogger("ismstream")
ROLES = ("producer", "processor", "sink")
_TICK = 0.1
_DRAIN_SECONDS = 20
_DRAIN_PATIENCE = 5  # without any sink moving


@contextmanager
def stop_signals() -> Iterator[list[int]]:
    """Collects the signals that ask for an end. Only the main thread gets any."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


class AlreadyRunning(WrongCall):
    """Another process has the project's own Kafka or state database."""

    def __init__(self, holder: str) -> None:
        process, _, note = holder.partition(" ")
        super().__init__(
            f"this project is already running (process {process}{', for a batch job or a backfill' * bool(note)})",
            "Stop that one first. Several runs need a Kafka cluster and a state database that they share.",
        )
        self.is_passing = bool(note)


class Supervisor:
    """Owns the local broker and a process for each role, and restarts any that ends. One thread calls it."""

    def __init__(
        self,
        project: Project,
        roles: Sequence[str] = ROLES,
        *,
        passing: bool = False,
        listen: str | None = "",
        is_embedded: bool = False,
    ) -> None:
        """`passing` workers are there for one job. It answers over HTTP at `listen`; None is the configured one.

        `is_embedded`: this process is another program's, which must not be forked.
        """
        self.has_delivered = False
        self._may_fork = sys.platform == "linux" and not (passing or is_embedded)
        self._project = project
        self._roles = roles
        self._passing = passing
        self._listen = listen
        self._children: dict[str, RoleProcess] = {}
        self._broker: Broker | None = None
        self._since: float | None = None

    @contextmanager
    def _running(self) -> Iterator[None]:
        with ExitStack() as stack:
            self._lock(stack)
            project, working, metrics = self._project, tuple(role for role in self._roles if role in ROLES), ""
            sockets: dict[str, list[socket.socket]] = {role: [] for role in working}
            if self._listen != "":
                project, listener = open_endpoint(project, self._roles, self._listen)
                sockets["console" if "console" in self._roles else "monitor"] = [stack.enter_context(listener)]
                metrics = stack.enter_context(tempfile.TemporaryDirectory(prefix="ismstream-metrics-"))
            fork_server = ForkServer(list(sockets), may_fork=self._may_fork and threading.active_count() == 1)
            self._children = {role: RoleProcess(role, fork_server, *own) for role, own in sockets.items()}
            stack.callback(fork_server.close)
            for child in self._children.values():
                child.start()
            cluster = configured_cluster(project, self._start_broker(stack))
            stack.callback(self._stop_children)
            if self._broker is not None:
                self._broker.wait()
            alone = bool(project.local_parts)
            self._reconciler = Reconciler(
                Assignment(project, cluster, is_alone=alone, passing=self._passing, roles=working, metrics=metrics)
            )
            self._reconciler.start()
            stack.callback(self._reconciler.stop.set)
            yield

    def run(self, finish: Callable[[], bool] = lambda: False, stop: threading.Event | None = None) -> bool:
        """Run until a signal or `stop`, or until `finish` holds and all is delivered. Returns whether all went well."""
        for warning in unread_files(self._project.folder):
            log.warning("%s", warning)
        for name in (name for name, service in self._project.services.items() if not service.enabled):
            log.warning("%s: it has enabled: false, so it does not run", name)
        with self._running(), stop_signals() as signals, closing(ScheduledVerify()) as verifies:
            while not (signals or (stop and stop.is_set())):
                self._tend()
                if "producer" in self._roles and self._reconciler.is_ready and not finish():
                    verifies.tend(self._reconciler.assignment.project, self._reconciler.tasks)
                self._reconciler.is_eager = self._reconciler.is_ready and finish()
                if self._reconciler.is_eager and self._is_idle():
                    self.has_delivered = not self._report_failures()
                    return self.has_delivered
            self._drain(signals)
        log.info("stopped")
        return self._since is None

    def run_until(self, is_over: Callable[[], bool]) -> None:
        with self._running():
            while not is_over():
                self._tend()

    def _lock(self, stack: ExitStack) -> None:
        if not self._project.local_parts:
            return
        home = self._project.home
        home.mkdir(exist_ok=True)
        (home / "run.pid").touch()
        try:
            # A run that was just killed needs a moment to let go.
            stack.enter_context(FileLock(home / "run.lock", timeout=1))
        except Timeout:
            raise AlreadyRunning((home / "run.pid").read_text()) from None
        (home / "run.pid").write_text(f"{os.getpid()}{' passing' * self._passing}")

    def _start_broker(self, stack: ExitStack) -> str:
        if self._project.settings.kafka is not None or not self._project.needs_kafka:
            return ""
        broker = Broker(self._project.home / "kafka")
        if running := broker.claim():
            log.info("using the project's broker on %s", running)
            return running
        stack.callback(broker.stop)
        broker.start()
        self._broker = broker
        return broker.address

    def _tend(self) -> None:
        time.sleep(max(_TICK, self._reconciler.rest))
        if self._reconciler.failure is not None:
            raise self._reconciler.failure
        if self._broker is not None:
            self._broker.keep_alive()
        for child in self._children.values():
            child.keep_alive(self._reconciler.assignment)

    def _is_idle(self) -> bool:
        reconciler = self._reconciler
        if self._since is None:
            # By the state database's clock, from tasks that were read a moment ago.
            self._since = max(task.now for task in reconciler.tasks.values()) + time.monotonic() - reconciler.read_at
        started = reconciler.started if "sink" in self._roles else 1  # Another host's sink may be resting.
        services, tasks = reconciler.assignment.project.services, reconciler.tasks
        return all(
            name in tasks and is_settled(tasks[name], one, started, self._since) for name, one in services.items()
        )

    def _report_failures(self) -> bool:
        failed = [name for name, task in self._reconciler.tasks.items() if task.has_failed(*task.problems)]
        if failed:
            log.error("stopped on an error: %s. `ismstream status` has the cause", ", ".join(failed))
        else:
            log.info("all is delivered")
        return bool(failed)

    def _drain(self, signals: list[int]) -> None:
        """Stop reading, and let the blocks that are under way arrive."""
        if not self._children.keys() >= set(ROLES) or not self._reconciler.is_ready:
            return
        log.info("stopping once the blocks under way have arrived; a second signal stops at once")
        self._reconciler.is_eager = True
        self._children.pop("producer").stop()
        started = moved = time.monotonic()
        progress = None
        while len(signals) < 2 and time.monotonic() < min(started + _DRAIN_SECONDS, moved + _DRAIN_PATIENCE):
            self._tend()
            tasks, services = self._reconciler.tasks, self._reconciler.assignment.project.services
            # A task that has an owner still is in another run's hands.
            ours = [
                task
                for task in tasks.values()
                if task.service in services and (task.lease.owner is None or self._project.local_parts)
            ]
            if self._reconciler.read_at > started and all(is_delivered(task, services[task.service]) for task in ours):
                return
            if progress != (progress := [task.applied(task.sinks) for task in tasks.values()]):
                moved = time.monotonic()
        log.info("some blocks are still under way, and will arrive after the next start")

    def _stop_children(self) -> None:
        for child in self._children.values():
            child.ask_to_stop()
        for child in self._children.values():
            child.stop()
