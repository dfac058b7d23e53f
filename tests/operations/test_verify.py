"""`ismstream verify`."""

import json
from unittest.mock import patch

import pytest

from ismstream.model.errors import WrongCall
from ismstream.model.faults import Point
from ismstream.operations.verify.table import TableVerifier
from tests.direct import Dial
from tests.servers import until


def found(verdict):
    return [(one.kind, *one.key.values()) for one in verdict.differences]


def test_one_changed_one_missing_and_one_extra_row_among_a_million(direct, scratch):
    source, target = scratch("postgresql").make_orders(), scratch("mysql")
    source.run(
        "insert into orders (region, amount, qty) select md5(n::text), n / 7.0, n from generate_series(1, 1000000) n"
    )
    run = direct(source, target, source={"fetch_count": 50000}, sinks={"copy": {"create": True}})
    run.copy()
    assert "copy: equal; 1,000,000 rows up to serial 1000000" in run.rig.cli("verify", "orders")
    target.run(
        "update copy set amount = amount + 0.01 where seq = 700000",
        "delete from copy where seq = 333333",
        "insert into copy (seq) values (1000001)",
    )
    [verdict] = json.loads(run.rig.cli("verify", "orders", "--json", status=1))["sinks"]
    assert [(one["kind"], one["key"], one["detail"]) for one in verdict["differences"]] == [
        ("missing", {"seq": "333333"}, ""),
        ("changed", {"seq": "700000"}, "amount is '100000.01', and should be '100000'"),
        ("extra", {"seq": "1000001"}, ""),
    ]


def test_a_comparison_that_is_refused_takes_the_place_of_an_earlier_equal(direct, scratch):
    (run := direct(scratch().make_orders(3), scratch().make_copy())).copy()
    run.verify()
    assert run.rig.status()["sinks"][0]["verified"]["outcome"] == "equal"
    with patch.object(TableVerifier, "run", side_effect=WrongCall("it took a block")), pytest.raises(WrongCall):
        run.verify()
    assert run.rig.status()["sinks"][0]["verified"]["outcome"] == "failed"


def test_a_repeated_row_is_extra_and_null_is_not_empty(direct, scratch, db):
    source = scratch().make_orders(9)
    run = direct(source, db.make_copy(), source={"fetch_count": 2})
    run.copy()
    source.add_orders(3)
    run.drain()
    assert (run.verify().rows, run.verify().differs) == (9, False), "rows beyond the checkpoint are not missing"
    db.run(
        "insert into copy (seq, region, amount, qty) select seq, region, amount, qty from copy where seq = 4",
        "update copy set region = '' where seq = 3",
        "update copy set region = 'EU' where seq = 1",
    )
    assert found(run.verify()) == [("changed", "1"), ("changed", "3"), ("extra", "4")]


def test_rows_are_paired_by_the_key_and_the_last_change_counts(direct, scratch, db):
    source = scratch()
    source.run("create table orders (seq integer primary key, op text, k integer, v text)")
    source.insert("orders", [("I", 1, "a"), ("I", 2, "b"), ("I", 3, "c"), ("U", 1, "d"), ("D", 2, None)], "op, k, v")
    sink = {"operation": {"column": "op"}, "key": "k", "create": True, "columns": {"k": "k", "v": "v"}}
    run = direct(source, db, sinks={"copy": sink})
    run.copy()
    assert not run.verify().differs
    db.run("delete from copy", "insert into copy values (1, 'a'), (2, 'b')")
    assert found(run.verify()) == [("missing", "3"), ("changed", "1"), ("extra", "2")]


def test_it_says_what_it_cannot_see(direct, scratch):
    target = scratch("postgresql")
    target.run("create table copy (qty integer, at timestamptz, n integer)", "insert into copy (qty) values (99)")
    sinks = {
        "copy": {"columns": {"qty": "qty", "at": "now()"}, "functions": {"n": "1"}},
        "own": {"statement": "select #seq#"},
    }
    run = direct(scratch().make_orders(5), target, source={"start_after": 2}, sinks=sinks)
    run.copy()
    text = run.rig.cli("verify", "orders")
    for part in (
        "copy: the same apart from at, which was not compared; 3 rows",
        "began after serial 2",
        "at is not compared",
        "no key",
        "elsewhere: 1",
        "own: not",
    ):
        assert part in text


def test_it_works_from_a_pruned_ledger_and_allows_for_a_block_that_was_given_up(scratch, direct):
    source, target = scratch().make_orders(50), scratch().make_copy()
    run = direct(source, target, source={"fetch_count": 5})
    run.drain()
    run.state.control.skip(run.task, ["copy"], 5)
    run.copy()
    run.state.ledger.prune(run.task.id, 10, float("inf"))
    assert [entry.number for entry in run.state.ledger.entries(run.task.id, 1, 10)] == [1, 5, 10]
    assert (target.count("copy"), run.verify().differs) == (45, False)
    target.run("delete from copy where seq in (12, 33)")
    assert found(run.verify()) == [("missing", "12"), ("missing", "33")]


def test_a_late_row_is_missing_until_it_is_delivered(direct, scratch):
    source, target, clock = scratch("postgresql"), scratch(), Dial("2024-01-01T12:00+00:00")
    source.run("create table orders (seq integer)", "insert into orders values (1), (3)")
    run = direct(
        source, target, clock, source={"guard": {"method": "timed", "hold": "0s"}}, sinks={"copy": {"create": True}}
    )
    run.copy()
    source.run("insert into orders values (2)")
    assert found(run.verify()) == [("missing", "2")]
    clock.now += 10
    run.copy()
    assert (run.verify().rows, run.verify().differs) == (3, False)


@pytest.mark.parametrize("table", ["copy", "copy_{yyyyMMdd}"])
def test_each_period_is_compared(direct, scratch, table):
    source, target, clock = scratch(), scratch(), Dial("2024-01-02T12:00+00:00")
    source.run(
        "create table orders (day text, seq integer)",
        "insert into orders values ('20240101', 1), ('20240101', 2), ('20240102', 1)",
    )
    options = {"reset": "system_date", "date_column": "day", "start_date": "20240101", "timezone": "UTC"}
    run = direct(source, target, clock, source=options, sinks={"copy": {"table": table, "create": True}})
    run.copy()
    assert (run.verify().rows, run.verify().differs) == (3, False)
    target.run(f"delete from {table.replace('{yyyyMMdd}', '20240101')} where day = '20240101' and seq = 1")
    assert found(run.verify()) == [("missing", "1")]


def test_it_finds_no_difference_while_parallel_workers_apply_blocks_out_of_order(rig, scratch):
    source = scratch().make_orders(3000)
    rig.systems(source=source, target=(target := scratch("postgresql").make_copy()))
    rig.service(source={"fetch_count": 5}, parallel={"checkpoint": 0})
    rig.arm(Point.RENDERED, "delay 1")
    rig.start()
    until(lambda: target.run("select seq from copy where seq = 1"))  # Before block 1, there is nothing to compare.
    verdicts = [json.loads(rig.cli("verify", "orders", "--json"))["sinks"][0] for _ in range(3)]
    assert 0 < verdicts[0]["rows"] < verdicts[-1]["rows"] < 3000


def test_wide_decimals_that_differ_by_their_last_digit_around_zero(direct, scratch):
    source, target = scratch("postgresql"), scratch("mysql")
    source.run("create table orders (seq integer, amount numeric(20, 2))", "insert into orders values (1, 0)")
    run = direct(source, target, sinks={"copy": {"create": True}})
    run.copy()
    target.run("update copy set amount = -0.01")
    assert found(run.verify()) == [("changed", "1")]


def daily(direct, scratch, table):
    source, target, clock = scratch(), scratch(), Dial("2024-01-02T12:00+00:00")
    source.run("create table d20240101 (seq integer)", "insert into d20240101 values (1), (2)")
    source.run("create table d20240102 (seq integer, discount integer)", "insert into d20240102 values (1, 5)")
    options = {"table": "d{yyyyMMdd}", "reset": "system_date", "start_date": "20240101", "timezone": "UTC"}
    sink = {"table": table, "create": True, "new_columns": "add"}
    run = direct(source, target, clock, source=options, sinks={"copy": sink})
    run.copy()
    return run, target


def test_a_column_that_only_a_later_source_table_has_is_not_called_equal(direct, scratch):
    run, _ = daily(direct, scratch, "copy")
    assert run.verify().headline.startswith("the same apart from discount")


@pytest.mark.parametrize(("day", "rows", "has_failed"), [("20240101", 2, False), ("20240102", 1, True)])
def test_the_rows_of_a_dropped_table_are_counted(direct, scratch, day, rows, has_failed):
    run, target = daily(direct, scratch, "copy_{yyyyMMdd}")
    target.run(f"drop table copy_{day}")
    verdict = run.verify()
    assert [one.rows for one in verdict.uncovered if "is gone" in one.reason] == [rows]
    assert verdict.has_failed == has_failed
