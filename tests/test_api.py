"""The Python API, called as a scheduler would: from a thread of another program."""

import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from importlib.resources import files

import pytest

import ismstream
from ismstream.api import JobFailed, RunFailed
from ismstream.errors import WrongCall
from tests.rig import write_yaml
from tests.servers import until


def test_it_has_a_version_and_types():
    assert ismstream.__version__ == version("ismstream")
    assert files("ismstream").joinpath("py.typed").is_file()


def test_a_folder_without_a_project_is_refused(tmp_path):
    with pytest.raises(WrongCall, match=r"there is no ismstream\.yaml"):
        ismstream.open_project(tmp_path)


def test_check_raises_nothing_for_a_finding(local_rig, scratch):
    local_rig.systems(source=scratch(), target=scratch())
    local_rig.service()
    local_rig.service("typo", source={"serail": "seq"})
    errors = {one.service: one.text for one in ismstream.open_project(local_rig.folder).check() if one.level == "error"}
    assert "serail" in errors["typo"] and "orders" in errors


def test_a_service_is_run_verified_and_stopped(rig, scratch):
    source, target = scratch().make_orders(20), scratch().make_copy()
    rig.systems(source=source, target=target)
    rig.service()
    project, stop = ismstream.open_project(rig.folder), threading.Event()
    project.run(until_idle=True)
    assert (project.status()[0].serial, project.verify("orders").is_equal) == (20, True)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(project.run, stop=stop)
        try:
            source.add_orders(5)
            until(lambda: project.status("orders")[0].serial == 25)
        finally:
            stop.set()
        running.result()
    target.run("delete from copy where seq = 3")
    assert (project.verify("orders").is_equal, project.verify("orders").sinks[0].missing) == (False, 1)

    target.run("drop table copy")
    source.add_orders(1)
    with pytest.raises(RunFailed, match=r"orders: .*copy"):
        project.run(until_idle=True)


def test_a_job_that_fails_raises_and_its_id_retries_it(local_rig, place):
    local_rig.systems(source=(source := place()), target=(target := place()))
    config = {
        "source": {"system": "source", "file": "#branch#.txt", "settle": "0s"},
        "sinks": {"out": {"system": "target"}},
    }
    write_yaml(local_rig.folder / "topics/send.yaml", {"kind": "batch", **config})
    project = ismstream.open_project(local_rig.folder)
    with pytest.raises(JobFailed, match=r"seoul\.txt") as failure:
        project.run_job("send", id="pay-0131", params={"branch": "seoul"})
    assert failure.value.job.state == "failed"
    (source.folder / "seoul.txt").write_text("paid")
    job = project.run_job("send", id="pay-0131", params={"branch": "seoul"})
    assert (job.state, job.attempts, target.files()) == ("succeeded", 2, {"seoul.txt": b"paid"})
