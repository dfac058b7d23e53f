"""Samples the services and Kafka every few seconds, for the console's trends and the health checks."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

from ismstream.model.errors import IsmError
from ismstream.operations.status import ServiceStatus, project_status
from ismstream.worker.context import Context

_SECONDS = 5
_SAMPLES = 120


@dataclass(frozen=True)
class Sample:
    at: int  # seconds since 1970
    lag_rows: int | None
    rows_per_second: int | None


class Watch:
    def __init__(self, context: Context, stuck_after: float) -> None:
        self._context = context
        self._stuck_after = stuck_after
        self.trends: dict[str, deque[Sample]] = defaultdict(lambda: deque(maxlen=_SAMPLES))
        self.statuses: list[ServiceStatus] = []
        self.down: dict[str, str] = {}  # why each of `kafka` and `state` does not answer
        self.has_looked: set[str] = set()
        self._moved: dict[str, tuple[object, float]] = {}  # where a service stood, and since when

    def start(self) -> None:
        for part, look in (("state", self._look_at_services), ("kafka", self._look_at_kafka)):
            threading.Thread(target=self._repeat, args=[part, look], daemon=True).start()

    def _repeat(self, part: str, look: Callable[[], None]) -> None:
        while not self._context.stop.is_set():
            try:
                look()
                self.down.pop(part, None)
            except IsmError as error:
                self.down[part] = str(error)
            self.has_looked.add(part)
            self._context.stop.wait(1 if part in self.down else _SECONDS * max(1, len(self.statuses) / 50))

    def _look_at_kafka(self) -> None:
        if self._context.cluster.address:
            self._context.topics.ping()

    def _look_at_services(self) -> None:
        self.statuses = statuses = project_status(self._context.assignment.project, self._context.state)
        for status in statuses:
            self.trends[status.name].append(Sample(int(time.time()), status.lag_rows, status.rows_per_second))
            has_work = status.blocks_under_way or (status.lag_rows and status.waiting)
            is_due = has_work and status.state in ("running", "retrying", "offline")
            place = min((sink.block for sink in status.sinks), default=0) if is_due else None
            if place is None or self._moved.get(status.name, (None,))[0] != place:
                self._moved[status.name] = (place, time.monotonic())

    def stuck(self, status: ServiceStatus) -> bool:
        """It has failed, or has had trouble or work for too long without getting on."""
        (place, since), limit = self._moved.get(status.name, (None, 0)), self._stuck_after
        is_retrying = status.state == "retrying" and (status.error_seconds or 0) > limit
        return status.state == "failed" or is_retrying or (place is not None and time.monotonic() > since + limit)
