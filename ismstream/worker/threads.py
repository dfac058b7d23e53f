"""What the three roles share: their surroundings, and the loop in which an error's type decides."""

import logging
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TypeVar

from ismstream.config.project import Project
from ismstream.config.service import Service
from ismstream.kafka.cluster import Cluster
from ismstream.kafka.topics import Layout, Topics
from ismstream.model.errors import IsmError, Misconfigured, Superseded, Unavailable, WrongTask
from ismstream.model.handlers import forget_handlers
from ismstream.model.hashing import short_hash
from ismstream.state.identity import confirm_identity
from ismstream.state.records import CONFIG, PAUSE, SOURCE, Task
from ismstream.state.store import State
from ismstream.state.task_watch import TaskWatch
from ismstream.worker.metrics import beat, count_error

log = logging.getLogger("ismstream")
T = TypeVar("T")
TICK = 0.25
SIGN_OF_LIFE = 3  # seconds after which an idle worker reports again
_REPEAT_SECONDS = 60
_STARTS_AT_ONCE = 4  # in one tick. Each opens connections, of which a server has only so many.


@dataclass(frozen=True)
class Assignment:
    """What the supervisor hands to the workers, again after each change. No worker reads a half-edited file."""

    project: Project
    cluster: Cluster
    revisions: dict[str, int] = field(default_factory=dict)  # that this configuration is new enough for
    layouts: dict[str, Layout] = field(default_factory=dict)  # of each service whose topics exist
    is_alone: bool = False  # No other `run` can serve the project, so a restarted worker takes over at once.
    passing: bool = False  # The workers are there for one job, and fire no schedule.
    is_awaited: bool = False  # The supervisor ends the run once all sources are drained.
    roles: tuple[str, ...] = ()
    metrics: str = ""  # the folder in which the roles count


class Context:
    """One worker process's view of its project."""

    def __init__(self, assignment: Assignment, listener: socket.socket | None = None) -> None:
        self.cluster = assignment.cluster
        self.passing = assignment.passing
        self.listener = listener
        self.state = State(assignment.project.settings)
        self.stop = threading.Event()
        self.tasks: dict[str, Task] = {}
        self.watch = TaskWatch(self.state.tasks)
        self._projects: dict[str, tuple[int, Project]] = {}
        self.follow(assignment)

    def follow(self, assignment: Assignment) -> None:
        """A service keeps its configuration until its task has a new revision."""
        known = {name: held for name, held in self._projects.items() if name in assignment.revisions}
        newer = {name: at for name, at in assignment.revisions.items() if name not in known or at > known[name][0]}
        if newer and self._projects:
            forget_handlers(assignment.project.folder)
        self._projects = known | {name: (revision, assignment.project) for name, revision in newer.items()}
        self.partitions = {name: layout.partitions for name, layout in assignment.layouts.items()}
        self.services = [
            name
            for name in assignment.revisions
            if (service := assignment.project.services[name]).enabled
            and (name in assignment.layouts or service.is_direct)
        ]

        self.assignment = assignment  # Last, since it tells others that the rest has changed.

    @cached_property
    def topics(self) -> Topics:
        return Topics(self.cluster)

    def identity(self, *services: str) -> str | None:
        """Of a consumer of these services' topics. It changes with them, since they must then be assigned anew."""
        return (
            short_hash([self.assignment.layouts.get(name) for name in services]) if self.assignment.is_alone else None
        )

    def is_batch(self, service: str) -> bool:
        return service in self._projects and self._projects[service][1].services[service].kind == "batch"

    def project_for(self, task: Task) -> Project | None:
        """None until the supervisor has read the configuration again, after an operator's command."""
        revision, project = self._projects.get(task.service, (-1, None))
        return project if revision >= task.revision else None


def retry_until_stopped(action: Callable[[], T], stop: threading.Event, notify: Callable[[IsmError], None]) -> T:
    """Call `action` until it gets through, with growing pauses. Raises the last error if stopped first."""
    pause = 0.1
    while True:
        try:
            return action()
        except (Unavailable, Superseded) as error:
            if stop.is_set():
                raise
            notify(error)
        stop.wait(pause)
        pause = min(5, 2 * pause)


class Reporter:
    """Shows one origin's trouble in the log and in `status`, without repeating itself."""

    def __init__(self, context: Context, task: Task, origin: str) -> None:
        self._context = context
        self._task = task
        self._origin = origin
        self._shown: tuple[str, float] | None = None
        self.has_reported = origin in task.problems

    def retrying(self, error: IsmError) -> None:
        if isinstance(error, Superseded):
            log.info("%s: %s", self._task.service, error)
            return
        count_error(self._task.service, error)
        if self._shown and self._shown[0] == str(error) and time.monotonic() < self._shown[1] + _REPEAT_SECONDS:
            return
        log.warning("%s: retrying: %s", self._task.service, error)
        self._shown, self.has_reported = (str(error), time.monotonic()), True
        with suppress(Unavailable):
            self._context.state.tasks.report_problem(self._task, self._origin, error, failed=False)

    def fine(self) -> None:
        if self.has_reported:
            self._context.state.tasks.clear_problem(self._task.id, self._origin)
        if self._shown:
            log.info("%s: %s is working again", self._task.service, self._origin)
        self._shown, self.has_reported = None, False

    def failed(self, error: Exception, block: int | None = None) -> None:
        count_error(self._task.service, error)
        if not isinstance(error, IsmError):
            log.error("%s: unexpected error", self._task.service, exc_info=error)
            error = Misconfigured(f"unexpected {type(error).__name__}: {error}", "The log has the traceback.")
        service, known, error.block = self._task.service, error, error.block or block
        is_whole = isinstance(error, WrongTask) and not self._context.is_batch(service) and self._origin != PAUSE
        origin = CONFIG if is_whole else self._origin
        if self._context.is_batch(service) and self._origin not in (CONFIG, SOURCE):
            log.debug("%s: stopped: %s", service, error)  # Its job fails, and says so.
        else:
            command = "pause" if self._origin == PAUSE else "resume"
            log.error("%s: stopped: %s [to go on: ismstream task %s %s]", service, error, command, service)
        with suppress(IsmError):
            retry_until_stopped(
                lambda: self._context.state.tasks.report_problem(self._task, origin, known, failed=True),
                self._context.stop,
                lambda cause: log.warning("%s: %s", service, cause),
            )


class Worker(threading.Thread, ABC):
    """One service's share of a role, in a thread of its own so that it can hold up no other service."""

    def __init__(self, context: Context, task: Task, project: Project, origin: str) -> None:
        super().__init__(name=f"{task.service} {origin}", daemon=True)
        self.context = context
        self.state = context.state
        self.task = task  # as it was at the start; `current` is newer
        self.project = project
        self.service: Service = project.services[task.service]
        self.origin = origin
        self.stop = threading.Event()
        self.reporter = Reporter(context, task, origin)
        self.has_ended = False
        self._woken = threading.Event()

    @property
    def current(self) -> Task:
        """The task as it was at most a moment ago."""
        return self.context.tasks.get(self.task.service, self.task)

    def sleep(self, seconds: float) -> None:
        """Ends early when the worker is to stop, or its task has something for it."""
        self._woken.wait(seconds)
        self._woken.clear()

    def wake(self) -> None:
        self._woken.set()

    def end(self) -> None:
        self.stop.set()
        self.wake()

    @abstractmethod
    def step(self) -> None:
        """Do one piece of work, or wait briefly for some."""

    @abstractmethod
    def forget(self) -> None:
        """Let go of all that an error may have left in doubt. The next step starts from stored facts."""

    def close(self) -> None:
        self.forget()

    def run(self) -> None:
        try:
            self._work()
        finally:
            self.has_ended = True

    def _work(self) -> None:
        def after_error(error: IsmError) -> None:
            self.forget()
            self.reporter.retrying(error)

        failure = None
        try:
            confirm = partial(confirm_identity, self.project, self.state, self.task.service)
            retry_until_stopped(confirm, self.stop, self.reporter.retrying)
            while not self.stop.is_set():
                retry_until_stopped(self.step, self.stop, after_error)
        except (Unavailable, Superseded):
            pass
        except Exception as error:
            failure = error
        with suppress(IsmError):
            self.close()
        if failure is not None:
            self.reporter.failed(failure)


WorkerKey = tuple[str, str, int]  # service, origin, and the worker's number among that origin's


def run_workers(
    context: Context,
    wanted_workers: Callable[[Task, Project], Iterable[tuple[str, int]]],
    make: Callable[[Task, Project, str, int], Worker],
    tick: Callable[[], None] = lambda: None,
) -> None:
    """Keep a worker on every shift that the tasks call for, until the process is told to stop."""
    workers: dict[WorkerKey, Worker] = {}

    seen: tuple[object, object] = (None, None)

    def arrange() -> None:
        nonlocal seen
        # A worker stores its failure before it ends, so the tasks read next show it.
        ended = [key for key, worker in workers.items() if worker.has_ended]
        for key in ended:
            del workers[key]
        context.tasks = context.watch.read(fresh=bool(ended))
        tick()
        beat()
        if seen[0] is context.tasks and seen[1] is context.assignment:
            return
        seen = (context.tasks, context.assignment)
        wanted: dict[WorkerKey, tuple[Task, Project]] = {}
        for task in (context.tasks[name] for name in context.services if name in context.tasks):
            if not task.has_failed(CONFIG) and (project := context.project_for(task)):
                wanted |= {(task.service, *key): (task, project) for key in wanted_workers(task, project)}
        for key, worker in workers.items():
            if key not in wanted or wanted[key][0].revision != worker.task.revision:
                worker.end()
            elif worker.current.has_jobs or worker.current.replay_wanted or worker.current.resend_next is not None:
                worker.wake()
        leaving = {key[0] for key, worker in workers.items() if worker.task.revision != worker.current.revision}
        waiting = [key for key in wanted if key not in workers and key[0] not in leaving]
        for key in waiting[:_STARTS_AT_ONCE]:
            workers[key] = make(*wanted[key], *key[1:])
            workers[key].start()
        seen = (None, None) if waiting[_STARTS_AT_ONCE:] else seen

    with suppress(Unavailable):
        while not context.stop.is_set():
            retry_until_stopped(arrange, context.stop, lambda error: log.warning("retrying: %s", error))
            has_more_to_start = seen[0] is None
            context.stop.wait(TICK if has_more_to_start else max(TICK, context.watch.rest))
    for worker in workers.values():
        worker.end()
    for worker in workers.values():
        worker.join()
