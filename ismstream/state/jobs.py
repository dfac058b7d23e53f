"""Batch jobs: the requests, their states, and the steps that a retry must not repeat."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, delete, select, update

from ismstream.model.errors import Superseded
from ismstream.state.control import lift_problems
from ismstream.state.database import StateDatabase
from ismstream.state.job_blocks import void_unpassed
from ismstream.state.records import ACTIVE, OPEN, RETRYABLE, JobState, Task
from ismstream.state.tables import job_blocks, job_steps, jobs, ledger, tasks
from ismstream.state.tasks import change_owned

_HISTORY = 200
MAIN_PARAMETERS = "parameters main"  # a step that the sinks read
ARRIVED = "arrived"  # the step that describes a watched file


def are_tasks(steps: Collection[str]) -> bool:
    """A task cannot be stopped, and its success counts whenever it comes."""
    return all(name.startswith("task ") for name in steps)


def file_step(sink: str, source: str | None) -> str:
    """The step that says to which file a sink writes the rows of one source."""
    return f"aim {sink} {source or ''}"


@dataclass(frozen=True)
class Request:
    source_file: str | None = None
    target_file: str | None = None
    parameters: dict[str, str] = field(default_factory=dict)
    pre_parameters: dict[str, str] = field(default_factory=dict)
    post_parameters: dict[str, str] = field(default_factory=dict)
    scheduled: bool = False
    date: str | None = None  # the business day, as 20240131
    arrived: bool = False  # `source_file` has come to a watched directory.


@dataclass(frozen=True)
class Job:
    number: int  # the period of its blocks
    project: str
    id: str
    service: str
    task: str
    state: JobState
    outcome: JobState | None  # what follows `stopping`
    error: str | None
    request: Request
    counts: dict[str, Any]
    history: list[tuple[float, str]]
    attempts: int
    accepts_changes: bool
    expired: bool  # What a retry would need has been pruned.
    requested_at: float
    started_at: float | None
    ended_at: float | None


def _is(job: Job) -> ColumnElement[bool]:
    """A state database that was restored from a backup gives the same numbers to other jobs."""
    return (jobs.c.number == job.number) & (jobs.c.id == job.id)


def _job(row: Row[Any]) -> Job:
    return Job(**{**row._asdict(), "request": Request(**row.request)})


class Jobs:
    """Reads and changes the jobs of one project. A job moves only from the states that a method names."""

    def __init__(self, database: StateDatabase) -> None:
        self._database = database

    def _find(self, *where: ColumnElement[bool], order: Any = jobs.c.number, limit: int | None = 1) -> list[Job]:
        query = select(jobs).where(jobs.c.project == self._database.project, *where).order_by(order).limit(limit)
        with self._database.reading() as connection:
            return [_job(row) for row in connection.execute(query)]

    def get(self, id_: str) -> Job | None:
        return next(iter(self._find(jobs.c.id == id_)), None)

    def numbered(self, number: int) -> Job:
        return self._find(jobs.c.number == number)[0]

    def failed(self, condition: ColumnElement[bool]) -> list[Job]:
        """By way of the tasks, whose index spares a look at all jobs."""
        return self._find(jobs.c.task.in_(select(tasks.c.id)), jobs.c.state == "failed", condition, limit=None)

    def newest(self, services: Collection[str], limit: int, before: Job | None = None) -> list[Job]:
        older = [jobs.c.number < before.number] if before else []
        return self._find(jobs.c.service.in_(services), *older, order=jobs.c.number.desc(), limit=limit)

    def due(self, task: str) -> Job | None:
        """The one that is under way, else the oldest that waits."""
        among = (self._find(jobs.c.task == task, jobs.c.state.in_(states)) for states in (ACTIVE, ["queued"]))
        return next((found[0] for found in among if found), None)

    def unfinished(self, task: str) -> list[Job]:
        return self._find(jobs.c.task == task, jobs.c.state.in_(RETRYABLE), ~jobs.c.expired, limit=None)

    def succeeded_after(self, job: Job) -> list[Job]:
        """Those that were requested later, and earlier ones that have been retried since."""
        is_later = (jobs.c.number > job.number) | ((jobs.c.attempts > 1) & (jobs.c.ended_at >= job.requested_at))
        return self._find(jobs.c.task == job.task, is_later, jobs.c.state == "succeeded", ~jobs.c.expired, limit=None)

    def last_success(self, task: str) -> Job | None:
        return next(
            iter(self._find(jobs.c.task == task, jobs.c.state == "succeeded", order=jobs.c.number.desc())), None
        )

    def add(self, task: Task, id_: str, request: Request, caller: str) -> bool:
        """False if the id is taken."""
        with self._database.writing() as connection:
            return self.insert(connection, task, id_, request, caller) is not None

    def insert(self, connection: Connection, task: Task, id_: str, request: Request, caller: str) -> int | None:
        names = {"project": task.project, "id": id_, "service": task.service, "task": task.id}
        now = connection.scalar(select(self._database.now))
        values = {"request": asdict(request), "counts": {}, "history": [(now, f"requested by {caller}")]}
        statement = self._database.insert(jobs).values(state="queued", attempts=1, requested_at=now, **names, **values)
        number: int | None = connection.scalar(statement.on_conflict_do_nothing().returning(jobs.c.number))
        return number

    def _move(self, connection: Connection, job: Job, among: Collection[str], event: str, **values: Any) -> bool:
        """Change a job, if it is in one of these states."""
        query = select(jobs.c.state, jobs.c.history, self._database.now.label("now")).where(_is(job))
        now = connection.execute(query.add_columns(jobs.c.expired).with_for_update()).first()
        if now is None or now.state not in among or now.expired:
            return False
        history = [now.history[0], *[*now.history[1:], (now.now, event.replace("\0", "\\0"))][-_HISTORY:]]
        connection.execute(update(jobs).where(jobs.c.number == job.number).values(history=history, **values))
        return True

    def retry(self, job: Job, caller: str, *, accept: bool, interrupted: bool) -> bool:
        """`interrupted`: no worker has it, although it is running. False if there was nothing to retry."""
        with self._database.writing() as connection:
            return self.queue_again(connection, job, caller, accept=accept, interrupted=interrupted)

    def queue_again(
        self, connection: Connection, job: Job, caller: str, *, accept: bool, interrupted: bool = False
    ) -> bool:
        again = {"attempts": jobs.c.attempts + 1, "accepts_changes": accept}
        fresh = {"state": "queued", "outcome": None, "error": None, "ended_at": None}
        event = f"retried by {caller}" + ", accepting changes" * accept
        is_queued = self._move(connection, job, RETRYABLE, event, **again, **fresh)
        return is_queued or (interrupted and self._move(connection, job, ["running"], event, **again))

    def give_up(self, job: Job, caller: str) -> None:
        with self._database.writing() as connection:
            self._move(connection, job, RETRYABLE, f"given up by {caller}", state="cancelled")

    def begin(self, job: Job, task: Task, owner: str, now: float, *, afresh: bool) -> None:
        """`afresh` has every worker read the configuration again, and lifts their failures."""
        with self._database.writing() as connection:
            change_owned(connection, task.id, owner, idle_at=None, unread=None)
            started = {"state": "running", "started_at": job.started_at or now}
            if self._move(connection, job, ["queued"], "started", **started) and afresh:
                lift_problems(connection, task)

    def halt(self, job: Job, task: Task, outcome: JobState, error: str | None, event: str) -> bool:
        """From here on no block of the job is admitted. False if it had ended, or was stopping."""
        values = {"outcome": outcome, "error": error and error.replace("\0", "\\0")}
        with self._database.writing() as connection:
            # The task first, as in every other transaction that locks both.
            connection.execute(select(tasks.c.id).where(tasks.c.id == task.id).with_for_update())
            if self._move(connection, job, ["running"], event, state="stopping", **values):
                void_unpassed(connection, job.task, job.number)
                lift_problems(connection, task)
                return True
            return self._move(connection, job, ["queued"], event, state=outcome, ended_at=self._database.now, **values)

    def end(self, job: Job, state: JobState, counts: dict[str, Any], now: float) -> None:
        with self._database.writing() as connection:
            among = ["running"] if state == "succeeded" else ["stopping"]
            self._move(connection, job, among, state, state=state, counts=counts, ended_at=now)

    def tell(self, job: Job, event: str) -> None:
        with self._database.writing() as connection:
            self._move(connection, job, ACTIVE, event)

    def count(self, job: Job, counts: dict[str, Any]) -> None:
        with self._database.writing() as connection:
            connection.execute(update(jobs).where(_is(job)).values(counts=counts))

    def steps(self, job: int) -> dict[str, Any]:
        with self._database.reading() as connection:
            return {row.name: row.value for row in connection.execute(select(job_steps).filter_by(job=job))}

    def step(self, job: int, name: str) -> Any:
        with self._database.reading() as connection:
            return connection.scalar(select(job_steps.c.value).filter_by(job=job, name=name))

    def note(self, job: Job, owner: str, steps: dict[str, Any]) -> None:
        """A step whose value is None is forgotten."""
        with self._database.writing() as connection:
            change_owned(connection, job.task, owner, owner=owner)
            state = connection.scalar(select(jobs.c.state).where(_is(job)))
            if state is None or (state not in ACTIVE and not are_tasks(steps)):
                raise Superseded(f"the job {job.id} has ended")
            for name, value in steps.items():
                connection.execute(delete(job_steps).filter_by(job=job.number, name=name))
                if value is not None:
                    connection.execute(job_steps.insert().values(job=job.number, name=name, value=value))

    def overdue(self, task: str, before: float, limit: int) -> list[Job]:
        return self._find(jobs.c.task == task, ~jobs.c.expired, jobs.c.ended_at < before, limit=limit)

    def expire(self, job: Job, applied: int) -> bool:
        """Forget all but the job's own row, which keeps its id taken. False if it has been retried meanwhile."""
        with self._database.writing() as connection:
            ended = update(jobs).where(jobs.c.number == job.number, jobs.c.state.not_in(OPEN))
            if not connection.execute(ended.values(expired=True)).rowcount:
                return False
            connection.execute(delete(job_steps).filter_by(job=job.number))
            connection.execute(delete(job_blocks).filter_by(job=job.number))
            connection.execute(
                delete(ledger).filter_by(task=job.task, period=job.number).where(ledger.c.number < applied)
            )
            return True
