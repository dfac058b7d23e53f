"""Jobs whose records travel through Kafka."""

import gzip
import io

import fastavro
import pyarrow.parquet as pq
import pytest

from ismstream.model.faults import Point
from soak.project.readers import JobFile, Table
from soak.project.site import COLUMNS
from tests.servers import until

ROWS = [(n, ("eu", "us", None)[(n - 1) % 3], n - 0.75, (n - 1) % 7) for n in range(1, 11)]
CSV = "seq,region,amount,qty\n" + "".join(f"{seq},{region or ''},{amount},{qty}\n" for seq, region, amount, qty in ROWS)


def save(where, name, text=CSV):
    (where.folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())


@pytest.mark.parametrize(
    ("origin", "destination", "point"),
    [
        ("file", "mysql", Point.JOB_PASSED),
        ("file", "file", Point.FILE_DECIDED),
        ("mysql", "postgresql", Point.DECIDED),
        ("postgresql", "file", Point.FILE_APPENDED),
    ],
)
def test_each_direction_survives_a_kill_and_a_retry(yard, place, scratch, origin, destination, point):
    source = place("pyftpdlib") if origin == "file" else scratch(origin).make_orders(10)
    target = place("vsftpd") if destination == "file" else scratch(destination).make_copy()
    reading = {"query": "select * from orders order by seq"}
    if origin == "file":
        save(source, "in.csv")
        reading = {"file": "*.csv", "format": "csv", "delete": True}
    yard.systems(source=source, target=target)
    yard.service(
        source={**reading, "fetch_count": 3},
        sinks={"out": {"file": "out.csv"} if destination == "file" else {"table": "copy"}},
    )
    yard.rig.arm(point, "stop 1" if point != Point.JOB_PASSED else "stop 2")
    run = yard.rig.start("run", "load", "--id", "one", command="batch")
    yard.rig.fired(point)
    run.kill()
    assert "out.csv" not in target.names() if destination == "file" else target.copied() == ROWS[:6]
    assert origin != "file" or source.names() == ["in.csv"]
    assert "job one succeeded: 10 rows" in yard.rig.cli("batch", "retry", "one")
    assert target.files() == {"out.csv": CSV.encode()} if destination == "file" else target.copied() == ROWS
    assert origin != "file" or source.names() == []


def test_a_job_that_is_paused_halfway_has_the_same_blocks_in_its_table_and_its_work_file(yard, place, scratch):
    source, table, files, rig = place(), scratch(), place(), yard.rig
    (source.folder / "in.csv").write_text("id,version,amount\n" + "".join(f"{n},0,1\n" for n in range(10)))
    table.make_copy("copy", COLUMNS)
    yard.systems(source=source, target=table, files=files)
    sinks = {"table": {"table": "copy"}, "file": {"system": "files", "file": "out.jsonl"}}
    yard.service(source={"file": "in.csv", "fetch_count": 3}, sinks=sinks)
    copy, file = Table(sinks["table"], table, is_ordered=True), JobFile(sinks["file"], files.folder / "out.jsonl")
    rows = [((n, 0, 1), None) for n in range(10)]
    rig.arm(Point.DECIDED, "stop 1")
    id_, run = yard.request(), rig.start()
    rig.fired(Point.DECIDED)
    rig.cli("task", "pause", "load")
    assert (copy.committed(), file.committed(), file.read()) == (rows[:6], rows[:6], [])
    run.child("sink").resume()
    rig.cli("task", "resume", "load")
    yard.ended(id_)
    assert copy.read() == file.committed() == file.read() == rows


def test_a_file_that_fails_is_mended_and_retried(yard, place, scratch):
    source, target = place(), scratch("postgresql").make_copy()
    yard.systems(source=source, target=target)
    yard.service(source={"file": "in.csv", "fetch_count": 3, "delete": True}, sinks={"out": {"table": "copy"}})
    save(source, "in.csv", CSV.replace("7.25", "7,25 EUR".join('""')))
    job = yard.fails()
    assert job.error.startswith("in.csv, record 8 cannot be written to copy (sink out): column amount: ")
    assert "7,25 EUR" in job.error
    assert (job.rows, target.copied(), source.names()) == (6, ROWS[:6], ["in.csv"])
    save(source, "in.csv")
    assert "has changed since the job began" in yard.retry(job, "failed").error
    save(source, "in.csv", CSV.replace("4.25", "4.26"))
    assert "records 4 to 6 are not those that were delivered" in yard.retry(job, "failed", accept=True).error
    save(source, "in.csv")
    assert yard.retry(job, accept=True).rows == 10
    assert (target.copied(), source.names()) == (ROWS, [])


def test_a_failed_deletion_repeats_no_row(yard, place, scratch):
    source, target = place("vsftpd"), scratch().make_copy()
    yard.systems(source=source, target=target)
    yard.service(source={"file": "in.csv", "delete": True}, sinks={"out": {"table": "copy"}})
    save(source, "in.csv")
    source.folder.chmod(0o555)
    job = yard.fails()
    assert "Delete operation failed" in job.error
    other = yard.fails()
    assert f"the job {job.id} has delivered rows of in.csv" in other.history[2].text
    source.folder.chmod(0o777)
    yard.retry(job)
    assert (target.copied(), source.names()) == (ROWS * 2, [])


def test_a_query_with_parameters_a_timed_table_and_earlier_rows_that_change(yard, scratch):
    source, target, second = scratch("mysql").make_orders(10), scratch("postgresql"), scratch("mysql").make_copy()
    yard.systems(source=source, target=target, second=second)
    yard.service(
        source={"query": "select * from orders where seq > #after# order by seq desc", "fetch_count": 2},
        sinks={
            "dated": {"table": "copy_{yyyyMMdd_HHmm}", "create": True},
            "second": {"system": "second", "table": "copy", "validate": {"seq": "seq <> 5"}},
        },
        post_tasks=[
            {"system": "target", "sql": "create table loads as select count(*), #DATA_COUNT# from #TGT_TABLE_NAME#"}
        ],
    )
    yard.rig.set_clock("2030-01-02T03:04:00")
    job = yard.fails(parameters={"AFTER": "2"})
    assert job.error.startswith("record 6 is refused (sink second)")
    assert target.count("copy_20300102_0304") == second.count("copy") == 4
    yard.rig.set_clock("2030-01-03T00:00:00")
    config = yard.rig.folder / "topics/load.yaml"
    config.write_text(config.read_text().replace("<> 5", "<> 0"))
    source.run("update orders set qty = 99 where seq = 8")
    assert "the query has changed: records 3 to 4" in yard.retry(job, "failed").error
    source.run("update orders set qty = 0 where seq = 8")
    assert yard.retry(job).sinks == {"dated": 8, "second": 8}
    assert second.copied() == target.orders("copy_20300102_0304", "seq desc") == ROWS[:1:-1]
    assert (target.run("select * from loads"), target.prepared(), second.prepared()) == ([(8, 8)], [], [])


def test_every_format_is_whole_and_reads_back(yard, place, scratch):
    source, files, back = scratch("postgresql").make_orders(10), place(), scratch()
    lengths = [{"name": name, "length": 6} for name in ("seq", "region", "amount", "qty")]
    totals = [{"value": "#DATA_COUNT#", "length": 4}, {"sum": "amount", "length": 8}]
    layouts = {
        "a.csv.gz": None, "a.jsonl": None, "a.avro": None, "a.parquet": None,
        "last.dat": {"type": "fixed", "fields": lengths, "trailer": totals, "record_delimiter": ""},
        "first.dat": {"type": "delimited", "delimiter": "||", "fields": lengths, "header": totals},
    }  # fmt: skip
    yard.systems(source=source, target=files, back=back)
    sinks = {name: {"file": f"#n#/{name}", **({"format": one} if one else {})} for name, one in layouts.items()}
    yard.service(source={"query": "select * from orders where seq <= #n# order by 1", "fetch_count": 4}, sinks=sinks)
    for at, (name, layout) in enumerate(layouts.items()):
        back.make_copy(f"copy{at}")
        reading = {"system": "target", "file": f"10/{name}", **({"format": layout} if layout else {})}
        yard.service(f"back{at}", source=reading, sinks={"out": {"system": "back", "table": f"copy{at}"}})
    yard.run(parameters={"N": "10"})
    yard.run(parameters={"N": "0"})
    found = files.files()
    assert sorted(found) == sorted(f"{n}/{name}" for n in (0, 10) for name in layouts)
    assert (gzip.decompress(found["10/a.csv.gz"]).decode(), gzip.decompress(found["0/a.csv.gz"]).decode()) == (
        CSV,
        CSV[:22],
    )
    assert found["10/last.dat"].endswith(b"10  47.50   ") and found["10/first.dat"].startswith(b"10||47.50\n1||eu")
    assert (found["0/first.dat"], found["0/last.dat"], found["0/a.jsonl"]) == (b"0||0.00\n", b"0   0.00    ", b"")
    assert [len(list(fastavro.reader(io.BytesIO(found[f"{n}/a.avro"])))) for n in (0, 10)] == [0, 10]
    assert [pq.read_table(files.folder / f"{n}/a.parquet").shape for n in (0, 10)] == [(0, 4), (10, 4)]
    for at, id_ in enumerate([yard.request(f"back{at}") for at in range(len(layouts))]):
        yard.ended(id_)
        assert back.copied(f"copy{at}") == ROWS
    save(files, "10/last.dat", found["10/last.dat"][24:])
    assert "the trailer: field 1 is '10', and the records make it '9'" in yard.fails("back4").error
    assert back.copied("copy4") == ROWS


def test_files_are_merged_appended_and_their_bad_rows_kept(yard, place, scratch):
    source, files, target = (
        place(),
        place("openssh"),
        scratch().make_copy(columns="id integer check (id < 4), a text, b text, day date"),
    )
    yard.systems(source=source, target=target, files=files)
    layout = {"type": "csv", "fields": ["id", {"name": "day", "type": "date", "format": "dd.MM.yyyy"}]}
    reading, commit = {"file": "*.csv", "format": layout, "fetch_count": 2}, {"rollback": "failed_rows"}
    yard.service(source=reading, commit=commit, sinks={"out": {"table": "copy"}})
    merging = {"system": "files", "file": "all.csv", "format": "csv", "if_exists": "append"}
    yard.service("merge", source=reading, commit=commit, sinks={"out": merging})
    save(source, "1.csv", 'id,a,b,day\n1,"a\nb","c,d",31.01.2024\n2,"",,31.02.2024\n\n3,"",,\n')
    save(source, "2.csv", "\ufeffid;a;b;day\r\n4;x;y;\r\n")
    job = yard.run()
    assert (job.rows, job.dead_letters, job.empty_rows, job.sinks) == (4, 2, 1, {"out": 2})
    assert target.run("select id, a, b, day from copy") == [(1, "a\nb", "c,d", "2024-01-31"), (3, "", None, None)]
    assert "31.02.2024" in yard.rig.cli("dead-letters", "list", "load")
    target.run("drop table copy")
    target.make_copy(columns="id integer, a text, b text, day date")
    yard.rig.cli("dead-letters", "replay", "load", "--id", "2")
    until(lambda: target.column("select id from copy") == [4])
    yard.run("merge")
    yard.run("merge")
    assert files.files() == {"all.csv": b"id,a,b,day\n" + b'1,"a\nb","c,d",2024-01-31\n3,"",,\n4,x,y,\n' * 2}
    assert "a\\nb" in yard.rig.cli("preview", "load", "--source-file", "1.csv", status=1)
    assert "1.csv with 4 columns" in yard.rig.cli("check")


def test_no_block_lands_after_a_cancel_or_a_timeout(yard, scratch):
    source, target = scratch("postgresql").make_orders(10), scratch("postgresql").make_copy()
    yard.systems(source=source, target=target)
    yard.service(source={"table": "orders", "fetch_count": 1}, sinks={"out": {"table": "copy"}})
    slow = {"query": "select pg_sleep(600)::text as region"}
    yard.service("slow", source=slow, sinks={"out": {"table": "copy"}}, timeouts={"read": "1s"})
    assert "the query has given no block in 1 s (timeouts.read)" in yard.fails("slow").error
    until(
        lambda: (
            not source.run(
                "select 1 from pg_stat_activity where wait_event = 'PgSleep' and datname = current_database()"
            )
        )
    )

    # The sink waits at its fourth row, in front of the gate.
    target.run("create unique index on copy (seq)")
    blocker = target.begin("insert into copy (seq) values (4)")
    id_ = yard.request()
    until(lambda: yard.status(id_).rows == 3)
    yard.desk(lambda desk: desk.cancel(id_))
    job = yard.ended(id_, "cancelled")
    blocker.execute("rollback")
    until(lambda: yard.rig.status("load")["sinks"][0]["block"] == 10)
    assert (job.rows, target.copied()) == (3, ROWS[:3])

    # A block that has passed the gate is waited for.
    yard.rig.arm(Point.JOB_PASSED, "stop 1")
    yard.desk(lambda desk: desk.retry(id_))
    yard.rig.fired(Point.JOB_PASSED)
    yard.desk(lambda desk: desk.cancel(id_))
    assert yard.status(id_).state == "stopping"
    yard.rig.runs[0].child("sink").resume()
    assert (yard.ended(id_, "cancelled").rows, target.copied()) == (5, ROWS[:5])
    yard.retry(job)
    assert target.copied() == ROWS


@pytest.mark.parametrize("topics", ["kept", "deleted"])
def test_a_job_s_only_target_is_restored_after_it_has_succeeded(yard, kafka, place, scratch, topics):
    source, target, rig = place(), scratch().make_copy(), yard.rig
    yard.systems(source=source, target=target)
    yard.service(source={"file": "in.csv", "fetch_count": 3, "delete": True}, sinks={"out": {"table": "copy"}})
    save(source, "in.csv", "seq,amount\n0,1\n")
    yard.run()
    restore = target.back_up(undo="delete from copy where seq > 0")
    save(source, "in.csv")
    yard.run()
    rig.runs[0].stop()
    if topics == "deleted":
        kafka.topics.delete([f"{rig.prefix}.load.{end}" for end in ("source", "routed")], [])
    restore()
    rig.start()
    if topics == "kept":
        until(lambda: target.copied()[1:] == ROWS)
    else:
        assert "a sink lacks it, and Kafka no longer has it" in rig.reaches("failed", "load")["error"]


def test_no_pre_task_runs_under_a_state_database_that_is_older_than_the_target(yard, place, scratch):
    source, target, rig = place(), scratch().make_copy(), yard.rig
    yard.systems(source=source, target=target)
    clear = {"system": "target", "sql": "delete from copy"}
    yard.service(source={"file": "in.csv"}, sinks={"out": {"table": "copy"}}, pre_tasks=[clear])
    save(source, "in.csv")
    id_, restore = yard.request(), rig.back_up()
    yard.ended(id_)
    rig.runs.pop().stop()
    restore()
    assert "the state database is older than the target" in yard.ended(id_, "failed").error
    assert target.copied() == ROWS
