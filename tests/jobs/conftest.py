import time
from contextlib import ExitStack

import pytest

from ismstream.jobs.requests import JobRequests
from ismstream.operations import job_wait as job_run
from ismstream.state.jobs import Request
from ismstream.state.store import State
from tests.rig import Rig, write_yaml
from tests.servers import until


class Yard:
    """A project of batch services. Direct jobs run in this process, and the others in one `run` that stays up."""

    def __init__(self, rig):
        self.rig = rig
        self.systems = rig.systems

    def service(self, name="load", /, source=None, sinks=None, **sections):
        source = {"system": "source", **(source or {})}
        source = source if {"table", "query"} & set(source) else {"settle": "0s", **source}
        sinks = {
            sink: one if "topic" in one else {"system": "target", **one} for sink, one in (sinks or {"out": {}}).items()
        }
        write_yaml(
            self.rig.folder / "topics" / f"{name}.yaml", {"kind": "batch", "source": source, "sinks": sinks, **sections}
        )

    def desk(self, act):
        project = self.rig.project
        with State(project.settings) as state:
            return act(JobRequests(project, state, "a test"))

    def request(self, name="load", id_=None, **request):
        return self.desk(lambda desk: desk.request(name, id_, Request(**request)))

    def status(self, id_):
        return self.desk(lambda desk: desk.status(id_))

    def ended(self, id_, state="succeeded"):
        project = self.rig.project
        with State(project.settings) as opened:
            desk = JobRequests(project, opened, "a test")
            if project.services[desk.status(id_).service].is_direct and not self.rig.runs:
                job_run.wait_for_job(project, opened, desk, id_, lambda _: None)
            elif not self.rig.runs:
                self.rig.start()
            job = until(
                lambda: time.sleep(0.05) or (not (now := desk.status(id_)).is_open and now), 120, f"{id_} to end"
            )
        assert job.state == state, job.error
        return job

    def run(self, name="load", state="succeeded", **request):
        return self.ended(self.request(name, **request), state)

    def fails(self, name="load", **request):
        return self.run(name, "failed", **request)

    def retry(self, job, state="succeeded", accept=False):
        self.desk(lambda desk: desk.retry(job.id, accept=accept))
        return self.ended(job.id, state)


@pytest.fixture
def yard(rig):
    return Yard(rig)


@pytest.fixture
def depot(tmp_path):
    """For direct transfers, which need no Kafka."""
    with ExitStack() as stack:
        rig = Rig(tmp_path / "project")
        stack.callback(rig.close)
        yield Yard(rig)
