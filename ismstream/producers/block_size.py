"""Sizes blocks where `fetch_count` is not set, by how fast the sinks have committed the last ones."""

import time
from collections import deque
from collections.abc import Callable

WINDOW = 100  # blocks that may be in Kafka ahead of the fastest sink
_SIZED_WINDOW = 5
MOST_ROWS = 100_000
_BLOCK_SECONDS = 2.0  # that a commit should take, which is far below any timeout
_STALLED_SECONDS = 10.0


class BlockSizer:
    """Says how many rows to fetch, and how many blocks may be under way. It belongs to the producer's thread.

    While the sinks work, few blocks are under way. Rows that come faster then gather at the source, and make the
    next block larger. While the sinks stand still, the source is read ahead as far as with a fixed size.
    """

    def __init__(self, rows: int, *, is_fixed: bool, clock: Callable[[], float] = time.monotonic) -> None:
        """`rows` is the first size, and the least."""
        self.rows = self._least = rows
        self._is_fixed = is_fixed
        self._clock = clock
        self._under_way: deque[tuple[int, int, float]] = deque(maxlen=10 * WINDOW)  # number, rows, when it was sent
        self._applied_at = clock()
        self._pace = 0.0  # the seconds that a block has lately taken

    def sent(self, number: int, rows: int) -> None:
        self._under_way.append((number, rows, self._clock()))

    def applied(self, number: int) -> None:
        """Every sink has the blocks up to this one."""
        done = []
        while self._under_way and self._under_way[0][0] <= number:
            done.append(self._under_way.popleft())
        if not done:
            return
        seconds, self._applied_at = self._clock() - max(self._applied_at, done[0][2]), self._clock()
        rows, self._pace = sum(count for _, count, _ in done), seconds / len(done)
        fitting = int(rows / max(seconds, 0.01) * _BLOCK_SECONDS)
        # The time of a few rows is mostly a block's fixed cost, so they can show only that more would fit.
        if not self._is_fixed and (fitting > self.rows or seconds > _BLOCK_SECONDS):
            self.rows = max(self._least, min(MOST_ROWS, fitting))

    @property
    def window(self) -> int:
        """How many blocks may be under way."""
        since = max(self._applied_at, self._under_way[0][2]) if self._under_way else self._applied_at
        return WINDOW if self._is_fixed or self._clock() > since + _STALLED_SECONDS else _SIZED_WINDOW

    @property
    def pause(self) -> float:
        """How long to wait for room in the window before looking again."""
        return min(0.1, max(0.02, self._pace / 2))
