"""The sink role: a worker for each lane of each service, or several in parallel mode."""

import threading

from ismstream.config.project import Project
from ismstream.databases.pool import Databases
from ismstream.sinks.commit.pause import PauseWorker
from ismstream.sinks.lane import Lane, SinkRole
from ismstream.sinks.restores import watch_targets
from ismstream.state.records import PAUSE, Task, lane_origin
from ismstream.worker.context import Context
from ismstream.worker.threads import Worker, run_workers


def run_sinks(context: Context) -> None:
    role = SinkRole(context, Databases(writing=True))

    def wanted_workers(task: Task, project: Project) -> list[tuple[str, int]]:
        service = project.services[task.service]
        if task.mode != "running":
            return [(PAUSE, 0)] if task.mode == "pausing" and not task.has_failed(PAUSE) else []
        origins = [origin for origin in map(lane_origin, service.lanes) if not task.has_failed(origin)]
        every = [(origin, number) for origin in origins for number in range(service.workers)]
        return [lane for lane in every if role.idle.is_needed((task.service, *lane), task)]

    def make(task: Task, project: Project, origin: str, number: int) -> Worker:
        if origin == PAUSE:
            return PauseWorker(context, task, project, role.databases)
        sinks = next(lane for lane in project.services[task.service].lanes if lane_origin(lane) == origin)
        return Lane(role, task, project, sinks, number)

    threading.Thread(target=watch_targets, args=[context, role.databases], name="restores", daemon=True).start()
    run_workers(context, wanted_workers, make)
