"""Keeps the tasks and the topics in place, and works out the workers' orders from them."""

import logging
import threading
import time
from dataclasses import replace

from ismstream.config.project import Project
from ismstream.config.service import Service
from ismstream.errors import IsmError, Unavailable, WrongCall
from ismstream.kafka.cluster import Cluster, short_hash
from ismstream.kafka.topics import Layout
from ismstream.roles import TICK, Context, Orders, Reporter, keep_trying
from ismstream.state.records import CONFIG, Task
from ismstream.state.store import State

log = logging.getLogger("ismstream")
_TOPIC_SECONDS = 2


class Keeper(threading.Thread):
    """A thread, since Kafka and the state database may take long to answer while a worker needs a restart."""

    def __init__(self, project: Project, cluster: Cluster, *, passing: bool = False) -> None:
        super().__init__(name="keeper", daemon=True)
        self.orders: Orders | None = None
        self.tasks: dict[str, Task] = {}
        self.read_at = 0.0  # when `tasks` was read, by this host's monotonic clock
        self.started = 0.0  # by the state database's clock
        self.services = dict(project.services)
        self.failure: Exception | None = None
        self.stop = threading.Event()
        self._project = project
        self._cluster = cluster
        self._passing = passing
        self._context: Context | None = None
        self._layouts: dict[str, Layout] | None = None
        self._ensured: dict[str, Service] = {}
        self._topics_due = 0.0
        self._said = ""

    def run(self) -> None:
        try:
            while not self.stop.is_set():
                keep_trying(self._keep, self.stop, self._complain)
                self._said = ""
                self.stop.wait(TICK)
        except Exception as error:
            self.failure = None if self.stop.is_set() else error

    def _complain(self, error: IsmError) -> None:
        if str(error) != self._said:
            log.warning("retrying: %s", error)
        self._said = str(error)

    def _begin(self) -> Orders:
        with State(self._project.settings) as state:
            state.database.migrate()
            for name, service in self.services.items():
                state.tasks.start(name, service.sinks)
                task = state.tasks.get(name)
                self.started = task.now
                if task.has_failed(*task.problems):
                    log.info("%s: it had stopped on an error, and is tried again", name)
                    state.control.resume(task)
            revisions = {name: task.revision for name, task in state.tasks.all().items() if name in self.services}
        return Orders(self._project, self._cluster, revisions, {}, None, self._passing)

    def _keep(self) -> None:
        if self._context is None:
            self._first = self._begin()
            self._context = Context(self._first)
        context, asked = self._context, time.monotonic()
        tasks = {name: task for name, task in context.state.tasks.all().items() if name in self.services}
        for name, task in tasks.items():
            try:
                if not task.has_failed(CONFIG):
                    self.services[name] = context.project_for(task).services[name]
            except IsmError as error:
                Reporter(context, task, CONFIG).failed(error)
        self.tasks, self.read_at = tasks, asked
        if time.monotonic() >= self._topics_due:
            self._keep_topics(context)
            self._topics_due = time.monotonic() + _TOPIC_SECONDS

    def _keep_topics(self, context: Context) -> None:
        carried = {name: service for name, service in self.services.items() if not service.is_direct}
        if carried and not self._cluster.address:
            raise WrongCall(f"{min(carried)} now needs Kafka, which was not started", "Start the project again.")
        if self._layouts is None and carried:
            context.topics.brokers()
        layouts = context.topics.layouts(carried) if carried else {}
        usable = {
            name: carried[name] for name, task in self.tasks.items() if name in carried and not task.has_failed(CONFIG)
        }
        due = {
            name: service
            for name, service in usable.items()
            if name not in layouts or self._ensured.get(name) is not service
        }
        if due:
            for name in due.keys() & (self._layouts or {}).keys() - layouts.keys():
                log.warning("%s: a topic has been deleted; making it again", name)
            refused = context.topics.ensure(due)
            for name, error in refused.items():
                Reporter(context, self.tasks[name], CONFIG).failed(error)
            layouts = self._await_topics(context, {name: due[name] for name in due.keys() - refused.keys()})
            self._ensured |= due
        if layouts != self._layouts:
            self._layouts = layouts
            identity = short_hash(sorted(layouts.items())) if self._project.local_parts else None
            partitions = {name: layout.partitions for name, layout in layouts.items()}
            self.orders = replace(self._first, partitions=partitions, identity=identity)

    def _await_topics(self, context: Context, made: dict[str, Service]) -> dict[str, Layout]:
        """Brokers hear of a new topic a moment after the controller has made it."""
        for _ in range(100):
            layouts = context.topics.layouts([name for name, one in self.services.items() if not one.is_direct])
            if all(
                name in layouts and layouts[name].partitions >= service.partitions for name, service in made.items()
            ):
                return layouts
            self.stop.wait(0.05)
        raise Unavailable("Kafka does not show the topics that were just made")
