"""A block is in all of its targets or in none."""

import os
import signal

import pytest
from confluent_kafka import TopicPartition

from ismstream.model.errors import BadRow
from ismstream.model.faults import Point
from ismstream.sinks.commit.coordinator import xid_prefix
from tests.scratch import Scratch
from tests.servers import Postgres, until

COMMIT_POINTS = [point for point in Point if point.startswith("commit.")]
RECOVERY_POINTS = [point for point in Point if point.startswith("recover.")]


def fan_out(rig, scratch, dialects, rows=0, **service):
    source = scratch().make_orders(rows)
    targets = {f"{dialect}{n}": scratch(dialect).make_copy() for n, dialect in enumerate(dialects)}
    rig.systems(source=source, **targets)
    rig.service(source={"fetch_count": 10}, sinks={name: {"system": name} for name in targets}, **service)
    return source, list(targets.values())


def assert_all_equal(source, targets):
    for target in targets:
        assert target.copied() == source.orders()
        assert target.prepared() == []


@pytest.mark.parametrize(
    "dialects",
    [
        ("postgresql", "mysql", "sqlite"),
        ("postgresql", "mysql"),
        ("mysql", "postgresql"),
        ("postgresql18", "mysql8", "pgbouncer"),
    ],
    ids="+".join,
)
def test_the_sink_is_killed_at_every_point_of_the_commit_and_of_recovery(rig, scratch, dialects):
    source, targets = fan_out(rig, scratch, dialects, 10)
    rig.start()
    rig.applied(10)

    def survive(*points):
        source.add_orders(30)
        for point in points:
            rig.fired(point)
        rig.applied(source.count("orders"))
        assert_all_equal(source, targets)

    for point in COMMIT_POINTS:
        rig.arm(point, "kill 1")
        survive(point)
    # Each recovery is killed one step later than the last, first with a block to undo, then one to finish.
    for in_doubt in (Point.BEFORE_DECISION, Point.DECIDED):
        for point in (*RECOVERY_POINTS, in_doubt):
            rig.arm(point)
        survive(in_doubt, *RECOVERY_POINTS)


@pytest.mark.parametrize("point", [Point.BEFORE_DECISION, Point.DECIDED])
def test_the_target_servers_crash_between_prepare_and_commit(rig, scratch, point):
    source, targets = fan_out(rig, scratch, ("sqlite", "postgresql", "mysql"), 30)
    rig.arm(point, "stop 1")
    rig.start()
    sink = rig.fired(point)
    for target in targets[1:]:
        assert len(target.prepared()) == 1
        target.server.crash()
    try:
        os.kill(sink, signal.SIGCONT)
        rig.reaches("retrying")
    finally:
        for target in targets[1:]:
            target.server.start()
    rig.applied(30)
    assert_all_equal(source, targets)


@pytest.mark.parametrize("dialects", [("postgresql", "mysql"), ("mysql", "postgresql")], ids="+".join)
def test_the_deciders_reply_is_lost(rig, scratch, proxy, dialects):
    source, targets = fan_out(rig, scratch, dialects, 30)
    transfer = proxy(targets[0].server)
    rig.systems(**{f"{dialects[0]}0": targets[0].url_at(transfer.port)})
    rig.arm(Point.BEFORE_DECISION, "stop 1")
    run = rig.start()
    sink = rig.fired(Point.BEFORE_DECISION)
    transfer.lose_answer_to = lambda request: b"commit" in request
    os.kill(sink, signal.SIGCONT)
    rig.applied(30)
    assert transfer.dropped.is_set()
    assert f"block 2 was in doubt in {dialects[1]}1; committing" in run.log
    assert_all_equal(source, targets)


def test_a_decided_branch_that_is_rolled_back_by_hand_halts_the_service(rig, scratch):
    source, targets = fan_out(rig, scratch, ("sqlite", "postgresql", "mysql"), 30)
    _, postgres, mariadb = targets
    for target in (postgres, mariadb):
        target.run("create table theirs (n integer)")
    postgres.run("begin", "insert into theirs values (1)", "prepare transaction 'ismstream-of-another'")
    mariadb.run("xa start 'theirs'", "insert into theirs values (1)", "xa end 'theirs'", "xa prepare 'theirs'")
    try:
        rig.arm(Point.DECIDED, "stop 1")
        run = rig.start()
        rig.fired(Point.DECIDED)
        run.kill()
        [ours] = set(postgres.prepared()) - {"ismstream-of-another"}
        postgres.run(f"rollback prepared '{ours}'")

        assert "rolled back by hand" in rig.deliver(status=1)
        assert [target.count("copy") for target in targets] == [20, 10, 20]
        rig.cli("task", "resend", "orders")
        rig.deliver()
        assert (postgres.prepared(), mariadb.prepared()) == (["ismstream-of-another"], ["theirs"])
    finally:
        postgres.run("rollback prepared 'ismstream-of-another'")
        mariadb.run("xa rollback 'theirs'")
    assert_all_equal(source, targets)


def test_a_restored_decider_passes_the_epoch_of_a_prepared_branch_at_once(direct, scratch):
    source, decider, branch = scratch().make_orders(3), scratch().make_copy(), scratch("postgresql").make_copy()
    one = direct(source, decider, systems={"branch": branch}, sinks={"copy": {}, "other": {"system": "branch"}})
    one.copy()
    xid = f"{xid_prefix(one.rig.prefix, one.task.id, 'branch')}500-2"
    branch.run("begin", "insert into copy (seq) values (4)", f"prepare transaction '{xid}'")
    source.add_orders(2)
    one.copy()
    assert_all_equal(source, [decider, branch])


def test_a_bad_row_in_one_target_keeps_the_block_out_of_all(rig, scratch):
    _, targets = fan_out(rig, scratch, ("sqlite", "postgresql", "mysql"), 30)
    targets[2].run("alter table copy add constraint not_15 check (seq <> 15)")
    assert "serial 15" in rig.deliver(status=1)
    assert [(target.count("copy"), target.prepared()) for target in targets] == [(10, [])] * 3


def test_the_decider_changes_only_after_a_recovery_under_the_old_one(rig, scratch):
    source, targets = fan_out(rig, scratch, ("postgresql", "mysql"), 30)
    rig.arm(Point.DECIDED, "stop 1")
    run = rig.start()
    rig.fired(Point.DECIDED)
    run.kill()
    added = scratch().make_copy()
    rig.systems(added=added)
    sinks = {"mysql1": {"system": "mysql1"}, "postgresql0": {"system": "postgresql0"}, "added": {"system": "added"}}
    rig.service(source={"fetch_count": 10}, sinks=sinks)
    log = rig.deliver()
    assert "in doubt in mysql1; committing" in log
    assert_all_equal(source, targets)
    assert added.copied() in (source.orders(), source.orders()[10:])


def test_what_cannot_be_atomic_is_refused_with_its_remedy(rig, scratch):
    source, mariadb = scratch().make_orders(3), scratch("mysql")
    mariadb.run("create table copy (seq int, region text, amount decimal(12, 2), qty int) engine = MyISAM")
    with Postgres(max_prepared_transactions=0, fsync="off") as server:
        postgres, sqlite = Scratch(server).make_copy(), scratch().make_copy()
        rig.systems(source=source, target=postgres, sqlite=sqlite, mariadb=mariadb, other=scratch("mysql").make_copy())
        rig.service("unprepared", sinks={"a": {}, "b": {"system": "sqlite"}})
        rig.service("myisam", sinks={"a": {"system": "mariadb"}})
        rig.service("one_database", sinks={"a": {"table": "a", "create": True}, "b": {"table": "b", "create": True}})
        rig.service("as_decider", sinks={"a": {"system": "other"}, "b": {"table": "c", "create": True}})
        for output in (rig.cli("check", status=1), rig.deliver(status=1)):
            assert "max_prepared_transactions = 0 (set it" in output
            assert "engine = InnoDB" in output
        assert [postgres.count(table) for table in ("copy", "a", "b", "c")] == [0, 3, 3, 3]
        assert (sqlite.count("copy"), mariadb.count("copy")) == (0, 0)

    rig.systems(second=scratch().make_copy())
    rig.service("two_files", sinks={"a": {"system": "sqlite"}, "b": {"system": "second"}})
    for command in ("check", "run"):
        assert "two_phase: false" in rig.cli(command, status=2)


def test_rows_go_to_all_some_or_no_sinks(rig, scratch):
    source, first, second = scratch("postgresql").make_orders(30), scratch("mysql"), scratch("postgresql")
    rig.systems(source=source, target=first, second=second)
    rig.service(
        source={"fetch_count": 7},
        sinks={
            "eu": {"where": "region = 'eu'", "create": True, "columns": {"id": "seq", "total": "amount * qty"}},
            "named": {"system": "second", "where": "region is not null", "create": True},
            "none": {"system": "second", "table": "empty", "where": "qty > 100", "create": True},
        },
    )
    rig.deliver()
    assert first.run("select * from copy") == source.run("select seq, amount * qty from orders where region = 'eu'")
    assert second.orders("copy") == [row for row in source.orders() if row[1]]
    status = rig.status()
    assert (status["unmatched_rows"], [sink["rows"] for sink in status["sinks"]]) == (10, [10, 20, 0])


def test_without_two_phase_a_target_that_is_down_delays_no_other(rig, kafka, scratch, proxy):
    source, targets = fan_out(rig, scratch, ("sqlite", "sqlite", "postgresql"), 1500, commit={"two_phase": False})
    transfer = proxy(targets[2].server)
    transfer.flowing.clear()
    rig.systems(postgresql2={"url": targets[2].url_at(transfer.port), "timeout": "2s"})
    rig.arm(Point.DECIDED, "kill 20")
    rig.start()
    until(lambda: [sink["serial"] for sink in rig.status()["sinks"]] == [1500, 1500, None])
    assert [bool(sink["error"]) for sink in rig.reaches("retrying")["sinks"]] == [False, False, True]

    # Meanwhile its blocks fall out of retention, and it catches up by a resend while new rows flow.
    run = rig.runs[0]
    run.kill()
    admin = kafka.cluster.admin()
    ends = [TopicPartition(f"{rig.prefix}.orders.{name}", 0, -1) for name in ("source", "routed")]
    for deletion in admin.delete_records(ends).values():
        deletion.result()
    transfer.flowing.set()
    rig.start()
    for _ in range(5):
        source.add_orders(20)
        until(lambda: rig.status()["sinks"][0]["serial"] == source.count("orders"))
    rig.applied(1600)
    assert_all_equal(source, targets)


def test_a_renamed_sink_goes_on_where_it_was(rig, scratch):
    source, target = scratch().make_orders(30), scratch("postgresql").make_copy()
    rig.systems(source=source, target=target)
    rig.service(source={"fetch_count": 10})
    rig.arm(Point.DECIDED, "stop 1")
    run = rig.start()
    rig.fired(Point.DECIDED)
    run.kill()
    for name in ("renamed", "copy"):
        rig.service(source={"fetch_count": 10}, sinks={name: {}})
        rig.deliver()
        assert target.copied() == source.orders()


@pytest.mark.parametrize("name", ["renamed", "first"], ids=["as_it_is", "renamed_back"])
def test_a_decider_that_is_restored_to_before_a_rename_settles_the_block_in_doubt(rig, scratch, name):
    source, decider, branch = scratch().make_orders(5), scratch().make_copy(), scratch("postgresql").make_copy()
    rig.systems(source=source, target=decider, branch=branch)
    rig.service(sinks={"first": {}, "other": {"system": "branch"}})
    rig.deliver()
    restore = decider.back_up(undo="delete from copy where seq > 5")
    rig.service(sinks={"renamed": {}, "other": {"system": "branch"}})
    source.add_orders(3)
    rig.arm(Point.BEFORE_DECISION, "stop")
    run = rig.start()
    rig.fired(Point.BEFORE_DECISION)
    run.kill()
    restore()
    assert len(branch.prepared()) == 1
    rig.service(sinks={name: {}, "other": {"system": "branch"}})
    rig.deliver()
    assert_all_equal(source, [decider, branch])


def test_a_decider_that_refuses_at_its_commit_leaves_nothing_prepared(direct, scratch):
    first, second = scratch("postgresql").make_copy(), scratch("mysql").make_copy()
    first.run("alter table copy add unique (region) deferrable initially deferred")
    run = direct(
        scratch().make_orders(9), first, systems={"second": second}, sinks={"a": {}, "b": {"system": "second"}}
    )
    with pytest.raises(BadRow):
        run.copy()
    assert (second.prepared(), second.count("copy")) == ([], 0)
