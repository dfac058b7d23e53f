"""The late-commit guard: decides when a gap in the serials will stay a gap.

A transaction can draw serial 100 and commit after 101 was read. Rows that follow the last serial
without a gap need no guard. At a gap, the poller waits until the guard's horizon has passed it.
"""

import math
from collections import deque
from collections.abc import Iterable

from ismstream.model.clock import Clock
from ismstream.producers.sources.serial.reader import PeriodView, SerialReader


class Guard:
    """Holds nothing back."""

    def __init__(self, source: SerialReader, view: PeriodView, guarantee: str) -> None:
        self.source = source
        self.view = view
        self.guarantee = guarantee  # for `check`
        self.horizon: float = math.inf  # A fetch that starts now sees every row up to here.
        self.waiting = ""

    def advance(self, after: int) -> None:
        """Try to raise the horizon above the gap that follows `after`."""

    def writers(self, after: int) -> set[str]:
        """Names for the open transactions that may yet commit a row above `after`, as far as they can be seen."""
        return set()


# A prepared transaction loses its name when PostgreSQL restarts, so it may be any earlier writer.
NAMELESS = "a prepared transaction from before the server's restart"


def still_open(earlier: set[str], now: set[str]) -> set[str]:
    return (earlier | {NAMELESS}) & now if earlier else set()


class Pending:
    """Serials that become final once the writers that were open when they were seen have ended.

    Every sighting waits for its own writers only, so steady traffic cannot starve it.
    """

    def __init__(self) -> None:
        self._queue: deque[tuple[int, set[str]]] = deque()

    def settle(self, highest: int, writers: set[str]) -> int | None:
        """`writers` must have been read after `highest`. Returns the highest serial that is now final."""
        if not self._queue or highest > self._queue[-1][0]:
            self._queue.append((highest, set(writers)))
        final = None
        while self._queue:
            serial, earlier = self._queue.popleft()
            if left := still_open(earlier, writers):
                self._queue.appendleft((serial, left))
                break
            final = serial
        return final

    @property
    def blockers(self) -> set[str]:
        return self._queue[0][1] if self._queue else set()


def listed(writers: Iterable[str]) -> str:
    names = sorted(writers)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


class TimedGuard(Guard):
    """Holds a gap for a fixed time. `observer` shows the writers, for the end of a period."""

    def __init__(self, observer: Guard, reason: str, clock: Clock) -> None:
        settings = observer.source.config.guard
        super().__init__(
            observer.source,
            observer.view,
            f"timed, because {reason}. A gap is held for {settings.hold:g} s; a row that turns up within "
            f"{settings.recheck:g} s after that is delivered out of order, and a later one is lost",
        )
        self.horizon = -math.inf
        self.waiting = f"the end of its hold of {settings.hold:g} s"
        self._observer = observer
        self._hold = settings.hold
        self._clock = clock
        self._seen: deque[tuple[float, int]] = deque()

    def advance(self, after: int) -> None:
        # One sighting covers the whole backlog, which is then read without further waits.
        if not self._seen or self._clock() >= self._seen[-1][0] + self._hold / 5:
            highest = self.source.highest(self.view, after)
            if highest is not None:
                self._seen.append((self._clock(), highest))
        while self._seen and self._clock() >= self._seen[0][0] + self._hold:
            self.horizon = max(self.horizon, self._seen.popleft()[1])

    def writers(self, after: int) -> set[str]:
        return self._observer.writers(after)
