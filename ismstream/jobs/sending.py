"""Sends a job's rows as blocks, and goes on after the last one that an earlier attempt has committed."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Generator
from contextlib import closing
from datetime import date

import pyarrow as pa

from ismstream.jobs.attempt import Attempt
from ismstream.jobs.block_splitter import BlockSplitter
from ismstream.jobs.conveyor import Conveyor
from ismstream.jobs.repeats import Repeats
from ismstream.model.block import ENVELOPE_SIZE, digest
from ismstream.model.columns import RECORD, row_label, tighten
from ismstream.model.errors import BadRow, Diverged
from ismstream.producers.publisher import WINDOW
from ismstream.producers.row_set import RowSet

_LOOK_SECONDS = 0.03


class Feed:
    def __init__(self, attempt: Attempt, conveyor: Conveyor, repeats: Repeats) -> None:
        """Returns once no block of an earlier attempt is in doubt."""
        self._attempt = attempt
        self._conveyor = conveyor
        self._repeats = repeats
        self._flying: deque[tuple[int, int, int]] = deque()  # block, rows, and bytes of the sources read so far
        self._earlier: dict[str | None, list[tuple[int, str]]] = defaultdict(list)
        blocks, job = attempt.state.job_blocks, attempt.job
        attempt.progress.doing = "waiting for the sinks"
        while self._rewind() > conveyor.applied(fresh=True):
            attempt.pause(0.1)
        for source, count, hashed, _ in blocks.committed(job.task, job.number):
            self._earlier[source].append((count, hashed))
        attempt.progress.rows = sum(count for earlier in self._earlier.values() for count, _ in earlier)

    def _rewind(self) -> int:
        with self._attempt.landing():
            return self._attempt.state.job_blocks.rewind(self._attempt.job.task, self._attempt.job.number)

    @property
    def has_begun(self) -> bool:
        return bool(self._earlier)

    def expect(self, sources: Collection[str | None]) -> None:
        if not self._earlier.keys() <= set(sources):
            raise Diverged("the service has another source than when the job began", "Put it back, or run a new job.")

    def send(
        self, day: date, source: str | None, tables: Generator[pa.Table], position: Callable[[], int] = int
    ) -> None:
        attempt, what = self._attempt, source or "the query"

        def next_table() -> pa.Table | None:
            attempt.pause()
            return next(tables, None)

        def take(count: int, budget: float) -> pa.Table | None:
            with attempt.timed_read(what):
                return splitter.take(count, budget)

        splitter, earlier, sent = BlockSplitter(next_table), self._earlier.get(source, []), 0
        with closing(tables):
            attempt.progress.doing = f"comparing {what} with what was delivered"
            for count, hashed in earlier:
                if count and ((rows := take(count, float("inf"))) is None or digest(tighten(rows)) != hashed):
                    raise Diverged(
                        f"{what} has changed: records {sent + 1} to {sent + count} are not those that were delivered",
                        "Put them back in their order (a query needs ORDER BY), or clear the targets for a new job.",
                    )
                sent += count
            if earlier:
                attempt.progress.bytes = position()
                attempt.progress.restart()
            attempt.progress.doing = f"reading {what}"
            while (rows := take(attempt.service.source.fetch_count, self._conveyor.budget)) is not None:
                self._send(day, source, RowSet(rows, RECORD, range(sent + 1, sent + 1 + rows.num_rows)), position())
                sent += rows.num_rows
            if not (sent or earlier) and splitter.empty is not None:  # The sinks still learn its columns.
                self._send(day, source, RowSet(splitter.empty, RECORD, []), position())

    def _send(self, day: date, source: str | None, row_set: RowSet, position: int) -> None:
        attempt, conveyor, service = self._attempt, self._conveyor, self._attempt.service
        limit = min(service.source.max_row_size, service.message_limit - 8 * ENVELOPE_SIZE)
        if large := row_set.first_larger_than(limit):
            raise BadRow(
                f"{row_label(RECORD, large[0], source)} has {large[1]:,} bytes, and the limit is {limit:,}",
                "Raise source.max_row_size (48MB at most), and max.message.bytes if the topic config sets it.",
            )
        if row_set and row_set.serials[0] == 1:
            self._repeats.check(source, row_set.digest())
        self._note(conveyor.applied())
        if len(self._flying) >= WINDOW:
            self.drain(WINDOW * 3 // 4)
        with attempt.landing():
            entry = conveyor.record(attempt.job.number, day, source, row_set)
        self._flying.append((entry.number, entry.row_count, position))
        conveyor.publish(entry, row_set)

    def _note(self, applied: int) -> None:
        while self._flying and self._flying[0][0] <= applied:
            _, rows, self._attempt.progress.bytes = self._flying.popleft()
            self._attempt.progress.rows += rows

    def finish(self) -> None:
        """A sink steps over a void block, so that it has passed the last one proves nothing."""
        self.drain()
        job = self._attempt.job
        if (
            sum(count for _, count, *_ in self._attempt.state.job_blocks.committed(job.task, job.number))
            != self._attempt.progress.rows
        ):
            raise Diverged("some of its blocks were given up while it ran", "A retry goes on if those were the last.")

    def drain(self, left: int = 0) -> None:
        self._conveyor.flush()
        while len(self._flying) > left:
            self._attempt.pause(_LOOK_SECONDS)
            self._note(self._conveyor.applied(fresh=True))
