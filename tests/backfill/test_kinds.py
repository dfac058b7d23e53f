"""Each kind of source and sink under a backfill and a repair, through the Python API."""

import pytest

from ismstream.api import OpenProject
from ismstream.model.errors import IsmError, WrongCall
from tests.log.follower import contents
from tests.servers import until


def add_sinks(rig, configure, sinks, **service):
    configure(sinks=sinks, **service)
    until(lambda: all(sink["block"] for sink in rig.status()["sinks"]), what="the new sinks to begin")
    return OpenProject(rig.folder)


def test_a_serials_older_rows_replace_no_newer_one_and_late_rows_come_once(rig, scratch, place, kafka):
    source, target, files, topic = scratch(), scratch("mysql"), place(), kafka.new_topic()
    source.run("create table orders (seq integer primary key, item integer, qty integer, op text)")
    source.insert("orders", [(1, 1, 10, "U"), (2, 2, 20, "U"), (3, 3, 30, "U"), (6, 4, 40, "U"), (7, 4, 0, "D")])
    rig.systems(source=source, target=target, files=files)
    read, sinks = {"guard": {"method": "timed", "hold": "100ms"}}, {"copy": {"create": True}}
    rig.service(source=read, sinks=sinks)
    rig.start()
    rig.applied(7)
    operation = {"column": "op", "values": {"U": "upsert", "D": "delete"}}
    sinks["stock"] = {"table": "stock", "create": True, "key": "item", "operation": operation}
    sinks |= {"lake": {"system": "files", "file": "all.csv", "if_exists": "append"}, "events": {"topic": topic}}
    project = add_sinks(rig, rig.service, sinks, source=read)
    source.insert("orders", [(4, 5, 50, "U"), (8, 1, 11, "U"), (9, 2, 0, "D")])
    until(lambda: rig.status()["late_rows"] and rig.status()["serial"] == 9)
    with pytest.raises(WrongCall, match="has no key"):
        project.backfill("orders", sinks=["lake"], where="qty > 0")
    project.backfill("orders")
    project.backfill("orders", sinks=["lake", "events"])
    stock = "select item, qty from stock order by item"
    assert list(target.run(stock)) == [(1, 11), (3, 30), (5, 50)]
    assert sorted(line[0] for line in files.files()["all.csv"].decode().splitlines()[1:]) == list("12346789")
    assert len(kafka.records(topic)) == target.count("copy") == 8

    target.run("update stock set qty = 0", "delete from stock where item = 3", "insert into stock (item) values (2)")
    assert project.repair("orders", sinks=["stock"]).is_equal
    assert list(target.run(stock)) == [(1, 11), (3, 30), (5, 50)]


def test_a_keyed_sink_of_a_serial_is_overwritten_and_refused_rows_are_no_success(rig, scratch):
    source, target = scratch().make_orders(50), scratch("postgresql")
    rig.systems(source=source, target=target)
    rig.service(source={"start_after": 20}, sinks={"copy": {"create": True, "key": "seq"}})
    rig.start()
    rig.applied(50)
    project = OpenProject(rig.folder)
    target.run("update copy set qty = -1", "alter table copy add constraint picky check (seq <> 3)")
    project.backfill("orders", where="seq > 45")
    assert target.column("select count(*) from copy where qty >= 0") == [5]
    with pytest.raises(IsmError, match="kept as dead letters: 1"):
        project.backfill("orders")
    assert target.orders("copy") == [row for row in source.orders() if row[0] != 3]
    assert rig.status()["state"] == "running" and "the last backfill has failed" in rig.cli("status")


@pytest.mark.parametrize("server", ["postgresql", "mysql"])
def test_mirrors_end_equal_whatever_their_key_and_mapping(rig, scratch, origins, server):
    source, target = origins(server), scratch("postgresql")
    source.run(
        "create table pairs (a varchar(9), day date, n integer, primary key (a, day))",
        "create table coded (id integer primary key, n integer)",
        "create table bare (n integer)",
        *["alter table bare replica identity full"] * (server == "postgresql"),
    )
    source.insert("pairs", [(f"k{n}", f"2024-01-{n % 28 + 1:02}", n) for n in range(60)])
    source.insert("coded", [(n, n) for n in range(9)])
    source.insert("bare", [(1,), (1,), (2,)])
    rig.systems(source=source, target=target)
    tables = {"pairs": {"where": "n < 50"}, "coded": {"columns": {"code": "'c' || id", "n": "n"}, "key": "code"}}
    sinks = {"copy": {"create": True, "tables": tables}}
    rig.log_service(sinks=sinks)
    rig.start()
    until(lambda: rig.status()["sinks"][0]["rows"] >= 62)
    right, project = {name: contents(target, name) for name in ("pairs", "coded", "bare")}, OpenProject(rig.folder)
    for put_right in (project.repair, project.backfill):
        target.run(
            "delete from pairs where n < 5; update pairs set n = -1 where n = 9",
            "insert into pairs values ('k55', '2024-01-28', 1), ('nobody', '2024-01-01', 1)",
            "insert into coded values ('stray', 1); update coded set n = 0; insert into bare values (1)",
        )
        put_right("orders")
        assert {name: contents(target, name) for name in right} == right
    assert not rig.status()["sinks"][0]["lacks_history"]


def test_a_timestamp_sources_mirror_loses_the_rows_that_no_poll_can_miss(rig, scratch):
    source, target = scratch("postgresql"), scratch()
    source.run(
        "create table t (id uuid primary key default gen_random_uuid(), n integer, at timestamptz default now())",
        "insert into t (n) select generate_series(1, 3000)",
    )
    rig.systems(source=source, target=target)
    rig.timestamp_service()
    rig.start()
    rig.applied(3000)
    sinks = {"copy": {"create": True}, "second": {"table": "second", "create": True}}
    project = add_sinks(rig, rig.timestamp_service, sinks)
    source.run("delete from t where n <= 10", "update t set n = 0 where n = 11")
    project.backfill("orders")
    assert (target.count("second"), target.count("t")) == (2990, 3000)
    assert project.repair("orders").is_equal
    assert target.column("select min(n) from t") == [0] and target.count("t") == 2990
