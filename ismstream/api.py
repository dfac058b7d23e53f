"""The Python API: the command line's operations, for a scheduler or a test. This import path is public."""

import datetime
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ismstream.config.loader import read_project
from ismstream.config.project import Project
from ismstream.jobs.requests import JobRequests, JobStatus
from ismstream.model.errors import IsmError, WrongCall
from ismstream.model.parameters import as_one_text, check_own_name
from ismstream.operations.backfill.requests import BackfillRequests, Planned
from ismstream.operations.check.project import Result, check_project
from ismstream.operations.job_wait import wait_for_job
from ismstream.operations.status import ServiceStatus, project_status
from ismstream.operations.verify.verdict import Verdict
from ismstream.operations.verify.verifier import verify
from ismstream.state.audit import local_caller
from ismstream.state.jobs import Request
from ismstream.state.store import State
from ismstream.supervisor.supervisor import Supervisor

__all__ = ["JobFailed", "JobStatus", "OpenProject", "Result", "RunFailed", "ServiceStatus", "Verdict", "Verification"]


class RunFailed(IsmError):
    """`run(until_idle=True)` has ended without delivering everything."""


class JobFailed(IsmError):
    """A job has not succeeded. Running it again with the same id goes on after its last committed block."""

    def __init__(self, job: JobStatus) -> None:
        super().__init__(f"the job {job.id} is {job.state}: {job.error or job.trouble or 'it was stopped'}")
        self.job = job


@dataclass(frozen=True)
class Verification:
    sinks: list[Verdict]

    @property
    def is_equal(self) -> bool:
        """Whether some table was compared, and no sink differs, lacks rows or has stopped."""
        return any(sink.compared for sink in self.sinks) and not any(sink.has_failed for sink in self.sinks)


class OpenProject:
    """A project's folder. Each method reads the configuration anew and keeps nothing open. Any thread may call it."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = read_project(Path(folder).expanduser()).folder

    def _read(self, services: Sequence[str] = ()) -> Project:
        return read_project(self.folder).only([services] if isinstance(services, str) else list(services))

    def check(self, services: Sequence[str] = ()) -> list[Result]:
        """Try the configuration, the connections and the preconditions. A finding raises nothing."""
        project = self._read(services)
        broken = [Result(name, "config", "error", text) for name, text in project.broken.items()]
        return [*broken, *check_project(project)]

    def run(
        self, services: Sequence[str] = (), *, until_idle: bool = False, stop: threading.Event | None = None
    ) -> None:
        """Run the services in processes of their own, without the console, until `stop` is set or a signal comes.

        With `until_idle` it returns once all is delivered, and raises `RunFailed` if it ends in any other way.
        """
        project = self._read(services).whole()
        if not project.services:
            raise WrongCall("there is no service to run", "Add a topic config such as topics/orders.yaml.")
        supervisor = Supervisor(project, is_embedded=True)
        supervisor.run(lambda: until_idle, stop)
        if until_idle and not supervisor.has_delivered:
            causes = [f"{one.name}: {one.error}" for one in project_status(project) if one.error]
            raise RunFailed("; ".join(causes) or "it was stopped before all was delivered")

    def status(self, services: Sequence[str] = ()) -> list[ServiceStatus]:
        """The fields of `ismstream status --json`."""
        return project_status(self._read(services))

    def verify(self, service: str, *, sinks: Sequence[str] = (), limit: int = 100) -> Verification:
        """Compare the mapped source with each table target. It lists up to `limit` rows of each kind of difference."""
        project = self._read()
        return Verification(list(verify(project, service, project.sinks(service, list(sinks) or None), limit)))

    def backfill(
        self,
        service: str,
        *,
        sinks: Sequence[str] = (),
        tables: Sequence[str] = (),
        where: str | None = None,
        rate: int | None = None,
    ) -> None:
        """Read the source again into sinks that lack it, and wait for that. Raises unless it succeeds."""
        self._carry_out(service, lambda requests: requests.plan(sinks, tables, where, rate)).require_whole()

    def repair(self, service: str, *, sinks: Sequence[str] = (), rate: int | None = None) -> Verification:
        """Correct the rows that differ, and compare again."""
        self._carry_out(service, lambda requests: requests.plan_repair(sinks, (), rate))
        return self.verify(service, sinks=sinks)

    def _carry_out(self, service: str, plan: Callable[[BackfillRequests], Planned]) -> Planned:
        project = self._read()
        with State(project.settings) as state:
            planned = plan(requests := BackfillRequests(project, state, service, local_caller()))
            if planned.id:
                requests.start(planned.id)
                requests.wait(lambda _: None)
        return planned

    def run_job(
        self,
        service: str,
        *,
        id: str | None = None,
        params: Mapping[str, object] | None = None,
        source_file: str | None = None,
        target_file: str | None = None,
        date: datetime.date | str | None = None,
    ) -> JobStatus:
        """Request a job and wait for it, with workers of its own if none are up. Raises `JobFailed` unless it succeeds.

        An id that was used before retries that job, and does nothing if it has succeeded.
        """
        try:
            given = {check_own_name(name): str(as_one_text(value)) for name, value in (params or {}).items()}
        except ValueError as error:
            raise WrongCall(f"params: {error}") from None
        project = self._read()
        with State(project.settings) as state:
            requests = JobRequests(project, state, local_caller())
            requested = requests.request(
                service, id, Request(source_file, target_file, given, date=str(date) if date else None)
            )
            job = wait_for_job(project, state, requests, requested, lambda _: None)
        if job.state != "succeeded":
            raise JobFailed(job)
        return job
