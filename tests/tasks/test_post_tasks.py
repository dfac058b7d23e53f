"""Post tasks of every kind, with a table's name that would break out of any careless template."""

import json
import sys
import threading
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from xml.etree import ElementTree

import psutil
import pytest

from ismstream.model.errors import Misconfigured, Unavailable, WrongCall
from ismstream.model.faults import Point
from ismstream.model.parameters import OF_TASK
from ismstream.operations.check.project import check_project
from tests.direct import Dial
from tests.file_servers import Pyftpdlib
from tests.receiver import copy_until_killed, filed
from tests.servers import is_alive, until

HOSTILE = 'o\'); drop table t;-- $(touch x) `id` <&> %s #END_SEQ# "한"\r\nX: y'
RECORDER = """
import json, sys
def record(*values):
    with open(__file__ + "l", "a") as file:
        print(json.dumps(values), file=file)
def shout(message, parameters):
    return {"message": message.upper(), "count": parameters["DATA_COUNT"]}
def hostile(period):
    return {hostile}
if __name__ == "__main__":
    record(*sys.argv[1:])
""".replace("{hostile}", repr(HOSTILE))
LOG = "insert into loads values (#JOB_ORDER#, #DATA_COUNT#)"
FILE = {"system": "out", "file": "orders_#JOB_ORDER#.csv"}
OK = {"system": "out", "file": "#TGT_FILE_NAME#.ok"}


class Recorder:
    """A module for handlers and a script for commands, which write down what they are given."""

    def __init__(self):
        self.name = f"recorder{uuid.uuid4().hex[:8]}"
        self.modules = {self.name: RECORDER}

    def command(self, *arguments, folder="."):
        return [sys.executable, "-S", f"{folder}/{self.name}.py", *arguments]

    def calls(self, rig):
        file = rig.folder / f"{self.name}.pyl"
        return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


@pytest.fixture
def recorder():
    return Recorder()


@pytest.fixture
def web():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.requests.append((self.path, self.headers, self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.statuses.pop(0) if server.statuses else 204)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.statuses, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def with_loads(database):
    database.run("create table loads (job integer check (job < 900), n integer)")
    return database


def test_every_kind_end_to_end_with_hostile_text(rig, scratch, place, kafka, web, recorder):
    source, postgres, mariadb = scratch().make_orders(3), scratch("postgresql"), scratch("mysql")
    out, ssh, topic = place("pyftpdlib"), place("openssh"), f"calls-{uuid.uuid4().hex[:8]}"
    for database in (postgres, mariadb):
        database.run("create table t (way text, said text, n integer)")
    postgres.run("create procedure note(x text, y integer) language sql as $$ insert into t values ('call', x, y) $$")
    mariadb.run("create procedure note(x text, y integer) begin insert into t values ('call', x, y); select 1; end")
    (rig.folder / f"{recorder.name}.py").write_text(RECORDER)
    rig.systems(source=source, postgres=postgres, mariadb=mariadb, out=out, ssh=ssh)
    name, arguments = "#SRC_TABLE_NAME#", ["#SRC_TABLE_NAME#", "--file=#TGT_FILE_NAME#"]
    in_sql = [
        {"system": system, **task}
        for system in ("postgres", "mariadb")
        for task in (
            {"sql": "insert into t values ('sql', '#TGT_FILE_NAME#', #DATA_COUNT#)"},
            {"sql": "update t set n = 0 where way = 'none'"},
            {"procedure": "note(#TGT_FILE_NAME#, #END_SEQ#)"},
        )
    ]
    tasks = [
        {"command": recorder.command("here", *arguments)},
        {"system": "ssh", "command": recorder.command("there", *arguments, folder=rig.folder)},
        {"handler": f"{recorder.name}:record"},
        {
            "url": f"{web.url}/a/{name}?q={name}",
            "headers": {"X-Table": name},
            "message": {"t": name, "n": "#DATA_COUNT#"},
        },
        {"url": web.url, "message": f'{{"t": "{name}"}}'},
        {"url": web.url, "message": f'<load t="{name}">{name}</load>'},
        {"topic": topic, "message": f"got {name}", "message_handler": f"{recorder.name}:shout"},
        {"system": "out", "file": "#TGT_FILE_NAME#.ok", "content": f"{name} #FILE_SIZE#", "encoding": "cp949"},
    ]
    file = 'o\'); drop table t;-- $(touch x) `id` %s "한".csv'
    reading = {"query": "select * from orders", "table_handler": f"{recorder.name}:hostile"}
    rig.service(source=reading, sinks={"file": {"system": "out", "file": file}}, post_tasks=in_sql + tasks)
    assert [one.text for one in check_project(rig.project) if one.level == "error"] == []
    rig.deliver()

    path, size = f"/{out.folder.name}/{file}", len(out.files()[file])
    for database in (postgres, mariadb):
        assert database.run("select * from t") == [("sql", path, 3), ("call", path, 3)]
    here, there, [parameters] = recorder.calls(rig)
    assert (here, there) == (["here", HOSTILE, f"--file={path}"], ["there", HOSTILE, f"--file={path}"])
    assert (set(parameters), parameters["SRC_TABLE_NAME"], parameters["FILE_SIZE"]) == (set(OF_TASK), HOSTILE, size)
    (target, headers, body), (_, _, as_json), (_, _, as_xml) = web.requests
    assert unquote(urlsplit(target).path) == f"/a/{HOSTILE}"
    assert (parse_qs(urlsplit(target).query), unquote(headers["X-Table"])) == ({"q": [HOSTILE]}, HOSTILE)
    assert (json.loads(body), json.loads(as_json), headers["X"]) == ({"t": HOSTILE, "n": 3}, {"t": HOSTILE}, None)
    assert ElementTree.fromstring(as_xml).text == HOSTILE.replace("\r", "")
    [(key, value)] = kafka.records(topic)
    assert (key, json.loads(value)) == (b"orders", {"message": f"got {HOSTILE}".upper(), "count": 3})
    assert out.files()[f"{file}.ok"] == f"{HOSTILE} {size}".encode("cp949")
    assert (len(out.names()), ssh.names(), (rig.folder / "x").exists()) == (2, [], False)


def test_the_thirteen_parameters(direct, scratch, place, recorder):
    source, target, out = scratch(), scratch(), place()
    source.run("create table orders (seq integer, day text)")
    source.insert("orders", [(1, "20240130"), (2, "20240130"), (5, "20240130"), (1, "20240131")])
    reading = {"fetch_count": 2, "reset": "system_date", "date_column": "day", "start_date": "20240130"}
    sinks = {
        "copy": {"table": "copy_{MMdd}", "create": True},
        "file": {"system": "out", "file": "{dd}.csv", "if_exists": "append"},
    }
    tasks = [{"handler": f"{recorder.name}:record"}, {"handler": f"{recorder.name}:record", "when": "end_reached"}]
    clock = Dial("2024-01-31T03:00:00+00:00")
    reading["timezone"] = "Asia/Seoul"
    run = direct(source, target, clock, {"out": out}, recorder.modules, source=reading, sinks=sinks, post_tasks=tasks)
    run.copy()
    calls = [parameters for [parameters] in recorder.calls(run.rig)]
    assert len({call.pop("IDEMPOTENCY_KEY") for call in calls}) == 5
    assert all(call.pop("PROC_END_TIME") > "2024-01-31 12:00:00" for call in calls)
    assert calls[1] == {
        "SERVICE_ID": "orders", "SRC_TABLE_NAME": "orders", "TGT_TABLE_NAME": "copy_0130", "PROC_DT": "20240130",
        "TGT_FILE_NAME": f"{out.folder}/30.csv", "FILE_SIZE": len(out.files()["30.csv"]), "JOB_ORDER": 2,
        "START_SEQ": 5, "END_SEQ": 5, "DATA_COUNT": 1, "END_REACHED": "false", "PROC_START_TIME": "2024-01-31 12:00:00",
    }  # fmt: skip
    order = [(call["PROC_DT"][-2:], call["JOB_ORDER"], call["DATA_COUNT"], call["END_REACHED"]) for call in calls]
    assert order == [("30", 1, 2, "false"), ("30", 2, 1, "false"), *[("30", 3, 0, "true")] * 2, ("31", 1, 1, "false")]


@pytest.mark.parametrize(
    "dialects", ["sqlite same", "mysql same", "sqlite postgresql", "postgresql sqlite", "postgresql mysql"]
)
def test_a_failing_sql_task_leaves_no_row_of_its_block(direct, scratch, place, dialects):
    of_target, of_task = dialects.split()
    source, target, out = scratch().make_orders(25), scratch(of_target).make_copy(), place()
    audit = with_loads(target if of_task == "same" else scratch(of_task))
    tasks = [{"system": "audit", "sql": sql} for sql in (LOG, "insert into loads values (#JOB_ORDER# * 500, 0)")]
    service = {"source": {"fetch_count": 10}, "sinks": {"copy": {}, "file": FILE}}
    run = direct(source, target, systems={"audit": audit, "out": out}, post_tasks=tasks, **service)
    with pytest.raises(Misconfigured, match=r"block 2: post task 2 \(sql\)"):
        run.copy()
    assert target.copied() == filed(out) == source.orders()[:10]
    assert (audit.run("select * from loads"), audit.prepared()) == ([(1, 10), (500, 0)], [])
    run.rig.service(post_tasks=tasks[:1], **service)
    run.restart()
    run.copy()
    assert target.copied() == filed(out) == source.orders()
    assert audit.run("select * from loads where job < 500") == [(1, 10), (2, 10), (3, 5)]


@pytest.mark.parametrize("dialect", ["sqlite", "postgresql"])
def test_under_kills_sql_runs_once_and_other_tasks_at_least_once_by_one_key(direct, scratch, place, recorder, dialect):
    source, audit, out = scratch().make_orders(), with_loads(scratch(dialect)), place()
    target, later = scratch("postgresql").make_copy(), {"handler": f"{recorder.name}:record"}
    service = {"sinks": {"copy": {}, "file": FILE}, "post_tasks": [{"system": "audit", "sql": LOG}, later, later]}
    run = direct(source, target, systems={"audit": audit, "out": out}, modules=recorder.modules, **service)
    points = [Point.TASK_JOINED, Point.BRANCH_PREPARED, Point.BEFORE_DECISION, Point.DECIDED, Point.FILE_PUBLISHED]
    kills = [*((point, 0) for point in points), (Point.TASK_DUE, 0), (Point.TASK_DUE, 1), (Point.TASK_RAN, 1)]
    for point, passes in kills:
        source.add_orders(2)
        assert copy_until_killed(run, point, f"kill {passes}")
        assert all(call["END_SEQ"] <= len(target.copied()) for [call] in recorder.calls(run.rig))
        run.copy()
    assert audit.run("select * from loads") == [(job, 2) for job in range(1, 9)]
    *keys, repeated = [call["IDEMPOTENCY_KEY"] for [call] in recorder.calls(run.rig)]
    assert [int(key.partition("-")[0]) for key in keys] == sorted([*range(1, 9)] * 2)
    assert (len(set(keys)), repeated) == (16, keys[-1])


def test_a_key_stays_with_its_task_when_the_list_is_corrected(direct, scratch, web):
    first, second = {"url": f"{web.url}/first"}, {"url": f"{web.url}/second"}
    run = direct(scratch().make_orders(1), scratch().make_copy())
    web.statuses = [400] * 3
    for tasks in ([first, second], [{**first, "timeout": "5m"}, second], [second]):
        run.rig.service(post_tasks=tasks)
        run.restart()
        with pytest.raises(Misconfigured, match="status 400"):
            run.copy()
    keys = [headers["Idempotency-Key"] for _, headers, _ in web.requests]
    assert keys[0] == keys[1] != keys[2]


def test_a_pending_task_outlives_the_renaming_of_its_sink(direct, scratch, place):
    out = place()
    run = direct(
        scratch().make_orders(1), systems={"out": out}, sinks={"a": FILE}, post_tasks=[{"command": "false"}, OK]
    )
    with pytest.raises(Misconfigured, match="status 1"):
        run.copy()
    run.rig.service(sinks={"b": FILE}, post_tasks=[OK])
    run.restart()
    run.copy()
    assert out.names() == ["orders_1.csv", "orders_1.csv.ok"]


def test_a_task_follows_its_file_to_the_fallback(direct, scratch):
    with Pyftpdlib() as first, Pyftpdlib() as second:
        out, spare = first.place(), second.place()
        systems = {"out": out.using(fallback=[spare.system["url"]])}
        run = direct(scratch().make_orders(1), systems=systems, sinks={"a": FILE}, post_tasks=[OK])
        first.crash()
        assert copy_until_killed(run, Point.TASK_DUE)
        first.start()
        run.copy()
        assert (out.names(), spare.names()) == ([], ["orders_1.csv", "orders_1.csv.ok"])


def test_a_task_that_is_added_again_begins_where_the_sinks_are(direct, scratch):
    source, audit = scratch().make_orders(1), with_loads(scratch("postgresql"))
    run = direct(source, scratch().make_copy(), systems={"audit": audit})
    for tasks in [[], [{"system": "audit", "sql": LOG}]] * 2:
        run.rig.service(post_tasks=tasks)
        run.restart()
        run.copy()
        source.add_orders(1)
    assert audit.column("select job from loads") == [2, 4]


def test_a_procedure_that_commits_is_found_out(direct, scratch):
    target = scratch("mysql").make_copy()
    target.run("create procedure hasty() commit")
    run = direct(scratch().make_orders(1), target, post_tasks=[{"system": "target", "procedure": "hasty"}])
    with pytest.raises(Misconfigured, match="has ended the block's transaction"):
        run.copy()


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo no such load >&2; exit 3", "ended with status 3: no such load"),
        ("sleep 3 & echo $! > $0; wait", "did not end"),
    ],
)
def test_a_command_fails_by_its_status_or_its_timeout(direct, scratch, place, tmp_path, remote, script, cause):
    task = {"command": ["sh", "-c", script, str(tmp_path / "pid")], "timeout": "1s"} | (
        {"system": "ssh"} if remote else {}
    )
    target = scratch().make_copy()
    run = direct(scratch().make_orders(3), target, systems={"ssh": place("openssh")}, post_tasks=[task])
    with pytest.raises(Misconfigured, match=rf"post task 1 \(command\): sh.* {cause}"):
        run.copy()
    assert (target.count("copy"), run.task.due.post_tasks_from) == (3, 1)
    if "sleep" in script and not remote:
        child = int((tmp_path / "pid").read_text())
        until(lambda: not psutil.pid_exists(child) or not is_alive(psutil.Process(child)), 1)


def test_http_is_retried_or_stops_by_its_status_and_shows_no_secret(direct, scratch, web):
    task = {"url": f"{web.url}/hook?token=s3cret", "headers": {"Authorization": "Bearer s3cret"}}
    run = direct(scratch().make_orders(1), scratch().make_copy(), post_tasks=[task])
    web.statuses = [503, 302, 403]
    for kind in (Unavailable, Misconfigured, Misconfigured):
        with pytest.raises(kind, match="answers with status") as failure:
            run.copy()
        assert "s3cret" not in str(failure.value)
    run.copy()
    assert len({(headers["Idempotency-Key"], body) for _, headers, body in web.requests}) == 1
    assert (len(web.requests), run.task.due.post_tasks_from) == (4, None)


def test_with_sinks_apart_a_task_waits_for_all_and_a_stopped_one_is_resumed(rig, scratch, place):
    source, target, out = scratch().make_orders(25), with_loads(scratch().make_copy()), place()
    rig.systems(source=source, target=target, out=out)
    count = "insert into loads select #JOB_ORDER#, count(*) from copy where seq <= #END_SEQ#"
    tasks = [{"system": "target", "sql": count, "afterwards": True}, {"command": "cp #TGT_FILE_NAME# taken/"}]
    sinks = {"file": FILE, "copy": {}}
    rig.service(source={"fetch_count": 10}, sinks=sinks, commit={"two_phase": False}, post_tasks=tasks)
    rig.start()
    assert "post task 2 (command): cp ended with status 1" in rig.reaches("failed")["error"]
    (rig.folder / "taken").mkdir()
    rig.cli("task", "resume", "orders")
    until(lambda: len(list((rig.folder / "taken").iterdir())) == 3)
    assert target.run("select * from loads") == [(1, 10), (2, 20), (3, 25)]


def test_parallel_workers_run_sql_in_each_commit_and_other_tasks_in_order(rig, scratch, recorder):
    source, target = scratch().make_orders(100), with_loads(scratch("postgresql").make_copy())
    (rig.folder / f"{recorder.name}.py").write_text(RECORDER)
    rig.systems(source=source, target=target)
    tasks = [{"system": "target", "sql": LOG}, {"handler": f"{recorder.name}:record"}]
    rig.service(source={"fetch_count": 5}, parallel={"checkpoint": 0}, post_tasks=tasks)
    rig.arm(Point.RENDERED, "delay 0.05")
    rig.arm(Point.DECIDED, "kill 7")
    rig.deliver()
    assert sorted(target.column("select job from loads")) == list(range(1, 21))
    assert list(dict.fromkeys(call["JOB_ORDER"] for [call] in recorder.calls(rig))) == list(range(1, 21))


TWO = {"sinks": {"a": {}, "b": {"table": "other"}}, "commit": {"two_phase": False}}


@pytest.mark.parametrize(
    ("task", "service", "cause"),
    [
        ({"system": "target", "sql": LOG}, TWO, "each sink has a commit of its own. Set afterwards: true"),
        ({"system": "source", "sql": LOG}, {}, "source and target are both SQLite.* afterwards: true"),
        ({"system": "target", "sql": LOG}, {"parallel": True, "sinks": {"f": FILE}}, "parallel mode"),
        ({"system": "target", "sql": "truncate loads"}, {}, "might end the transaction"),
        ({"system": "target", "sql": "delete from t where a = #NOPE#"}, {}, "#NOPE# is not a parameter"),
        ({"system": "target", "procedure": "p"}, {}, "SQLite has no stored procedures"),
        ({"system": "out", "sql": LOG}, {}, "out is not a database"),
        ({"system": "out", "command": "ls"}, {}, "runs on an ssh://"),
        ({"command": "a | b"}, {}, "no shell reads"),
        ({"command": "#SERVICE_ID# a"}, {}, "not the program"),
        ({"command": "cat #TGT_FILE_NAME#"}, {}, "needs a sink that writes a file"),
        ({**OK, "when": "end_reached"}, {"sinks": {"f": FILE}}, "the end of a period makes no file"),
        ({"url": "http://#SERVICE_ID#/"}, {}, "only after the host"),
        ({"command": "ls", "sql": LOG}, {}, "exactly one of"),
        ({"comand": "ls"}, {}, "Did you mean command"),
    ],
)
def test_a_task_that_cannot_work_is_refused(local_rig, task, service, cause):
    local_rig.systems(source="sqlite:///a.db", target="sqlite:///b.db", out="file:out")
    local_rig.service(post_tasks=[task], **service)
    with pytest.raises(WrongCall, match=rf"orders.yaml:\d+: post_tasks.0.*{cause}"):
        local_rig.project  # noqa: B018
