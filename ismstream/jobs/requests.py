"""Requests, retries, cancels and lists jobs, for the command line, the console and the Python API."""

import re
import socket
import uuid
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import get_args

import psutil

from ismstream.config.batch import BatchService, source_pattern
from ismstream.config.project import Project
from ismstream.config.values import target_pattern
from ismstream.jobs.parameters import Stage, check_given, given, needed
from ismstream.jobs.progress import final_counts, has_rows
from ismstream.model.clock import iso_time, wall_clock
from ismstream.model.dates import format_date, read_date
from ismstream.model.errors import Misconfigured, WrongCall
from ismstream.state.audit import AuditEvent
from ismstream.state.jobs import Job, Request
from ismstream.state.records import ACTIVE, CONFIG, OPEN, RETRYABLE, SOURCE, Task
from ismstream.state.store import State


@dataclass(frozen=True)
class Event:
    at: str
    text: str


@dataclass(frozen=True)
class JobStatus:
    id: str
    service: str
    state: str  # a job's own, or `interrupted` while it is under way and no worker has it
    error: str | None
    attempts: int
    requested_at: str
    started_at: str | None
    ended_at: str | None
    request: Request
    history: list[Event]
    trouble: str | None = None  # that holds it up
    is_stuck: bool = False  # until a person acts
    doing: str | None = None
    rows: int = 0
    bytes: int = 0
    total_bytes: int | None = None
    files: int = 0
    empty_rows: int = 0
    dead_letters: int = 0
    sinks: dict[str, int] = field(default_factory=dict)
    share: float | None = None
    rows_per_second: int | None = None
    bytes_per_second: int | None = None
    seconds_left: int | None = None
    unmatched_rows: int = 0  # that no sink's `where` took
    skipped_tasks: list[str] = field(default_factory=list)  # pre tasks that an earlier attempt had run

    @property
    def is_open(self) -> bool:
        return self.state in (*OPEN, "interrupted")


def new_id(service: str) -> str:
    return f"{service}-{datetime.fromtimestamp(wall_clock()):%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"


def with_read_date(request: Request) -> Request:
    try:
        return replace(request, date=request.date and format_date(read_date(request.date), "yyyyMMdd"))
    except ValueError as error:
        raise WrongCall(f"--date: {error}") from None


def has_producer(task: Task) -> bool:
    """Whether a producer holds the task. One that has died on this host is not waited for."""
    host, _, rest = (task.lease.owner or "").partition(":")
    process = rest.partition(":")[0]
    is_dead = host == socket.gethostname() and process.isdecimal() and not psutil.pid_exists(int(process))
    return task.lease.until > task.now and not is_dead


def job_status(job: Job, task: Task | None) -> JobStatus:
    attended = task is not None and has_producer(task)
    problems = task.problems if task and job.state in OPEN else {}
    stuck = [
        one
        for origin, one in problems.items()
        if one.failed and (origin in (CONFIG, SOURCE) or job.state == "stopping")
    ]
    trouble = next(iter(stuck or [one for one in problems.values() if attended and not one.failed]), None)
    is_held = task is not None and task.mode != "running" and job.state in OPEN
    held = f"{job.service} is paused. `ismstream task resume {job.service}` lets the job go on" if is_held else None
    is_live = job.state == "running" and attended and not is_held
    passing = ("doing", "rows_per_second", "bytes_per_second", "seconds_left")
    return JobStatus(
        id=job.id,
        service=job.service,
        state="interrupted" if job.state in ACTIVE and not attended else job.state,
        error=job.error,
        attempts=job.attempts,
        requested_at=iso_time(job.requested_at),
        started_at=iso_time(job.started_at) if job.started_at else None,
        ended_at=iso_time(job.ended_at) if job.ended_at else None,
        request=job.request,
        history=[Event(iso_time(at), text) for at, text in job.history],
        trouble=trouble.message if trouble else held,
        is_stuck=is_held or (bool(stuck) and attended),
        **{name: value for name, value in job.counts.items() if is_live or name not in passing},
    )


class JobRequests:
    """One caller's access to jobs. It only writes to the state database, and a producer runs the job."""

    def __init__(self, project: Project, state: State, caller: str) -> None:
        self._project = project
        self._state = state
        self._caller = caller

    def job(self, id_: str) -> Job:
        job = self._state.jobs.get(id_) if self._state.existing_tasks() else None
        if job is None:
            raise WrongCall(f"there is no job {id_}", "See `ismstream batch list`.")
        return job

    def status(self, id_: str) -> JobStatus:
        job = self._state.jobs.get(id_) or self.job(id_)
        return job_status(job, self._state.tasks.get(job.service))

    def newest(self, services: list[str] | None, limit: int, before: str | None = None) -> list[JobStatus]:
        tasks = self._state.existing_tasks()
        jobs = (
            self._state.jobs.newest(services or list(tasks), limit, self.job(before) if before else None)
            if tasks
            else []
        )
        return [job_status(job, tasks.get(job.service)) for job in jobs]

    def request(self, name: str, id_: str | None, request: Request) -> str:
        """An id that is taken by the same request retries that job."""
        service, request = self._enabled(name), with_read_date(request)
        id_ = id_ or new_id(name)
        if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.:+-]{0,199}", id_):
            raise WrongCall(f"{id_[:60]!r} is not a job's id", "Use up to 200 of A-Z, a-z, 0-9 and _ . : + -")
        self._state.database.migrate()
        # The id alone stands for the request that it was first given with.
        if request != Request() or self._state.jobs.get(id_) is None:
            self._check(service, request)
        self._state.tasks.start(name, service.destinations)
        task = self._state.tasks.get(name)
        if self._state.jobs.add(task, id_, request, self._caller):
            self._state.audit.record(AuditEvent(self._caller, name, "batch run", id_))
            self._wake(task)
            return id_
        job = self.job(id_)
        if job.service != name or request not in (job.request, Request()):
            raise WrongCall(f"the job {id_} was requested with another service or other parameters", "Choose a new id.")
        self.retry(id_)
        return id_

    def _enabled(self, name: str) -> BatchService:
        if not (service := self._project.batch(name)).enabled:
            raise WrongCall(f"{name} has enabled: false, so it takes no job", "Remove that from its topic config.")
        return service

    def _check(self, service: BatchService, request: Request) -> None:
        source, nameless = (
            service.source,
            [n for n, sink in service.file_sinks.items() if not (sink.file or sink.file_handler)],
        )
        for flag, name, check, fits in (
            ("--source-file", request.source_file, source_pattern, source.reads_files),
            ("--target-file", request.target_file, target_pattern, service.file_sinks),
        ):
            try:
                if name is not None and not fits:
                    raise ValueError("this service has no such file")
                if name is not None:
                    check(name.replace("{", "_"))  # A requested name is taken as it is.
            except ValueError as error:
                raise WrongCall(f"{flag}: {error}") from None
        if source.watch and not request.source_file:
            raise WrongCall(
                "this service watches its directory, and makes a job of each file while `ismstream run` is up",
                "To load a file whether or not it has been loaded, give --source-file.",
            )
        if source.reads_files and not (source.file or request.source_file):
            raise WrongCall("no source file is named", "Give --source-file, or add source.file.")
        if nameless and not (source.reads_files or request.target_file):
            raise WrongCall(f"the sink {nameless[0]} has no file's name", "Give --target-file, or add its `file`.")
        try:
            for stage in () if service.parameter_handler else get_args(Stage):
                check_given(
                    needed(service, request, self._project.settings, stage), given(service, request, stage), stage
                )
        except Misconfigured as error:
            raise WrongCall(error.cause, error.remedy) from None

    def _wake(self, task: Task) -> None:
        """These failures leave the service without a worker that could take a job."""
        if task.has_failed(CONFIG, SOURCE) or (task.has_failed(*task.problems) and task.due.jobs):
            self._state.control.resume(task)

    def retry(self, id_: str, *, accept: bool = False) -> bool:
        """False if it has succeeded, or is on its way already."""
        job = self.job(id_)
        self._enabled(job.service)
        task = self._state.tasks.get(job.service)
        if job.state == "succeeded":
            return False
        if job.expired or job.task != task.id:
            raise WrongCall(
                f"it is no longer known how far the job {id_} had got", "Check the targets, and run a new job."
            )
        is_retried = self._state.jobs.retry(job, self._caller, accept=accept, interrupted=not has_producer(task))
        if is_retried or task.has_failed(*task.problems):
            detail = id_ + ", accepting changes" * accept
            self._state.audit.record(AuditEvent(self._caller, job.service, "batch retry", detail))
        self._wake(task)
        return is_retried

    def cancel(self, id_: str) -> bool:
        """False if it had ended, or was stopping."""
        job = self.job(id_)
        task = self._state.tasks.get(job.service)
        gives_up = job.request.arrived and job.state in RETRYABLE and not self._state.arrivals.of(job).is_dismissed
        if gives_up:
            self._state.arrivals.change([job.number], is_dismissed=True)
            self._state.jobs.give_up(job, self._caller)
        if is_done := self._state.jobs.halt(job, task, "cancelled", None, f"cancelled by {self._caller}") or gives_up:
            self._state.audit.record(AuditEvent(self._caller, job.service, "batch cancel", id_))
        job, task = self.job(id_), self._state.tasks.get(job.service)
        passed = self._state.job_blocks.rewind(job.task, job.number) if job.state == "stopping" else None
        if passed is not None and not has_producer(task) and passed <= min(task.applied(task.sinks)):
            self._state.jobs.end(
                job, job.outcome or "cancelled", final_counts(self._state, job, job.counts), wall_clock()
            )
        return is_done

    def warning_of_repeats(self, name: str) -> str | None:
        """Before a new job."""
        task = self._state.existing_tasks().get(name)
        unfinished = self._state.jobs.unfinished(task.id) if task else []
        if (job := next((one for one in reversed(unfinished) if has_rows(self._state, one)), None)) is None:
            return None
        return (
            f"The job {job.id} has delivered a part of its rows, and is {job.state}. A new job that reads the same "
            f"would repeat them. `ismstream batch retry {job.id}` goes on after them."
        )
