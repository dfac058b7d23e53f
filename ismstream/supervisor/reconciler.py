"""Creates the tasks and topics that the configuration asks for, and makes the workers' assignment from them."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from ismstream.config.service import Service
from ismstream.kafka.topics import Layout
from ismstream.model.errors import IsmError, Unavailable
from ismstream.state.audit import AuditEvent
from ismstream.state.records import CONFIG, Task
from ismstream.supervisor.reloading import Reloader
from ismstream.worker.context import Assignment, Context
from ismstream.worker.retries import Reporter, retry_until_stopped
from ismstream.worker.threads import TICK

log = logging.getLogger("ismstream")
_TOPIC_SECONDS = 2


class Reconciler:
    """Works in threads, since Kafka and the state database may take long to answer while a worker needs a restart."""

    def __init__(self, first: Assignment) -> None:
        self.assignment = first
        self.tasks: dict[str, Task] = {}
        self.read_at = 0.0  # when `tasks` was read, by this host's monotonic clock
        self.started = 0.0  # by the state database's clock
        self.is_ready = False  # All services have had their tasks and topics.
        self.is_eager = False  # `tasks` is read at every turn, for one who waits for them to settle.
        self.failure: Exception | None = None
        self.stop = threading.Event()
        self._context = Context(first)
        self._reloader = Reloader(first.project, has_kafka=bool(first.cluster.address))
        self._ensured: dict[str, Service] = {}
        self._changed: set[str] = set()  # whose workers have not been told yet
        self._seen: object = None
        self._topics_due = 0.0
        self._kept: Assignment | None = None
        self._has_brokers = False
        self._lock = threading.Lock()

    @property
    def rest(self) -> float:
        """The seconds until many quiet tasks are looked at again."""
        return 0 if self.is_eager else self._context.watch.rest

    def start(self) -> None:
        for keep in (self._keep_tasks, self._keep_topics):
            threading.Thread(target=self._repeat, args=[keep], name="reconciler", daemon=True).start()

    def _repeat(self, keep: Callable[[], None]) -> None:
        said = ""

        def complain(error: IsmError) -> None:
            nonlocal said
            if said != (said := str(error)):
                log.warning("retrying: %s", error)

        try:
            while not self.stop.is_set():
                retry_until_stopped(keep, self.stop, complain)
                said = ""
                self.stop.wait(max(TICK, self.rest) if self.is_ready else 0.05)
        except Exception as error:
            self.failure = None if self.stop.is_set() else error

    def _assign(self, change: Callable[[Assignment], Assignment]) -> None:
        """The assignment stays the same object while nothing changes, which its readers rely on."""
        with self._lock:
            changed, fields = change(self.assignment), vars(self.assignment)
            if any(new is not fields[name] and new != fields[name] for name, new in vars(changed).items()):
                self.assignment = changed

    def _keep_tasks(self) -> None:
        state, asked, known = self._context.state, time.monotonic(), self.assignment.revisions
        if not self.started:
            state.database.migrate()
        self._assign(lambda now: replace(now, is_awaited=self.is_eager))
        # Read before the files, so that a command's revision never goes out with an older configuration.
        tasks, files_changed = (
            self._context.watch.read(fresh=self.is_eager),
            self._reloader.is_due() and not self.assignment.passing,
        )
        if tasks is self._seen and not files_changed:
            return
        raised = [name for name, revision in known.items() if name in tasks and tasks[name].revision > revision]
        if raised or files_changed:
            before = (self.tasks[name] for name in raised if name in self.tasks and tasks[name].mode == "running")
            anyway = any(task.problems or task.mode != "running" for task in before)
            self._changed |= set(self._reloader.reload(anyway=anyway)) - set(raised)
        project = self._reloader.project
        for name in sorted(self._changed & tasks.keys()):
            log.info("%s: its configuration has changed, and now applies", name)
            state.control.resume(tasks[name])
            state.audit.record(AuditEvent("its file", name, "configuration changed"))
            self._changed.discard(name)
        if new := [name for name in project.services if name not in known or name not in tasks]:
            tasks = tasks | self._begin(new)
        self.tasks, self.read_at = {name: tasks[name] for name in project.services}, asked
        self._seen = tasks
        revisions = {name: task.revision for name, task in self.tasks.items()}
        self._assign(lambda now: replace(now, project=project, revisions=revisions))

    def _begin(self, names: list[str]) -> dict[str, Task]:
        state = self._context.state
        for name in names:
            state.tasks.start(name, self._reloader.project.services[name].destinations)
        for name, task in state.tasks.all().items():
            if name in names and task.has_failed(*task.problems):
                log.info("%s: it had stopped on an error, and is tried again", name)
                state.control.resume(task)
        tasks = {name: task for name, task in state.tasks.all().items() if name in names}
        self.started = self.started or max(task.now for task in tasks.values())
        return tasks

    def _keep_topics(self) -> None:
        assignment, tasks = self.assignment, self.tasks
        if assignment is self._kept and time.monotonic() < self._topics_due:
            return
        carried = {
            name: one
            for name, one in assignment.project.services.items()
            if one.enabled and not one.is_direct and name in assignment.revisions
        }
        usable = {name: one for name, one in carried.items() if name in tasks and not tasks[name].has_failed(CONFIG)}
        changed = {name for name, service in usable.items() if self._ensured.get(name) != service}
        if not assignment.revisions:
            return
        layouts: dict[str, Layout] = {}
        if carried:
            topics = self._context.topics
            self._has_brokers = self._has_brokers or bool(topics.brokers())
            layouts = topics.layouts(carried)
            if due := {name: service for name, service in usable.items() if name not in layouts or name in changed}:
                for name in due.keys() & assignment.layouts.keys() - layouts.keys():
                    log.warning("%s: a topic has been deleted; making it again", name)
                refused = topics.ensure(due)
                for name, error in refused.items():
                    Reporter(self._context, tasks[name], CONFIG).failed(error)
                layouts = self._await_topics(carried, {name: due[name] for name in due.keys() - refused.keys()})
                self._ensured = {name: one for name, one in (self._ensured | due).items() if name not in refused}
                self.stop.wait(2 * TICK if refused else 0)  # Until the tasks show the failures.
        self._assign(lambda now: replace(now, layouts=layouts))
        self._kept = assignment
        self.is_ready, self._topics_due = True, time.monotonic() + _TOPIC_SECONDS * max(1, len(carried) / 10)

    def _await_topics(self, carried: dict[str, Service], made: dict[str, Service]) -> dict[str, Layout]:
        """Brokers hear of a new topic a moment after the controller has made it."""
        for _ in range(100):
            layouts = self._context.topics.layouts(carried)
            if all(name in layouts and layouts[name].partitions >= one.partitions for name, one in made.items()):
                return layouts
            self.stop.wait(0.05)
        raise Unavailable("Kafka does not show the topics that were just made")
