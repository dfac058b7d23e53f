"""The topic sink, on real Kafka."""

import json
import os
import signal
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from confluent_kafka.admin import AdminClient, NewTopic
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer
from confluent_kafka.serialization import SerializationContext

from ismstream.model.errors import Misconfigured, Unavailable
from ismstream.model.faults import Point
from ismstream.operations.control import StillPausing
from tests.servers import until


@pytest.fixture
def topic():
    return f"out-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def read_avro(kafka, topic, registry):
    decode = AvroDeserializer(SchemaRegistryClient({"url": registry.url}))
    key, value = SerializationContext(topic, "key"), SerializationContext(topic, "value")
    return lambda: [(decode(k, key), decode(v, value)) for k, v in kafka.records(topic)]


@pytest.mark.parametrize("beside_a_table", [False, True], ids=["alone", "beside a table"])
def test_confluents_deserializer_reads_each_row_once_after_kills(
    rig, scratch, topic, registry, read_avro, beside_a_table
):
    source = scratch("postgresql").make_orders()
    target = scratch("postgresql").make_copy(
        columns="seq bigint check (seq % 20 <> 3), region text, amount numeric, qty int"
    )
    rig.configure(schema_registry=registry.url)
    rig.systems(source=source, target=target)
    sinks = {"out": {"topic": topic}} | ({"copy": {}} if beside_a_table else {})
    rig.service(source={"fetch_count": 10}, sinks=sinks, commit={"rollback": "failed_rows"})
    rig.start()
    followed = [Point.FOLLOWER_STAGED, Point.FOLLOWER_COMMITTED] * beside_a_table
    for point in (Point.BEFORE_DECISION, Point.DECIDED, *followed, Point.BEFORE_OFFSET):
        rig.arm(point, "kill 2")
        source.add_orders(40)
        rig.fired(point)
        rig.applied(source.count("orders"))
    rows = [row for row in source.run("select * from orders order by seq") if not beside_a_table or row[0] % 20 != 3]
    expected = [({"seq": row[0]}, dict(zip(("seq", "region", "amount", "qty"), row, strict=True))) for row in rows]
    until(lambda: len(read_avro()) >= len(expected))
    assert read_avro() == expected
    assert (target.count("copy"), rig.status()["dead_letters"]) == ((len(rows), 10) if beside_a_table else (0, 0))
    assert set(registry.call("GET", "/subjects")) >= {f"{topic}-key", f"{topic}-value"}


@pytest.mark.parametrize("fate", ["runs", "is killed", "loses its routed topic", "gets another mapping"])
def test_a_pause_gives_topics_the_block_that_a_table_has(rig, kafka, scratch, topic, fate):
    source, target = scratch().make_orders(30), scratch().make_copy()
    rig.systems(source=source, target=target)
    topics = {name: {"topic": f"{topic}-{name}", "format": "json"} for name in ("a", "b")}
    rig.service(source={"fetch_count": 10}, sinks={"copy": {}, **topics})
    rig.arm(Point.DECIDED, "stop 1")
    run = rig.start()
    sink = rig.fired(Point.DECIDED)

    def counts():
        return [target.count("copy"), *(len(kafka.records(one["topic"])) for one in topics.values())]

    stays_behind = fate not in ("runs", "is killed")
    if fate == "runs":
        with pytest.raises(StillPausing):
            rig.operate(lambda operator: operator.pause(0))
        os.kill(sink, signal.SIGKILL)
        rig.reaches("paused")
    else:
        run.kill()
        if fate == "loses its routed topic":
            kafka.topics.delete([routed := f"{rig.prefix}.orders.routed"], [])
            until(lambda: not kafka.topics.describe([routed]))
        elif fate == "gets another mapping":
            rig.service(source={"fetch_count": 10}, sinks={"copy": {"columns": {"seq": "seq"}}, **topics})
        said = rig.cli("task", "pause", "orders", status=int(stays_behind))
        assert ("orders is paused, but block 2 has not reached a, b" in said) == stays_behind
    assert counts() == ([20, 10, 10] if stays_behind else [20, 20, 20])
    assert [one["serial"] for one in rig.status()["sinks"]] == counts()
    rig.cli("task", "resume", "orders")
    rig.applied(30) if fate == "runs" else rig.deliver()
    assert counts() == [30, 30, 30]


def test_a_frozen_worker_that_wakes_repeats_nothing(rig, kafka, scratch, topic):
    source = scratch().make_orders(10)
    rig.configure(state=scratch("postgresql").url)
    rig.systems(source=source)
    rig.service(sinks={"out": {"topic": topic, "format": "json"}})
    rig.arm(Point.BEFORE_DECISION, "stop")
    first = rig.start()
    frozen = rig.fired(Point.BEFORE_DECISION)
    rig.start("--role", "sink")
    rig.applied(10)
    os.kill(frozen, signal.SIGCONT)
    first.logged("shut this worker out")
    source.add_orders(10)
    rig.applied(20)
    until(lambda: len(kafka.records(topic)) >= 20)
    assert [json.loads(value)["seq"] for _, value in kafka.records(topic)] == list(range(1, 21))


ID = uuid.uuid4()
TYPES = {
    "numeric(50, 2)": ("1e47", Decimal("1e47"), "1" + "0" * 47 + ".00"),
    "numeric": ("'NaN'", "NaN", "NaN"),
    "real": ("0.5", 0.5, 0.5),
    "boolean": ("true", True, True),
    "bytea": ("'\\x00ff'", b"\0\xff", "\\x00ff"),
    "date": ("'0001-01-01'", date.min, "0001-01-01"),
    "timestamp": (
        "'2024-03-10 02:30:00.123456'",
        datetime(2024, 3, 10, 2, 30, 0, 123456),
        "2024-03-10T02:30:00.123456",
    ),
    "timestamptz": ("'2024-01-01 09:00+09'", datetime(2024, 1, 1, tzinfo=UTC), "2024-01-01T00:00:00+00:00"),
    "time": ("'24:00'", "24:00:00", "24:00:00"),
    "uuid": (f"'{ID}'", ID, str(ID)),
    "integer[]": ("'{1,NULL}'", "[1,null]", "[1,null]"),
}


@pytest.mark.parametrize("form", ["avro", "json"])
def test_values_arrive_exactly_or_are_row_errors(direct, scratch, kafka, topic, registry, read_avro, form):
    source = scratch("postgresql")
    source.run(
        f"create table orders (seq serial, {', '.join(f'c{at} {type_}' for at, type_ in enumerate(TYPES))})",
        f"insert into orders values (1, {', '.join(literal for literal, *_ in TYPES.values())})",
        "insert into orders (seq, c5) values (2, 'infinity'), (3, null)",
    )
    sinks, commit = {"out": {"topic": topic, "format": form}}, {"rollback": "failed_rows"}
    run = direct(source, kafka=kafka, sinks=sinks, commit=commit, settings={"schema_registry": registry.url})
    run.copy()
    until(lambda: kafka.records(topic))
    if form == "avro":
        values = [value for _, value in read_avro()]
    else:
        decode = JSONDeserializer(None, schema_registry_client=SchemaRegistryClient({"url": registry.url}))
        values = [decode(value, SerializationContext(topic, "value")) for _, value in kafka.records(topic)]
    expected = [forms[1 if form == "avro" else 2] for forms in TYPES.values()]
    assert [list(value.values()) for value in values] == [[1, *expected], [3, *[None] * len(TYPES)]]
    assert [(letter.serial, "c5" in letter.reason) for letter in run.letters()] == [(2, True)]


def test_a_deletion_is_a_tombstone_and_a_record_that_is_too_large_is_a_row_error(direct, scratch, kafka, topic):
    admin = AdminClient({"bootstrap.servers": kafka.address})
    admin.create_topics([NewTopic(topic, 1, config={"max.message.bytes": "20000"})])[topic].result()
    source = scratch()
    source.run("create table orders (seq integer primary key, op text, id integer, v text)")
    source.insert("orders", [("I", 7, "é"), ("U", 7, "x" * 20000), ("D", 7, None)], "op, id, v")
    sinks = {"out": {"topic": topic, "format": "json", "key": "id", "operation": {"column": "op"}}}
    run = direct(source, kafka=kafka, sinks=sinks, commit={"rollback": "failed_rows"})
    run.copy()
    records = until(lambda: kafka.records(topic))
    assert records == [(b'{"id":7}', '{"seq":1,"id":7,"v":"é"}'.encode()), (b'{"id":7}', None)]
    assert "max.message.bytes is 20,000" in run.letters()[0].reason


def test_a_registry_that_is_down_or_refuses_holds_back_every_target(direct, scratch, kafka, topic, registry, proxy):
    source, target, link = scratch().make_orders(3), scratch().make_copy(), proxy(registry)
    sinks = {"copy": {}, "out": {"topic": topic}}
    run = direct(source, target, kafka=kafka, sinks=sinks, settings={"schema_registry": registry.url_at(link.port)})
    link.lose_answer_to = lambda _: True
    with pytest.raises(Unavailable, match="schema registry does not answer"):
        run.copy()
    registry.call("POST", f"/subjects/{topic}-value/versions", schema='"string"')
    registry.call("PUT", f"/config/{topic}-value", compatibility="FULL")
    with pytest.raises(Misconfigured, match="schema registry refuses"):
        run.copy()
    assert target.count("copy") == 0
