"""The sink role: a worker for each lane of each service, or several in parallel mode."""

import threading
from collections import defaultdict

from ismstream.config.project import Project
from ismstream.databases.pool import Databases
from ismstream.sinks.commit.parallel import Gate
from ismstream.sinks.commit.pause import PauseWorker
from ismstream.sinks.lane import IdleLanes, Lane
from ismstream.sinks.restores import watch_targets
from ismstream.state.records import PAUSE, Task, lane_origin
from ismstream.worker.threads import Context, Worker, run_workers


def run_sinks(context: Context) -> None:
    databases = Databases(writing=True)
    resting: IdleLanes = {}
    gates: dict[str, Gate] = defaultdict(Gate)

    def wanted_workers(task: Task, project: Project) -> list[tuple[str, int]]:
        service = project.services[task.service]
        if task.mode != "running":
            return [(PAUSE, 0)] if task.mode == "pausing" and not task.has_failed(PAUSE) else []
        origins = [origin for origin in map(lane_origin, service.lanes) if not task.has_failed(origin)]
        has_work = task.has_jobs or task.outbox_from is not None
        return [
            (origin, number)
            for origin in origins
            for number in range(service.workers)
            if has_work or resting.get((task.service, origin, number)) != (task.revision, task.last_block)
        ]

    def make(task: Task, project: Project, origin: str, number: int) -> Worker:
        if origin == PAUSE:
            return PauseWorker(context, task, project, databases)
        sinks = next(lane for lane in project.services[task.service].lanes if lane_origin(lane) == origin)
        return Lane(context, task, project, sinks, number, databases, gates[task.service], resting)

    threading.Thread(target=watch_targets, args=[context, databases], name="restores", daemon=True).start()
    run_workers(context, wanted_workers, make)
