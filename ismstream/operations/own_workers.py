"""Runs a service's workers for a command that waits, for as long as no `run` serves that service."""

import threading
import time
from collections.abc import Callable

from ismstream.config.project import Project
from ismstream.jobs.requests import has_producer
from ismstream.model.errors import WrongCall
from ismstream.state.records import Task
from ismstream.state.store import State
from ismstream.supervisor.clusters import configured_cluster
from ismstream.supervisor.reconciler import Reconciler
from ismstream.supervisor.supervisor import ROLES, AlreadyRunning, Supervisor
from ismstream.worker.context import Assignment, Context

_TICK = 0.1
_PATIENCE = 60  # for a run that is starting


def serve_until(project: Project, state: State, service: str, is_over: Callable[[], bool], meanwhile: str) -> None:
    """`meanwhile` ends the error for a `run` that is in the way."""
    unserved_since = None
    while not is_over():
        task = state.tasks.get(service)
        try:
            if not has_producer(task):
                _serve(project.only([service]), task, is_over)
            unserved_since = None
        except AlreadyRunning as occupied:
            unserved_since = None if occupied.is_passing else unserved_since or time.monotonic()
            if unserved_since and time.monotonic() > unserved_since + _PATIENCE:
                raise WrongCall(
                    f"{occupied.cause}, and does not serve {service}",
                    f"Start it again with that service. {meanwhile}",
                ) from None
        time.sleep(_TICK)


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
