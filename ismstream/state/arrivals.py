"""The files that have arrived in a watched directory. Each has one job, and is remembered for as long as the task."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, exists, func, select, update

from ismstream.state.database import StateDatabase
from ismstream.state.jobs import Job, Jobs, Request
from ismstream.state.records import OPEN, Task
from ismstream.state.tables import arrivals, jobs
from ismstream.state.tasks import change_owned

CALLER = "the watch"


@dataclass(frozen=True)
class Arrival:
    job: int
    task: str
    name: str
    size: int
    modified: float | None
    marked: float | None  # when its marker was last changed
    digest: str | None
    is_present: bool  # It is the file that the directory has under this name.
    is_repeat: bool  # of one that was loaded
    is_dismissed: bool  # An operator has given its job up.
    arrived_at: float

    @property
    def stamp(self) -> tuple[int, float | None]:
        return self.size, self.modified


class Arrivals:
    def __init__(self, database: StateDatabase, all_jobs: Jobs) -> None:
        self._database = database
        self._jobs = all_jobs

    def _find(self, *where: ColumnElement[bool]) -> list[Arrival]:
        with self._database.reading() as connection:
            return [
                Arrival(*row) for row in connection.execute(select(arrivals).where(*where).order_by(arrivals.c.job))
            ]

    def of(self, job: Job) -> Arrival:
        return self._find(arrivals.c.job == job.number)[0]

    def present(self, task: str) -> dict[str, Arrival]:
        return {arrival.name: arrival for arrival in self._find(arrivals.c.task == task, arrivals.c.is_present)}

    def newest(self, task: str, limit: int) -> list[tuple[Arrival, Job]]:
        chosen = select(arrivals.c.job).filter_by(task=task).order_by(arrivals.c.job.desc()).limit(limit)
        return [(one, self._jobs.numbered(one.job)) for one in reversed(self._find(arrivals.c.job.in_(chosen)))]

    def under_way(self, task: str) -> set[str]:
        open_jobs = select(jobs.c.number).where(jobs.c.task == task, jobs.c.state.in_(OPEN))
        return {arrival.name for arrival in self._find(arrivals.c.job.in_(open_jobs))}

    def unfinished(self, task: str, name: str) -> list[tuple[Arrival, Job]]:
        """Those of this name whose job has not succeeded."""
        ended = exists().where(jobs.c.number == arrivals.c.job, jobs.c.state != "succeeded")
        found = self._find(arrivals.c.task == task, arrivals.c.name == name, ended)
        return [(arrival, self._jobs.numbered(arrival.job)) for arrival in found]

    def loaded(self, task: str, name: str, digest: str) -> Job | None:
        succeeded = exists().where(jobs.c.number == arrivals.c.job, jobs.c.state == "succeeded")
        found = self._find(arrivals.c.task == task, arrivals.c.name == name, arrivals.c.digest == digest, succeeded)
        return self._jobs.numbered(found[0].job) if found else None

    def add(self, task: Task, owner: str, id_: str, name: str, resumed: Job | None, **seen: Any) -> None:
        """Queue a job for a file, or the failed one that it goes on from. Only the task's producer can."""
        with self._database.writing() as connection:
            change_owned(connection, task.id, owner, idle_at=None)
            connection.execute(
                update(arrivals).filter_by(task=task.id, name=name, is_present=True).values(is_present=False)
            )
            if resumed:
                connection.execute(update(arrivals).filter_by(job=resumed.number).values(is_present=True, **seen))
                self._jobs.queue_again(connection, resumed, CALLER, accept=True)
                return
            number = self._jobs.insert(connection, task, id_, Request(source_file=name, arrived=True), CALLER)
            flags = {"is_present": True, "is_repeat": False, "is_dismissed": False}
            connection.execute(arrivals.insert().values(job=number, task=task.id, name=name, **flags, **seen))

    def change(self, numbers: Collection[int], **values: Any) -> None:
        with self._database.writing() as connection:
            for number in numbers:
                connection.execute(update(arrivals).filter_by(job=number).values(**values))

    def latest_time(self, task: str, before: float = float("inf")) -> float | None:
        query = select(func.max(arrivals.c.arrived_at)).where(arrivals.c.task == task, ~arrivals.c.is_repeat)
        with self._database.reading() as connection:
            found: float | None = connection.scalar(query.where(arrivals.c.arrived_at <= min(before, 1e18)))
        return found

    def failures(self) -> list[Job]:
        """The failed jobs that call for a person: each service's newest, and each file's until another has its name."""
        later_job, later = jobs.alias(), arrivals.alias()
        is_newest = ~exists().where(later_job.c.task == jobs.c.task, later_job.c.number > jobs.c.number)
        replaced = exists().where(
            later.c.task == arrivals.c.task, later.c.name == arrivals.c.name, later.c.job > arrivals.c.job
        )
        is_last_of_name = exists().where(arrivals.c.job == jobs.c.number, ~replaced.correlate(arrivals))
        return self._jobs.failed(is_newest | (is_last_of_name & ~jobs.c.expired))
