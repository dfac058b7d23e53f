"""One attempt at a job. It runs in its own thread, which the worker abandons if it hangs."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar, cast

from ismstream.jobs.progress import JobProgress
from ismstream.model.errors import Superseded
from ismstream.state.jobs import Job, are_tasks
from ismstream.worker.threads import Worker

log = logging.getLogger("ismstream")
T = TypeVar("T")


class Attempt:
    """One run of a job, with the steps that earlier attempts have completed.

    The job's thread owns it, and the worker's thread can stop it at any time. After that no block or step of it is
    recorded.
    """

    def __init__(self, worker: Worker, owner: str, job: Job) -> None:
        self.job = job
        self.project = worker.project
        self.state = worker.state
        self.service = worker.project.batch(job.service)
        self.steps = worker.state.jobs.steps(job.number)
        self.progress = JobProgress(job.counts)
        self.reading: tuple[float, str] | None = None  # since when it waits for a block, and of what
        self.task_until = 0.0  # for how long a task that is running is waited for
        self.interrupt: Callable[[], None] = lambda: None
        self._owner = owner
        self._abandoned = threading.Event()
        self._landings, self._landed = 0, threading.Condition()  # A store may end one in a thread of its own.

    def abandon(self) -> None:
        """Returns once nothing more can land."""
        self._abandoned.set()
        threading.Thread(target=self.interrupt, daemon=True).start()
        with self._landed:
            self._landed.wait_for(lambda: not self._landings)

    def pause(self, seconds: float = 0) -> None:
        if self._abandoned.wait(seconds):
            raise Superseded(f"the job {self.job.id} has been stopped")

    @contextmanager
    def landing(self) -> Iterator[None]:
        """For what others can see, and which therefore must not happen after the job has ended."""
        with self._landed:
            self.pause()
            self._landings += 1
        try:
            yield
        finally:
            with self._landed:
                self._landings -= 1
                self._landed.notify_all()

    @contextmanager
    def timed_read(self, what: str) -> Iterator[None]:
        self.pause()
        self.reading = (time.monotonic(), what)
        try:
            yield
        finally:
            self.reading = None

    def note(self, steps: dict[str, Any]) -> None:
        with nullcontext() if are_tasks(steps) else self.landing():  # The same producer may have begun the job again.
            self.state.jobs.note(self.job, self._owner, steps)
        self.steps = {name: value for name, value in (self.steps | steps).items() if value is not None}

    def once(self, step: str, action: Callable[[], T]) -> T:
        """What an earlier attempt has found stands. The result is stored as JSON."""
        if step not in self.steps:
            self.pause()
            try:
                result = action()
                self.note({step: True if result is None else result})
            finally:
                self.task_until = 0.0
        return cast(T, self.steps[step])

    def tell(self, event: str) -> None:
        log.info("%s: job %s: %s", self.job.service, self.job.id, event)
        self.state.jobs.tell(self.job, event)
