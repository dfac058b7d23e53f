"""Rows that come where no fetch would look are delivered, or the service stops with a remedy that works."""

import re
import shlex
import shutil

import pytest

from ismstream.model.errors import Diverged
from ismstream.producers.sources.serial import continuity
from tests.direct import Dial

CREATE = {"copy": {"create": True}}
EMPTYING = {
    "postgresql": ["truncate orders restart identity"],
    "mysql": ["truncate orders"],
    "sqlite": ["delete from orders", "delete from sqlite_sequence"],
}


@pytest.fixture(autouse=True)
def _at_every_poll(monkeypatch):
    monkeypatch.setattr(continuity, "_TABLE_SECONDS", 0)
    monkeypatch.setattr(continuity, "_ROW_SECONDS", 0)


@pytest.mark.parametrize(
    "source", [{}, {"query": "select * from orders where seq > #STARTSEQ#"}], ids=["table", "query"]
)
def test_a_new_task_delivers_serials_that_are_not_positive(direct, scratch, db, source):
    db.run("create table orders (seq integer primary key)")
    run = direct(db, scratch(), sinks=CREATE, source={"guard": "off", **source})
    run.copy()
    db.run("insert into orders values (-1), (0), (1)")
    run.copy()
    verdict = run.verify()
    assert (run.serials(), verdict.rows, verdict.uncovered, verdict.has_failed) == ([-1, 0, 1], 3, [], False)
    chosen = direct(db, scratch(), sinks=CREATE, source={"start_after": 0})
    chosen.copy()
    assert (chosen.serials(), chosen.verify().has_failed) == ([1], False)


@pytest.mark.parametrize("count", [0, 2, 9])
def test_a_serial_that_begins_again_stops_the_service(direct, scratch, db, count):
    run = direct(db.make_orders(5), scratch(), sinks=CREATE)
    run.copy()
    db.run(*EMPTYING[db.dialect])
    if db.dialect == "sqlite" and count > 5:  # Nothing tells this from an update of every row, once it has happened.
        run.restart()
        with pytest.raises(Diverged, match="begun again"):
            run.copy()
        return
    if count:
        db.insert("orders", [("new",)] * count, "region")
    run.restart()
    with pytest.raises(Diverged, match="begun again"):
        run.copy()
    assert run.serials() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("looks_between", [True, False])
def test_so_does_one_that_the_application_gives(direct, scratch, db, looks_between):
    db.run("create table orders (seq integer, v text)", "insert into orders values (1, 'a'), (2, 'a'), (3, 'a')")
    run = direct(db, scratch(), sinks=CREATE)
    run.copy()
    db.run("delete from orders")
    if looks_between:
        run.copy()
    db.run("insert into orders values (1, 'b')")
    with pytest.raises(Diverged, match="begun again"):
        run.copy()


def test_updates_purges_and_rewrites_of_delivered_rows_stop_nothing(direct, scratch, db):
    run = direct(db.make_orders(5), scratch(), sinks={"copy": {"create": True, "new_columns": "add"}})
    rewrite = {"postgresql": "vacuum full orders", "mysql": "optimize table orders", "sqlite": "vacuum"}[db.dialect]
    run.copy()
    for statements in (
        ["update orders set region = 'done'"],
        [rewrite],
        ["alter table orders add note integer default 1", rewrite],
        ["delete from orders where seq > 3"],
        ["delete from orders"],
    ):
        db.run(*statements)
        run.copy()
        db.add_orders(1)
        run.copy()
    assert run.serials() == list(range(1, 11))


def test_the_remedy_delivers_the_new_rows(rig, scratch):
    source, target = scratch("postgresql").make_orders(5), scratch().make_copy()
    rig.systems(source=source, target=target)
    rig.service()
    rig.start()
    rig.applied(5)
    before = source.orders()
    source.run("truncate orders restart identity")
    source.add_orders(2)
    error = rig.reaches("failed")["error"]
    for command in re.findall(r"`ismstream ([^`]+)`", error)[:3]:
        rig.cli(*shlex.split(command), "--yes")
    rig.applied(2)
    source.add_orders(1)
    rig.applied(3)
    assert target.copied() == before + source.orders()


def test_the_guard_follows_a_table_that_is_swapped_for_a_copy(direct, scratch):
    source = scratch("postgresql").make_orders(3)
    run = direct(source, scratch(), sinks=CREATE, source={"guard": {"recheck": "0s"}})
    run.copy()
    source.make_orders(3, "other")
    source.run("alter table orders rename to old", "alter table other rename to orders")
    late = source.begin("insert into orders (qty) values (4)")
    source.add_orders(1)
    assert run.drain().held
    late.execute("commit")
    run.copy()
    assert run.serials() == [1, 2, 3, 4, 5]


def test_a_sqlite_file_that_is_replaced_is_read_anew(direct, scratch):
    source, newer = scratch().make_orders(3), scratch().make_orders(5)
    for db in (source, newer):
        db.run("pragma journal_mode = delete")
    run = direct(source, scratch(), sinks=CREATE)
    run.copy()
    shutil.move(newer.file, source.file)
    run.copy()
    assert run.serials() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("when", ["before its end is read", "after its end", "after a purge"])
def test_a_serial_that_wraps_within_a_day(direct, scratch, when):
    source, target = scratch(), scratch()
    source.run("create table orders (seq integer, day text, v text)")
    reset = {"when": "max_serial", "max_serial": 4, "send_final": True}
    run = direct(source, target, Dial("2024-03-01 12:00"), sinks=CREATE, source={"date_column": "day", "reset": reset})
    source.insert("orders", [(n, "20240301", "old") for n in (1, 2, 3)])
    run.copy()
    source.insert("orders", [(4, "20240301", "old")])
    if when != "before its end is read":
        run.copy()
    if when == "after a purge":
        source.run("delete from orders")
    source.insert("orders", [(n, "20240301", "new") for n in (1, 2)])
    with pytest.raises(Diverged, match=r"begun again within 2024-03-01.*Give the new rows that date"):
        run.copy()
    source.run("update orders set day = '20240302' where v = 'new'")
    run.restart()
    run.copy()
    assert target.column("select v || seq from copy") == ["old1", "old2", "old3", "old4", "new1", "new2"]


def test_new_rows_in_old_gaps_do_not_pass_for_late_ones(direct, scratch):
    (db := scratch("sqlite")).run("create table orders (seq integer primary key autoincrement, v text)")
    db.run("insert into orders values (1, 'a'), (3, 'c'), (5, 'e'), (6, 'f')")
    (run := direct(db, scratch(), sinks=CREATE)).copy()
    db.run(*EMPTYING["sqlite"], "insert into orders (v) values ('n1'), ('n2'), ('n3'), ('n4')")
    run.restart()
    with pytest.raises(Diverged, match="begun again"):
        run.copy()
    assert run.serials() == [1, 3, 5, 6]


@pytest.mark.parametrize("reset", ["none", {"when": "end_marker", "field": "v", "value": "END"}])
def test_a_first_serial_of_zero_after_an_empty_poll_stops_nothing(direct, scratch, reset):
    (db := scratch("sqlite")).run("create table orders (seq integer primary key, v text)")
    (run := direct(db, scratch(), source={"reset": reset})).drain()
    db.run("insert into orders values (0, 'a'), (1, 'b')")
    run.drain()
    run.restart()
    run.drain()
    assert run.serials() == [0, 1]


def test_a_table_that_is_emptied_with_its_unread_marker_stops_the_service(direct, scratch, db):
    reset = {"when": "end_marker", "field": "region", "value": "END"}
    (run := direct(db.make_orders(3), scratch(), sinks=CREATE, source={"reset": reset})).copy()
    db.insert("orders", [("END",)], "region")
    db.run(*EMPTYING[db.dialect])
    db.insert(
        "orders", [("new",)] * (2 if db.dialect == "sqlite" else 5) + [("END",)] * (db.dialect != "sqlite"), "region"
    )
    with pytest.raises(Diverged, match="set-serial orders 0"):
        run.copy()
