"""Waits for a job to end, and starts workers for it if no `run` serves its service."""

import threading
import time
from collections.abc import Callable

from ismstream.config.project import Project
from ismstream.jobs.requests import JobRequests, JobStatus, has_producer
from ismstream.model.errors import WrongCall
from ismstream.state.records import Task
from ismstream.state.store import State
from ismstream.supervisor.clusters import configured_cluster
from ismstream.supervisor.reconciler import Reconciler
from ismstream.supervisor.supervisor import ROLES, AlreadyRunning, Supervisor, stop_signals
from ismstream.worker.context import Assignment, Context

_TICK = 0.1
_PATIENCE = 60  # for a run that is starting


def wait_for_job(
    project: Project, state: State, requests: JobRequests, id_: str, show: Callable[[JobStatus], None]
) -> JobStatus:
    """A first signal cancels the job, and a second stops waiting for that."""
    status, handled, unserved_since = requests.status(id_), 0, None

    def is_over() -> bool:
        nonlocal status, handled
        if signals and not handled:
            handled = 1
            requests.cancel(id_)
        show(status := requests.status(id_))
        return not status.is_open or status.is_stuck or len(signals) > 1

    with stop_signals() as signals:
        while not is_over():
            task = state.tasks.get(status.service)
            try:
                if not has_producer(task):
                    _serve(project.only([status.service]), task, is_over)
                unserved_since = None
            except AlreadyRunning as occupied:
                unserved_since = None if occupied.is_passing else unserved_since or time.monotonic()
                if unserved_since and time.monotonic() > unserved_since + _PATIENCE:
                    raise WrongCall(
                        f"{occupied.cause}, and does not serve {status.service}",
                        f"Start it again with that service. The job {id_} waits until then.",
                    ) from None
            time.sleep(_TICK)
    return status


def _serve(project: Project, task: Task, is_over: Callable[[], bool]) -> None:
    if project.needs_kafka:
        roles = ROLES[:1] if project.services[task.service].is_direct else ROLES
        Supervisor(project, roles, passing=True).run_until(is_over)
        return
    from ismstream.supervisor.producer_role import run_producer  # Slow to load.

    is_alone = task.lease.owner is not None  # The last holder is known to be dead.
    reconciler = Reconciler(Assignment(project, configured_cluster(project), is_alone=is_alone, passing=True))
    context = Context(reconciler.assignment)
    producer = threading.Thread(target=run_producer, args=[context], daemon=True)
    reconciler.start()
    producer.start()
    try:
        while producer.is_alive() and not is_over():
            if reconciler.failure is not None:
                raise reconciler.failure
            context.follow(reconciler.assignment)
            time.sleep(_TICK)
    finally:
        reconciler.stop.set()
        context.stop.set()
        producer.join(10)
