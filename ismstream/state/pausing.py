"""Pausing a task, and moving its position while it is paused.

A task is `pausing` until the sinks are shut out and no block is in doubt. Only then is it known which blocks
no sink has, and those are the ones that a move voids.
"""

import time
from dataclasses import asdict, dataclass, replace
from datetime import date
from typing import Any

from sqlalchemy import Connection, Row, delete, func, insert, select, update

from ismstream.model.errors import WrongCall
from ismstream.state.audit import Audit, AuditEvent
from ismstream.state.control import lift_problems
from ismstream.state.database import StateDatabase
from ismstream.state.ledger import cancel_backfills, watch_only
from ismstream.state.records import PAUSE, Entry, Mode, Position, Task
from ismstream.state.tables import job_orders, ledger, problems, progress, tasks


@dataclass(frozen=True)
class Move:
    first: dict[str, Any]  # the position of a task that has none yet
    serial: int | None = None  # None keeps it
    date: str | None = None
    then: Mode = "paused"  # `aborted` forgets the position
    table: str | None = None  # that is read at the new position
    by_date: bool = False  # whether each date has its own rows in it

    def applied_to(self, standing: Position, last_period: int) -> Position:
        day = standing.date if self.date is None else date.fromisoformat(self.date)
        period = standing.period if day == standing.date else last_period + 1
        serial = standing.serial if self.serial is None else self.serial
        return replace(standing, period=period, date=day, serial=serial)


def _standing(connection: Connection, task: str, applied: int, position: Position) -> Position:
    pending = (ledger.c.task == task, ledger.c.number > applied, ~ledger.c.void, ledger.c.late.is_(None))
    first = connection.execute(select(ledger).where(*pending).order_by(ledger.c.number).limit(1)).first()
    if first and first.period != position.period:
        return Position(first.period, first.date, first.after)
    return replace(position, serial=first.after) if first else position


class Pausing:
    def __init__(self, database: StateDatabase, audit: Audit) -> None:
        self._database = database
        self._audit = audit

    def standing(self, task: Task, first: Position) -> Position:
        """The position after the last block that some sink has."""
        applied = max(task.applied(task.sinks), default=0)
        with self._database.reading() as connection:
            known = task.pause.settled_block if task.mode == "paused" else applied
            return _standing(connection, task.id, known or 0, task.position or first)

    def _locked(self, connection: Connection, task: Task) -> Row[Any]:
        return connection.execute(select(tasks).where(tasks.c.id == task.id).with_for_update()).one()

    def pause(self, task: Task, event: AuditEvent, move: Move | None = None, *, only_paused: bool = False) -> None:
        with self._database.writing() as connection:
            now = self._locked(connection, task)
            if now.mode == "aborted":
                raise WrongCall(
                    f"{task.service} is aborted", f"`ismstream task start {task.service}` begins a new task."
                )
            if only_paused and now.mode != "paused":
                state = "still pausing" if now.mode == "pausing" else "not paused"
                raise WrongCall(f"{task.service} is {state}", f"Run `ismstream task pause {task.service}` first.")
            self._audit.record(event, connection)
            wanted = asdict(move) if move else now.move
            _change(connection, task.id, mode="pausing", move=wanted)
            connection.execute(delete(problems).filter_by(task=task.id, origin=PAUSE))
            slowest = connection.scalar(select(func.min(progress.c.block)).filter_by(task=task.id)) or 0
            live = select(ledger.c.number).where(ledger.c.task == task.id, ledger.c.number > slowest, ~ledger.c.void)
            if now.mode == "paused" or connection.scalar(live.limit(1)) is None:
                self._settle(connection, task, now.settled_block if now.mode == "paused" else slowest)

    def settled(self, task: Task, furthest: int) -> None:
        """The sinks were shut out under this revision, and none has a block after `furthest`."""
        with self._database.writing() as connection:
            now = self._locked(connection, task)
            if (now.mode, now.revision) == ("pausing", task.revision):
                self._settle(connection, task, furthest)

    def _settle(self, connection: Connection, task: Task, furthest: int) -> None:
        now = self._locked(connection, task)
        connection.execute(delete(problems).filter_by(task=task.id, origin=PAUSE))
        _change(connection, task.id, mode="paused", move=None, settled_block=furthest, waiting=None, waiting_since=None)
        if now.move:
            _move(connection, now, Move(**now.move), furthest)
            connection.execute(delete(problems).filter_by(task=task.id))

    def go_on(self, task: Task, event: AuditEvent, *, anew: bool) -> None:
        """`anew` is for a task that was aborted."""
        with self._database.writing() as connection:
            now = self._locked(connection, task)
            if now.mode == "aborted" and not anew:
                raise WrongCall(
                    f"{task.service} is aborted", f"`ismstream task start {task.service}` begins a new task."
                )
            if anew and now.mode in ("pausing", "paused"):
                raise WrongCall(f"{task.service} is paused", f"`ismstream task resume {task.service}` lets it go on.")
            dropped = ", which drops the change that was waiting for it to pause" * bool(now.move)
            self._audit.record(replace(event, detail=event.detail + dropped), connection)
            _change(connection, task.id, mode="running", move=None, settled_block=None, idle_at=None)
            lift_problems(connection, task)


def _change(connection: Connection, task: str, **values: Any) -> None:
    connection.execute(update(tasks).where(tasks.c.id == task).values(revision=tasks.c.revision + 1, **values))


def _move(connection: Connection, task: Row[Any], move: Move, furthest: int) -> None:
    position = Position.from_json(task.position or move.first)
    standing = _standing(connection, task.id, furthest, position)
    moved = move.applied_to(standing, position.period)
    _void(connection, task.id, furthest, standing)
    cancel_backfills(connection, task.id)
    unapplied = (ledger.c.task == task.id, ledger.c.number > furthest, ledger.c.backfill.is_not(None))
    connection.execute(update(ledger).where(*unapplied).values(void=True))
    # A gap that will be read again would else deliver its late rows twice.
    watched = select(ledger).where(ledger.c.task == task.id, ledger.c.recheck_at.is_not(None))
    for entry in connection.execute(watched).all():
        is_same = entry.table == move.table and (entry.date == moved.date or not move.by_date)
        if move.then == "aborted" or entry.void or (not is_same and entry.date > moved.date):
            watch_only(connection, entry, None)
        elif is_same:
            watch_only(connection, entry, moved.serial)
    # A block of no rows takes the new serial to the checkpoints, and shows `verify` what was passed over.
    upto = moved.serial if moved.period == standing.period and move.then != "aborted" else standing.serial
    record = Entry(
        number=task.last_block + 1,
        generation=task.generation,
        period=standing.period,
        date=standing.date,
        table=None,
        after=standing.serial,
        upto=upto,
        first_serial=None,
        last_serial=None if move.then == "aborted" else moved.serial,
        row_count=0,
        digest="",
        fetched_at=time.time(),
        void=True,
    )
    same = select(ledger.c.table).filter_by(task=task.id, period=standing.period).order_by(ledger.c.number.desc())
    connection.execute(
        insert(ledger), {**vars(record), "task": task.id, "gaps": None, "table": connection.scalar(same.limit(1))}
    )
    connection.execute(update(progress).filter_by(task=task.id).values(serial=record.last_serial))
    unknown = dict.fromkeys(("unread", "unread_since", "idle_at"))
    kept = None if move.then == "aborted" else moved.to_json()
    _change(connection, task.id, mode=move.then, position=kept, last_block=record.number, **unknown)
    if task.identity:  # The position is the operator's choice, for whatever the source is now.
        _change(connection, task.id, identity={"state": task.identity["state"]})


def _void(connection: Connection, task: str, furthest: int, standing: Position) -> None:
    """Replayed dead letters, and late rows from behind the position, are still delivered."""
    pending = select(ledger).where(ledger.c.task == task, ledger.c.number > furthest, ledger.c.replay_for.is_(None))
    numbers, orders = [], dict[date, int]()
    for entry in connection.execute(pending.where(~ledger.c.void)).all():
        if entry.late is None or (entry.period, entry.after) >= (standing.period, standing.serial):
            numbers.append(entry.number)
            orders |= (
                {entry.date: min(entry.job_order, orders.get(entry.date, entry.job_order))} if entry.job_order else {}
            )
    connection.execute(update(ledger).where(ledger.c.task == task, ledger.c.number.in_(numbers)).values(void=True))
    for day, first in orders.items():  # So that the numbers in files' names have no gap.
        kept = select(func.max(ledger.c.job_order)).where(ledger.c.task == task, ledger.c.date == day, ~ledger.c.void)
        last = max(first - 1, connection.scalar(kept) or 0)
        connection.execute(update(job_orders).filter_by(task=task, date=day).values(last=last))
