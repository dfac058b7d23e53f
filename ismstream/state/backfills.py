"""Backfills and repairs: what each is to read, and how far its producer is."""

import uuid
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import pyarrow as pa
from sqlalchemy import Connection, Row, delete, insert, select, update

from ismstream.model.block import pack, unpack
from ismstream.model.errors import Superseded, WrongCall
from ismstream.state.audit import Audit, AuditEvent
from ismstream.state.control import lift_problems
from ismstream.state.database import StateDatabase
from ismstream.state.ledger import store_advance
from ismstream.state.records import Advance, Task
from ismstream.state.tables import backfill_keys, backfills, progress, tasks

BackfillState = Literal["planned", "running", "succeeded", "failed", "cancelled"]
_KEPT = 20  # for each task


@dataclass(frozen=True)
class Part:
    """One read of one table.

    `scan` reads all rows, `replace` empties the sinks' tables first, `keys` reads the rows of stored keys, and
    `position` takes a new place in a log that has a gap.
    """

    kind: Literal["scan", "replace", "keys", "position"]
    sinks: list[str]
    table: str | None = None
    rows: int = 0  # that it is expected to read
    chunks: list[int] = field(default_factory=list)  # the first and the last of its stored keys
    found: Literal["read", "update"] | None = "read"  # what a key that the source has becomes in a mirror
    # Of a serial source. For `keys`, `after` is the serial up to which the rows were compared.
    period: int = 0
    date: str = ""
    after: int = 0
    upto: int = 0
    overwrites: bool = False  # The sinks may have the rows, and have a unique key for them.
    key: list[str] = field(default_factory=list)  # of a sink in which a later row replaces an earlier one


@dataclass(frozen=True)
class BackfillPlan:
    kind: Literal["backfill", "repair"]
    parts: list[Part]
    lines: list[str]  # what it would do, in words
    where: str | None = None
    rate: int | None = None  # rows a second
    completes: list[str] = field(default_factory=list)  # the sinks that have all their history after it
    empties: list[str] = field(default_factory=list)  # the sinks that lack some from its start on
    destinations: dict[str, str] = field(default_factory=dict)  # of the sinks, when it was made


@dataclass(frozen=True)
class Backfill:
    id: str
    state: BackfillState
    plan: BackfillPlan
    cursor: Any  # within the part
    part: int
    rows: int  # read so far
    first_block: int
    last_block: int
    error: str | None
    planned_at: float
    started_at: float | None
    ended_at: float | None


def _backfill(row: Row[Any]) -> Backfill:
    stored = {name: value for name, value in row._asdict().items() if name not in ("task", "plan")}
    plan = row.plan | {"parts": [Part(**part) for part in row.plan["parts"]]}
    return Backfill(plan=BackfillPlan(**plan), **stored)


class Backfills:
    """A task has one at a time. A plan can start only while it is the latest, so it is never out of date."""

    def __init__(self, database: StateDatabase, audit: Audit) -> None:
        self._database = database
        self._audit = audit

    def begin_plan(self, task: Task) -> str:
        with self._database.writing() as connection:
            connection.execute(select(tasks.c.id).filter_by(id=task.id).with_for_update())
            own = select(backfills.c.id).filter_by(task=task.id)
            if connection.scalar(own.filter_by(state="running")):
                raise WrongCall(
                    f"a backfill or a repair of {task.service} is under way",
                    f"Wait for it, or run `ismstream backfill {task.service} --cancel`.",
                )
            old = connection.scalars(own.order_by(backfills.c.planned_at.desc()).offset(_KEPT)).all()
            connection.execute(delete(backfills).filter_by(task=task.id, state="planned"))
            connection.execute(delete(backfills).where(backfills.c.id.in_(old)))
            connection.execute(delete(backfill_keys).filter_by(task=task.id))
            new = {"id": (id_ := uuid.uuid4().hex), "task": task.id, "planned_at": self._database.now}
            connection.execute(insert(backfills).values(state="planned", **new))
        return id_

    def put_keys(self, task: str, id_: str, number: int, keys: pa.Table) -> None:
        with self._database.writing() as connection:
            connection.execute(
                insert(backfill_keys).values(backfill=id_, number=number, task=task, content=pack([keys]))
            )

    def keys(self, id_: str, number: int) -> pa.Table:
        with self._database.reading() as connection:
            content = connection.scalar(select(backfill_keys.c.content).filter_by(backfill=id_, number=number))
        if content is None:
            raise Superseded("the backfill has been cancelled")
        return unpack(content)[0]

    def store_plan(self, id_: str, plan: BackfillPlan) -> None:
        with self._database.writing() as connection:
            connection.execute(update(backfills).filter_by(id=id_).values(plan=asdict(plan)))

    def start(self, task: Task, id_: str, caller: str) -> Backfill:
        with self._database.writing() as connection:
            last_block = connection.scalar(select(tasks.c.last_block).filter_by(id=task.id).with_for_update())
            own = (backfills.c.id == id_, backfills.c.task == task.id, backfills.c.plan.is_not(None))
            started = {"state": "running", "started_at": self._database.now, "first_block": (last_block or 0) + 1}
            row = connection.execute(
                update(backfills).where(*own, backfills.c.state == "planned").values(started).returning(backfills)
            ).first()
            if row is None:
                raise WrongCall(
                    "that plan has been started already, cancelled, or replaced by a later one", "Plan it again."
                )
            plan = (backfill := _backfill(row)).plan
            _mark(connection, task.id, plan.empties, lacks_history=True)
            connection.execute(update(tasks).filter_by(id=task.id).values(idle_at=None))
            if any(part.kind == "position" for part in plan.parts):
                lift_problems(connection, task)
            self._audit.record(AuditEvent(caller, task.service, plan.kind, " ".join(plan.lines)[:2000]), connection)
        return backfill

    def advance(self, step: Advance) -> None:
        """For a step that has no block."""
        with self._database.writing() as connection:
            store_advance(connection, step, None)

    def end(self, task: str, backfill: Backfill, state: BackfillState, error: str | None = None) -> bool:
        """False if it had ended already."""
        with self._database.writing() as connection:
            running = update(backfills).filter_by(id=backfill.id, state="running")
            if not connection.execute(running.values(state=state, error=error, ended_at=self._database.now)).rowcount:
                return False
            connection.execute(delete(backfill_keys).filter_by(backfill=backfill.id))
            _mark(connection, task, backfill.plan.completes if state == "succeeded" else [], lacks_history=False)
        return True

    def latest(self, task: str | None = None) -> dict[str, Backfill]:
        """By task, the last that was started."""
        own = select(tasks.c.id).filter_by(project=self._database.project, **{"id": task} if task else {})
        query = select(backfills).where(backfills.c.task.in_(own), backfills.c.state != "planned")
        with self._database.reading() as connection:
            rows = {row.task: row for row in connection.execute(query.order_by(backfills.c.planned_at))}
        return {own: _backfill(row) for own, row in rows.items()}


def _mark(connection: Connection, task: str, sinks: list[str], *, lacks_history: bool) -> None:
    chosen = (progress.c.task == task, progress.c.sink.in_(sinks))
    connection.execute(update(progress).where(*chosen).values(lacks_history=lacks_history))
