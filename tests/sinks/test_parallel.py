"""Several workers, one sink."""

import time

import pytest

from ismstream.model.faults import Point
from tests.servers import until


def with_commit_order(target):
    """A deferred trigger fires at the commit, so it records the order of commits and not of writes."""
    target.run(
        "create table commits (arrival bigserial, seq bigint)",
        "create function note() returns trigger language plpgsql as "
        "$$ begin insert into commits (seq) values (new.seq); return null; end $$",
        "create constraint trigger note after insert on copy initially deferred for each row execute function note()",
    )
    return target


@pytest.mark.parametrize("level", [0, 1, 2, 3])
def test_each_level_is_exactly_once_under_kills_and_ordered_from_level_1(rig, scratch, level):
    source, target = scratch().make_orders(), with_commit_order(scratch("postgresql").make_copy())
    rig.systems(source=source, target=target)
    rig.configure(parallel={"checkpoint": level, "workers": 2})
    rig.service(source={"fetch_count": 5}, parallel={"workers": 4})
    rig.arm(Point.RENDERED, "delay 0.05")
    rig.start()
    for point in (Point.DECIDER_STAGED, Point.BEFORE_DECISION, Point.DECIDED, Point.BEFORE_OFFSET):
        rig.arm(point, "kill 6")
        source.add_orders(150)
        rig.fired(point)
        rig.applied(source.count("orders"))
    assert target.orders("copy") == source.orders()
    committed = target.column("select seq from commits order by arrival")
    assert (committed == sorted(committed)) == (level > 0)
    assert target.run("select last_block, ahead from ismstream_checkpoint") == [(120, "{}")]


@pytest.mark.parametrize(("dialect", "level"), [("mysql", 0), ("mysql", 3), ("sqlite", 0), ("sqlite", 3)])
def test_the_other_databases_take_parallel_workers(rig, scratch, dialect, level):
    source, target = scratch().make_orders(400), scratch(dialect)
    rig.systems(source=source, target=target)
    rig.service(source={"fetch_count": 5}, parallel={"checkpoint": level}, sinks={"copy": {"create": True}})
    rig.arm(Point.DECIDED, "kill 20")
    rig.deliver()
    assert target.orders("copy") == source.orders()


def test_idle_workers_keep_their_target_open_and_still_notice_its_restore(rig, scratch):
    source, target = scratch().make_orders(5), scratch("postgresql").make_copy()
    rig.systems(source=source, target=target)
    rig.service(source={"fetch_count": 5}, parallel={"workers": 4})
    run = rig.start()
    rig.applied(5)
    restore = target.back_up(undo="delete from copy where seq > 5")
    source.add_orders(10)
    rig.applied(15)
    time.sleep(5)  # A worker that takes the ledger for restored says so after 2 s.
    assert "the ledger no longer has" not in run.log
    restore()
    until(lambda: target.orders("copy") == source.orders())


def test_at_level_3_a_later_block_yields_the_lock_that_an_earlier_one_needs(rig, scratch):
    source, target = scratch().make_orders(), scratch("postgresql").make_copy()
    target.run(
        "create table total (n integer)",
        "insert into total values (0)",
        # Every block needs the one row of `total`, and the first block of each four asks for it last.
        "create function add() returns trigger language plpgsql as $$ begin "
        "if new.seq % 4 = 1 then perform pg_sleep(0.3); end if; update total set n = n + 1; return new; end $$",
        "create trigger add before insert on copy for each row execute function add()",
    )
    rig.systems(source=source, target=target)
    rig.service(source={"fetch_count": 1}, parallel={"workers": 4, "checkpoint": 3})
    source.add_orders(12)
    log = rig.deliver()
    assert (target.orders("copy"), target.column("select n from total")) == (source.orders(), [12])
    assert max(target.column("select arrival from copy")) > 12, "some block was written, undone and written again"
    assert "lock timeout" not in log


def test_a_worker_that_times_out_says_which_block_it_waited_for_and_tries_again(rig, scratch):
    source, target = scratch().make_orders(4), scratch("postgresql").make_copy()
    target.run("create unique index on copy (seq)")
    blocker = target.begin("insert into copy (seq) values (1)")
    rig.systems(source=source, target=target)
    rig.service(source={"fetch_count": 1}, parallel={"workers": 2, "checkpoint": 3, "commit_timeout": "500ms"})
    rig.start()
    until(lambda: "(commit_timeout) for block 1" in (rig.status()["error"] or ""))
    assert target.count("copy") == 0
    blocker.execute("rollback")
    rig.applied(4)
    rig.reaches("running")
    assert target.orders("copy") == source.orders()


def test_workers_on_two_hosts_keep_the_order_and_the_survivor_takes_all_partitions(rig, scratch):
    source, target = scratch().make_orders(), with_commit_order(scratch("postgresql").make_copy())
    rig.configure(state=scratch("postgresql").url)
    rig.systems(source=source, target=target)
    rig.service(source={"fetch_count": 5}, parallel={"workers": 2, "checkpoint": 2}, topic={"partitions": 4})
    first, second = rig.start(), rig.start("--role", "sink")

    def both_have_applied():
        source.add_orders(20)
        rig.applied(source.count("orders"))
        return all("applied" in run.log for run in (first, second))

    until(both_have_applied)
    second.kill()
    source.add_orders(100)
    rig.applied(source.count("orders"))
    assert target.column("select seq from commits order by arrival") == [row[0] for row in source.orders()]


def test_a_mapping_that_fails_on_every_partition_stops_at_the_first_block(rig, scratch):
    rig.systems(source=scratch().make_orders(40), target=scratch().make_copy())
    rig.service(source={"fetch_count": 5}, parallel=True, sinks={"copy": {"where": "no_such > 1"}})
    rig.deliver(status=1)
    assert rig.status()["error"].startswith("block 1: ")


def test_a_handler_divides_the_rows_into_blocks(direct, scratch):
    tens = "def divide(serials):\n    return (serials[0] + 9) // 10 * 10\n"
    run = direct(
        scratch().make_orders(33),
        source={"start_after": 5},
        parallel={"handler": "tens:divide"},
        modules={"tens": tens},
    )
    run.drain()
    assert [(block[0], block[-1]) for block in run.read()] == [(6, 10), (11, 20), (21, 30), (31, 33)]


@pytest.mark.parametrize("level", [1, 2, 3])
def test_upserts_of_one_key_in_neighbouring_blocks_end_with_the_newest(rig, scratch, server_db, level):
    source = scratch().make_orders(120)
    server_db.run("create table copy (k integer primary key, seq integer)")
    rig.systems(source=source, target=server_db)
    # Each key is in four neighbouring blocks and in no later one, so any swap among them would stay.
    sink = {"operation": "upsert", "key": "k", "columns": {"k": "(seq - 1) // 8", "seq": "seq"}}
    rig.service(source={"fetch_count": 2}, parallel={"workers": 4, "checkpoint": level}, sinks={"copy": sink})
    rig.arm(Point.RENDERED, "delay 0.1")
    rig.deliver()
    assert server_db.run("select k, seq from copy order by k") == [(k, 8 * k + 8) for k in range(15)]
