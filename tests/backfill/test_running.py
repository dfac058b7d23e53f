"""`backfill` and `verify --repair` as an operator runs them: beside writers, under kills, with real processes."""

import json
import os
import random
import threading
import time
from contextlib import contextmanager

import pytest

from ismstream.model.faults import Point
from tests.log.follower import drop_slots
from tests.rig import Writer
from tests.servers import until

ROWS = int(os.environ.get("ISMSTREAM_ROWS", 200_000))
SUMS = "select count(*), sum(seq), sum(hashtext(concat(seq, region, amount, qty))::bigint) from {}"


def fill(source, count):
    source.make_orders().run(
        f"insert into orders (region, amount, qty) select md5(n::text), n / 4.0, n from generate_series(1, {count}) n"
    )
    return source


@contextmanager
def changing(source, highest):
    """Updates, deletes and moves rows all over the table."""
    stop, choice = threading.Event(), random.Random(1)

    def write():
        while not stop.wait(0.02):
            at = choice.randrange(highest)
            source.run(
                f"update orders set qty = qty + 1 where seq between {at} and {at + 20}",
                f"delete from orders where seq = {choice.randrange(highest)}",
                f"update orders set seq = -seq where seq = {choice.randrange(1, highest)}",
            )

    thread = threading.Thread(target=write)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def under_kills(rig, command, points):
    kind = "repair" if "--repair" in command else "backfill"

    def has_read_more(before):
        return lambda: (
            (now := rig.status()["backfill"])
            and now["kind"] == kind
            and (now["rows"] > before or now["state"] != "running")
        )

    asked, rows = rig.start(*command[1:], command=command[0]), -1
    for point in points:
        until(has_read_more(rows), 120, "the backfill to go on")
        rig.arm(point)
        rig.fired(point)
        rows = rig.status()["backfill"]["rows"]
    until(lambda: rig.status()["backfill"]["state"] != "running", 180, "the backfill to end")
    return asked


@pytest.mark.parametrize("kind", ["serial", "log"])
def test_a_new_sink_is_filled_and_a_damaged_one_repaired_beside_writers_and_under_kills(rig, scratch, origins, kind):
    source, old, new = fill(origins(), ROWS), scratch("postgresql"), scratch("postgresql")
    rig.systems(source=source, target=old, other=new)
    # Neither sink of the serial has a key, and the log's first keeps a history: a row that came twice would stay.
    own = {"table": "orders", "create": True}
    sinks = {"first": own | ({"operation": "insert"} if kind == "log" else {})}
    configure = rig.service if kind == "serial" else rig.log_service
    configure(sinks=sinks)
    run = rig.start()
    until(lambda: (rig.status()["serial"] or 0) >= ROWS, 120, "the first load")
    with Writer(source), changing(source, ROWS) if kind == "log" else Writer(source):
        configure(sinks=sinks | {"copy": {"system": "other", **own}})
        until(lambda: "sink copy lacks history. `ismstream backfill orders --sink copy`" in rig.cli("status"))
        until(lambda: rig.status()["sinks"][1]["rows"], what="the new sink to get new rows")
        points = [Point.BEFORE_LEDGER, Point.AFTER_LEDGER, Point.DECIDED]
        asked = under_kills(rig, ["backfill", "orders", "--yes", "--rate", str(ROWS // 15)], points)
        assert asked.process.wait(60) == 0, asked.log
        assert "copy: gets " in asked.log and "first:" not in asked.log
        assert not rig.status()["sinks"][1]["lacks_history"]
        new.run(
            f"delete from orders where seq % 100 = 1 and seq < {ROWS}",
            f"update orders set region = 'wrong' where seq % 1000 = 2 and seq < {ROWS}",
            "insert into orders (seq) select 2000000 + n from generate_series(1, 50) n",
        )
        command = [
            "verify",
            "orders",
            "--sink",
            "copy",
            "--repair",
            "--yes",
            "--rate",
            str(ROWS // 300),
            "--limit",
            "0",
        ]
        asked = under_kills(rig, command, [Point.AFTER_LEDGER])
        assert asked.process.wait(120) == 0, asked.log
        assert "and loses 50." in asked.log and "copy: equal" in asked.log
    until(lambda: new.run(SUMS.format("orders")) == source.run(SUMS.format("orders")), what="an equal target")
    if kind == "serial":
        assert old.run(SUMS.format("orders")) == source.run(SUMS.format("orders"))
        assert "copy: has been given all rows" in rig.cli("backfill", "orders", "--sink", "copy")
    else:
        assert old.column("select count(*) from orders where _operation = 'read'") == [ROWS]
    assert run.stop() == 0


@pytest.mark.parametrize("server", ["postgresql", "mysql8"])
def test_after_a_gap_it_takes_a_new_position_with_workers_of_its_own(rig, scratch, origins, server):
    source, target = origins(server).make_orders(300), scratch("postgresql")
    source.run("create table notes (text varchar(9))", "insert into notes values ('a'), ('a'), ('b')")
    source.run(*["alter table notes replica identity full"] * (server == "postgresql"))
    rig.systems(source=source, target=target)
    rig.log_service()
    rig.deliver()
    source.run("delete from orders where seq < 10", "update orders set qty = 99 where seq > 290")
    source.run("delete from notes where text = 'b'", "alter table orders add note varchar(9) default 'new'")
    if server == "postgresql":
        drop_slots(source)
    else:
        source.run("flush binary logs")
        newest = source.run("show binary logs")[-1][0]
        until(
            lambda: [source.run(f"purge binary logs to '{newest}'"), source.run("show binary logs")][1][0][0] >= newest
        )
    assert "`ismstream backfill orders` takes a new position" in rig.deliver(status=1)
    assert "has a gap" in rig.cli("verify", "orders", "--repair", status=2)
    said = rig.cli("backfill", "orders", "--yes")
    assert "from a new position" in said and "9 of its own are deleted" in said and "the backfill is done" in said
    source.run("delete from orders where seq = 100")
    rig.deliver()
    assert target.orders() == source.orders() and target.column("select * from notes") == ["a", "a"]
    assert set(target.column("select note from orders")) == {"new"}
    [verdict] = json.loads(rig.cli("verify", "orders", "--json"))["sinks"]
    assert verdict["compared"] and rig.status()["sinks"][0]["verified"]["outcome"] == "equal"


def test_a_slow_one_keeps_its_rate_lets_new_rows_pass_and_can_be_cancelled(rig, scratch):
    source, target = scratch().make_orders(1000), scratch("postgresql").make_copy().make_copy("second")
    rig.systems(source=source, target=target)
    rig.service()
    rig.start()
    rig.applied(1000)
    rig.service(sinks={"copy": {}, "second": {"table": "second"}})
    assert "second: gets 1,000 rows" in rig.cli("backfill", "orders", "--dry-run") and not rig.status()["backfill"]
    began, asked = time.monotonic(), rig.start("orders", "--rate", "20", command="backfill")
    until(lambda: target.count("second") >= 40)
    source.add_orders(5)
    rig.applied(1005)
    assert "is under way" in rig.cli("verify", "orders", "--repair", status=2)
    assert "is cancelled" in rig.cli("backfill", "orders", "--cancel")
    assert asked.process.wait(30) == 1 and rig.status()["backfill"]["rows"] <= 20 * (time.monotonic() - began + 1)
    assert rig.status()["sinks"][1]["lacks_history"]
    rig.cli("backfill", "orders")
    assert target.orders("second") == target.copied() == source.orders()
    assert "second: equal; 1,005 rows" in rig.cli("verify", "orders")
