"""Real Debezium in real Kafka Connect: its topics are read, and a pair of its connectors is replaced."""

import json
import random
import threading
import time
from contextlib import contextmanager, suppress
from decimal import Decimal

import pytest

from tests.connect import as_avro, debezium_source
from tests.log.follower import contents, drop_slots
from tests.servers import until

TYPES = {
    "amount numeric(12, 2)": "-1234.50",
    "wide numeric(50, 10)": "-1234567890123456789012345678901234567890.5",
    "free numeric": "0.000012300",
    "day date": "1969-12-31",
    "at timestamp": "2024-02-29 13:14:15.123456",
    "coarse timestamp(3)": "1960-01-01 00:00:00.5",
    "never timestamp": "infinity",
    "zoned timestamptz": "2024-06-01 00:00:00.25+09",
    "clock time": "23:59:59.999999",
    "small smallint": "-32768",
    "ratio real": "0.1",
    "exact double precision": "1e-300",
    "ok boolean": "true",
    "data bytea": "\\x00ff",
    "u uuid": "123e4567-e89b-12d3-a456-426614174000",
    "doc jsonb": '{"a": [1, 2.50]}',
    "tags text[]": '{a,"b c"}',
    "note text": "né '\"\n",
}
TABLE = f"create table typed (id int primary key, big text, {', '.join(TYPES)})"


def rows(database, table):
    """Debezium drops the final zeros of a decimal without a scale, so numbers are compared by value."""
    texts = database.column(f"select to_jsonb(x)::text from {table} x order by id")
    return [json.loads(text, parse_float=Decimal) for text in texts]


@contextmanager
def writing(source, table="t"):
    """Inserts, updates and deletes, each in a transaction of its own."""
    stop, chance = threading.Event(), random.Random(1)

    def write():
        connection = source.connect()
        cursor, last = connection.cursor(), 0
        while not stop.wait(0.004):
            cursor.execute(f"insert into {table} values ({(last := last + 1)}, 0)")
            cursor.execute(f"update {table} set n = n + 1 where id = {chance.randint(1, last)}")
            cursor.execute(f"delete from {table} where id = {chance.randint(1, 3 * last)}")
        connection.close()

    (thread := threading.Thread(target=write)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.fixture
def origin(scratch, connect):
    made = []
    yield lambda dialect="postgresql": made.append(scratch(dialect)) or made[-1]
    connect.clear()
    for one in made:
        drop_slots(one)


def test_tables_are_rebuilt_exactly_from_its_topics_in_each_format_under_kills(
    rig, connect, kafka, origin, scratch, registry
):
    source, values = origin(), ", ".join(f"$v${value}$v$" for value in TYPES.values())
    source.run(TABLE, "alter table typed alter big set storage external", "create table t (id int primary key, n int)")
    source.run(f"insert into typed values (1, repeat('x', 9000), {values})", "insert into typed (id) values (2), (3)")
    bare = {f"{part}.converter": "org.apache.kafka.connect.json.JsonConverter" for part in ("key", "value")}
    bare |= {f"{part}.converter.schemas.enable": "false" for part in ("key", "value")}
    forms = {"json": {}, "bare": bare, "avro": as_avro(registry)}
    targets = {form: scratch("postgresql") for form in forms}
    rig.configure(schema_registry=registry.url)
    rig.systems(**targets)
    for form, settings in forms.items():
        connect.add(form, debezium_source(source, f"{rig.prefix}{form}") | settings)
        sinks = {"copy": {"system": form, "create": True, "new_columns": "add"}}
        sinks["history"] = sinks["copy"] | {"table": "h_#TABLE_NAME#", "operation": "insert"}
        rig.topic_service(f"{rig.prefix}{form}.public.*", form, {"format": "debezium"}, sinks)
        targets[form].run(TABLE, "create table t (id int primary key, n int)")
    run = rig.start()

    def is_loaded():
        assert connect.check(*forms) and "stopped" not in run.log, run.log
        return all(target.count("typed") == 3 for target in targets.values())

    until(is_loaded, 120)
    with writing(source):
        source.run(
            "update typed set small = 7", "delete from typed where id = 2", "update typed set id = 4 where id = 3"
        )
        until(lambda: targets["json"].count("t"))
        for role in ("producer", "sink", "processor", "producer"):
            before = targets["json"].count("h_t")
            until(lambda: targets["json"].count("h_t") > before + 30)  # noqa: B023
            run.child(role).kill()
    targets["bare"].run("alter table t add later date")
    source.run("alter table t add later date", "insert into t values (0, 0, '2024-01-31')")
    for form, target in targets.items():
        for table in ("t", "typed"):
            expected = rows(source, table)
            with suppress(AssertionError):  # The comparison says more than the wait.
                until(lambda: rows(target, table) == expected, 40)  # noqa: B023
            assert rows(target, table) == expected, (form, rig.status(form)["error"])
        topic = f"{rig.prefix}{form}.public.t"
        changes = sum(message.value() is not None for at in (0, 1) for message in kafka.messages(topic, at))
        assert target.count("h_t") == changes
    assert run.stop() == 0


@pytest.mark.parametrize("dialect", ["postgresql", "mysql8"])
def test_a_running_pair_is_replaced_with_nothing_missed_and_nothing_loaded_again(
    rig, connect, kafka, origin, scratch, dialect
):
    source, target, name = origin(dialect), scratch("postgresql"), rig.prefix
    for database in (source, target):
        database.run("create table t (id int primary key, n int)")
    source.run("insert into t values (-1, 0)")
    sink = {"connector.class": "io.debezium.connector.jdbc.JdbcSinkConnector"}
    sink |= {"connection.url": f"jdbc:postgresql://127.0.0.1:{target.server.port}/{target.name}"}
    sink |= {"connection.username": target.server.user, "connection.password": "s3cret", "insert.mode": "upsert"}
    sink |= {"primary.key.mode": "record_key", "delete.enabled": "true", "collection.name.format": "${source.table}"}
    sink["topics"] = f"{name}.{'public' if dialect == 'postgresql' else source.name}.t"
    connect.add(name, debezium_source(source, name))
    until(lambda: connect.check(name) and sink["topics"] in kafka.topics.all_names(), 120)
    connect.add(f"{name}-sink", sink)
    rig.configure()
    with writing(source):
        until(lambda: connect.check(name, f"{name}-sink") and target.count("t") > 50, 120)
        connect.stop(f"{name}-sink")
        time.sleep(3)  # The source connector goes on, and confirms changes that only the topic has now.
        connect.stop(name)
        target.run("update t set n = 99 where id = -1")  # A load would undo this.
        report = rig.cli("from-connect", connect.url)
        assert "enabled: false" not in report and "s3cret" not in report
        run = rig.start(**{f"{target.name.upper()}_PASSWORD": "x"})
        time.sleep(2)
    source.run("insert into t values (0, 0)")
    until(lambda: "stopped" in run.log or target.run("select 1 from t where id = 0"))
    assert target.column("delete from t where id = -1 returning n") == [99]
    source.run("delete from t where id = -1")
    assert contents(target, "t") == contents(source, "t")
    assert run.stop() == 0
