"""The producer role: takes services by lease, and keeps a worker on each."""

import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from confluent_kafka import KafkaException, Producer

from ismstream.config.project import Project
from ismstream.databases.pool import Databases
from ismstream.model.errors import Unavailable
from ismstream.state.records import SOURCE, Task
from ismstream.state.tasks import LEASE_SECONDS
from ismstream.worker.context import Context
from ismstream.worker.threads import TICK, Worker, run_workers

log = logging.getLogger("ismstream")


class ProducerRole:
    def __init__(self, context: Context, worker: "Callable[[Context, Task, Project, ProducerRole], Worker]") -> None:
        self.owner = f"{socket.gethostname()}:{os.getpid()}:{uuid.uuid4().hex[:6]}"
        self.databases = Databases()
        self._worker = worker
        self._context = context
        self._renewed = 0.0
        self._served: set[str] = set()
        self._done = threading.Event()

    @cached_property
    def producer(self) -> Producer:
        """Direct transfers need none. Workers are made one at a time, and ask for it then."""
        return self._context.cluster.producer()

    def run(self) -> None:
        reports = threading.Thread(target=self._serve_reports, name="delivery reports", daemon=True)
        reports.start()
        try:
            run_workers(self._context, self._wanted_workers, self._make, self._renew)
        finally:
            self._done.set()
            reports.join()
            with suppress(Unavailable):
                self._context.state.tasks.release(self.owner)

    def _serve_reports(self) -> None:
        try:
            while not self._done.is_set():
                self.producer.poll(TICK) if "producer" in vars(self) else self._done.wait(0.05)
        except KafkaException as error:
            log.error("the Kafka producer cannot go on, and is replaced: %s", error.args[0].str())
            self._context.stop.set()

    def _renew(self) -> None:
        context, tasks = self._context, self._context.state.tasks
        ids = {context.tasks[name].id for name in context.services if name in context.tasks}
        if ids != self._served or time.monotonic() > self._renewed + LEASE_SECONDS / 4:
            if context.assignment.is_alone and ids - self._served:  # So the last holder is dead.
                tasks.lease(self.owner, ids - self._served, force=True)
            if self._served - ids:
                tasks.release(self.owner, ids)
            if tasks.lease(self.owner, ids) != {
                task.id for task in context.tasks.values() if task.lease.owner == self.owner
            }:
                context.tasks = context.watch.read(fresh=True)
            self._served, self._renewed = ids, time.monotonic()

    def _wanted_workers(self, task: Task, _: Project) -> list[tuple[str, int]]:
        return [(SOURCE, 0)] if task.lease.owner == self.owner and not task.has_failed(SOURCE) else []

    def _make(self, task: Task, project: Project, _origin: str, _number: int) -> Worker:
        return self._worker(self._context, task, project, self)
