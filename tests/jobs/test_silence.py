"""A job does what its config says, or says why not."""

import os

import pytest

from ismstream.cli.progress import summary
from ismstream.model.errors import WrongCall

TABLE = {"out": {"table": "copy", "create": True}}


@pytest.fixture
def folders(depot, place):
    depot.systems(source=(source := place()), target=(target := place()))
    (source.folder / "a.csv").write_text("id\n1\n")
    return source, target


def test_a_source_file_is_deleted_after_the_post_tasks(depot, folders):
    source, target = folders
    archive = {"command": ["cp", "#SRC_FILE_PATH#", str(target.folder / "kept")]}
    depot.service(source={"file": "a.csv", "delete": True}, post_tasks=[archive])
    depot.run()
    assert (source.names(), target.names()) == ([], ["a.csv", "kept"])


@pytest.mark.parametrize("name", ["a.csv.gz", "a.parquet", "a.xml"])
def test_a_direct_transfer_promises_no_other_format(depot, folders, name):
    depot.service(source={"file": "a.csv"}, sinks={"out": {"file": name}})
    assert "the name of another format" in depot.fails().error
    assert folders[1].names() == []


def test_a_download_in_ascii_mode_changes_line_ends(depot, place):
    depot.systems(source=(source := place("pyftpdlib").using(transfer_mode="ascii")), target=(target := place()))
    (source.folder / "a").write_bytes(b"a\r\n" * 200_000 + b"b\r")
    (source.folder / "b").write_bytes(b"\0\r\n")
    depot.service()
    depot.run(source_file="a")
    assert "would damage it" in depot.fails(source_file="b").error
    assert target.files()["a"] == b"a\n" * 200_000 + b"b\r"


def test_sftp_without_its_extensions_and_with_a_name_that_is_not_utf8(depot, place):
    source, target = place("openssh"), place("openssh", forbidden="fsync,posix-rename")
    depot.systems(source=source, target=target)
    for name in ("a.csv", os.fsdecode(b"\xff.txt")):
        (source.folder / name).write_text("new")
    (target.folder / "a.csv").write_text("old")
    depot.service(source={"file": "*.csv"}, sinks={"out": {"if_exists": "overwrite"}})
    depot.run()
    assert target.files() == {"a.csv": b"new"}
    assert "Traceback" not in depot.fails(source_file="*.txt").error


def test_known_hosts_may_name_an_authority(depot, place, tmp_path):
    target = place("openssh")
    key, hosts = target.system.pop("host_key"), tmp_path / "known_hosts"
    hosts.write_text(f"@cert-authority *.example.org {key}[127.0.0.1]:{target.server.port} {key}")
    depot.systems(source=(source := place()), target=target.using(known_hosts=str(hosts)))
    (source.folder / "a").write_text("a")
    depot.service(source={"file": "a"})
    depot.run()
    assert target.names() == ["a"]


def test_a_pre_task_may_run_on_each_attempt(yard, scratch):
    source, target = scratch().make_orders(2), scratch()
    source.run("create table staging as select * from orders limit 0", "create table runs (n)")
    yard.systems(source=source, target=target)
    fill = [
        {"sql": text, "each_attempt": True}
        for text in ("delete from staging", "insert into staging select * from orders")
    ]
    tasks = [{"system": "source", **task} for task in ({"sql": "insert into runs values (1)"}, *fill)]
    yard.service(source={"table": "staging"}, sinks={"out": {"table": "copy"}}, pre_tasks=tasks)
    job = yard.fails()
    source.add_orders(1)
    target.make_copy()
    job = yard.retry(job)
    assert (target.copied(), source.count("runs")) == (source.orders(), 1)
    assert "Not run again: pre task 1 (sql)" in summary(job)


def test_parameters_as_a_list_and_in_a_tables_name(yard, scratch):
    source, target = scratch().make_orders(6), scratch()
    yard.systems(source=source, target=target)
    query = "select * from orders where region in (#REGIONS#) order by seq"
    yard.service(source={"query": query}, sinks={"out": {"table": "acct_#YM#", "create": True, "where": "seq > 1"}})
    with pytest.raises(WrongCall, match="#YM# has no value"):
        yard.request(parameters={"REGIONS": "eu"})
    job = yard.run(parameters={"REGIONS": "eu, us", "YM": "202401"})
    assert target.column("select seq from acct_202401") == [2, 4, 5]
    assert "1 row matched no sink" in summary(job)
    assert "cannot be part of a table's name" in yard.fails(parameters={"REGIONS": "eu", "YM": "a.b"}).error


@pytest.mark.parametrize(
    ("kind", "sink"),
    [
        ("batch", {"columns": {"file": "'#SRC_FILE_NAME#'"}}),
        ("batch", {"validate": {"branch": "branch = '#BRANCH#'"}}),
        ("deferred", {"table": "acct_#YM#"}),
        ("deferred", {"validate": {"day": "day = '#PROC_DT#'"}}),
    ],
)
def test_a_placeholder_that_nothing_fills_is_refused(depot, scratch, kind, sink):
    depot.systems(source=scratch(), target=scratch())
    (depot.service if kind == "batch" else depot.rig.service)(
        source={"table": "a"}, sinks={"out": {"table": "b", **sink}}
    )
    assert "# is not filled in" in depot.rig.cli("check", status=2)


def test_a_jobs_parameter_without_a_value_is_not_taken_for_text(depot, scratch):
    depot.systems(source=scratch().make_orders(1), target=scratch().make_copy())
    depot.service(source={"table": "orders"}, sinks={"out": {"table": "copy", "where": "region = '#BRANCH#'"}})
    assert "#BRANCH# has no value" in depot.rig.cli("preview", "load", status=1)


def test_what_a_file_is_not(yard, place, scratch):
    source, target = place(), scratch()
    yard.systems(source=source, target=target)
    groups = {
        "header": [{"value": "H"}, {"value": "#PROC_DT#"}],
        "trailer": [{"value": "T"}, {"value": "#DATA_COUNT#"}],
    }
    yard.service(source={"format": {"type": "csv", "fields": ["a", "b", "c"], **groups}}, sinks=TABLE)
    yard.service("plain", source={"format": "csv"}, sinks=TABLE)
    yard.service("open", sinks=TABLE)
    yard.rig.set_clock("2024-03-01 12:00")
    today = "20240301"
    files = {
        "old": "H,20240229\n1,2,3\nT,1\n", "cut": f"H,{today}\n1,2,3\n4,5,6\n", "good": f"H,{today}\n1,2,3\nT,1\n",
        "a.xml": '<?xml version="1.0"?>\n<a>1</a>\n', "b.csv": "<rows>\n<a>1</a>\n</rows>\n",
    }  # fmt: skip
    for name, text in files.items():
        (source.folder / name).write_text(text)
    assert f"field 2 is '20240229', and #PROC_DT# is '{today}'" in yard.fails(source_file="old").error
    assert "the trailer: it is missing" in yard.fails(source_file="cut").error
    assert "it is XML" in yard.fails("plain", source_file="a.xml").error
    assert "it is XML" in yard.fails("open", source_file="b.csv").error
    assert "give the file a format" in yard.fails("open", source_file="a.xml").error
    yard.run(source_file="good")
    assert target.run("select * from copy") == [("1", "2", "3")]
