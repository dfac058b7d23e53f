"""Notices that the serial has begun again behind the position, where no fetch would ever look.

Delivered rows may be updated and deleted at will, so no one changed row proves anything. Each test here
needs either the database's own word, or rows where there can be none.
"""

import math
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import date
from functools import cache, partial
from itertools import takewhile
from typing import Any

from ismstream.databases.schema import Table
from ismstream.model.columns import type_of
from ismstream.model.errors import BadRow, Diverged, NoSuchTable
from ismstream.model.hashing import short_hash
from ismstream.producers.row_set import in_gaps
from ismstream.producers.sources.serial.exact_guards import table_behind
from ismstream.producers.sources.serial.periods import Periods
from ismstream.producers.sources.serial.position import SerialPosition
from ismstream.producers.sources.serial.reader import BEFORE_ALL, PeriodView, SerialReader
from ismstream.state.ledger import Ledger
from ismstream.state.records import Entry

_TABLE_SECONDS, _ROW_SECONDS = 1.0, 5.0
_COUNTED_ROWS, _COUNTED_BLOCKS, _WATCHED_BLOCKS = 100_000, 200, 10_000


@dataclass(frozen=True)
class _Seen:
    storage: str | None  # another once the table has been truncated, rewritten or replaced
    is_counted: bool  # whether the table's own counter had reached the position
    lowest: int  # No row was below this serial.
    rows: list[list[Any]]  # the serial and the digest of the first row and of the last delivered one


class Continuity:
    """Compares the source's counter and its first and last rows with what the position remembers."""

    def __init__(self, source: SerialReader, periods: Periods, ledger: Ledger, task: str) -> None:
        self._source = source
        self._ledger = ledger
        self._task = task
        self._is_needed = not ((periods.in_place and periods.reset.by_date) or source.config.auto_serial)
        self._ends_by_row = (
            periods.reset.when in ("max_serial", "end_marker") and periods.day_by_day and not periods.in_place
        )
        self._behind: dict[PeriodView, tuple[Table, str] | None] = {}
        self._table_due = self._rows_due = 0.0
        self._was_drained = True

    def look_closely(self) -> None:
        """The next look compares the rows, however recent the last one was."""
        self._rows_due = 0.0

    def look(self, view: PeriodView, position: SerialPosition, *, has_rows: bool) -> SerialPosition:
        """After a fetch. Raises Diverged, or returns the position with what is behind it now."""
        now, seen = time.monotonic(), position.seen and _Seen(**position.seen)
        begins, ends = has_rows and self._was_drained, not has_rows and not self._was_drained
        self._was_drained = not has_rows
        rows_due = (
            now >= self._rows_due
            or not seen
            or (ends and not (seen.rows or seen.is_counted))
            or (begins and bool(position.closed))
        )
        if not self._is_needed or position.rewinding or not (rows_due or begins or now >= self._table_due):
            return position
        self._table_due = now + _TABLE_SECONDS
        storage, counter = self._table_state(view)
        is_counted = counter is not None and counter >= position.serial
        if seen and seen.is_counted and counter is not None and not is_counted:
            raise self._begun_again(view, f"its counter is back below serial {position.serial}")
        if seen and not rows_due and storage == seen.storage:
            return replace(position, seen=asdict(replace(seen, is_counted=is_counted)))
        self._rows_due = now + _ROW_SECONDS
        found = replace(self._compared(view, position.serial, seen or None, storage), is_counted=is_counted)
        return replace(position, seen=asdict(found), closed=self._closed(position))

    def closing(self, view: PeriodView, position: SerialPosition, following: SerialPosition) -> SerialPosition:
        """A period that a row has ended may yet get rows, if the writers keep its date."""
        if not (self._is_needed and self._ends_by_row and following.serial == 0):
            return following
        where = {"period": view.period, "date": view.date.isoformat(), "table": view.table, "serial": position.serial}
        return replace(following, closed={**where, "seen": position.seen})

    def _closed(self, position: SerialPosition) -> dict[str, Any] | None:
        if (closed := position.closed) is None:
            return None
        view, seen = PeriodView(closed["period"], date.fromisoformat(closed["date"]), closed["table"]), closed["seen"]
        with suppress(NoSuchTable):
            found = self._compared(view, closed["serial"], seen and _Seen(**seen), self._table_state(view)[0])
            return None if position.serial > 0 else {**closed, "seen": asdict(found)}
        return None

    def _table_state(self, view: PeriodView) -> tuple[str | None, int | None]:
        if view not in self._behind:
            self._behind = dict([*self._behind.items(), (view, table_behind(self._source, view))][-2:])
        if (behind := self._behind[view]) is None:
            return None, None
        with self._source.database.session() as session:
            storage, counter = session.table_state(*behind)
        # With a reset the writers set the counter back, and may do so before the period is read to its end.
        return storage, counter if self._source.config.reset.when == "none" else None

    def _digest(self, view: PeriodView, serial: int) -> str | None:
        """None if the row is gone. It begins with the columns' own, since a change to those changes every row."""
        try:
            row = self._source.between(view, serial - 1, serial)
        except BadRow:
            return ":"
        return (
            f"{short_hash([(field.name, str(type_of(field))) for field in row.rows.schema])}:{row.digest()}"
            if row
            else None
        )

    def _compared(self, view: PeriodView, upto: int, seen: _Seen | None, storage: str | None) -> _Seen:
        source, digest_of = self._source, cache(partial(self._digest, view))
        # A query may show a row only once it has changed, or no longer, and may be costly from its start.
        first = [] if source.config.query and not self._ends_by_row else source.serials(view, BEFORE_ALL, upto, 1)
        if first and seen:
            before = [(digest, digest_of(serial)) for serial, digest in seen.rows]
            is_replaced = bool(before) and not any(_may_be_same(*pair) for pair in before)
            if is_replaced and storage != seen.storage:
                raise self._begun_again(view, f"it was truncated or replaced, and has other rows up to serial {upto}")
            if is_replaced and before[0][1] and not before[-1][1]:
                raise self._begun_again(view, f"its last rows are gone, and serial {first[0]} is another row")
            if first[0] < seen.lowest and not self._is_expected(view, first[0]):
                raise self._begun_again(view, f"serial {first[0]} has turned up behind serial {upto}")
            if self._ends_by_row and self._has_more_than_was_read(view):
                raise self._begun_again(view, "it has more rows with its first serials than were delivered")
        last = [upto if digest_of(upto) else source.highest(view, BEFORE_ALL, upto)] if first else []
        rows = [[serial, digest_of(serial)] for serial in dict.fromkeys([*first, *last]) if serial is not None]
        return _Seen(storage, False, first[0] if first else upto + 1, [row for row in rows if row[1]])

    def _is_expected(self, view: PeriodView, serial: int) -> bool:
        """Whether it is a late row that will be delivered, or one that the settings leave out."""
        config = self._source.config
        is_before_start = isinstance(config.start_after, int) and serial <= config.start_after
        if config.guard.method == "off" or (config.given("start_after") and is_before_start):
            return True
        watched = self._ledger.watched(self._task, math.inf, _WATCHED_BLOCKS)
        return any(entry.period == view.period and in_gaps(entry.gaps)(serial) for entry in watched)

    def _first_blocks(self, view: PeriodView) -> list[Entry]:
        first, blocks, rows = self._ledger.first_of(self._task, view.period), list[Entry](), 0
        entries = self._ledger.entries(self._task, first, first + _COUNTED_BLOCKS)
        for entry in takewhile(lambda entry: entry.period == view.period and not entry.void, entries):
            if entry.late is None and entry.last_serial is not None:
                if blocks and (entry.after != blocks[-1].last_serial or rows > _COUNTED_ROWS):
                    break
                blocks.append(entry)
                rows += entry.row_count
        return blocks

    def _has_more_than_was_read(self, view: PeriodView) -> bool:
        if not (blocks := self._first_blocks(view)):
            return False
        after, upto, rows = blocks[0].after, blocks[-1].last_serial, sum(entry.row_count for entry in blocks)
        if self._source.count(view, after, rows, upto) is not None:
            return False
        is_late = in_gaps([gap for entry in blocks for gap in entry.gaps])
        return sum(not is_late(serial) for serial in self._source.serials(view, after, upto, 2 * rows + 1000)) > rows

    def _begun_again(self, view: PeriodView, evidence: str) -> Diverged:
        name, place = self._source.name, view.table or "the query"
        if self._ends_by_row:
            return Diverged(
                f"the serial of {place} has begun again within {view.date}: {evidence}",
                "Only the rows of the next date are read after the end of a period. Give the new rows that date, "
                "and have the writers do so too. Then resume.",
            )
        return Diverged(
            f"the serial of {place} seems to have begun again: {evidence}",
            f"To deliver all rows that it has now, run `ismstream task pause {name}`, `ismstream task set-serial "
            f"{name} 0` and `ismstream task resume {name}`. To go on where it is, run `ismstream task adopt {name}`.",
        )


def _may_be_same(before: str, now: str | None) -> bool:
    return now is not None and (now == before or now.partition(":")[0] != before.partition(":")[0])
