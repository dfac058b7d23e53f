"""Jobs with partners' kinds of file: a mainframe's, encrypted ones, and objects."""

import gzip
import os
import signal
from datetime import date
from decimal import Decimal

import pytest

from ismstream.model.errors import WrongCall
from ismstream.model.faults import Point
from tests.files.test_wrappings import unzipped, zipped
from tests.jobs.test_jobs import CSV, ROWS, save
from tests.jobs.test_watch import jobs
from tests.servers import until

AMOUNT = {"length": 4, "type": "packed", "scale": 2}
RECORDS = {
    "order": {
        "fields": [
            {"value": "H", "length": 1},
            {"name": "order_id", "length": 4, "type": "zoned", "signed": False},
            {"name": "due", "length": 8, "format": "yyyyMMdd", "null_text": "00000000"},
        ]
    },
    "line": {
        "parent": "order",
        "inherit": ["order_id"],
        "fields": [{"value": "L", "length": 1}, {"name": "sku", "length": 4}, {"name": "amount", **AMOUNT}],
    },
}
TRAILER = [
    {"value": "T", "length": 1},
    {"value": "#DATA_COUNT#", "record": "order", "length": 2, "type": "packed"},
    {"sum": "amount", **AMOUNT},
]
MAINFRAME = {"type": "fixed", "encoding": "cp037", "record_delimiter": "", "records": RECORDS, "trailer": TRAILER}


def ebcdic(*records):
    return b"".join(text.encode("cp037") + bytes.fromhex("".join(packed)) for text, *packed in records)


ORDERS = ebcdic(
    ["0SEL"],
    ["H000120240131"], ["LA   ", "1234567d"], ["LBé  ", "0000250c"], ["LC   ", "0001500c"],
    ["H000200000000"],
    ["H000320240229"], ["LA   ", "0000000c"],
    ["T", "003c", "1232817d"],
)  # fmt: skip


def test_a_mainframes_file_loads_into_two_tables_and_is_written_back_byte_for_byte(yard, place, scratch):
    inbox, target = place(), scratch("postgresql")
    target.run("create table orders (order_id int primary key, due date, branch text, day text)")
    target.run("create table lines (order_id int references orders, sku text, amount numeric(9, 2))")
    yard.systems(source=inbox, target=target)
    columns = {"order_id": "order_id", "due": "due", "branch": "lower(#BRANCH#) || #NOTE#", "day": "#PROC_DT#"}
    tables = {"line": "lines", "order": {"table": "orders", "columns": columns, "where": "#BRANCH# in (#BRANCHES#)"}}
    header = [{"value": "0", "length": 1}, {"name": "branch", "length": 3}]
    source = {"file": "in_{yyyyMMdd}.dat", "format": {**MAINFRAME, "header": header}, "fetch_count": 2}
    yard.service(source=source, sinks={"ledger": {"tables": tables}}, parameters={"branches": ["PUS", "SEL"]})
    query = "select * from orders left join lines using (order_id) order by order_id, sku"
    layout = {**MAINFRAME, "header": [header[0], {"value": "#BRANCH#", "length": 3}]}
    sinks = {"out": {"system": "source", "file": "back_#PROC_DT#.dat", "format": layout}}
    yard.service("back", source={"system": "target", "query": query, "fetch_count": 2}, sinks=sinks)
    save(inbox, "in_20240131.dat", ORDERS)
    with pytest.raises(WrongCall, match="#NOTE# has no value"):
        yard.request()
    yard.rig.start().logged("started the producer")
    yard.rig.cli("batch", "run", "load", "--date", "2024-01-31", "--param", "note=' or #x#", "--id", "one")
    assert yard.status("one").sinks == {"ledger.order": 3, "ledger.line": 4}
    assert target.run("select * from orders order by 1") == [
        (number, due, "sel' or #x#", "20240131")
        for number, due in [(1, date(2024, 1, 31)), (2, None), (3, date(2024, 2, 29))]
    ]
    assert target.run("select order_id, sku, amount from lines order by 1, 2")[:2] == [
        (1, "A", Decimal("-12345.67")),
        (1, "Bé", 2.5),
    ]
    together = "select bool_and(l.xmin = o.xmin), count(distinct l.xmin::text) from lines l natural join orders o"
    assert target.run(together) == [(True, 2)]
    yard.run("back", parameters={"BRANCH": "SEL"}, date="20240201")
    assert inbox.files()["back_20240201.dat"] == ORDERS


def test_what_a_converted_file_keeps(yard, place):
    yard.systems(source=(source := place()), target=(target := place()))
    typed = {"type": "csv", "fields": [{"name": "paid_on", "format": "dd/MM/yyyy"}]}
    yard.service("typed", source={"file": "pay.txt", "format": typed})
    yard.service("empty", source={"file": "none.csv", "format": "csv"}, sinks={"out": {"file": "none.jsonl.gz"}})

    def kinds(length):
        order = {"fields": [{"value": "H", "length": 1}, {"name": "who", "length": length}]}
        line = {"parent": "order", "fields": [{"value": "L", "length": 1}, {"name": "sku", "length": 2}]}
        return {"type": "fixed", "records": {"order": order, "line": line}}

    sinks, commit = {"out": {"format": kinds(3)}}, {"rollback": "failed_rows"}
    yard.service("kinds", source={"file": "orders.dat", "format": kinds(6)}, sinks=sinks, commit=commit)
    save(source, "pay.txt", pay := "id,paid_on,payee\n1,31/01/2024,Ann\n")
    save(source, "none.csv", "id\n")
    save(source, "orders.dat", "HAnn   \nLa1\nHRobert\nLb1\nHCy    \nLc1\n")
    for name in ("typed", "empty", "kinds"):
        yard.run(name)
    files = target.files()
    assert files["pay.txt"].decode() == pay
    assert files["none.jsonl.gz"] and not gzip.decompress(files["none.jsonl.gz"])
    assert files["orders.dat"] == b"HAnn\nLa1\nHCy \nLc1\n"
    assert "its order is left out" in yard.rig.cli("dead-letters", "list", "kinds")


def test_a_file_as_a_person_saved_it(depot, place, scratch):
    inbox, target = place(), scratch("sqlite")
    target.run("create table pay (id integer, paid_on date, amount decimal(9, 2))")
    depot.systems(source=inbox, target=target)
    save(inbox, "in.csv", "Payments\nID;Paid On;Amount;Remark\n1;31 Jan 2024;1.234,50;x\n")
    source, sink = {"file": "in.csv"}, {"table": "pay", "operation": "update", "key": ["paid_on"]}
    numbers = {"type": "csv", "decimal_separator": ",", "thousands_separator": "."}
    for more, extra, status, said in [
        (
            {},
            {},
            1,
            "has no column Remark; it has id, paid_on, amount. Add the column",
        ),
        ({}, {"new_columns": "ignore"}, 1, "is not a number. Set source.format.decimal_separator"),
        ({"format": numbers}, {"new_columns": "ignore"}, 0, "1 2024-01-31 1234.50"),
    ]:
        depot.service(source=source | more, sinks={"out": sink | extra})
        assert said in " ".join(depot.rig.cli("preview", "load", status=status).split())


def test_encrypted_files_in_and_out(yard, place, scratch, gpg):
    inbox, out, target = place(), place("openssh"), scratch("postgresql").make_copy()
    yard.systems(source=inbox, target=target, out=out)
    sinks = {"copy": {"table": "copy"}, "on": {"system": "out", "pgp": gpg.keys, "marker": ".done"}}
    yard.service(source={"file": "*.gpg", "pgp": gpg.keys, "fetch_count": 3}, sinks=sinks)
    padded = zipped({"rows.csv": CSV})
    for wrong in (gpg.send(padded)[:-9], gpg.send(padded, signer="stranger")):
        save(inbox, "in.csv.zip.gpg", wrong)
        assert "is not accepted as a PGP message" in yard.fails().error
    assert (target.copied(), out.names()) == ([], [])
    save(inbox, "in.csv.zip.gpg", gpg.send(padded))
    yard.rig.arm(Point.JOB_DELIVERED, "stop")
    job = yard.request()
    stopped = yard.rig.fired(Point.JOB_DELIVERED)
    [work] = out.files().values()
    assert b"region" not in work
    os.kill(stopped, signal.SIGKILL)
    yard.ended(job)
    assert (target.copied(), out.names()) == (ROWS, ["in.csv.zip.pgp", "in.csv.zip.pgp.done"])
    assert unzipped(gpg.receive(out.files()["in.csv.zip.pgp"])) == {"in.csv": CSV.encode()}


def test_a_feed_from_bucket_to_bucket_is_decrypted_on_its_way(depot, place, gpg):
    inbox, out = place("s3"), place("s3")
    depot.systems(source=inbox, target=out)
    source = {"file": "*.pgp", "watch": "200ms", "archive": "done", "reject": "failed", "pgp": gpg.keys}
    depot.service(source=source, sinks={"out": {"marker": ".ok"}})
    inbox.save("a.bin.pgp", gpg.send(data := os.urandom(2**20)))
    inbox.save("b.bin.pgp", gpg.send(data, signer="stranger"))
    depot.rig.arm(Point.OBJECT_COMPLETED, "kill 2")  # as the first is moved to the archive
    depot.rig.start()
    assert [job.state for job in jobs(depot, 2)] == ["succeeded", "failed"]
    assert depot.rig.fired(Point.OBJECT_COMPLETED)
    assert out.files() == {"a.bin": data, "a.bin.ok": b""}
    assert inbox.names() == ["done/a.bin.pgp", "failed/b.bin.pgp", "failed/b.bin.pgp.reason"]
    inbox.save("a.bin.pgp", gpg.send(data))  # Its bytes are others.
    assert any("is the same as" in event.text for event in jobs(depot, 3)[2].history)


def test_rows_go_to_objects_and_come_back(yard, place, scratch):
    bucket, source, target = place("s3"), scratch("postgresql").make_orders(10), scratch("mysql").make_copy()
    yard.systems(source=source, bucket=bucket, target=target)
    sinks = {"out": {"system": "bucket", "file": "all.csv"}}
    yard.service("unload", source={"query": "select * from orders order by seq", "fetch_count": 3}, sinks=sinks)
    yard.service("append", source={"table": "orders"}, sinks={"out": {**sinks["out"], "if_exists": "append"}})
    yard.service(source={"system": "bucket", "file": "a*.csv"}, sinks={"out": {"table": "copy"}})
    blocks = {"system": "bucket", "file": "block_#JOB_ORDER#.csv.zip", "marker": ".done"}
    yard.rig.service(sinks={"out": blocks})
    yard.rig.arm(Point.OBJECT_COMPLETED)
    yard.rig.start()
    yard.rig.fired(Point.OBJECT_COMPLETED)
    assert unzipped(bucket.files()["block_1.csv.zip"]) == {"block_1.csv": CSV.encode()}
    bucket.take("block_1.csv.zip")
    until(lambda: bucket.names() == ["block_1.csv.zip.done"])
    yard.run("unload")
    assert bucket.files() == {"all.csv": CSV.encode(), "block_1.csv.zip.done": b""}
    assert "cannot append" in yard.fails("append").error
    yard.run()
    assert target.copied() == ROWS
