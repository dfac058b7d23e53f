"""A producer begins a job again while the thread of its earlier attempt still runs."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ismstream.jobs.agent_client import transfer_for
from ismstream.jobs.attempt import Attempt
from ismstream.jobs.file_transfer import TargetFile, write_if_admitted
from ismstream.jobs.parameters import of_stage
from ismstream.jobs.source import JobSource
from ismstream.jobs.target_files import TargetFiles, planned_files
from ismstream.model.errors import Superseded
from ismstream.producers.source import LeaseHolder, SourceContext
from ismstream.sinks.file.job_sink import JobFileSink
from ismstream.sinks.file.sink import connection_of
from ismstream.state.store import State


@pytest.fixture
def begin(depot, place, scratch):
    depot.systems(source=scratch().make_orders(1), target=place())
    depot.service(source={"table": "orders"}, sinks={"out": {"file": "out.csv"}})
    id_, project = depot.request(), depot.rig.project
    with State(project.settings) as state:
        task = state.tasks.get("load")
        assert state.tasks.lease("me", [task.id])
        state.jobs.begin(state.jobs.get(id_), task, "me", 1.0, afresh=False)
        yield lambda: Attempt(SimpleNamespace(project=project, state=state), "me", state.jobs.get(id_))


def plan(attempt, parameters):
    with closing(transfer_for(attempt.project, None)) as transfer:
        TargetFiles(attempt, transfer).plan({**parameters, "SRC_TABLE_NAME": "orders"}, None, has_begun=False)


def test_an_abandoned_attempt_leaves_the_next_one_s_plan_and_work_file_alone(begin):
    plan(first := begin(), parameters := of_stage(first, "main"))
    first.abandon()
    plan(second := begin(), parameters)
    [planned] = planned_files(second.steps)
    with closing(transfer_for(second.project, None)) as transfer, transfer.connection("target").use() as store:
        store.write(planned["temp"], [b"seq\n1\n"])
        for late in (lambda: plan(first, parameters), lambda: first.note({"shape": "another"})):
            with pytest.raises(Superseded):
                late()
        assert (store.size(planned["temp"]), begin().steps.keys()) == (6, second.steps.keys())


def test_a_task_that_ends_after_its_attempt_still_counts(begin):
    (first := begin()).once("task post 1", first.abandon)
    assert begin().steps == {"task post 1": True}


def test_a_sink_gives_way_when_its_block_s_job_is_between_two_plans(begin):
    project, jobs, job = (attempt := begin()).project, attempt.state.jobs, attempt.job
    sink = JobFileSink(project, "load", "out", connection_of(project, "load", "out", "target"), jobs)
    with pytest.raises(Superseded, match="begun again"):
        sink.render(SimpleNamespace(block=object(), entry=SimpleNamespace(number=1, period=job.number, table="orders")))


def test_an_abandoned_copy_does_not_empty_the_next_one_s_file(begin):
    (first := begin()).abandon()
    with closing(transfer_for(first.project, None, admit=first.landing)) as transfer:
        target = transfer.aim(TargetFile("target", "out.dat", "tag", "fail", None, None, None), False, True)
        with transfer.writing(target) as store:
            store.write(target.path.replace("out", "in"), [b"old"])
            store.write(target.temp, [b"new"])
        [file], _ = transfer.find("target", "in.dat")
        with pytest.raises(Superseded):
            transfer.copy(file, target, False)
        with transfer.writing(target) as store:
            assert store.part(target.temp, 0, 3) == b"new"


def test_an_attempt_is_abandoned_once_its_file_is_open_whichever_thread_reads_the_bytes(begin):
    first = begin()

    def write(chunks):
        abandoned = threads.submit(first.abandon)
        with pytest.raises(TimeoutError):
            abandoned.result(0.2)
        assert threads.submit(next, chunks).result() == b"a"
        abandoned.result(30)

    with ThreadPoolExecutor(2) as threads:
        write_if_admitted(first.landing, write, iter([b"a", b"b"]))


def test_an_abandoned_resend_voids_no_block(begin, monkeypatch):
    (first := begin()).abandon()
    voided, holder = [], LeaseHolder(first.state, first.state.tasks.get("load"), "me")
    monkeypatch.setattr(first.state.job_blocks, "rewind", lambda *job: voided.append(job) or 0)
    source = JobSource(SourceContext(first.project, "load", None, holder), first.landing)
    with pytest.raises(Superseded):
        source.reread(SimpleNamespace(number=1, period=first.job.number))
    assert voided == []


def test_a_job_of_a_restored_state_database_does_not_end_another_that_has_its_number(begin):
    jobs, job = (attempt := begin()).state.jobs, attempt.job
    with pytest.raises(Superseded):
        jobs.note(other := replace(job, id="other"), "me", {"task post 1": True})
    jobs.end(other, "succeeded", {}, 2.0)
    assert (jobs.get(job.id).state, jobs.steps(job.number)) == ("running", {})
