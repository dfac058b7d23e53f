"""A file has each row once, whole, whatever is killed and whenever the receiver takes it."""

import os
from contextlib import closing
from pathlib import Path

import pytest

from ismstream.model.errors import Diverged, Unavailable
from ismstream.model.faults import Point
from ismstream.sinks.file.commit import FileCommit
from tests.receiver import Watcher, copy_until_killed, filed, take_away

MODES = ["fail", "overwrite", "append"]
OF_COMMIT = [point for point in Point if point.startswith(("commit.", "file.")) and point != Point.BEFORE_OFFSET]
OF_RECOVERY = [point for point in Point if point.startswith("recover.")]


def file_sink(mode, **more):
    return {"file": "orders.csv" if mode == "append" else "orders_#JOB_ORDER#.csv", "if_exists": mode, **more}


def points_in(mode, *, alone=False):
    absent = ["append"] * (mode != "append") + ["branch"] * alone
    return [point for point in OF_COMMIT if not any(word in point for word in absent)]


@pytest.mark.parametrize("mode", MODES)
def test_a_database_and_two_files_agree_after_a_kill_at_every_point(direct, scratch, place, mode):
    source, target = scratch().make_orders(10), scratch("postgresql").make_copy()
    places = {"here": place(), "partner": place("vsftpd")}
    sinks = {"copy": {}} | {name: file_sink(mode, system=name) for name in places}
    run = direct(source, target, systems=places, source={"fetch_count": 10}, sinks=sinks)
    run.copy()

    def recovered():
        if mode != "append":
            final = [data for one in places.values() for name, data in one.files().items() if name[0] != "."]
            assert {data.count(b"\n") for data in final} == {11}
        run.copy()
        assert [target.copied(), *map(filed, places.values())] == [source.orders()] * 3

    for point in points_in(mode):
        for passes in (0, 1):  # The second pass is the other file's, or the next block's.
            source.add_orders(20)
            assert copy_until_killed(run, point, action=f"kill {passes}")
            recovered()
    for in_doubt in (Point.BEFORE_DECISION, Point.DECIDED):
        for point in (*OF_RECOVERY, *[Point.FILE_DECIDED, Point.FILE_PUBLISHED] * (in_doubt == Point.DECIDED)):
            source.add_orders(10)
            assert copy_until_killed(run, in_doubt)
            assert copy_until_killed(run, point)
            recovered()


def test_the_same_through_kafka_with_all_modes_at_once(rig, scratch, place):
    source, target = scratch().make_orders(10), scratch("mysql").make_copy()
    places = {f"{kind}_{mode}": place(kind) for kind in ("local", "pyftpdlib") for mode in MODES}
    rig.systems(source=source, target=target, **places)
    sinks = {name: file_sink(name.partition("_")[2], system=name) for name in places}
    rig.service(source={"fetch_count": 10}, sinks={"copy": {}, **sinks})
    rig.start()
    rig.applied(10)
    with closing(Watcher(*(one for name, one in places.items() if "append" not in name))) as watcher:
        for point in (Point.FILE_STAGED, Point.DECIDED, Point.FILE_APPENDED, Point.BEFORE_OFFSET):
            rig.arm(point, "kill 1")
            source.add_orders(30)
            rig.fired(point)
            rig.applied(source.count("orders"))
    assert watcher.seen == {10}
    assert [target.copied(), *map(filed, places.values())] == [source.orders()] * 7


@pytest.mark.parametrize(("kind", "mode"), [*(("local", mode) for mode in MODES), ("pyftpdlib", "fail")])
def test_a_receiver_that_takes_each_file_at_once_gets_no_row_twice(direct, scratch, place, kind, mode):
    source, out, taken = scratch().make_orders(), place(kind), []
    run = direct(source, out, source={"fetch_count": 10}, sinks={"copy": file_sink(mode)})
    for point in points_in(mode, alone=True):
        source.add_orders(30)
        assert copy_until_killed(run, point, action="kill 1")
        taken += take_away(out)
        run.copy()
        taken += take_away(out)
    assert (sorted(taken), out.names()) == (source.orders(), [])


@pytest.mark.parametrize("kind", ["local", "vsftpd", "openssh"])
def test_recovery_completes_a_torn_tail(direct, scratch, place, kind):
    source, out = scratch().make_orders(20), place(kind)
    run = direct(source, out, source={"fetch_count": 10}, sinks={"copy": file_sink("append")})
    assert copy_until_killed(run, Point.FILE_APPENDED)
    os.truncate(out.folder / "orders.csv", len(out.files()["orders.csv"]) - 17)
    run.copy()
    assert filed(out) == source.orders()


def test_another_writers_bytes_are_not_taken_for_a_torn_tail(direct, scratch, place):
    source, out = scratch().make_orders(20), place()
    run = direct(source, out, source={"fetch_count": 10}, sinks={"copy": file_sink("append")})
    assert copy_until_killed(run, Point.FILE_APPENDING)
    (out.folder / "orders.csv").write_bytes(both := out.files()["orders.csv"] + b"theirs\n")
    with pytest.raises(Diverged, match="taken away or changed"):
        run.copy()
    assert out.files()["orders.csv"] == both


@pytest.mark.parametrize("comes_back", [True, False])
def test_an_empty_mount_point_is_no_proof_that_a_file_was_published(direct, scratch, place, comes_back):
    source, out = scratch().make_orders(20), place()
    run = direct(source, out, source={"fetch_count": 10}, sinks={"copy": file_sink("fail")})
    assert copy_until_killed(run, Point.FILE_DECIDED)
    disk = out.folder.rename(out.folder.with_suffix(".away"))
    out.folder.mkdir()
    with pytest.raises(Unavailable, match="Mount its disk") as failure:
        run.copy()
    if comes_back:
        disk.replace(out.folder)
    else:
        Path(str(failure.value).split()[-1]).touch()
    run.copy()
    assert sorted(take_away(out)) == source.orders()[0 if comes_back else 10 :]


def test_a_file_that_is_taken_from_a_server_in_mid_append_is_left_to_the_operator(direct, scratch, place):
    source, out = scratch().make_orders(30), place("pyftpdlib")
    run = direct(source, out, source={"fetch_count": 10}, sinks={"copy": file_sink("append")})
    assert copy_until_killed(run, Point.FILE_APPENDED)
    taken, [temp] = take_away(out), out.names()
    with pytest.raises(Diverged, match=f"{temp}. If the receiver has them all, delete that"):
        run.copy()
    (out.folder / temp).unlink()
    run.copy()
    assert taken + filed(out) == source.orders()


@pytest.mark.parametrize("point", [Point.FILE_STAGED, Point.BEFORE_DECISION, Point.FILE_DECIDED, Point.FILE_APPENDING])
def test_a_frozen_sink_that_wakes_does_no_harm(direct, scratch, place, point):
    source, places = scratch().make_orders(40), {"target": place("vsftpd"), "here": place()}
    if point == Point.FILE_STAGED:  # The other file's thread could freeze with the SQLite state database locked.
        del places["here"]
    sinks = {name: file_sink("append", system=name) for name in places}
    others = {name: one for name, one in places.items() if name != "target"}
    run = direct(source, places["target"], systems=others, source={"fetch_count": 10}, sinks=sinks)
    copy_until_killed(run, point, action="stop 2", while_frozen=run.copy)
    assert list(map(filed, places.values())) == [source.orders()] * len(places)


@pytest.mark.parametrize(("level", "mode"), [(0, "fail"), (1, "append"), (2, "fail"), (3, "append")])
def test_parallel_workers_are_exactly_once_under_kills(rig, scratch, place, level, mode):
    source, out = scratch().make_orders(), place("pyftpdlib" if level > 1 else "local")
    rig.systems(source=source, target=out)
    rig.service(source={"fetch_count": 5}, parallel={"checkpoint": level}, sinks={"copy": file_sink(mode)})
    rig.arm(Point.RENDERED, "delay 0.05")
    rig.start()
    for point in (Point.FILE_STAGED, Point.FILE_DECIDED, Point.FILE_PUBLISHED):
        rig.arm(point, "kill 5")
        source.add_orders(60)
        rig.fired(point)
        rig.applied(source.count("orders"))
    assert filed(out) == source.orders()


@pytest.mark.parametrize("when", ["once", "always"])
def test_550_for_the_temporary_files_size_does_not_count_as_published(direct, scratch, place, monkeypatch, when):
    folder, finish = place("pyftpdlib"), FileCommit.finish

    def after_the_decision(*arguments, **options):
        (folder.folder / f"size-fails-{when}").touch()
        finish(*arguments, **options)

    monkeypatch.setattr(FileCommit, "finish", after_the_decision)
    direct(scratch().make_orders(2), folder, sinks={"out": {"file": "#JOB_ORDER#.csv"}}).copy()
    assert [name for name in folder.names() if not name.startswith("size-fails")] == ["1.csv"]
