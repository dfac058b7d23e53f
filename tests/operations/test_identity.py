"""A project, a service and a sink are each known for what they are, and every remedy is followed as it is given."""

import re
import shlex
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest

from ismstream.model.errors import WrongCall, WrongTask
from ismstream.model.faults import Point
from ismstream.state.sink_names import former_names
from tests.rig import Rig
from tests.servers import until


def commands(error):
    return [shlex.split(command) for command in re.findall(r"`ismstream ([^`]+)`", error)]


def stopped(rig, name="orders"):
    rig.deliver(1)
    return rig.status(name)["error"]


@pytest.fixture
def ends(rig, scratch):
    source, target = scratch().make_orders(5), scratch().make_copy()
    rig.systems(source=source, target=target)
    rig.service()
    return source, target


@pytest.fixture
def twin(rig, kafka, tmp_path):
    """Another project with the same prefix, on the same cluster."""
    other = Rig(tmp_path / "twin", kafka)
    other.prefix = other.settings["prefix"] = rig.prefix
    yield other
    other.close()


def test_a_copied_project_touches_nothing_of_the_original(rig, twin, ends, scratch):
    source, target = ends
    rig.deliver()
    shutil.copytree(rig.folder, twin.folder, dirs_exist_ok=True)
    twin.systems(source=scratch().make_orders(6), target=target)
    checkpoint = target.run("select * from ismstream_checkpoint")
    assert "is a copy of" in stopped(twin)
    for command in (["check"], ["task", "pause", "orders"], ["service", "remove", "orders", "--yes"]):
        assert "is a copy of" in twin.cli(*command, status=1)
    assert target.run("select * from ismstream_checkpoint") == checkpoint
    source.add_orders(1)
    rig.deliver()
    assert target.copied() == source.orders()


@pytest.mark.parametrize("way", ["moved", "copied"])
def test_a_project_goes_on_in_another_folder(rig, twin, ends, way):
    source, target = ends
    rig.deliver()
    shutil.copytree(rig.folder, twin.folder, dirs_exist_ok=True)
    source.add_orders(2)
    if way == "moved":
        shutil.rmtree(rig.folder / ".ismstream")
    else:
        twin.cli(*commands(stopped(twin))[0], "--yes")
    twin.deliver()
    assert target.copied() == source.orders()


def test_a_removal_leaves_another_projects_checkpoint(rig, twin, ends):
    source, target = ends
    rig.deliver()
    twin.systems(source=source, target=target)
    twin.service()
    assert "another task" in stopped(twin)
    assert "kept the checkpoints" in twin.cli("service", "remove", "orders", "--yes")
    source.add_orders(1)
    rig.deliver()
    assert target.copied() == source.orders()


@pytest.mark.parametrize("remedy", ["rename", "start_after"])
def test_a_renamed_topic_config_repeats_nothing(rig, ends, kafka, remedy):
    (source, target), sinks = ends, {"copy": {}, "out": {"topic": f"{rig.prefix}-out", "format": "json"}}
    rig.service(sinks=sinks)
    rig.deliver()
    assert "Rename the file first" in rig.cli("service", "rename", "orders", "sales", status=2)
    (rig.folder / "topics/orders.yaml").rename(rig.folder / "topics/sales.yaml")
    source.add_orders(2)
    error = stopped(rig, "sales")
    assert "would deliver again what orders has delivered" in error
    if remedy == "rename":
        rig.cli(*commands(error)[0])
    else:
        rig.service("sales", {"start_after": 5}, sinks)
    rig.deliver()
    assert target.copied() == source.orders()
    assert len(kafka.records(f"{rig.prefix}-out")) == 7


@pytest.mark.parametrize("remedy", ["start_after", "abort", "adopt"])
def test_another_serial_is_asked_about(rig, scratch, remedy):
    source, target, step = scratch(), scratch(), 1 if remedy == "adopt" else 10
    source.run("create table orders (seq integer, other integer)")
    source.insert("orders", [(n, n * step) for n in (1, 2, 3)])
    rig.systems(source=source, target=target)
    rig.service(sinks=(sinks := {"copy": {"create": True}}))
    rig.deliver()
    source.insert("orders", [(4, 4 * step)])
    rig.service(source={"serial": "other"}, sinks=sinks)
    adopt, *anew = commands(stopped(rig))
    if remedy != "adopt":
        rig.service(source={"serial": "other", "start_after": 30}, sinks=sinks)
    for command in {"start_after": [], "abort": anew, "adopt": [adopt]}[remedy]:
        rig.cli(*command, "--yes")
    rig.deliver()
    assert target.column("select seq from copy") == [1, 2, 3, 4]


def test_a_sink_that_is_renamed_beside_another_change_keeps_its_place(rig, ends, scratch):
    (source, target), slow, alone = ends, scratch().make_copy(), {"two_phase": False}
    rig.systems(slow=slow)
    rig.service(sinks={"copy": {}, "behind": {"system": "slow"}}, commit=alone)
    rig.deliver()
    slow.run("alter table copy rename to away")
    source.add_orders(3)
    rig.deliver(1)
    slow.run("alter table away rename to copy")
    added = {"table": "added", "create": True}
    rig.service(sinks={"copy": {}, "renamed": {"system": "slow"}, "added": added}, commit=alone)
    source.add_orders(1)
    rig.deliver()
    assert slow.copied() == target.copied() == source.orders()


@pytest.mark.parametrize("now", [{"a": "y", "b": "x"}, {"c": "x", "a": "z", "b": "y"}, {"c": "z", "d": "w", "b": "y"}])
def test_sinks_whose_names_leave_a_doubt_are_refused(now):
    with pytest.raises(WrongTask, match="one at a time"):
        former_names({"a": "x", "b": "y"}, now)


def test_a_restored_state_database_names_what_it_has_lost(rig, ends):
    source, target = ends
    target.run("create trigger t before insert on copy when new.seq = 7 begin select raise(abort, 'no'); end")
    rig.service(commit={"rollback": "failed_rows"})
    rig.deliver()
    restore = rig.back_up()
    source.add_orders(3)
    rig.deliver()
    restore()
    error = stopped(rig)
    assert "Dead letters that were made since a backup are gone" in error
    assert re.findall(r"missing copy: serial (\d+)", rig.cli(*commands(error)[0], status=1)) == ["7"]


def test_a_topic_s_service_is_offered_only_the_remedies_that_it_has(rig, ends, kafka):
    rig.topic_service(topic := kafka.new_topic(), sinks={"copy": {"table": "events", "create": True}})
    kafka.send(topic, {"n": 1})
    rig.deliver()
    restore = rig.back_up()
    kafka.send(topic, {"n": 2})
    rig.deliver()
    restore()
    assert commands(stopped(rig)) == [["task", "resume", "orders"]]


@pytest.mark.parametrize("fate", ["restored", "lost"])
def test_an_appended_file_gets_no_row_twice_when_the_state_goes_back(rig, ends, place, fate):
    source, folder = ends[0], place()
    rig.systems(folder=folder)
    rig.service(sinks={"out": {"system": "folder", "file": "a.csv", "if_exists": "append"}})
    rig.deliver()
    restore = rig.back_up()
    source.add_orders(3)
    rig.deliver()
    restore() if fate == "restored" else shutil.rmtree(rig.folder / ".ismstream")
    source.add_orders(1)
    error = stopped(rig)
    subprocess.run(shlex.split(re.search(r"`(truncate[^`]+)`", error)[1]), check=True)
    rig.deliver()
    assert [line.split(b",")[0] for line in folder.files()["a.csv"].splitlines()[1:]] == [
        b"%d" % n for n in range(1, 10)
    ]


def test_a_lost_state_database_stops_the_file_sink_too(rig, ends, place):
    (source, target), folder = ends, place()
    rig.systems(folder=folder)
    settings = {
        "sinks": {"copy": {}, "out": {"system": "folder", "file": "#START_SEQ#.csv"}},
        "commit": {"two_phase": False},
    }
    rig.service(**settings)
    rig.deliver()
    shutil.rmtree(rig.folder / ".ismstream")
    (folder.folder / "1.csv").unlink()  # The receiver has taken it.
    source.add_orders(2)
    error = stopped(rig)
    assert folder.names() == []
    rig.service(source={"start_after": int(re.search(r"start_after: (\d+)", error)[1])}, **settings)
    target.run("delete from ismstream_checkpoint where service = 'orders'")
    rig.deliver()
    assert (folder.names(), target.copied()) == (["6.csv"], source.orders())


@pytest.mark.parametrize("later_rows", [0, 30])
def test_a_state_database_that_is_restored_under_running_workers_stops_them(rig, ends, later_rows):
    """No connection breaks, as behind a pooler, so no error makes the sink look again."""
    source, target = ends
    rig.service(source={"fetch_count": 3})
    run = rig.start()
    rig.applied(5)
    with closing(sqlite3.connect(rig.project.settings.state.address.database)) as state:
        state.backup(saved := sqlite3.connect(":memory:"))
        for serial in range(6, 10):  # Smaller blocks than the same rows make the second time.
            source.add_orders(1)
            rig.applied(serial)
        saved.backup(state)
    source.add_orders(later_rows)
    run.child("producer").kill()
    assert "the state database is older than the target" in rig.reaches("failed", seconds=30)["error"]
    assert target.copied() == source.orders()[: target.count("copy")]


def test_a_restored_state_database_that_reaches_the_same_block_number_is_noticed(rig, ends):
    source, _ = ends
    run = rig.start()
    rig.applied(5)
    with closing(sqlite3.connect(rig.project.settings.state.address.database)) as state:
        state.backup(saved := sqlite3.connect(":memory:"))
        source.add_orders(1)
        rig.applied(6)
        saved.execute("attach ? as newer", [rig.project.settings.state.address.database])
        saved.execute("insert into ismstream_ledger select * from newer.ismstream_ledger where number = 2")
        saved.execute("update ismstream_ledger set fetched_at = fetched_at + 1 where number = 2")  # read once more
        saved.execute(
            "update ismstream_tasks set (last_block, position) = (select 2, position from newer.ismstream_tasks)"
        )
        saved.commit()
        saved.backup(state)
    assert "the state database is older than the target" in rig.reaches("failed", seconds=30)["error"], run.log


def test_a_sink_that_is_added_under_an_older_state_database_gets_no_checkpoint(rig, ends):
    source, target = ends
    rig.deliver()
    restore = rig.back_up()
    source.add_orders(3)
    rig.deliver()
    restore()
    rig.service(sinks={"copy": {}, "added": {"table": "added", "create": True}})
    assert "the state database is older than the target" in stopped(rig)
    assert target.column("select sink from ismstream_checkpoint") == ["copy"]


@pytest.mark.parametrize(
    "steps",
    ["copy out, copy, copy out", "copy, copy out, copy, copy out", "out, copy, out", "out, copy, backfill, out"],
)
def test_a_sink_that_is_put_back_gets_each_row_once(rig, ends, kafka, steps):
    source, sinks = ends[0], {"copy": {}, "out": {"topic": f"{rig.prefix}-out", "format": "json"}}
    for step in steps.split(", "):
        if step == "backfill":
            rig.cli("backfill", "orders")
            continue
        rig.service(sinks={name: sinks[name] for name in step.split()})
        source.add_orders(1)
        rig.deliver()
    [lacks] = (sink["lacks_history"] for sink in rig.status()["sinks"] if sink["name"] == "out")
    assert lacks == (steps.startswith("copy,") or "backfill" in steps)
    if lacks:
        rig.cli("backfill", "orders", "--sink", "out")
    assert len(kafka.records(f"{rig.prefix}-out")) == source.count("orders")


def test_a_sink_that_takes_another_s_place_in_another_database_lacks_history(rig, ends, scratch):
    source, other = ends[0], scratch().make_copy()
    rig.deliver()
    rig.systems(other=other)
    rig.service(sinks={"moved": {"system": "other"}})
    source.add_orders(1)
    rig.deliver()
    assert rig.status()["sinks"][0]["lacks_history"]
    rig.cli("backfill", "orders")
    assert sorted(other.copied()) == source.orders()


def test_blocks_from_before_a_restore_that_no_target_has_are_made_again(rig, ends):
    source, target = ends
    rig.deliver()
    restore = rig.back_up()
    source.add_orders(3)
    rig.arm(Point.RENDERED, "stop")
    run = rig.start()
    rig.fired(Point.RENDERED)
    run.kill()
    restore()
    source.add_orders(1)
    rig.arm(Point.BEFORE_LEDGER, "delay 3")  # The sink finds the old block first.
    rig.deliver()
    assert target.copied() == source.orders()


def test_a_target_that_is_restored_to_before_its_sink_was_renamed_catches_up(rig, ends):
    source, target = ends
    rig.deliver()
    restore = target.back_up(undo="delete from copy where seq > 5")
    rig.service(sinks={"renamed": {}})
    source.add_orders(3)
    rig.deliver()
    restore()
    rig.deliver()
    assert target.copied() == source.orders()


def test_a_refill_is_refused_for_a_table_that_has_lost_only_its_checkpoint(rig, ends):
    rig.deliver()
    ends[1].run("delete from ismstream_checkpoint")
    assert "would repeat" in rig.cli(*commands(stopped(rig))[0], status=2)


@pytest.mark.parametrize("lanes", [1, 2])
def test_a_target_that_is_restored_while_the_source_is_quiet(rig, ends, scratch, lanes):
    source, target = ends
    if lanes == 2:
        rig.systems(other=scratch().make_copy())
        rig.service(sinks={"copy": {}, "other": {"system": "other"}}, commit={"two_phase": False})
    rig.start()
    rig.applied(5)
    if lanes == 2:
        rig.cli("task", "resend", "orders")
    restore = target.back_up(undo="delete from copy where seq > 5")
    source.add_orders(3)
    rig.applied(8)
    restore()
    until(lambda: target.copied() == source.orders())
    rig.reaches("running")


def test_a_truncated_table_is_refilled_whole(rig, ends):
    source, target = ends
    rig.deliver()
    assert "would repeat" in rig.cli("task", "resend", "orders", "--refill", "copy", status=2)
    target.run("delete from copy")
    rig.cli("task", "resend", "orders", "--refill", "copy")
    rig.deliver()
    assert target.copied() == source.orders()


def test_a_refill_is_refused_once_the_ledger_is_pruned(rig, ends):
    source, target = ends
    rig.service(source={"fetch_count": 1})
    rig.deliver()
    rig.operate(lambda operator: operator._state.ledger.prune(operator._task().id, 5, float("inf")))
    target.run("delete from copy")
    with pytest.raises(WrongCall, match="no longer has all blocks") as refusal:
        rig.operate(lambda operator: operator.resend("topic", "copy"))
    for command in commands(str(refusal.value)):
        rig.cli(*command, "--yes")
    rig.deliver()
    assert target.copied() == source.orders()


def test_a_service_that_is_not_enabled_delivers_nothing(rig, ends):
    source, target = ends
    rig.service(enabled=False)
    assert "enabled: false" in rig.deliver()
    rig.start()
    assert (rig.status()["state"], target.count("copy")) == ("disabled", 0)
    rig.service()
    rig.applied(5)
    assert target.copied() == source.orders()


def test_what_would_be_ignored_is_said(rig, ends):
    (rig.folder / "topics/team").mkdir()
    shutil.copy(rig.folder / "topics/orders.yaml", rig.folder / "topics/team/x.yaml")
    assert "topics/team/x.yaml is not read" in rig.cli("check")
    assert "topics/team/x.yaml is not read" in rig.deliver()
    assert "takes no --source-file" in rig.cli("preview", "orders", "--source-file", "a.csv", status=2)
    rig.service(source={"start_after": 2})
    assert "start_after has no effect" in rig.cli("check")


def test_a_handler_that_exits_stops_only_its_service(rig, ends):
    source, target = ends
    (rig.folder / "own.py").write_text("import sys\n\ndef leave(rows):\n    sys.exit(3)\n")
    rig.service("other", sinks={"copy": {"handler": "own:leave", "table": "other", "create": True}})
    rig.service(sinks={"copy": {}, "none": {"table": "none", "create": True, "where": "false"}})
    log = rig.deliver(1)
    assert "raised SystemExit" in rig.status("other")["error"]
    assert target.copied() == source.orders()
    assert " 0 rows to" not in log


@pytest.mark.parametrize("dialect", ["postgresql", "mysql", "sqlite"])
def test_init_takes_no_part_of_a_key_as_the_serial(local_rig, scratch, dialect):
    source = scratch(dialect).make_orders(1)
    source.run("create table parts (head integer, line integer, primary key (head, line))")
    assert "left out parts" in local_rig.cli("init", source.url, "sqlite:///copy.db")
    (local_rig.folder / "ismstream.yaml").unlink()
    refusal = local_rig.cli("init", source.url, "sqlite:///copy.db", "--table", "parts", "--serial", "head", status=2)
    assert "only a part of its primary key" in refusal
