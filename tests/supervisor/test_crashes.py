"""Whatever is killed or lost, a target with no key ends equal to the source, in serial order."""

import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from confluent_kafka import TopicPartition

from ismstream.model.block import Block
from ismstream.model.faults import Point
from ismstream.state.store import State
from tests.servers import is_alive, until


@pytest.fixture
def pair(scratch):
    return scratch("postgresql").make_orders(), scratch("postgresql").make_copy()


def progress(target, beyond):
    until(lambda: target.count("copy") > beyond, 90, f"more than {beyond} rows")


def test_each_process_and_the_broker_are_killed_in_mid_stream(local_rig, pair):
    rig, (source, target) = local_rig, pair
    source.add_orders(12000)
    rig.systems(source=source, target=target)
    rig.service(source={"fetch_count": 20})
    rig.arm(Point.BEFORE_OFFSET, "delay 0.06")
    run = rig.start()
    for victim in ("producer", "processor", "sink", "kafka.Kafka"):
        progress(target, target.count("copy") + 100)
        assert target.count("copy") < 12000
        run.child(victim).kill()
        run.logged("Kafka has ended" if victim == "kafka.Kafka" else f"the {victim} has ended")
    run.kill()

    run = rig.start()
    progress(target, target.count("copy"))
    assert target.count("copy") < 12000
    for process in [*run.children(), run.process]:
        process.kill()
    (rig.faults / Point.BEFORE_OFFSET).unlink()
    rig.deliver()
    assert target.copied() == source.orders()


def test_a_kill_at_each_point_between_source_and_routed_topic(rig, pair):
    source, target = pair
    rig.systems(source=source, target=target)
    rig.service(source={"fetch_count": 10})
    rig.start()
    points = (Point.BEFORE_LEDGER, Point.AFTER_LEDGER, Point.AFTER_PUBLISH, Point.MAPPED, Point.ROUTED)
    for done, point in enumerate(points, 1):
        rig.arm(point, "kill 2")
        source.add_orders(60)
        rig.fired(point)
        rig.applied(60 * done)
    assert target.copied() == source.orders()


@pytest.mark.parametrize("lost", [["source"], ["routed"], ["source", "routed"]], ids="+".join)
def test_a_topic_is_deleted_in_mid_stream(rig, kafka, pair, lost):
    source, target = pair
    source.add_orders(4000)
    rig.systems(source=source, target=target)
    rig.service(source={"fetch_count": 20})
    rig.arm(Point.MAPPED, "delay 0.05")
    rig.arm(Point.BEFORE_OFFSET, "delay 0.2")
    run = rig.start()
    progress(target, 100)
    admin = kafka.cluster.admin()
    for deletion in admin.delete_topics([f"{rig.prefix}.orders.{name}" for name in lost]).values():
        deletion.result()
    run.logged("making it again")
    assert target.count("copy") < 4000
    for point in (Point.MAPPED, Point.BEFORE_OFFSET):
        (rig.faults / point).unlink()
    rig.applied(4000)
    assert target.copied() == source.orders()


def hold_blocks_in_kafka(rig, source, target):
    """Leave blocks 2 to 5 on the topics and not in the target, with everything stopped."""
    source.add_orders(50)
    rig.systems(source=source, target=target)
    rig.service(source={"fetch_count": 10})
    rig.arm(Point.RENDERED, "stop 1")
    rig.arm(Point.ROUTED, "stop 4")
    run = rig.start()
    rig.fired(Point.RENDERED), rig.fired(Point.ROUTED)
    until(lambda: rig.status()["lag_rows"] is not None)
    run.kill()
    assert target.count("copy") == 10


def expire(rig, kafka, *topics):
    admin = kafka.cluster.admin()
    ends = [TopicPartition(f"{rig.prefix}.orders.{name}", 0, -1) for name in topics]
    for deletion in admin.delete_records(ends).values():
        deletion.result()


def test_the_last_blocks_expire_so_that_no_gap_shows(rig, kafka, pair):
    source, target = pair
    hold_blocks_in_kafka(rig, source, target)
    expire(rig, kafka, "source", "routed")
    assert "the topics are drained" in rig.deliver()
    assert target.copied() == source.orders()


def test_a_resend_prefers_the_topic_to_a_source_that_has_changed(rig, kafka, pair):
    source, target = pair
    hold_blocks_in_kafka(rig, source, target)
    original = source.orders()
    source.run("delete from orders")
    expire(rig, kafka, "routed")
    rig.deliver()
    assert target.copied() == original


def test_a_lost_block_whose_rows_have_changed_waits_for_the_operator(rig, kafka, pair):
    source, target = pair
    hold_blocks_in_kafka(rig, source, target)
    source.run("delete from orders where seq = 25", "update orders set qty = 99 where seq = 45")
    expire(rig, kafka, "source", "routed")
    rig.deliver(status=1)
    assert "9 rows instead of 10 at serials 21 to 30" in rig.status()["error"]
    assert target.count("copy") == 20

    rig.cli("task", "skip", "orders", 3)
    rig.deliver(status=1)
    assert "other values at serials 41 to 50" in rig.status()["error"]
    rig.cli("task", "resend", "orders", "--accept-changes")
    rig.deliver()
    assert target.copied() == [row for row in source.orders() if not 21 <= row[0] <= 30]


def test_sigterm_drains_what_was_read_and_leaves_no_process(rig, pair):
    source, target = pair
    source.add_orders(5000)
    rig.systems(source=source, target=target)
    rig.service(source={"fetch_count": 10})
    rig.arm(Point.BEFORE_OFFSET, "delay 0.04")
    run = rig.start()
    with State(rig.project.settings) as state:
        progress(target, 100)
        until(lambda: state.tasks.get("orders").position.serial >= 1000)
    children = run.children()
    assert run.stop() == 0
    assert not any(map(is_alive, children))
    copied = target.copied()
    assert 1000 <= len(copied) < 5000, "the producer runs ahead of the sink, but only so far"
    assert copied == source.orders()[: len(copied)]
    assert "still under way" not in run.log
    assert rig.status()["state"] == "offline"


def test_a_frozen_worker_that_holds_a_sqlite_target_is_replaced(rig, scratch):
    source, target = scratch().make_orders(30), scratch().make_copy()
    rig.systems(source=source, target=target)
    rig.service(source={"fetch_count": 10})
    rig.arm(Point.DECIDER_STAGED, "stop 1")
    run = rig.start()
    rig.applied(30)
    assert "has been frozen" in run.log
    assert target.copied() == source.orders()


def test_a_lost_state_database_causes_no_second_copy(rig, pair):
    source, target = pair
    source.add_orders(30)
    rig.systems(source=source, target=target)
    rig.service()
    rig.deliver()
    for file in rig.folder.glob(".ismstream/state.db*"):
        file.unlink()
    source.add_orders(5)
    assert "start_after: 30" in rig.deliver(status=1)
    assert target.count("copy") == 30

    rig.service(source={"start_after": 30})
    target.run("delete from ismstream_checkpoint")
    rig.deliver()
    assert target.copied() == source.orders()


def test_a_state_database_from_a_backup_is_noticed(rig, pair):
    source, target = pair
    source.add_orders(5)
    rig.systems(source=source, target=target)
    rig.service()
    rig.deliver()
    backup = {file: file.read_bytes() for file in rig.folder.glob(".ismstream/state.db*")}
    source.add_orders(5)
    rig.deliver()
    for file in rig.folder.glob(".ismstream/state.db*"):
        file.unlink()
    for file, content in backup.items():
        file.write_bytes(content)
    source.add_orders(5)
    assert "older than the target" in rig.deliver(status=1)
    assert target.count("copy") == 10


def test_copies_in_kafka_are_not_taken_for_the_blocks_of_a_restored_ledger(rig, pair):
    source, target = pair
    hold_blocks_in_kafka(rig, source, target)
    with closing(sqlite3.connect(rig.folder / ".ismstream/state.db")) as state:
        state.executescript(
            "delete from ismstream_ledger where number > 1; "
            "update ismstream_tasks set last_block = 1, published = 1, position = json_set(position, '$.serial', 10)"
        )
    rig.service(source={"fetch_count": 7})
    rig.start()
    # The old copies may come before the ledger has their numbers again, which stops the sink.
    until(lambda: (now := rig.status())["serial"] == 50 or now["state"] == "failed")
    rig.cli("task", "resume", "orders")
    rig.applied(50)
    assert target.copied() == source.orders()


def test_a_resend_passes_over_the_same_rows_of_another_period(rig, kafka, pair):
    source, target = pair
    hold_blocks_in_kafka(rig, source, target)
    topic = f"{rig.prefix}.orders.source"
    blocks = (Block.decode(value) for _, value in kafka.records(topic))
    second = next(block for block in blocks if block.number == 2)
    kafka.send(topic, replace(second, period=second.period + 1).encode())
    rig.cli("task", "resend", "orders")
    rig.start()
    rig.applied(50)
    assert target.copied() == source.orders()


def test_a_target_that_lost_its_checkpoint_is_refilled_only_on_request(rig, pair):
    source, target = pair
    source.add_orders(30)
    rig.systems(source=source, target=target)
    rig.service(source={"fetch_count": 10})
    rig.deliver()
    target.run("truncate copy", "drop table ismstream_checkpoint")
    assert "--refill copy" in rig.deliver(status=1)
    rig.cli("task", "resend", "orders", "--refill", "copy")
    rig.deliver()
    assert target.copied() == source.orders()
