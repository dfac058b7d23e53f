"""A thread for each service's share of a role, and the loop that starts and ends them."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial

from ismstream.config.project import Project
from ismstream.config.service import Service
from ismstream.model.errors import IsmError, Superseded, Unavailable
from ismstream.state.identity import confirm_identity
from ismstream.state.records import CONFIG, Task
from ismstream.worker.context import Context
from ismstream.worker.metrics import beat
from ismstream.worker.retries import Reporter, retry_until_stopped

log = logging.getLogger("ismstream")
TICK = 0.25
SIGN_OF_LIFE = 3  # seconds after which an idle worker reports again
_STARTS_AT_ONCE = 8  # in one tick. Each opens connections, of which a server has only so many.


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
        self._done_before: set[str] = set()

    @property
    def current(self) -> Task:
        """The task as it was at most a moment ago."""
        return self.context.tasks.get(self.task.service, self.task)

    def first_turn(self, step: str) -> AbstractContextManager[None]:
        """The first time, a step waits in the process's `StartQueue`."""
        is_first = step not in self._done_before
        self._done_before.add(step)
        return self.context.starts.turn() if is_first else nullcontext()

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
    def drop_after_error(self) -> None:
        """Let go of all that an error may have left in doubt. The next step starts from stored facts."""

    def close(self) -> None:
        self.drop_after_error()

    def run(self) -> None:
        try:
            self._work()
        finally:
            self.has_ended = True

    def _work(self) -> None:
        def after_error(error: IsmError) -> None:
            self.drop_after_error()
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
    """Keep every worker running that the tasks call for, until the process is told to stop."""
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
            elif worker.current.has_work:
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
