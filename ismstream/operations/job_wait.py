"""Waits for a job to end."""

from collections.abc import Callable

from ismstream.config.project import Project
from ismstream.jobs.requests import JobRequests, JobStatus
from ismstream.operations.own_workers import serve_until
from ismstream.state.store import State
from ismstream.supervisor.supervisor import stop_signals


def wait_for_job(
    project: Project, state: State, requests: JobRequests, id_: str, show: Callable[[JobStatus], None]
) -> JobStatus:
    """A first signal cancels the job, and a second stops waiting for that."""
    status, handled = requests.status(id_), 0

    def is_over() -> bool:
        nonlocal status, handled
        if signals and not handled:
            handled = 1
            requests.cancel(id_)
        show(status := requests.status(id_))
        return not status.is_open or status.is_stuck or len(signals) > 1

    with stop_signals() as signals:
        serve_until(project, state, status.service, is_over, f"The job {id_} waits until then.")
    return status
