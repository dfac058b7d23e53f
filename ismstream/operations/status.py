"""The status of a service, which the command line, the console and the metrics all show."""

import time
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Literal

from ismstream.config.batch import BatchService
from ismstream.config.project import Project
from ismstream.jobs.due import overdue_since
from ismstream.model.clock import iso_time, wall_clock
from ismstream.operations.backfill.status import BackfillStatus, backfill_status
from ismstream.state.records import PAUSE, SOURCE, LogReport, Problem, Progress, Task, sinks_of
from ismstream.state.store import State
from ismstream.state.verifications import Verified

ServiceState = Literal["new", "running", "retrying", "paused", "failed", "aborted", "offline", "disabled"]
_RATE_SECONDS = 10  # after which a sink that has said nothing has no rate


@dataclass(frozen=True)
class LastVerify:
    at: str
    age_seconds: float
    outcome: str  # equal, differs, incomplete or failed
    summary: str
    differences: int


@dataclass(frozen=True)
class SinkStatus:
    name: str
    serial: int | None = None
    error: str | None = None
    block: int = 0
    rows: int = 0
    lacks_history: bool = False  # A backfill would bring it.
    verified: LastVerify | None = None


@dataclass(frozen=True)
class FailedJob:
    id: str
    error: str


@dataclass(frozen=True)
class ServiceStatus:
    name: str
    state: ServiceState = "new"
    serial: int | None = None
    date: str | None = None
    lag_rows: int | None = None
    lag_seconds: float | None = None
    error: str | None = None
    sinks: list[SinkStatus] = field(default_factory=list)
    waiting: str | None = None
    waiting_seconds: float | None = None
    unmatched_rows: int = 0
    late_rows: int = 0
    end_markers: int = 0
    dead_letters: int = 0
    kind: str = "deferred"
    pausing: bool = False
    lag_is_estimate: bool = False
    blocks_under_way: int = 0
    rows_per_second: int | None = None
    error_seconds: float | None = None
    config_error: str | None = None
    log: LogReport | None = None  # as the producer last measured it
    failed_jobs: list[FailedJob] = field(default_factory=list)  # that nobody has dealt with, the oldest first
    overdue_since: str | None = None  # when a file was due that has not come
    backfill: BackfillStatus | None = None  # or repair: the one that is under way, or the last
    error_block: int | None = None  # on which it has stopped
    waiting_change: str | None = None  # `abort` or `reset`, which takes effect once it has paused


def project_status(project: Project, state: State | None = None) -> list[ServiceStatus]:
    """A few queries, however many services there are."""
    if state is None:
        with State(project.settings) as opened:
            return project_status(project, opened)
    tasks = state.existing_tasks()
    backlogs, letters = (state.ledger.backlogs(), state.letters.counts()) if tasks else ({}, {})
    backfills, verified = (state.backfills.latest(), state.verifications.all()) if tasks else ({}, {})
    failed = defaultdict(list)
    for job in (
        state.arrivals.failures() if any(one.kind == "batch" for one in project.services.values()) and tasks else ()
    ):
        failed[job.task].append(FailedJob(job.id, job.error or ""))
    found = []
    for name in sorted({*project.services, *project.broken}):
        task, service = tasks.get(name), project.services.get(name)
        sinks = list(service.sinks if service else task.sinks if task else ())
        status = ServiceStatus(name, sinks=[SinkStatus(sink) for sink in sinks])
        if task is not None:
            status = replace(_status(task, sinks, backlogs.get(task.id)), dead_letters=letters.get(task.id, 0))
        if task is not None and service and service.can_backfill:
            own = [_with_history(sink, task, verified.get(task.id, {}).get(sink.name)) for sink in status.sinks]
            backfill = backfill_status(backfills[task.id], task) if task.id in backfills else None
            status = replace(status, sinks=own, backfill=backfill)
        if task is not None and isinstance(service, BatchService) and service.enabled:
            due = overdue_since(service.source, state.arrivals, task.id, wall_clock())
            status = replace(status, failed_jobs=failed[task.id], overdue_since=iso_time(due) if due else None)
        if service and not service.enabled:
            status = replace(status, state="disabled")
        workers = service.workers if service else 1  # Each reports its own share.
        rate = status.rows_per_second and status.rows_per_second * workers
        kind = service.kind if service else "deferred"
        found.append(replace(status, kind=kind, rows_per_second=rate, config_error=project.broken.get(name)))
    return found


def _with_history(sink: SinkStatus, task: Task, found: Verified | None) -> SinkStatus:
    lacks_history = task.sinks[sink.name].lacks_history if sink.name in task.sinks else task.last_block > 0
    sink = replace(sink, lacks_history=bool(lacks_history))
    if found is None:
        return sink
    age = round(max(0.0, wall_clock() - found.at), 1)
    return replace(sink, verified=LastVerify(iso_time(found.at), age, found.outcome, found.summary, found.differences))


def _status(task: Task, sinks: list[str], backlog: tuple[int, int, float] | None) -> ServiceStatus:
    online = task.lease.until > task.now
    # What a worker that is gone was retrying says nothing about now.
    problems = {
        origin: problem
        for origin, problem in task.problems.items()
        if problem.failed or (online and (task.mode == "running" or origin in (SOURCE, PAUSE)))
    }
    worst = max(problems.values(), key=lambda problem: (problem.failed, -problem.since), default=None)
    progress = {sink: task.sinks.get(sink, Progress(0, None)) for sink in sinks}
    slowest = min(progress.values(), key=lambda sink: sink.block, default=Progress(0, None))
    waiting = task.source.waiting if online and task.mode == "running" else None
    waited = round(task.now - task.source.waiting_since, 1) if waiting and task.source.waiting_since else None

    blocks, under_way, oldest = backlog or (0, 0, None)
    known = online and task.source.backlog.rows is not None and SOURCE not in problems and task.mode != "aborted"
    lag_rows = under_way + (task.source.backlog.rows or 0) if known else None
    oldest = min(filter(None, (oldest, known and task.source.backlog.rows and task.source.backlog.since)), default=None)
    if (log := task.source.log) and not blocks:  # It was measured a moment ago.
        log = replace(log, counts=[replace(count, under_way=0) for count in log.counts])
    oldest = min(filter(None, (oldest, log.behind_since if online and log else None)), default=None)
    lag_seconds = round(max(0.0, time.time() - oldest, waited or 0), 1) if oldest else 0.0 if lag_rows == 0 else waited
    rates = [at.rate or 0 for at in progress.values() if (at.seen_at or 0) > task.now - _RATE_SECONDS]

    def error(sink: str) -> str | None:
        return next((one.message for origin, one in problems.items() if sink in (one.sinks or sinks_of(origin))), None)

    return ServiceStatus(
        name=task.service,
        state=_state(task, worst, online),
        serial=slowest.serial,
        date=task.position.date.strftime("%Y%m%d") if task.position else None,
        lag_rows=lag_rows,
        lag_seconds=lag_seconds,
        error=worst.message if worst else None,
        sinks=[SinkStatus(sink, at.serial, error(sink), at.block, at.rows) for sink, at in progress.items()],
        waiting=waiting,
        waiting_seconds=waited,
        unmatched_rows=slowest.unmatched,
        late_rows=task.source.late_rows,
        end_markers=task.source.end_markers,
        pausing=task.mode == "pausing",
        lag_is_estimate=known and bool(task.source.backlog.is_estimate),
        blocks_under_way=blocks,
        rows_per_second=round(max(rates, default=0)) * (task.mode == "running") if online else None,
        error_seconds=round(task.now - worst.since, 1) if worst else None,
        log=log,
        error_block=task.stuck_block,
        waiting_change=task.pause.waiting_change,
    )


def _state(task: Task, worst: Problem | None, online: bool) -> ServiceState:
    if task.mode in ("paused", "aborted"):
        return task.mode
    if worst is not None:
        return "failed" if worst.failed else "retrying"
    return "running" if online else "offline"
