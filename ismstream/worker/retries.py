"""Retries what an error's type says may pass, and shows the trouble in the log and in `status`."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar, cast

import tenacity

from ismstream.model.errors import IsmError, Misconfigured, Superseded, Unavailable, WrongTask
from ismstream.state.records import CONFIG, PAUSE, SOURCE, Task
from ismstream.worker.context import Context
from ismstream.worker.metrics import count_error

log = logging.getLogger("ismstream")
T = TypeVar("T")
_REPEAT_SECONDS = 60


def retry_until_stopped(action: Callable[[], T], stop: threading.Event, notify: Callable[[IsmError], None]) -> T:
    """Call `action` until it gets through, with growing pauses. Raises the last error if stopped first."""

    def before_sleep(call: tenacity.RetryCallState) -> None:
        assert call.outcome is not None
        notify(cast(IsmError, call.outcome.exception()))

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type((Unavailable, Superseded)),
        wait=tenacity.wait_exponential(multiplier=0.1, max=5),
        stop=tenacity.stop_when_event_set(stop),
        sleep=tenacity.sleep_using_event(stop),
        before_sleep=before_sleep,
        reraise=True,
    )
    return retrying(action)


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
        if not (self._shown and self._shown[0] == str(error) and time.monotonic() < self._shown[1] + _REPEAT_SECONDS):
            log.warning("%s: retrying: %s", self._task.service, error)
            self._shown = str(error), time.monotonic()
        elif self._is_in_status:  # Else the report has failed, or another worker has cleared it.
            return
        self.has_reported = True
        with suppress(Unavailable):
            self._context.state.tasks.report_problem(self._task, self._origin, error, failed=False)

    @property
    def _is_in_status(self) -> bool:
        return self._origin in self._context.tasks.get(self._task.service, self._task).problems

    def fine(self, *, is_only_worker: bool = True) -> None:
        """An origin's only worker also clears what one on another host has left there."""
        if self.has_reported or (is_only_worker and self._is_in_status):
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
