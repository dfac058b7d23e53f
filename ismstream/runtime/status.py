"""The one model of how a service is doing."""

import time
from dataclasses import dataclass, field
from typing import Literal

from ismstream.config.project import Project
from ismstream.config.service import Service
from ismstream.state.records import CONFIG, MAPPING, SOURCE, Problem, Progress, Task, lane_origin
from ismstream.state.store import State

ServiceState = Literal["new", "running", "retrying", "failed", "offline"]


@dataclass(frozen=True)
class SinkStatus:
    name: str
    serial: int | None = None
    error: str | None = None
    block: int = 0
    rows: int = 0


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


def project_status(project: Project) -> list[ServiceStatus]:
    with State(project.settings) as state:
        tasks = state.existing_tasks()
        return [
            _status(state, tasks[name], service)
            if name in tasks
            else ServiceStatus(name, sinks=[SinkStatus(sink) for sink in service.sinks])
            for name, service in project.services.items()
        ]


def _status(state: State, task: Task, service: Service) -> ServiceStatus:
    online = task.lease_until > task.now
    # What a worker that is gone was retrying says nothing about now.
    problems = {origin: problem for origin, problem in task.problems.items() if problem.failed or online}
    worst = max(problems.values(), key=lambda problem: (problem.failed, -problem.since), default=None)
    progress = {sink: task.sinks.get(sink, Progress(0, None)) for sink in service.sinks}
    slowest = min(progress.values(), key=lambda sink: sink.block)
    waiting = task.waiting if online else None
    waited = round(task.now - task.waiting_since, 1) if waiting and task.waiting_since else None

    under_way, oldest = state.ledger.backlog(task.id, slowest.block)
    known = online and task.unread is not None and SOURCE not in problems
    lag_rows = under_way + (task.unread or 0) if known else None
    lag_seconds = round(max(0.0, time.time() - oldest), 1) if oldest else 0.0 if lag_rows == 0 else waited

    def error(sink: str) -> str | None:
        origin = next((lane_origin(lane) for lane in service.lanes if sink in lane), "")
        return problems[origin].message if origin in problems else None

    return ServiceStatus(
        name=task.service,
        state=_state(worst, online),
        serial=slowest.serial,
        date=task.position.date.strftime("%Y%m%d") if task.position else None,
        lag_rows=lag_rows,
        lag_seconds=lag_seconds,
        error=worst.message if worst else None,
        sinks=[SinkStatus(sink, at.serial, error(sink), at.block, at.rows) for sink, at in progress.items()],
        waiting=waiting,
        waiting_seconds=waited,
        unmatched_rows=slowest.unmatched,
        late_rows=task.late_rows,
        end_markers=task.end_markers,
        dead_letters=state.letters.count(task.id),
    )


def _state(worst: Problem | None, online: bool) -> ServiceState:
    if worst is not None:
        return "failed" if worst.failed else "retrying"
    return "running" if online else "offline"


def _working_sinks(task: Task, service: Service) -> list[str]:
    return [sink for lane in service.lanes if not task.has_failed(lane_origin(lane), CONFIG) for sink in lane]


def is_delivered(task: Task, service: Service) -> bool:
    """Whether every sink that has not failed has every recorded block that can still reach it, and its post tasks."""
    if service.is_direct:
        return True
    last = task.last_block
    if task.has_failed(SOURCE):  # Nothing is sent again.
        last = task.published if task.resend_next is None else task.resend_next - 1
    runs_tasks = service.lanes[0][0] in _working_sinks(task, service)
    if runs_tasks and task.outbox_from is not None and task.outbox_from <= min(task.applied(service.sinks)):
        return False
    return all(block >= last or not task.can_map(block + 1) for block in task.applied(_working_sinks(task, service)))


def is_settled(task: Task, service: Service, started: float, since: float) -> bool:
    """Whether nothing more will move: the targets were opened after `started`, the source drained after `since`."""
    sinks = _working_sinks(task, service)
    if task.has_jobs and not task.has_failed(CONFIG, SOURCE):
        return False
    read = task.has_failed(SOURCE, MAPPING) or ((task.idle_at or 0) >= since and not task.replay_wanted)
    seen = all(sink in task.sinks and (task.sinks[sink].seen_at or 0) >= started for sink in sinks)
    return not sinks or (read and seen and is_delivered(task, service))
