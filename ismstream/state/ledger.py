"""The ledger: every block is recorded here before it is published, so that it can be sent again."""

import json
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import accumulate, pairwise
from typing import Any

from sqlalchemy import Connection, Row, bindparam, delete, func, insert, select, update

from ismstream.model.errors import Superseded
from ismstream.state.database import StateDatabase
from ismstream.state.dead_letters import mark_replayed
from ismstream.state.records import Advance, Backlog, DeadLetter, Entry, Gap, Position, ResendMode
from ismstream.state.tables import backfills, job_orders, ledger, progress, tasks
from ismstream.state.tasks import backlog_columns, change_owned

_INSERT = insert(ledger)
_ONE = select(ledger).where(ledger.c.task == bindparam("task"), ledger.c.number == bindparam("number"))
_WITH_PREVIOUS = select(ledger).where(
    ledger.c.task == bindparam("task"), ledger.c.number.between(bindparam("previous"), bindparam("number"))
)
_POSITION = select(tasks.c.position).where(tasks.c.id == bindparam("task"))
_OWN = ledger.c.task == bindparam("of")
_ANY_WATCHED = select(ledger.c.number).where(_OWN, ledger.c.recheck_at.is_not(None)).limit(1)
_WATCHED = (
    select(ledger)
    .where(_OWN, ledger.c.recheck_at <= bindparam("due"))
    .order_by(ledger.c.recheck_at)
    .limit(bindparam("most"))
)


def _pack_gaps(gaps: list[Gap]) -> bytes | None:
    """As differences, since a filtering query can leave a gap after every row."""
    bounds = [bound for gap in gaps for bound in gap if bound is not None]
    return zlib.compress(json.dumps([b - a for a, b in pairwise([0, *bounds])]).encode()) if gaps else None


def _entry(row: Row[Any]) -> Entry:
    stored = row._asdict()
    del stored["task"]
    bounds = list(accumulate(json.loads(zlib.decompress(row.gaps)))) if row.gaps else []
    stored["gaps"] = list(zip(bounds[::2], [*bounds[1::2], None], strict=False))
    return Entry(**stored)


def _advance(
    connection: Connection, task: str, owner: str, last_block: int, before: Position | None, /, **values: Any
) -> None:
    """A state database can be replaced unnoticed by one that has as many blocks, but other ones."""
    stored = connection.scalar(_POSITION, {"task": task})
    change_owned(connection, task, owner, last_block, **values)
    if (Position.from_json(stored) if stored else None) != before:
        raise Superseded("the state database has another position than the producer")


@dataclass(frozen=True)
class BlockNotes:
    """What is stored along with a new block."""

    published: int | None = None  # the last block that Kafka has acknowledged
    backlog: Backlog | None = None
    replayed: Sequence[DeadLetter] = ()  # whose rows it holds
    found_in: Entry | None = None  # the block in whose gaps its rows have turned up
    late_rows: int = 0
    end_markers: int = 0
    ends_watch: bool = False  # The period's gaps will be filled by rows that are not late.
    advance: Advance | None = None  # of the backfill that it belongs to


class Ledger:
    """The record of every block's number, bounds and digest, from which a lost block is sent again.

    Only the producer that holds the lease can add to it. Any thread may call it.
    """

    def __init__(self, database: StateDatabase) -> None:
        self._database = database
        first = database.insert(job_orders).values(last=1)
        counted = first.on_conflict_do_update(index_elements=["task", "date"], set_={"last": job_orders.c.last + 1})
        self._next_job = counted.returning(job_orders.c.last)

    def get(self, task: str, number: int) -> Entry | None:
        with self._database.reading() as connection:
            row = connection.execute(_ONE, {"task": task, "number": number}).first()
        return None if row is None else _entry(row)

    def with_previous(self, task: str, number: int) -> tuple[Entry | None, Entry | None]:
        """The block before this one and this one, as of one moment."""
        with self._database.reading() as connection:
            rows = connection.execute(_WITH_PREVIOUS, {"task": task, "previous": number - 1, "number": number})
            found = {row.number: _entry(row) for row in rows}
        return found.get(number - 1), found.get(number)

    def entries(self, task: str, first: int, last: int, *, behind: bool = False) -> Iterator[Entry]:
        """Those between two numbers that have not been pruned. `behind` takes only those with `late`."""
        query = select(ledger).where(ledger.c.task == task, ledger.c.number <= last).order_by(ledger.c.number)
        query = query.where(ledger.c.late.is_not(None)) if behind else query
        while True:
            with self._database.reading() as connection:
                page = [_entry(row) for row in connection.execute(query.where(ledger.c.number >= first).limit(200))]
            if not page:
                return
            yield from page
            first = page[-1].number + 1

    def periods(self, task: str) -> list[tuple[int, date, str | None]]:
        """Each one's number, date and source table. Pruning keeps a block of each."""
        query = select(ledger.c.period, ledger.c.date, ledger.c.table).where(ledger.c.task == task).distinct()
        with self._database.reading() as connection:
            return list(connection.execute(query).tuples())

    def first_of(self, task: str, period: int) -> int:
        with self._database.reading() as connection:
            return int(connection.scalar(select(func.min(ledger.c.number)).filter_by(task=task, period=period)) or 0)

    def last_void(self, task: str, before: int) -> int:
        """The last block before this one that was given up, or 0."""
        query = select(func.max(ledger.c.number)).where(ledger.c.task == task, ledger.c.number < before, ledger.c.void)
        with self._database.reading() as connection:
            return connection.scalar(query) or 0

    def is_whole(self, task: str, last_block: int) -> bool:
        """Whether none of the blocks up to this one has been pruned."""
        query = select(func.count()).where(ledger.c.task == task, ledger.c.number <= last_block)
        with self._database.reading() as connection:
            return connection.scalar(query) == last_block

    def append(
        self, task: str, owner: str, entry: Entry, before: Position | None, position: Position, notes: BlockNotes
    ) -> None:
        """Record the next block and the position after it, in one transaction."""
        changes: dict[str, Any] = {"last_block": entry.number, "position": position.to_json(), "idle_at": None}
        changes |= {"waiting": None, "waiting_since": None}
        changes |= {} if notes.published is None else {"published": notes.published}
        changes |= backlog_columns(notes.backlog) if notes.backlog else {}
        counts = {"late_rows": notes.late_rows, "end_markers": notes.end_markers}
        with self._database.writing() as connection:
            _advance(connection, task, owner, entry.number - 1, before, **changes)
            is_job = entry.row_count or entry.end_reached
            order = connection.scalar(self._next_job, {"task": task, "date": entry.date}) if is_job else 0
            connection.execute(
                _INSERT, {**vars(entry), "task": task, "gaps": _pack_gaps(entry.gaps), "job_order": order}
            )
            if added := {name: tasks.c[name] + count for name, count in counts.items() if count}:
                connection.execute(update(tasks).where(tasks.c.id == task).values(added))
            mark_replayed(connection, notes.replayed, entry.number)
            if notes.advance:
                store_advance(connection, notes.advance, entry.number)
            if (found_in := notes.found_in) is not None:
                _change(connection, task, found_in.number, found=[*found_in.found, *(entry.late or ())])
            if notes.ends_watch:
                _stop_watching(connection, task, entry.period)

    def move(
        self, task: str, owner: str, last_block: int, before: Position | None, position: Position, origin: str
    ) -> None:
        """Set the position without a block: at the start, and when a table has begun again."""
        with self._database.writing() as connection:
            _advance(connection, task, owner, last_block, before, position=position.to_json(), origin=origin)
            _stop_watching(connection, task, position.period)

    def amend(self, task: str, owner: str, last_block: int, before: Position | None, position: Position) -> None:
        with self._database.writing() as connection:
            _advance(connection, task, owner, last_block, before, position=position.to_json())

    def mark_published(self, task: str, owner: str, number: int) -> None:
        with self._database.writing() as connection:
            change_owned(connection, task, owner, published=number)

    def watched(self, task: str, due: float, limit: int) -> list[Entry]:
        """Blocks whose gaps are to be looked at again by `due`, the most overdue first."""
        with self._database.reading() as connection:
            return [_entry(row) for row in connection.execute(_WATCHED, {"of": task, "due": due, "most": limit})]

    def watched_between(self, task: str, period: int, after: int, upto: int) -> list[Entry]:
        """Blocks with gaps between two serials, in which rows may still turn up."""
        query = select(ledger.c.number, ledger.c.after, ledger.c.upto).filter_by(task=task, period=period)
        with self._database.reading() as connection:
            found = connection.execute(query.where(ledger.c.recheck_at.is_not(None))).all()
        # The gap at a period's end lies above its block.
        near = (number for number, low, high in found if low < upto and (high > after or low == high))
        return list(filter(None, (self.get(task, number) for number in near)))

    def has_watches(self, task: str) -> bool:
        with self._database.reading() as connection:
            return connection.scalar(_ANY_WATCHED, {"of": task}) is not None

    def watch_now(self, task: str) -> None:
        with self._database.writing() as connection:
            watching = (ledger.c.task == task, ledger.c.recheck_at.is_not(None))
            connection.execute(update(ledger).where(*watching).values(recheck_at=0))

    def watch_again(self, task: str, owner: str, times: dict[int, float | None]) -> None:
        with self._database.writing() as connection:
            change_owned(connection, task, owner, owner=owner)
            for number, due in times.items():
                _change(connection, task, number, recheck_at=due)

    def backlogs(self) -> dict[str, tuple[int, int, float]]:
        """For each task, the blocks and the rows that some sink lacks, and when the oldest was fetched."""
        own = select(progress.c.task, func.min(progress.c.block).label("block")).join(
            tasks, tasks.c.id == progress.c.task
        )
        slowest = own.where(tasks.c.project == self._database.project).group_by(progress.c.task).subquery()
        pending = (ledger.c.task == slowest.c.task, ledger.c.number > slowest.c.block, ~ledger.c.void)
        # A subquery for each task, so that no planner walks the whole ledger.
        facts = (func.count(), func.sum(ledger.c.row_count), func.min(ledger.c.fetched_at))
        query = select(
            slowest.c.task, *(select(fact).select_from(ledger).where(*pending).scalar_subquery() for fact in facts)
        )
        with self._database.reading() as connection:
            return {task: (blocks, int(rows), at) for task, blocks, rows, at in connection.execute(query) if blocks}

    def prune(self, task: str, applied: int, before: float) -> None:
        """Forget old blocks that every sink has. Those stay by which `verify` knows what was delivered."""
        earlier = ledger.alias()
        firsts = select(func.min(earlier.c.number)).where(earlier.c.task == task).group_by(earlier.c.period)
        begun = (earlier.c.task == task, earlier.c.number > progress.c.joined_after, earlier.c.late.is_(None))
        first = select(func.min(earlier.c.number)).where(*begun).correlate(progress).scalar_subquery()
        joins = select(func.coalesce(first, 0)).select_from(progress).where(progress.c.task == task)
        done = (
            *(ledger.c.number < applied, ledger.c.recheck_at.is_(None)),
            *(~ledger.c.void, ~ledger.c.end_reached, ledger.c.late.is_(None)),
            *(ledger.c.number.not_in(firsts), ledger.c.number.not_in(joins)),
            ~select(backfills.c.id)
            .filter_by(task=task, state="running")
            .where(backfills.c.first_block <= ledger.c.number)
            .exists(),
        )
        with self._database.writing() as connection:
            connection.execute(delete(ledger).where(ledger.c.task == task, ledger.c.fetched_at < before, *done))

    def request_resend(self, task: str, first: int, seen: int) -> bool:
        """Ask for the blocks from `first` on, unless a generation after `seen` already brings them."""
        with self._database.writing() as connection:
            return begin_resend(connection, task, first, seen=seen) is not None

    def resent(self, task: str, owner: str, generation: int, number: int, last_block: int) -> None:
        """Note that a resend has passed a block. A request made meanwhile is left as it is."""
        done = {"resend_next": None, "resend_mode": None, "published": number}
        with self._database.writing() as connection:
            change_owned(connection, task, owner, owner=owner)
            # The thread of a job's abandoned attempt may come late, and must not take the resend back.
            under_way = (tasks.c.generation == generation, tasks.c.resend_next <= number)
            statement = update(tasks).where(tasks.c.id == task, *under_way)
            connection.execute(statement.values(done if number >= last_block else {"resend_next": number + 1}))

    def give_up(self, task: str, owner: str, number: int) -> None:
        with self._database.writing() as connection:
            change_owned(connection, task, owner, owner=owner)
            _change(connection, task, number, void=True)
            cancel_backfills(connection, task)

    def accept(self, task: str, owner: str, entry: Entry) -> None:
        """Take a block's rows as the source has them now."""
        with self._database.writing() as connection:
            change_owned(connection, task, owner, owner=owner)
            changed = {name: getattr(entry, name) for name in ("first_serial", "last_serial", "row_count", "digest")}
            _change(connection, task, entry.number, **changed)


def cancel_backfills(connection: Connection, task: str) -> None:
    """What they were planned for no longer holds."""
    connection.execute(delete(backfills).filter_by(task=task, state="planned"))
    connection.execute(
        update(backfills).filter_by(task=task, state="running").values(state="cancelled", ended_at=time.time())
    )


def store_advance(connection: Connection, step: Advance, block: int | None) -> None:
    values = {"part": step.part, "cursor": step.cursor, "rows": step.rows} | ({"last_block": block} if block else {})
    if not connection.execute(update(backfills).filter_by(id=step.id, state="running").values(values)).rowcount:
        raise Superseded("the backfill has been cancelled")


def _change(connection: Connection, task: str, number: int, **values: Any) -> None:
    connection.execute(update(ledger).where(ledger.c.task == task, ledger.c.number == number).values(**values))


def _stop_watching(connection: Connection, task: str, period: int) -> None:
    watching = (ledger.c.task == task, ledger.c.recheck_at.is_not(None), ledger.c.period == period)
    connection.execute(update(ledger).where(*watching).values(recheck_at=None))


def watch_only(connection: Connection, row: Row[Any], upto: int | None) -> None:
    """Stop watching a block's gaps above a serial, or all of them."""
    gaps = _entry(row).gaps if upto is not None else []
    kept: list[Gap] = [
        (low, min(upto, upto if high is None else high)) for low, high in gaps if upto is not None and low <= upto
    ]
    _change(connection, row.task, row.number, **({"gaps": _pack_gaps(kept)} if kept else {"recheck_at": None}))


def begin_resend(
    connection: Connection, task: str, first: int, *, seen: int | None = None, mode: ResendMode | None = None
) -> int | None:
    """Start a new generation at `first` and return it, or return None if none is needed."""
    now = connection.execute(select(tasks).where(tasks.c.id == task).with_for_update()).one()
    covered = seen is not None and now.generation > seen and now.resend_from <= first
    if covered or first > now.last_block:
        return None
    first = min(first, now.resend_next or first)
    values = {"resend_from": first, "resend_next": first, "resend_mode": mode or now.resend_mode or "topic"}
    connection.execute(update(tasks).where(tasks.c.id == task).values(generation=now.generation + 1, **values))
    return int(now.generation + 1)
