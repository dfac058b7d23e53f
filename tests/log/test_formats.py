"""Values from the log, and what files and topics get."""

import base64
import csv
import io
import json

import fastavro
import httpx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ismstream.databases.postgresql.session import parse_text
from ismstream.databases.postgresql.types import from_catalog
from ismstream.model.errors import BadRow
from ismstream.model.table_changes import own_names
from ismstream.sinks.topic.debezium_types import carried, carried_values
from tests.log.test_mirror import LARGE

VALUES = {
    "boolean": ["true", "false"],
    "smallint": ["-32768"],
    "bigint": ["9223372036854775807"],
    "real": ["0.1", "'NaN'", "'-Infinity'"],
    "float8": ["0.30000000000000004", "5e-324"],
    "numeric(12, 2)": ["1.5", "'NaN'"],
    "numeric": ["1e-40", "1.50"],
    "money": ["12.34"],
    "text": ["''", r"E'a\n\\N,\"한글😀'"],
    "char(4)": ["'a'"],
    "bytea": ["''", r"'\x00ff'"],
    "date": ["'0001-01-01'", "'infinity'", "'0044-03-15 BC'"],
    "time": ["'24:00'"],
    "timetz": ["'01:02:03+04'"],
    "timestamp": ["'2020-02-29 01:02:03.000004'"],
    "timestamptz": ["'1883-01-01 00:00+00'", "'2021-11-07 05:30+00'"],
    "interval": ["'1 year -2 days 00:00:00.5'"],
    "uuid": ["gen_random_uuid()"],
    "json": ["""'{"a":  1.0}'"""],
    "jsonb": ["""'{"a": [1.10, null]}'"""],
    "int[]": ["'[0:1]={1,NULL}'"],
    "mood": ["'high'"],
    "positive": ["3"],
    "inet": ["'::1/64'"],
    "tstzrange": ["'[2020-01-01,)'"],
    "varbit": ["B'0101'"],
    "point": ["'(0.1,2)'"],
}


def test_the_log_gives_every_type_as_a_load_does(origin, scratch, follow):
    columns = ", ".join(f"c{at} {type_}" for at, type_ in enumerate(VALUES))
    rows = [", ".join([*own, "null", "null", "null"][row] for own in VALUES.values()) for row in range(4)]
    origin.run(
        f"alter database {origin.name} set datestyle = 'German'",
        f"alter database {origin.name} set extra_float_digits = -3",
    )
    origin.run("create type mood as enum ('low', 'high')", "create domain positive as int check (value > 0)")
    origin.run(f"create table t ({columns})", *(f"insert into t values ({row})" for row in rows))
    origin.run(
        "create table logged (like t)",
        "alter table t replica identity full",
        "alter table logged replica identity full",
    )
    (service := follow(origin, target := scratch("postgresql"))).copy()
    service.after("insert into logged select * from t", tables=())
    loaded, logged = service.blocks[0].by_table()["t"][1:], service.blocks[-1].by_table()["logged"]
    for name in own_names(loaded):
        assert (logged.field(name), repr(logged[name].to_pylist())) == (
            loaded.field(name),
            repr(loaded[name].to_pylist()),
        )
        assert logged.field(name).metadata == loaded.field(name).metadata
    assert service.verify().differences == []
    service.after("update logged set c1 = 1", "delete from t", tables=())
    assert (target.count("t"), target.count("logged where c1 = 1"), target.count("logged")) == (0, 4, 4)


def test_generated_columns_are_left_to_the_target_or_copied_where_the_log_has_them(origin, scratch, follow):
    table = "create table t (id int primary key, n int, twice int generated always as (n * 2) stored)"
    origin.run(table, "alter table t replica identity full", "insert into t values (1, 1)")
    (target := scratch("postgresql")).run(table)
    (service := follow(origin, target)).after()
    service.after("update t set n = 2")


def change_all(service):
    service.after(tables=())
    service.after(
        "begin",
        f"insert into t values (2, 1.5, {LARGE})",
        "insert into sales.k values ('x')",
        "update t set amount = 2.5 where id = 2",
        "update t set id = 3 where id = 1",
        "commit",
        "delete from t where id = 2",
        "update sales.k set v = 'y'",
        "truncate sales.k",
        tables=(),
    )


@pytest.fixture
def shop(origins):
    (origin := origins()).run(
        "create table t (id int primary key, amount numeric(9, 2), body text)",
        "insert into t values (1, -0.01, 'one')",
        "create schema sales; create table sales.k (v text); alter table sales.k replica identity full",
    )
    return origin


ALL = {"tables": ["*.*"]}


def test_each_table_has_its_files_with_every_change_s_serial_and_operation(shop, place, follow):
    sinks = {
        "lake": {"system": "lake", "file": "#SCHEMA_NAME#/#TABLE_NAME#_#JOB_ORDER:3#.parquet"},
        "history": {
            "system": "lake",
            "file": "#TABLE_NAME#.csv",
            "if_exists": "append",
            "tables": {"t": {"columns": {"no": "id"}}},
        },
    }
    change_all(follow(shop, source=ALL, sinks=sinks, systems={"lake": (lake := place())}))
    rows = [row for file in sorted(lake.folder.glob("public/t_*")) for row in pq.read_table(file).to_pylist()]
    assert [(row["_operation"], row["id"], row["_unchanged"]) for row in rows] == [
        ("read", 1, None), ("insert", 2, None), ("update", 2, "body"),
        ("delete", 1, None), ("insert", 3, None), ("delete", 2, None),
    ]  # fmt: skip
    with (lake.folder / "t.csv").open() as lines:
        assert [(row["no"], int(row["_serial"])) for row in csv.DictReader(lines)] == [
            (str(row["id"]), row["_serial"]) for row in rows
        ]
    assert (lake.folder / "k.csv").read_text().splitlines()[1:] == [
        "x,5,insert,",
        "x,9,delete,",
        "y,9,insert,",
        ",10,truncate,",
    ]


@pytest.mark.parametrize("form", ["schemas", "plain", "avro"])
def test_a_topic_for_each_table_has_debezium_s_envelopes_and_tombstones(request, shop, kafka, follow, form):
    registry = request.getfixturevalue("registry") if form == "avro" else None
    format_ = {"type": "debezium", "schemas": False} if form == "plain" else "debezium"
    sinks = {"events": {"topic": f"{shop.name}.#TABLE_NAME#", "format": format_}}
    change_all(
        follow(
            shop, source=ALL, sinks=sinks, kafka=kafka, settings={"schema_registry": registry.url} if registry else {}
        )
    )

    def read(data):
        if data and registry:
            schema = httpx.get(f"{registry.url}/schemas/ids/{int.from_bytes(data[1:5])}").json()["schema"]
            return fastavro.schemaless_reader(io.BytesIO(data[5:]), json.loads(schema))
        return data and (json.loads(data)["payload"] if form == "schemas" else json.loads(data))

    records = [(read(key), read(value)) for key, value in kafka.records(f"{shop.name}.t")]
    assert [(key["id"], value and value["op"]) for key, value in records] == [
        (1, "r"), (2, "c"), (2, "u"), (1, "d"), (1, None), (3, "c"), (2, "d"), (2, None),
    ]  # fmt: skip
    first, created, updated, deleted = (value for _, value in records[:4])
    assert str(first["after"]["amount"]) == ("-0.01" if registry else base64.b64encode(b"\xff").decode())
    assert (first["source"]["snapshot"], first["source"]["table"], first["before"]) == ("true", "t", None)
    assert updated["after"]["body"] == "__debezium_unavailable_value" and len(created["after"]["body"]) == 102400
    assert (
        deleted["before"]["id"] == 1
        and deleted["after"] is None
        and deleted["source"]["txId"] == created["source"]["txId"]
    )
    assert [(key, read(value)["op"]) for key, value in kafka.records(f"{shop.name}.k")] == [
        (None, "c"),
        (None, "u"),
        (None, "t"),
    ]


def test_debezium_s_types(origins, kafka, follow):
    given = {
        "date": ("'1970-01-03'", 2),
        "timestamp": ("'infinity'", 9223372036825200000),
        "timestamptz": ("'2020-01-01 09:00:00.5+09'", "2020-01-01T00:00:00.500000Z"),
        "time": ("'00:00:01.5'", 1_500_000),
        "numeric": ("1.28", {"scale": 2, "value": base64.b64encode(b"\x00\x80").decode()}),
        "numeric(40, 0)": ("1e39", base64.b64encode((10**39).to_bytes(17)).decode()),
        "float8": ("'NaN'", "NaN"),
        "bytea": (r"'\x00'", "AA=="),
        "int[]": ("'{1}'", "{1}"),
    }
    (origin := origins()).run(
        f"create table t (id int primary key, {', '.join(f'c{at} {one}' for at, one in enumerate(given))})"
    )
    service = follow(origin, sinks={"events": {"topic": origin.name, "format": "debezium"}}, kafka=kafka)
    service.after(f"insert into t values (1, {', '.join(literal for literal, _ in given.values())})", tables=())
    [(_, value)] = kafka.records(origin.name)
    assert list(json.loads(value)["payload"]["after"].values()) == [1, *(carried for _, carried in given.values())]
    with pytest.raises(BadRow, match="column c4: Debezium's format cannot hold the value 'NaN'"):
        service.after("update t set c4 = 'NaN'", tables=())


def test_a_topic_of_plain_records_has_each_change_and_a_tombstone_after_a_delete(shop, kafka, follow):
    change_all(follow(shop, sinks={"events": {"topic": shop.name, "format": "json"}}, kafka=kafka))
    records = [
        (json.loads(key)["id"], value and json.loads(value)["_operation"]) for key, value in kafka.records(shop.name)
    ]
    assert records[2:6] == [(2, "update"), (1, "delete"), (1, None), (3, "insert")]


def test_a_delete_that_cannot_find_its_rows_partition_is_a_bad_row(follow, origins, kafka):
    source, topic = origins(), kafka.new_topic(partitions=4)
    source.run("create table t (id int primary key, part int)", "insert into t values (1, 3), (2, 3), (3, 3)")
    sinks = {"out": {"topic": topic, "format": "json", "partition": "part"}}
    (service := follow(source, kafka=kafka, sinks=sinks, commit={"rollback": "failed_rows"})).copy()
    source.run("delete from t where id = 1", "insert into t values (4, 3)")
    service.copy()
    assert [len(kafka.messages(topic, partition)) for partition in range(4)] == [0, 0, 0, 4]
    assert "replica identity full" in service.letters()[0].reason


@pytest.mark.parametrize(
    ("name", "digits", "text", "semantic", "number"),
    [
        ("timestamp", 3, "2024-01-01 00:00:00.5", "Timestamp", 1704067200500),
        ("timestamp", 0, "infinity", "Timestamp", 9223372036825200000),
        ("timestamp", 4, "2024-01-01 00:00:00.5", "MicroTimestamp", 1704067200500000),
        ("time", 3, "00:00:01.5", "Time", 1500),
        ("time", -1, "00:00:01.5", "MicroTime", 1500000),
    ],
)
def test_debezium_s_unit_of_a_time_follows_its_precision(name, digits, text, semantic, number):
    type_ = from_catalog(name, digits, name)
    values = carried_values("at", type_, parse_text(pa.array([text]), type_), {})
    assert (carried(type_)[0]["name"], values) == (f"io.debezium.time.{semantic}", [number])
