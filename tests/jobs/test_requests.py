"""Ids, parameters, tasks and schedules, on direct jobs."""

import json
import signal
from datetime import datetime

import pytest

from ismstream.jobs.schedule import due_id
from ismstream.model.errors import WrongCall
from ismstream.model.faults import Point
from ismstream.model.parameters import read_pairs
from tests.servers import until


@pytest.fixture
def log(depot, place, scratch):
    depot.source, depot.target, db = place(), place(), scratch()
    (depot.source.folder / "a.dat").write_text("a")
    depot.systems(source=depot.source, target=depot.target, db=db)
    db.run("create table log (n integer primary key, text)")
    db.lines = lambda: db.column("select text from log order by n")
    return db


def note(text, table="log"):
    return {"system": "db", "sql": f"insert into {table} (text) values ({text})"}


def test_ism_pairs():
    assert read_pairs(["a=1&b=x=y", "c=R&D", "d=1\\&e=2"]) == {"A": "1", "B": "x=y", "C": "R&D", "D": "1&e=2"}
    for wrong, cause in (("a", "no value"), ("a=1&A=2", "twice"), ("proc_dt=1", "built in")):
        with pytest.raises(ValueError, match=cause):
            read_pairs([wrong])


def test_the_commands(depot, log):
    depot.service(
        sinks={"out": {"file": "#day#_#SRC_FILE_NAME#"}}, pre_tasks=[note("#x#")], post_tasks=[note("#x# || #y#")]
    )
    assert "Give it with --pre-param X=" in depot.rig.cli("batch", "run", "load", "--source-file", "a.dat", status=2)
    request = ["batch", "run", "load", "--id", "one", "--source-file", "*.dat", "--param", "day=mon&y=!"]
    request += ["--pre-param", "x=it's", "--post-param", "x=after"]
    assert "job one succeeded: 1 byte of 1 file" in depot.rig.cli(*request)
    assert "job one succeeded" in depot.rig.cli(*request)
    assert (depot.target.names(), log.lines()) == (["mon_a.dat"], ["it's", "after!"])
    assert "other parameters" in depot.rig.cli(*request[:-1], "x=2", status=2)
    [job] = json.loads(depot.rig.cli("batch", "list", "--json"))["jobs"]
    assert (job["id"], job["state"], job["attempts"], len(job["history"])) == ("one", "succeeded", 1, 3)
    assert "there is no job two" in depot.rig.cli("batch", "retry", "two", status=2)
    assert "files are moved as they are" in depot.rig.cli("check")


def test_tasks_fail_the_job_and_a_retry_repeats_none_that_succeeded(depot, log):
    (depot.source.folder / "b.dat").write_text("b")
    post_tasks = [note("#SRC_FILE_NAME# || #FILE_SIZE#"), note("'late'", "later"), note("'last'")]
    depot.service(
        source={"file": "*.dat"}, pre_tasks=[note("'first'"), note("'soon'", "sooner")], post_tasks=post_tasks
    )
    job = depot.fails()
    assert job.error.startswith("pre task 2 (sql)")
    assert (depot.target.names(), log.lines()) == ([], ["first"])
    log.run("create table sooner (text)")
    (depot.target.folder / "b.dat").write_text("in the way")
    assert "exists already" in depot.retry(job, "failed").error
    assert (depot.target.names(), log.lines()) == (["b.dat"], ["first"])
    (depot.target.folder / "b.dat").unlink()
    assert depot.retry(job, "failed").error.startswith("post task 2 (sql)")
    assert depot.target.names() == ["a.dat", "b.dat"]
    log.run("create table later (text)")
    depot.retry(job)
    assert (log.lines(), log.count("sooner"), log.count("later")) == (["first", "a.dat1", "b.dat1", "last"], 1, 1)


def test_built_in_parameters_and_the_handler(depot, log):
    (depot.rig.folder / "adding.py").write_text(
        "def change(stage, parameters):\n    parameters.pop('GONE')\n    parameters['stage'] = stage\n"
        "def keep(parameters):\n    import json; open(__file__ + '.log', 'a').write(json.dumps(parameters) + '\\n')\n"
    )
    tasks = [{"handler": "adding:keep"}]
    depot.service(
        source={"file": "a.dat"},
        sinks={"out": {"file": "#stage#_#JOB_ID#_{yyyy}"}},
        parameters={"gone": "1", "kept": "2"},
        parameter_handler="adding:change",
        pre_tasks=tasks,
        post_tasks=tasks,
    )
    depot.run(id_="one")
    depot.run(id_="two")
    pre, first, _, second = map(json.loads, (depot.rig.folder / "adding.py.log").read_text().splitlines())
    assert (pre["STAGE"], first["STAGE"], first["KEPT"], "GONE" in first) == ("pre", "post", "2", False)
    assert (first["RULE_ID"], first["SRC_FILE_NAME"], pre["PROC_END_TIME"]) == ("load", "a.dat", None)
    assert first["TGT_FILE_NAME"] == f"{depot.target.folder}/main_one_{first['PROC_DT'][:4]}"
    assert first["PREV_PROC_START_TIME"] == first["PREV_PROC_END_TIME"] == "1970-01-01 00:00:00"
    assert second["PREV_PROC_START_TIME"] == first["PROC_START_TIME"] <= first["PROC_END_TIME"]
    assert first["PROC_END_TIME"] <= second["PREV_PROC_END_TIME"] <= second["PROC_START_TIME"]


def test_a_signal_cancels_and_a_timeout_fails_and_nothing_lands(depot, log):
    (depot.source.folder / "a.dat").write_bytes(bytes(20_000_000))
    depot.service(source={"file": "a.dat", "delete": True}, post_tasks=[note("'done'")])
    depot.rig.arm(Point.JOB_COPYING, "delay 1")
    run = depot.rig.start("run", "load", "--id", "one", command="batch")
    until(depot.target.names)
    run.process.send_signal(signal.SIGINT)
    assert run.process.wait(30) == 1
    assert "job one cancelled" in run.log
    depot.service(source={"file": "a.dat", "delete": True}, post_tasks=[note("'done'")], timeouts={"job": "1s"})
    assert "more than 1 s (timeouts.job), and was copying a.dat" in depot.rig.cli("batch", "retry", "one", status=1)
    assert ("a.dat" in depot.target.names(), depot.source.names(), log.lines()) == (False, ["a.dat"], [])
    with (depot.source.folder / "a.dat").open("ab") as file:
        file.write(b"more")
    depot.rig.runs.clear()
    depot.service(source={"file": "a.dat"})
    job = depot.status("one")
    assert "has changed since the job began" in depot.retry(job, "failed").error
    depot.retry(job, accept=True)
    assert depot.target.files() == {"a.dat": bytes(20_000_000) + b"more"}


def test_a_waiting_job_is_cancelled_at_once(depot, log):
    depot.service(source={"file": "a.dat"})
    id_ = depot.request()
    depot.desk(lambda desk: desk.cancel(id_))
    assert depot.status(id_).state == "cancelled"
    with pytest.raises(WrongCall, match="not a job's id"):
        depot.request(id_="a b")


def test_a_schedule_is_due_for_two_minutes_in_its_zone(depot, log):
    depot.service(source={"file": "a.dat", "timezone": "Asia/Seoul"}, schedule="30 2 * * *")

    def due(moment):
        return due_id(
            "load", depot.rig.project.batch("load"), datetime.fromisoformat(f"2030-01-02T{moment}+09:00").timestamp()
        )

    assert [due(at) for at in ("02:29:59.5", "02:30:00", "02:31:59", "02:32:01")] == [
        None,
        *["load-20300101T1730Z"] * 2,
        None,
    ]


def test_a_schedule_fires_once_on_two_hosts(depot, log, scratch):
    depot.rig.configure(state=scratch("postgresql").url, kafka={"bootstrap.servers": "127.0.0.1:9"})
    depot.service(
        source={"file": "a.dat", "timezone": "UTC"}, sinks={"out": {"if_exists": "append"}}, schedule="30 2 * * *"
    )
    depot.rig.set_clock("2030-01-02T02:30:00+00:00")
    runs = [depot.rig.start("--role", "producer") for _ in range(2)]
    first = until(lambda: next((run for run in runs if "succeeded" in run.log), None))
    first.stop()
    depot.rig.set_clock("2030-01-02T02:30:30+00:00")
    depot.run()
    depot.rig.set_clock("2030-01-03T02:30:00+00:00")
    until(lambda: depot.target.files().get("a.dat") == b"aaa")
    assert len(depot.desk(lambda desk: desk.newest(None, 10))) == 3


def test_a_job_that_has_delivered_keeps_its_shape_and_is_not_repeated_by_the_schedule(depot, log):
    config = {
        "source": {"file": "#run_time#.dat", "delete": False},
        "parameters": {"run_time": "a"},
        "post_tasks": [note("1", "later")],
    }
    depot.service(sinks={"out": {"if_exists": "append"}}, **config)
    job = depot.fails()
    assert f"the job {job.id} has delivered rows of a.dat" in depot.fails(scheduled=True).error
    depot.service(sinks={"out": {"if_exists": "append"}, "new": {"file": "b.dat"}}, **config)
    assert "has other sinks" in depot.retry(job, "failed").error
    assert depot.target.files() == {"a.dat": b"a"}


def test_a_task_that_outlasts_the_job_is_waited_for_and_not_repeated(depot, log):
    slow = {"command": ["sh", "-c", "sleep 2; echo once >> ran"]}
    depot.service(source={"file": "a.dat"}, pre_tasks=[slow], timeouts={"job": "1s"})
    job = depot.fails()
    assert (depot.rig.folder / "ran").read_text() == "once\n"
    depot.service(source={"file": "a.dat"}, pre_tasks=[slow])
    depot.retry(job)
    assert (depot.rig.folder / "ran").read_text() == "once\n"
