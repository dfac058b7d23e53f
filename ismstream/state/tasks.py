"""Tasks: who holds them, how far their sinks are, and what is wrong with them."""

import uuid
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import asdict
from typing import Any

from sqlalchemy import Connection, Row, bindparam, delete, func, or_, select, update

from ismstream.model.errors import IsmError, Superseded
from ismstream.state.database import STORED_VERSION, StateDatabase, refuse_later
from ismstream.state.progress_rows import match_sinks
from ismstream.state.records import (
    OPEN,
    Backlog,
    CommitPlan,
    Due,
    Lease,
    LogReport,
    Pause,
    Plan,
    Position,
    Problem,
    Progress,
    Resend,
    SourceReport,
    Task,
)
from ismstream.state.tables import VERSION, backfills, jobs, outbox, problems, progress, tasks

LEASE_SECONDS = 10
# Built once: making a statement costs more than running it.
_OWNED = update(tasks).where(
    tasks.c.id == bindparam("task"), tasks.c.owner == bindparam("by"), STORED_VERSION == VERSION
)
_OWNED_AT = _OWNED.where(tasks.c.last_block == bindparam("at"))
_RUNNING_AT = _OWNED_AT.where(tasks.c.mode == "running")
_MOVE = update(progress).where(progress.c.task == bindparam("of"), progress.c.sink == bindparam("name"))
_MOVE_ON = _MOVE.where(progress.c.block < bindparam("to"))


class Tasks:
    """Reads and changes the tasks of one project. Each method is one transaction."""

    def __init__(self, database: StateDatabase) -> None:
        self._database = database
        counts = {name: progress.c[name] + bindparam(f"more_{name}") for name in ("rows", "unmatched")}
        self._add_counts = _MOVE.values(seen_at=database.now, rate=bindparam("lately"), **counts)
        self._clock = select(database.now, tasks.c.waiting_since).where(tasks.c.id == bindparam("task"))
        chosen = [tasks.c.project == database.project]
        first_due = select(func.min(outbox.c.block)).where(outbox.c.task == tasks.c.id).label("outbox_from")
        has_jobs = (
            select(jobs.c.number).where(jobs.c.task == tasks.c.id, jobs.c.state.in_(OPEN)).exists().label("has_jobs")
        )
        running = backfills.c.state == "running"
        has_backfill = select(backfills.c.id).where(backfills.c.task == tasks.c.id, running).exists()
        sums = (tasks.c.revision, tasks.c.last_block, tasks.c.published, tasks.c.generation, tasks.c.resend_next)
        self._summary = select(
            STORED_VERSION,
            *(
                func.count(),
                func.count(tasks.c.owner),
                func.count().filter(tasks.c.replay_wanted),
                *map(func.sum, sums),
            ),
            select(func.sum(progress.c.block)).scalar_subquery(),
            select(func.count(progress.c.seen_at)).scalar_subquery(),
            select(func.count() + func.count().filter(problems.c.failed)).select_from(problems).scalar_subquery(),
            select(func.sum(outbox.c.block)).scalar_subquery(),
            select(func.sum(backfills.c.planned_at)).where(running).scalar_subquery(),
            select(func.count())
            .select_from(jobs)
            .join(every := tasks.alias(), every.c.id == jobs.c.task)
            .where(jobs.c.state.in_(OPEN))
            .scalar_subquery(),
        ).where(*chosen)
        self._queries = {
            one: (
                select(tasks, database.now.label("now"), first_due, has_jobs, has_backfill.label("has_backfill")).where(
                    *where
                ),
                select(progress).join(tasks, tasks.c.id == progress.c.task).where(*where),
                select(problems).join(tasks, tasks.c.id == problems.c.task).where(*where),
            )
            for one, where in ((False, chosen), (True, [*chosen, tasks.c.service == bindparam("service")]))
        }

    def start(self, service: str, sinks: Mapping[str, str], revision: int | None = None) -> None:
        """Give a service its task if it has none, and each sink its progress. `sinks` has their destinations.

        A worker gives the revision for which it has read them, since its host may have been frozen since.
        """
        names = {"project": self._database.project, "service": service}
        with self._database.writing() as connection:
            connection.execute(self._database.insert(tasks).on_conflict_do_nothing(), {"id": uuid.uuid4().hex, **names})
            task = connection.execute(select(tasks.c.id, tasks.c.revision).filter_by(**names).with_for_update()).one()
            if revision not in (None, task.revision):
                raise Superseded("the service has a newer configuration")
            match_sinks(connection, task.id, sinks)

    def all(self) -> dict[str, Task]:
        return self._read({})

    def begun(self) -> set[str]:
        """The services that have a block."""
        query = select(tasks.c.service).where(tasks.c.project == self._database.project, tasks.c.last_block > 0)
        with self._database.reading() as connection:
            return set(connection.scalars(query))

    def summary(self) -> tuple[Any, ...]:
        """Far cheaper than `all`, and another whenever a worker has something new to do."""
        with self._database.reading() as connection:
            summary = tuple(connection.execute(self._summary).one())
        refuse_later(summary[0])  # Another host has been upgraded.
        return summary

    def get(self, service: str) -> Task:
        found = self._read({"service": service})
        if not found:
            raise Superseded(f"the service {service} has no task")
        return found[service]

    def _read(self, choice: dict[str, str]) -> dict[str, Task]:
        with self._database.reading() as connection:
            rows, reported, troubles = (
                connection.execute(query, choice).all() for query in self._queries[bool(choice)]
            )
        sinks: dict[str, dict[str, Progress]] = defaultdict(dict)
        wrong: dict[str, dict[str, Problem]] = defaultdict(dict)
        for task, sink, *values in reported:
            sinks[task][sink] = Progress(*values)
        for task, origin, *values in troubles:
            wrong[task][origin] = Problem(*values)
        return {row.service: _task(row, sinks[row.id], wrong[row.id]) for row in rows}

    def lease(self, owner: str, task_ids: Collection[str], *, force: bool = False) -> set[str]:
        """Renew this owner's leases and take those that have run out. Returns the tasks that it holds."""
        free = or_(tasks.c.owner == owner, tasks.c.lease_until < self._database.now)
        with self._database.writing() as connection:
            return set(
                connection.scalars(
                    update(tasks)
                    .where(tasks.c.id.in_(task_ids), *([] if force else [free]))
                    .values(owner=owner, lease_until=self._database.now + LEASE_SECONDS)
                    .returning(tasks.c.id)
                )
            )

    def release(self, owner: str, kept: Collection[str] = ()) -> None:
        with self._database.writing() as connection:
            held = (tasks.c.owner == owner, tasks.c.id.not_in(kept))
            connection.execute(update(tasks).where(*held).values(owner=None, lease_until=0))

    def report_source(self, task: str, owner: str, *, idle: bool, waiting: str | None, backlog: Backlog) -> None:
        """Record what the last poll found. `idle` means that all there is to deliver is in the ledger."""
        with self._database.writing() as connection:
            now, since = connection.execute(self._clock, {"task": task}).one()
            times = {"idle_at": now if idle else None, "waiting_since": (since or now) if waiting else None}
            change_owned(connection, task, owner, waiting=waiting, **backlog_columns(backlog), **times)

    def report_log(self, task: str, owner: str, report: LogReport) -> None:
        with self._database.writing() as connection:
            change_owned(connection, task, owner, log_report=asdict(report))

    def report_progress(self, task: str, sinks: Mapping[str, Progress], *, back: bool = False) -> None:
        """Add to the sinks' counts. The furthest checkpoint that any worker reports stands, unless `back`."""
        with self._database.writing() as connection:
            for sink, new in sinks.items():
                row = {"of": task, "name": sink}
                connection.execute(
                    self._add_counts,
                    {**row, "more_rows": new.rows, "more_unmatched": new.unmatched, "lately": new.rate},
                )
                move, condition = (_MOVE, {}) if back else (_MOVE_ON, {"to": new.block})
                connection.execute(move, {**row, **condition, "block": new.block, "serial": new.serial})

    def note_no_history(self, task: str, sink: str) -> None:
        """For a sink whose target has no checkpoint, although it may have been taken for a renamed or put-back one."""
        with self._database.writing() as connection:
            own = update(progress).filter_by(task=task, sink=sink, seen_at=None)
            connection.execute(own.values(joined_after=progress.c.block, lacks_history=True))

    def store_plan(self, task: str, plan: Plan | None, *, catch_up: bool) -> None:
        with self._database.writing() as connection:
            connection.execute(update(tasks).where(tasks.c.id == task).values(plan=plan, catch_up=catch_up))

    def end_catch_up(self, task: Task) -> None:
        """From now on a difference between the targets is an error again."""
        with self._database.writing() as connection:
            same = (tasks.c.id == task.id, tasks.c.revision == task.revision, tasks.c.catch_up)
            connection.execute(update(tasks).where(*same).values(catch_up=False))

    def report_problem(self, task: Task, origin: str, error: IsmError, *, failed: bool) -> None:
        """Only an operator lifts a failure, and a worker that predates the operator's command cannot renew it."""
        values = {"failed": failed, "message": str(error).replace("\0", "\\0"), "block": error.block}
        values |= {"blames_rows": error.blames_rows, "sinks": list(error.sinks) or None}
        # With several partitions a later block can fail first.
        earlier = [problems.c.block > error.block] if failed and error.block else []
        replaceable = or_(~problems.c.failed, *earlier)
        with self._database.writing() as connection:
            if (
                connection.scalar(select(tasks.c.revision).where(tasks.c.id == task.id).with_for_update())
                == task.revision
            ):
                connection.execute(
                    self._database.insert(problems)
                    .values(task=task.id, origin=origin, since=self._database.now, **values)
                    .on_conflict_do_update(index_elements=["task", "origin"], set_=values, where=replaceable)
                )

    def clear_problem(self, task: str, origin: str) -> None:
        with self._database.writing() as connection:
            connection.execute(
                delete(problems).where(problems.c.task == task, problems.c.origin == origin, ~problems.c.failed)
            )


def _task(row: Row[Any], sinks: dict[str, Progress], problems: dict[str, Problem]) -> Task:
    backlog = Backlog(row.unread, row.unread_since, bool(row.unread_is_estimate))
    log = row.log_report and LogReport.from_json(row.log_report)
    return Task(
        id=row.id,
        project=row.project,
        service=row.service,
        identity=row.identity,
        origin=row.origin,
        position=row.position and Position.from_json(row.position),
        last_block=row.last_block,
        published=row.published,
        revision=row.revision,
        mode=row.mode,
        now=row.now,
        lease=Lease(row.owner, row.lease_until),
        resend=Resend(row.generation, row.resend_from, row.resend_next, row.resend_mode),
        source=SourceReport(row.idle_at, backlog, row.waiting, row.waiting_since, row.late_rows, row.end_markers, log),
        pause=Pause(row.move, row.settled_block),
        plan=CommitPlan(row.plan and [tuple(target) for target in row.plan], row.catch_up),
        due=Due(row.replay_wanted, row.outbox_from, row.has_jobs, row.has_backfill),
        sinks=sinks,
        problems=problems,
    )


def backlog_columns(backlog: Backlog) -> dict[str, object]:
    return {"unread": backlog.rows, "unread_since": backlog.since, "unread_is_estimate": backlog.is_estimate}


def change_owned(
    connection: Connection, task: str, owner: str, last_block: int | None = None, /, **values: Any
) -> None:
    """Change a task, unless it has been migrated, or another producer has taken it or added a block since `last_block`.

    A block is added only while the task is running.
    """
    statement, expected = (_OWNED, {}) if last_block is None else (_OWNED_AT, {"at": last_block})
    statement = _RUNNING_AT if "last_block" in values else statement
    if connection.execute(statement, {"task": task, "by": owner, **expected, **values}).rowcount != 1:
        raise Superseded("another producer has taken the service, or an operator has stopped it")
