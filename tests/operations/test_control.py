"""Task control under a live writer, with a kill in the middle of each action."""

import json
from datetime import date

import pytest

from ismstream.model.errors import WrongCall
from ismstream.model.faults import Point
from ismstream.operations.control import StillPausing
from tests.direct import Dial
from tests.rig import Writer
from tests.servers import until


def serials(target):
    return target.column("select seq from copy order by arrival")


def span(after, upto):
    return list(range(after + 1, upto + 1))


def test_each_action_under_load_and_with_a_kill(rig, scratch):
    source, first, second = scratch().make_orders(500), scratch("postgresql").make_copy(), scratch("mysql").make_copy()
    rig.systems(source=source, target=first, second=second)
    rig.service(source={"fetch_count": 7}, sinks={"copy": {}, "other": {"system": "second"}})
    rig.arm(Point.RENDERED, "delay 0.05")  # So that blocks are always under way.
    run, expected = rig.start(), []

    def settles(after, state="paused"):
        """What has arrived since the last stop is a run of serials, in both targets."""
        rig.reaches(state)
        arrived = serials(first)[len(expected) :]
        assert arrived == span(after, after + len(arrived))
        expected.extend(arrived)
        assert serials(second) == expected
        assert first.prepared() == []
        return after + len(arrived)

    def flows():
        until(lambda: first.count("copy") > len(expected) + 10)

    def killed(*command):
        rig.arm(Point.PAUSING)
        rig.cli("task", *command, "--yes", status=-9)

    with Writer(source):
        flows()
        with pytest.raises(WrongCall, match="not paused"):
            rig.operate(lambda operator: operator.change("set-serial", 0, 5))

        # The run dies with a block decided and not committed everywhere. The command settles it alone.
        rig.arm(Point.DECIDED, "stop")
        rig.fired(Point.DECIDED)
        run.kill()
        assert first.count("copy") > second.count("copy")
        assert "orders is paused" in rig.cli("task", "pause", "orders")
        reached = settles(0)
        run = rig.start()
        lag = until(lambda: rig.status()["lag_rows"])
        until(lambda: (rig.status()["lag_rows"] or 0) > lag and rig.status()["lag_seconds"] > 1)
        assert settles(reached) == reached == rig.status()["serial"]

        assert rig.operate(lambda operator: operator.preview("set-serial", reached - 9)).rows_sent_again == 9
        killed("set-serial", "orders", reached - 9)
        assert rig.status()["serial"] == reached - 9
        rig.operate(lambda operator: operator.resume())
        run.child("producer").kill()
        flows()

        # The sink dies while it settles.
        rig.arm(Point.FENCED)
        rig.operate(lambda operator: operator.pause(60))
        rig.fired(Point.FENCED)
        reached = settles(reached - 9)
        assert "30 rows will be skipped" in rig.cli("task", "set-serial", "orders", reached + 30)
        killed("set-date", "orders", "20300102")
        rig.operate(lambda operator: operator.resume())
        flows()
        assert rig.status()["date"] == "20300102"

        # The command dies once it is stored, and the workers finish it.
        killed("abort", "orders")
        settles(reached + 30, "aborted")
        assert "is aborted" in rig.cli("task", "resume", "orders", status=2)
        rig.service(source={"fetch_count": 7, "start_after": 100}, sinks={"copy": {}, "other": {"system": "second"}})
        rig.operate(lambda operator: operator.start())
        run.kill()
        run = rig.start()
        flows()
        killed("reset", "orders")
        run.child("sink").kill()
        until(lambda: 1 in serials(first)[len(expected) :])
    (rig.faults / Point.RENDERED).unlink()
    rig.service(source={"start_after": 100}, sinks={"copy": {}, "other": {"system": "second"}})
    rig.applied(last := source.count("orders"))
    rest = serials(first)[len(expected) :]
    assert rest == span(100, 100 + len(rest) - last) + span(0, last)
    assert serials(second) == serials(first)
    audit = [entry for entry in json.loads(rig.cli("audit", "--json"))["audit"] if entry["caller"] != "its file"]
    actions = "pause set-serial resume pause set-serial set-date resume abort start reset"
    assert [entry["action"] for entry in reversed(audit)] == actions.split()


def test_a_rewind_and_a_skip_are_known_to_verify_and_keep_file_numbers_whole(direct, scratch, place):
    source, target, files = scratch().make_orders(10), scratch().make_copy(), place()
    sinks = {"copy": {}, "files": {"system": "files", "file": "#JOB_ORDER#.csv"}}
    run = direct(source, target, systems={"files": files}, source={"fetch_count": 5}, sinks=sinks)

    def move(serial):
        run.drain()
        run.rig.operate(
            lambda operator: [operator.pause(5), operator.change("set-serial", 5, serial), operator.resume()]
        )
        run.restart()
        run.copy()

    run.copy()
    source.add_orders(10)
    move(7)
    source.add_orders(10)
    move(25)
    assert serials(target) == span(0, 10) + span(7, 20) + span(25, 30)
    assert files.names() == [f"{n}.csv" for n in range(1, 7)]
    assert not run.verify().differs


def test_a_date_is_set_before_the_first_run_and_its_effect_spans_the_days(local_rig, scratch):
    source = scratch()
    for day in (1, 2, 4):
        source.make_orders(10, f"orders_2024010{day}")
    local_rig.systems(source=source, target=scratch())
    local_rig.service(
        source={"table": "orders_{yyyyMMdd}", "reset": "system_date", "start_date": "20240104", "start_after": 3}
    )
    local_rig.operate(lambda operator: operator.pause(1))
    effect = local_rig.operate(lambda operator: operator.preview("set-date", day=date(2024, 1, 1)))
    assert (effect.rows_sent_again, effect.rows_skipped) == (7 + 10 + 3, 0)
    local_rig.operate(lambda operator: operator.change("set-date", 1, day=date(2024, 1, 1)))
    assert [local_rig.status()[key] for key in ("state", "date", "serial", "lag_rows")] == [
        "paused",
        "20240101",
        3,
        None,
    ]


def test_a_pause_waits_for_a_target_that_is_down(direct, scratch):
    run = direct(scratch().make_orders(3), "postgresql://nobody@127.0.0.1:9/gone")
    run.drain()
    with pytest.raises(StillPausing, match="still pausing: target"):
        run.rig.operate(lambda operator: operator.pause(1))
    assert (run.rig.status()["state"], run.rig.status()["pausing"]) == ("running", True)


def test_topic_configs_are_followed_and_a_retired_service_is_removed(rig, scratch, kafka):
    source, target = scratch().make_orders(10), scratch("postgresql").make_copy().make_copy("later")
    rig.systems(source=source, target=target)
    rig.service(topic={"config": {"retention.ms": 1000000}})
    run, file = rig.start("--log-format", "json"), rig.folder / "topics/orders.yaml"
    rig.applied(10)
    sink, good = run.child("sink"), file.read_text()

    file.write_text(good + "oops: 1\n")
    run.logged("its file is not taken over")
    source.add_orders(10)
    until(lambda: target.count("copy") == 20)
    [status] = json.loads(rig.cli("status", "--json"))["services"]
    assert (status["state"], status["config_error"].partition(":")[0]) == ("running", "topics/orders.yaml")

    rig.service(sinks={"copy": {"where": "seq % 2 = 0"}})
    rig.service("later", sinks={"copy": {"table": "later"}})
    rig.applied(20, "later")
    source.add_orders(10)
    rig.applied(30)
    assert serials(target) == span(0, 20) + span(20, 30)[1::2]
    assert "retention.ms = 1000000, which the file does not set" in rig.cli("check")
    assert sink.is_running()

    assert "still serves later" in rig.cli("service", "remove", "later", status=2)
    rig.applied(30, "later")
    (rig.folder / "topics/later.yaml").unlink()
    run.logged("no longer served")
    assert f"deleted the topic {rig.prefix}.later.routed" in rig.cli("service", "remove", "later")
    assert target.column("select service from ismstream_checkpoint") == ["orders"]
    rig.service("later", sinks={"copy": {"table": "anew", "create": True}})
    rig.applied(30, "later")
    assert (target.count("later"), target.count("anew")) == (30, 30)
    lines = [json.loads(line) for line in run.log.splitlines()]
    assert {"run", "sink"} <= {line["role"] for line in lines} and "orders" in {line.get("service") for line in lines}


@pytest.mark.parametrize("dialect", ["postgresql", "mysql"])
def test_what_ddl_prints_is_enough(direct, scratch, dialect):
    db = scratch(dialect).make_orders(5)
    user = f"u{db.name}"
    db.run(
        "create table copy (seq bigint primary key, region text, amount decimal(12, 2), qty integer)",
        f"create user {user}",
    )
    url = db.url_at(db.server.port, user)
    anonymous = ["drop user if exists ''@localhost", f"grant select on {db.name}.orders to {user}"] * (
        dialect == "mysql"
    )
    db.run("select 1", *anonymous)
    run = direct(url, url, sinks={"copy": {"operation": "upsert", "key": "seq"}})
    db.run(*(line for line in run.rig.cli("ddl").splitlines() if not line.startswith("--")))
    run.copy()
    assert db.orders("copy") == db.orders()


def moved(run, *change, **given):
    run.rig.operate(
        lambda operator: [operator.pause(2), operator.change(change[0], 2, *change[1:], **given), operator.resume()]
    )
    run.restart()


def test_a_new_date_still_waits_for_the_table_to_be_emptied(direct, scratch):
    source, clock = scratch().make_orders(5), Dial("2024-01-01T12:00")
    run = direct(source, scratch().make_copy(), clock, source={"reset": {"when": "system_date", "grace": "0s"}})
    run.copy()
    clock.set("2024-01-02T12:00")
    run.copy()
    moved(run, "set-date", day=date(2024, 1, 3))
    source.run("delete from orders", "delete from sqlite_sequence")
    source.insert("orders", [("new", 1, 1)] * 7, "region, amount, qty")
    run.drain()
    assert run.serials() == span(0, 5) + span(0, 7)


def test_a_rewind_keeps_watching_the_gaps_below_it(direct, scratch):
    source = scratch().make_orders(10)
    source.run("delete from orders where seq in (3, 9)")
    run = direct(source, scratch().make_copy(), source={"guard": {"method": "timed", "hold": "0s"}})
    until(lambda: run.copy() or 10 in run.serials())
    moved(run, "set-serial", 8)
    source.insert("orders", [(3, "late", 1, 1), (9, "late", 1, 1)])
    run.drain()
    assert run.serials() == [1, 2, 4, 5, 6, 7, 8, 10, 3, 9, 10]


def test_dates_that_share_a_table_are_counted_once(local_rig, scratch):
    local_rig.systems(source=scratch().make_orders(10, "t_202401"), target=scratch())
    local_rig.service(
        source={"table": "t_{yyyyMM}", "reset": "system_date", "start_date": "20240104", "start_after": 3}
    )
    local_rig.operate(lambda operator: operator.pause(1))
    assert local_rig.operate(lambda operator: operator.preview("set-date", day=date(2024, 1, 1))).rows_sent_again == 0
