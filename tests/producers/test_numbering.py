"""Automatic serials."""

import itertools
import threading
import time
from contextlib import closing

import pytest

from ismstream.model.errors import Misconfigured
from ismstream.model.faults import Point
from tests.direct import Dial
from tests.servers import until

AUTO = {"auto_serial": True, "fetch_count": 20}


def test_every_row_is_delivered_once_under_live_inserts_and_kills(rig, db, scratch):
    db.run("create table orders (id integer primary key, seq bigint)", "create index by_seq on orders (seq)")
    target = scratch().make_copy(columns="id integer, seq integer")
    rig.systems(source=db, target=target)
    rig.service(source=AUTO)
    stop, ids = threading.Event(), itertools.count(10**6, -1)

    def write():
        with closing(db.connect()) as connection:
            cursor = connection.cursor()
            while not stop.wait(0.02):
                cursor.execute("begin")
                cursor.execute(f"insert into orders (id) values ({(number := next(ids))})")
                time.sleep(0 if db.dialect == "sqlite" else 0.01 * (number % 5))
                cursor.execute("commit" if number % 10 else "rollback")

    threads = [threading.Thread(target=write) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        rig.start()
        for point in (Point.NUMBERED, Point.BEFORE_LEDGER, Point.AFTER_LEDGER):
            rig.arm(point, "kill 3")
            rig.fired(point)
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    until(lambda: target.count("copy") >= db.count("orders"))
    assert target.run("select id, seq from copy order by arrival") == db.run("select id, seq from orders order by seq")


@pytest.mark.parametrize("key", ["primary key", ""])
def test_numbers_come_in_bounded_batches_and_are_not_reused_after_a_purge(direct, db, key):
    db.run(f"create table orders (id integer {key}, seq bigint)")
    db.insert("orders", [(n,) for n in range(50)], "id")
    run = direct(db, source=AUTO)
    run.poll()
    assert db.column("select count(seq) from orders") == [20]
    run.drain()
    db.run("delete from orders", "insert into orders (id) values (7)")
    run.drain()
    assert run.serials() == list(range(1, 52))


def test_an_open_writer_does_not_hold_up_the_numbering(direct, server_db):
    server_db.run("create table orders (id integer primary key, seq bigint)", "create index by_seq on orders (seq)")
    late = server_db.begin("insert into orders (id) values (1)")
    server_db.run("insert into orders (id) values (2)")
    run = direct({"url": server_db.url, "timeout": "2s"}, source=AUTO)
    run.drain()
    late.execute("commit")
    run.drain()
    assert (run.read("id"), run.read()) == ([[2], [1]], [[1], [2]])


def test_with_a_date_column_the_numbers_start_again_each_day(direct, db):
    db.run("create table orders (id integer primary key, seq bigint, day char(8))")
    clock = Dial("2024-01-31T12:00Z")
    run = direct(db, clock=clock, source={**AUTO, "date_column": "day", "timezone": "UTC"})
    for ids, days in (((1, 2), 0), ((3, 4), 3)):
        db.insert("orders", [(n,) for n in ids], "id")
        clock.now += days * 86400
        run.drain()
    expected = [(1, 1, "20240131"), (2, 2, "20240131"), (3, 1, "20240203"), (4, 2, "20240203")]
    assert (db.run("select * from orders order by id"), run.read("id")) == (expected, [[1, 2], [3, 4]])


def test_the_columns_and_indexes_are_printed_and_never_added(direct, db):
    db.run("create table orders (id integer primary key)", "insert into orders values (1)")
    run = direct(db, source={**AUTO, "date_column": "day"})
    with pytest.raises(Misconfigured) as refusal:
        run.poll()
    assert db.run("select * from orders") == [(1,)]
    db.run(*filter(None, refusal.value.remedy.removeprefix("Run: ").split(";")))
    run.restart(), run.drain()
    assert (run.serials(), run.source.guard.missing_indexes) == ([1], [])
