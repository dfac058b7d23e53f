"""A log service as its operator meets it."""

import json
import subprocess

import pytest

from ismstream.model.errors import WrongCall
from ismstream.model.faults import Point
from tests.log.follower import contents
from tests.log.test_mirror import LARGE
from tests.servers import program, until

SHOP = """
create schema sales;
create type state as enum ('open', 'paid');
create table customers (
    id int generated always as identity primary key, name text unique, boss int references customers);
create table sales.orders (
    id serial, day date, customer int references customers on delete cascade, state state, touched int default 0,
    primary key (id, day)) partition by range (day);
create table sales.orders_old partition of sales.orders for values from (minvalue) to ('2020-01-01');
create table sales.orders_new partition of sales.orders default;
create table "Audit.Log" (id serial primary key, what text);
create function audit() returns trigger language plpgsql as $$
    begin insert into public."Audit.Log" (what) values (tg_op); new.touched := new.touched + 1; return new; end $$;
create trigger audit before insert or update on sales.orders for each row execute function audit();
insert into customers (name, boss) values ('ann', 2), ('bo', null);
insert into sales.orders (day, customer, state) values ('2019-01-01', 1, 'open'), ('2021-01-01', 2, 'open');
"""
SHOP_TABLES = ("customers", "sales.orders", '"Audit.Log"')


def test_a_dumped_schema_is_mirrored_by_a_config_that_names_no_table(origins, scratch, rig):
    origin, target = origins(), scratch("postgresql")
    origin.run(SHOP)
    dump = subprocess.run([program("pg_dump"), "--schema-only", origin.url], capture_output=True, check=True).stdout
    subprocess.run(
        [program("psql"), "-Xq", "-vON_ERROR_STOP=1", target.url], input=dump, capture_output=True, check=True
    )
    rig.systems(source=origin, target=target)
    rig.log_service(source={"tables": "*.*"}, sinks={"copy": {}})
    assert "error" not in rig.cli("check") and "ann" in rig.cli("preview", "orders", "--table", "customers")
    rig.start()
    until(lambda: rig.status()["serial"])
    origin.run(
        "update sales.orders set day = '2022-01-01', state = 'paid' where customer = 1",
        "update customers set boss = null",
        "delete from customers where id = 2",
    )
    assert "start_after" not in rig.cli("check")
    assert "sales.orders: equal; 1 row" in rig.cli("verify", "orders")
    assert [contents(target, table) for table in SHOP_TABLES] == [contents(origin, table) for table in SHOP_TABLES]

    target.run("update customers set name = 'other'", 'delete from "Audit.Log" where id = 1')
    [verdict] = json.loads(rig.cli("verify", "orders", "--json", status=1))["sinks"]
    assert {one["table"]: (one["missing"], one["changed"]) for one in verdict["tables"]} == {
        "customers": (0, 1), "Audit.Log": (1, 0), "sales.orders": (0, 0),
    }  # fmt: skip
    rig.cli("verify", "orders", "--table", "sales.orders")
    for options in ([], ["--sink", "copy"]):
        lines = rig.cli("tail", "orders", "--json", "--table", "customers", "-n", 99, *options).splitlines()
        assert [json.loads(line)["row"]["#operation"] for line in lines][-3:] == ["update", "update", "delete"]
    rig.cli("task", "pause", "orders")
    assert "follows a log" in rig.cli("task", "set-serial", "orders", 5, "--yes", status=2)
    rig.cli("task", "resume", "orders")
    origin.run("insert into customers (name) values ('di')")
    until(lambda: target.count("customers") == 2)


def test_init_writes_a_project_that_mirrors_the_database(origins, scratch, rig):
    origin, target = origins(), scratch()
    origin.run(
        "create table t (code text primary key)", "insert into t values ('a')", "create table k (id int primary key)"
    )
    origin.run("create table bare (n int)")
    said = rig.cli("init", origin.url, target.url)
    assert "left out t" in said and "`init --follow log` takes those tables too" in said
    for file in (rig.folder / "ismstream.yaml", *rig.folder.glob("topics/*")):
        file.unlink()
    assert "alter table public.bare replica identity full;" in rig.cli(
        "init", origin.url, target.url, "--follow", "LOG"
    )
    assert len((rig.folder / "topics" / f"{origin.name}.yaml").read_text().strip().splitlines()) <= 9
    origin.run("alter table bare replica identity full")
    rig.systems(source=origin, target=target)  # Only to share the tests' broker.
    rig.deliver()
    assert contents(target, "t") == contents(origin, "t") and target.count("bare") == 0
    (rig.folder / "topics" / f"{origin.name}.yaml").unlink()
    rig.cli("service", "remove", origin.name, "--yes")
    assert not origin.run(
        "select 1 from pg_publication union select 1 from pg_replication_slots where database = current_database()"
    )


def test_kills_repeat_nothing_in_a_mirror_several_files_and_a_post_task(origins, scratch, place, rig):
    origin, target, lake = origins(), scratch("postgresql"), place()
    origin.run(
        "create table t (id int primary key, body text)",
        "create table k (n int)",
        "alter table k replica identity full",
    )
    origin.run("insert into k select generate_series(1, 25)", "insert into t select generate_series(1, 25)")
    target.run("create table counted (n int)")
    rig.systems(source=origin, target=target, lake=lake)
    rig.log_service(
        source={"fetch_count": 10, "interval": "1ms"},
        sinks={"copy": {"create": True}, "files": {"system": "lake", "file": "#TABLE_NAME#_#JOB_ORDER#.jsonl"}},
        post_tasks=[{"system": "target", "sql": "insert into counted values (#DATA_COUNT#)", "sink": "copy"}],
        topic={"config": {"max.message.bytes": 2**16}},
    )
    rig.arm(Point.BEFORE_LEDGER, "kill 1")  # Kafka has that block, and it is not recorded.
    rig.start()
    rig.fired(Point.BEFORE_LEDGER)
    origin.run("delete from k where n = 25", "insert into k values (0)", "update t set body = 'new'")
    until(lambda: rig.status()["state"] == "running" and rig.status()["lag_rows"] == 0)
    for id_, point in enumerate((Point.AFTER_LEDGER, Point.FILE_PUBLISHED), 100):
        rig.arm(point)  # The block is larger than a message.
        origin.run(f"insert into t values ({id_}, {LARGE}); insert into k values ({id_})")
        rig.fired(point)
        until(lambda: target.count(f"k where n = {id_}") and rig.status()["lag_rows"] == 0)  # noqa: B023
    assert [contents(target, table) for table in "tk"] == [contents(origin, table) for table in "tk"]
    lines = [json.loads(line) for file in lake.folder.glob("*.jsonl") for line in file.read_text().splitlines()]
    assert len({line["_serial"] for line in lines}) == len(lines) == sum(target.column("select n from counted"))
    assert sum(line["_operation"] in ("read", "insert") and "id" in line for line in lines) == 27


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"source": {"serial": "id"}}, "serial has no effect with follow: log"),
        ({"source": {"table": "t"}}, r"Write tables: \["),
        ({"source": {"slot": "A-1"}}, "is not a slot's name"),
        ({"source": {"system": "target"}, "sinks": {"copy": {"system": "source"}}}, "only the log of PostgreSQL"),
        ({"parallel": True}, "Remove parallel"),
        ({"sinks": {"copy": {"operation": "delete", "key": "id"}}}, "the source says each change's operation"),
        ({"sinks": {"copy": {"statement": "select 1"}}}, "statement has no effect with a source of changes"),
        ({"sinks": {"copy": {"schema": "x"}}}, "SQLite has no schemas"),
        ({"sinks": {"copy": {"system": "source"}}}, "these are the source's own tables"),
        ({"sinks": {"copy": {"table": "#NAME#"}}}, "#NAME#"),
        ({"sinks": {"copy": {"tables": {"t": {"topic": "x"}}}}}, "tables.t: the sink writes to a table"),
        ({"sinks": {"copy": {"tables": {"t": {"system": "source"}}}}}, "system has no effect with one table"),
        ({"sinks": {"copy": {"topic": "a b.#TABLE_NAME#"}}}, "is not a topic's name"),
        ({"sinks": {"copy": {"system": "lake", "file": "x", "format": "debezium"}}}, "a format for topics"),
    ],
)
def test_what_has_no_meaning_for_a_log_is_refused(local_rig, sections, cause):
    local_rig.systems(source="postgresql://user@127.0.0.1/shop", target="sqlite:///copy.db", lake="file:///lake")
    local_rig.log_service(**sections)
    with pytest.raises(WrongCall, match=cause):
        assert local_rig.project


def test_two_tables_are_never_written_to_one_place(origins, scratch, follow):
    (origin := origins()).run(
        "create schema s", "create table t (id int primary key)", "create table s.t (id int primary key)"
    )
    service = follow(origin, scratch(), source={"tables": ["*.*"]})
    assert "would write both t and s.t to t" in service.rig.cli("check", status=1)
    service.rig.log_service(
        source={"tables": ["*.*"]}, sinks={"copy": {"table": "#SCHEMA_NAME#_#TABLE_NAME#", "create": True}}
    )
    service.restart()
    service.after("insert into s.t values (1)", tables=())
    assert (service.target.count("public_t"), service.target.count("s_t")) == (0, 1)


def test_verify_counts_a_value_that_the_mirror_refused_although_it_holds_null(rig, origins, scratch):
    source, target = origins(), scratch("postgresql")
    source.run("create table t (id int primary key, v text)", "insert into t values (1, null), (2, '2')")
    target.run("create table t (id int primary key, v int)")
    rig.systems(source=source, target=target)
    rig.log_service(commit={"rollback": "failed_rows"})
    rig.deliver()
    source.run("update t set v = 'abc' where id = 1")
    rig.deliver()
    said = rig.cli("verify", "orders", status=1)
    assert "0 missing, 0 extra, 1 changed" in said
    assert "it cannot be written as it is now" in said
