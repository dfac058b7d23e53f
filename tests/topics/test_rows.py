"""Topics of JSON and Avro as sources."""

import json
from contextlib import closing
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.cimpl import NewPartitions

from ismstream.files.records import avro_encoder
from ismstream.kafka.transactions import Record, Transactions
from ismstream.model.errors import BadRow, Diverged, Misconfigured, WrongCall
from ismstream.operations.dead_letters import DeadLetters
from tests.servers import until

LENIENT = {"rollback": "failed_rows", "max_failed_share": "100%"}
KEYED = {"copy": {"table": "copy", "create": True, "key": "id", "new_columns": "add"}}
ORDER = {
    "type": "record",
    "name": "Order",
    "fields": [
        {"name": "id", "type": "long"},
        {"name": "amount", "type": ["null", {"type": "bytes", "logicalType": "decimal", "precision": 12, "scale": 2}]},
        {"name": "day", "type": {"type": "int", "logicalType": "date"}},
        {"name": "at", "type": {"type": "long", "logicalType": "timestamp-micros"}},
    ],
}
ROW = {"id": 1, "amount": Decimal("-12.50"), "day": date(2024, 2, 29), "at": datetime(2024, 1, 1, 9, 0, 0, 5, UTC)}


def replay(service):
    DeadLetters(service.project, service.state, service.task, (), ()).replay("a test", from_source=False)
    service.copy()


def test_fields_become_columns_and_numbers_keep_their_digits(kafka, reader, scratch):
    topic, target = kafka.new_topic(), scratch("postgresql")
    kafka.send(
        topic, b'{"id": 1, "amount": 12345678901234567.891, "ok": true, "tags": ["a", {"b": 0.10}], "note": null}'
    )
    service = reader(topic, target, sinks={"copy": {"table": "copy", "create": True, "new_columns": "add"}})
    service.copy()
    kafka.send(topic, {"id": 1, "amount": 3, "note": "né"}, b'\xef\xbb\xbf {"id": 2, "later": 5}\r\n')
    service.copy()
    assert target.run("select id, amount::text, ok, tags::text, note, later from copy") == [
        (1, "12345678901234567.891", True, '["a",{"b":0.10}]', None, None),
        (1, "3", None, None, "né", None),
        (2, None, None, None, None, 5),
    ]


def test_the_parts_of_a_record_and_its_nested_values_can_be_mapped(kafka, reader, scratch):
    topic, target = kafka.new_topic(partitions=2), scratch("postgresql")
    about = {"partition": 1, "timestamp": 1700000000123, "headers": [("trace", b"t-1")]}
    kafka.send(topic, (b"k-1", {"buyer": {"city": "Seoul"}}), **about)
    columns = {name: f'"#{name}"' for name in ("key", "partition", "offset", "time", "topic")}
    columns |= {"trace": "\"#headers\" ->> 'trace'", "city": "buyer ->> 'city'"}
    reader(topic, target, sinks={"copy": {"table": "copy", "create": True, "columns": columns}}).copy()
    time = datetime(2023, 11, 14, 22, 13, 20, 123000, UTC)
    assert target.run("select * from copy") == [("k-1", 1, 0, time, topic, "t-1", "Seoul")]


def test_a_field_that_no_record_of_a_block_has_is_still_a_column(kafka, reader, scratch):
    topic, target = kafka.new_topic(), scratch()
    sinks = {"copy": KEYED["copy"] | {"columns": {"note": "upper(note)"}, "other_columns": True}}
    service = reader(topic, target, source={"columns": {"day": "date"}}, sinks=sinks)
    for record in ({"id": 1, "note": "a", "n": 1}, {"id": 1, "day": "2024-02-29"}):
        kafka.send(topic, record)
        service.copy()
    assert target.run("select id, note, n, day from copy") == [(1, None, None, "2024-02-29")]


@pytest.mark.parametrize(
    ("key", "source"),
    [
        (lambda n: {"id": n}, {}),
        (lambda n: b"%d" % n, {}),
        (lambda n: n.to_bytes(8), {"key_format": "integer"}),
        (lambda n: {"schema": {"type": "int32"}, "payload": n}, {"key": "id"}),
    ],
)
def test_a_tombstone_deletes_by_any_kind_of_key(kafka, reader, scratch, key, source):
    topic, target = kafka.new_topic(), scratch()
    service = reader(topic, target, source=source, sinks={"copy": KEYED["copy"] | {"where": "v <> 'no'"}})
    kafka.send(
        topic, *((key(n), {"id": n, "v": v}) for n, v in ((1, "a"), (2, "b"), (3, "c"), (1, "d"))), (key(2), None)
    )
    service.copy()
    kafka.send(topic, (key(3), None), (key(9), None))
    service.copy()
    assert target.run("select * from copy") == [(1, "d")]


def test_a_tombstone_is_never_taken_for_a_row_nor_for_that_of_another_key(kafka, reader, scratch):
    topic, target = kafka.new_topic(), scratch()
    kafka.send(topic, (b"7", {"id": 1, "customer": 7}), (b"1", None))
    with pytest.raises(Misconfigured, match=r"tombstone for a new row.*source\.tombstones: ignore"):
        reader(topic, target).copy()
    with pytest.raises(BadRow, match=r"offset 1 .* which column its key is"):
        reader(topic, scratch(), sinks=KEYED).copy()
    reader(topic, target := scratch(), source={"tombstones": "ignore"}).copy()
    assert target.run("select * from copy") == [(1, 7)]


def test_avro_from_a_registry_and_as_single_objects(kafka, reader, scratch, registry):
    topic, target = kafka.new_topic(), scratch("postgresql")
    wider = {**ORDER, "fields": [*ORDER["fields"], {"name": "tags", "type": {"type": "array", "items": "string"}}]}

    def register(schema, _):
        return registry.call("POST", f"/subjects/{topic}/versions", schema=schema)["id"]

    kafka.send(topic, avro_encoder(ORDER, register)(ROW), avro_encoder(wider, register)(ROW | {"id": 2, "tags": ["x"]}))
    kafka.send(topic, avro_encoder(ORDER, None)(ROW | {"id": 3, "amount": None}), b"\0\0\1\2\3garbage")
    service = reader(topic, target, {"schema_registry": registry.url}, source={"format": "avro"}, commit=LENIENT)
    service.copy()
    unknown, absent = (letter.reason for letter in service.letters())
    assert "partition 0, offset 2" in unknown and "source.avro_schemas" in unknown and "no schema 66051" in absent
    (service.rig.folder / "order.avsc").write_text(json.dumps(ORDER))
    service.rig.topic_service(topic, source={"format": "avro", "avro_schemas": "order.avsc"}, commit=LENIENT)
    replay(service)
    _, amount, day, at = ROW.values()
    assert target.run("select * from copy") == [
        (1, amount, day, at, None),
        (2, amount, day, at, ["x"]),
        (3, None, day, at, None),
    ]
    assert len(service.letters()) == 1


def test_a_record_that_cannot_be_read_stops_the_service_after_those_before_it(kafka, reader, scratch):
    topic, target = kafka.new_topic(), scratch()
    kafka.send(topic, {"id": 1}, b"{oops", [1], {"id": "x"}, {"#offset": 1}, b"", b"[" * 100_000, {"id": 2})
    service = reader(topic, target)
    with pytest.raises(BadRow, match=f"partition 0, offset 1 of {topic} cannot be read: it is not JSON"):
        service.drain()
    assert service.read("id") == [[1]]
    service.rig.topic_service(topic, commit=LENIENT)
    service.copy()
    assert target.column("select id from copy") == [1, 2]
    reasons = [letter.reason for letter in service.letters()]
    causes = ("not JSON", "no fields", "earlier ones were a number", "begins with #", "not JSON", "nests too deeply")
    assert [
        f"offset {at} " in why and cause in why for at, (why, cause) in enumerate(zip(reasons, causes, strict=True), 1)
    ] == [True] * 6


def test_a_row_that_the_target_refuses_is_named_by_its_offset(kafka, reader, scratch):
    topic, target = kafka.new_topic(), scratch("postgresql").make_copy(columns="id smallint, zip text")
    kafka.send(topic, {"id": 1, "zip": 123}, {"id": 2, "zip": "A1"}, {"id": 70000})
    with pytest.raises(BadRow, match=r"serial 3 \(partition 0, offset 2\).*outside the range"):
        reader(topic, target).copy()


def test_only_committed_records_are_read_and_the_group_shows_no_lag(kafka, reader, scratch):
    topic, target = kafka.new_topic(), scratch()
    writer = Transactions(kafka.cluster, topic, 1000)
    for number, end in ((1, writer.commit), (2, writer.abort), (3, writer.commit), (4, writer.abort)):
        writer.begin()
        writer.send([Record(topic, None, b'{"id": %d}' % number)])
        writer._producer.flush()
        end()
    until(lambda: kafka.topics.bounds(topic, 0)[1] == 8)
    service = reader(topic, target)
    service.drain()
    group = service.cluster.source_group("orders")
    assert kafka.topics.committed(group, topic, 0) == -1
    service.copy()
    service.source.release_all(service.recorder.position)
    assert (target.column("select id from copy"), kafka.topics.committed(group, topic, 0)) == ([1, 3], 8)


def test_new_topics_and_partitions_are_read_from_their_start(kafka, reader, scratch):
    first, target = kafka.new_topic(), scratch()
    kafka.send(kafka.new_topic(f"{first}.a"), {"id": 1})
    sinks = {"copy": {"table": "t_#TABLE_NAME#", "create": True}}
    service = reader(f"{first}.*", target, source={"start_after": "latest", "exclude": "*.no"}, sinks=sinks)
    service.copy()
    admin = kafka.cluster.admin()
    admin.create_partitions([NewPartitions(f"{first}.a", 2)])[f"{first}.a"].result()
    until(lambda: len(kafka._producer.list_topics(f"{first}.a").topics[f"{first}.a"].partitions) == 2)
    kafka.send(f"{first}.a", {"id": 2}, partition=1)
    for name in ("b", "no"):
        kafka.send(kafka.new_topic(f"{first}.{name}"), {"name": name})
    service.copy()
    assert (target.run("select * from t_a"), target.run("select * from t_b")) == ([(2,)], [("b",)])
    assert not target.run("select 1 from sqlite_master where name = 't_no'")


def test_records_that_have_expired_stop_it_until_an_operator_accepts_that(kafka, reader, scratch):
    topic, target, admin = kafka.new_topic(), scratch(), kafka.cluster.admin()
    kafka.send(topic, {"id": 0})
    service = reader(topic, target)
    service.copy()
    kafka.send(topic, *({"id": n} for n in range(1, 5)))
    next(iter(admin.delete_records([TopicPartition(topic, 0, 3)]).values())).result()
    with pytest.raises(Diverged, match=f"offsets 1 to 2 of {topic}, partition 0, have expired.*task adopt"):
        service.drain()
    service.rig.operate(lambda operator: operator.adopt())
    service.copy()
    kafka.topics.delete([topic], ["none"])
    until(lambda: not kafka.topics.describe([topic]))
    kafka.new_topic(topic)
    with pytest.raises(Diverged, match="deleted and made again"):
        service.drain()
    assert target.column("select id from copy") == [0, 3, 4]


def test_a_block_that_kafka_has_lost_is_read_again_with_its_partitions_in_the_same_order(kafka, reader, scratch):
    topic = kafka.new_topic(partitions=3)
    service = reader(topic, scratch(), source={"fetch_count": 40})
    for number in range(90):
        kafka.send(topic, {"id": number}, partition=number * 7 % 3)
    service.drain()
    entries = list(service.state.ledger.entries(service.task.id, 1, service.task.last_block))
    assert len(entries) > 2 and [service.recorder.reread(entry)[0] for entry in entries] == entries


def test_a_group_is_taken_over_once_its_members_have_stopped(kafka, reader, scratch):
    topic, target = kafka.new_topic(), scratch()
    kafka.send(topic, *({"id": n} for n in range(4)))
    service = reader(topic, target, source={"group": topic})
    settings = {"bootstrap.servers": kafka.address, "group.id": topic, "auto.offset.reset": "earliest"}
    with closing(Consumer(settings)) as member:
        member.subscribe([topic])
        assert len(member.consume(3, 30)) == 3
        assert service.poll().waiting == f"the members of the group {topic} to stop"
    service.copy()
    assert target.column("select id from copy") == [3]


def test_the_commands_on_a_topic_of_another_cluster(kafka, rig, scratch, tmp_path):
    topic, target, folder = kafka.new_topic(), scratch(), tmp_path / "files"
    folder.mkdir()
    rig.systems(target=target, other=f"kafka://{kafka.address}", files=f"file://{folder}")
    sinks = {
        "copy": {"statement": "insert into copy (seq) values (#id#)"},
        "file": {"system": "files", "file": "#SRC_TABLE_NAME#_#JOB_ORDER#.csv"},
        "on": {"topic": f"{topic}-on", "format": "json"},
    }
    rig.topic_service(topic + "x", source={"system": "other"}, sinks=sinks)
    target.make_copy()
    assert f"has no topic {topic}x" in rig.cli("check") and f"has no topic {topic}x" in rig.deliver(status=1)
    rig.topic_service(topic, source={"system": "other"}, sinks=sinks)
    kafka.send(topic, {"id": 41}, {"id": 42})
    assert "records to read: about 2" in rig.cli("check") and "42" in rig.cli("preview", "orders")
    rig.deliver()
    assert (
        target.column("select seq from copy") == [41, 42] and (folder / f"{topic}_1.csv").read_text() == "id\n41\n42\n"
    )
    assert [value for _, value in kafka.records(f"{topic}-on")] == [b'{"id":41}', b'{"id":42}']
    assert "#offset" in rig.cli("tail", "orders") and "cannot be verified" in rig.cli("verify", "orders", status=2)
    assert f"--topic {topic} --operation Read" in rig.cli("ddl")
    assert kafka.topics.committed(f"{rig.prefix}.orders.source", topic, 0) == 2


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({"system": "target"}, "target is no Kafka cluster"),
        ({"topic": "a b"}, "no topic's name"),
        ({"columns": {"a": "money"}}, "is no type"),
        ({"table": "t"}, "table has no effect"),
        ({"start_after": 5}, "neither earliest nor latest"),
    ],
)
def test_a_wrong_setting_is_refused(local_rig, source, cause):
    local_rig.systems(target="sqlite:///t.db")
    local_rig.topic_service("t", source=source)
    with pytest.raises(WrongCall, match=cause):
        _ = local_rig.project


GROWING = {"copy": {"table": "copy", "create": True, "new_columns": "add"}}


def with_schema(**payload):
    fields = [{"field": name, "type": "int32" if name == "id" else "string"} for name in payload]
    return {"schema": {"type": "struct", "fields": fields}, "payload": payload}


def test_a_new_topic_is_read_although_the_count_of_the_backlog_has_seen_it_first(kafka, reader, scratch):
    prefix = kafka.new_topic()
    kafka.send(kafka.new_topic(f"{prefix}.a"), {"id": 1})
    service = reader(f"{prefix}.*", scratch(), sinks=GROWING)
    service.drain()
    kafka.send(kafka.new_topic(f"{prefix}.b"), {"id": 2})
    until(lambda: service.source.remaining(service.recorder.position).rows)
    until(lambda: service.poll().entry, 20)
    assert service.read("id") == [[1], [2]]


def test_only_the_named_fields_of_a_key_fill_columns(kafka, reader, scratch):
    topic, target = kafka.new_topic(), scratch()
    kafka.send(topic, ({"id": 1, "v": "of the key"}, {"v": "a"}), ({"id": 2}, {"v": "b"}))
    reader(topic, target, source={"key": "id"}, sinks=KEYED).copy()
    assert target.run("select id, v from copy order by id") == [(1, "a"), (2, "b")]


@pytest.mark.parametrize(("key", "columns"), [({"id": 7}, {"k": "id"}), ({"id": 1}, {"k": "concat(region, '-', id)"})])
def test_a_tombstone_that_does_not_say_the_sinks_key_is_a_bad_row(kafka, reader, scratch, key, columns):
    topic, target = kafka.new_topic(), scratch()
    kafka.send(topic, (key, {"id": 1, "region": "eu"}), ({"id": 8}, {"id": 7, "region": "eu"}), (key, None))
    sinks = {"copy": {"table": "copy", "create": True, "key": "k", "columns": columns}}
    (service := reader(topic, target, sinks=sinks, commit=LENIENT)).copy()
    assert target.count("copy") == 2 and "which row to delete" in service.letters()[0].reason


@pytest.mark.parametrize(
    "record",
    [
        {"id": "x", "junk": 1},
        {"id": 2, "Name": "b"},
        b"\xc3\x01ab",
        {
            "schema": {
                "type": "struct",
                "fields": [
                    {"field": "d", "type": "struct", "name": "io.debezium.data.VariableScaleDecimal", "fields": []}
                ],
            },
            "payload": {"d": {}},
        },
    ],
)
def test_a_bad_record_costs_no_other_and_makes_no_column(kafka, reader, scratch, record):
    topic, target = kafka.new_topic(), scratch("postgresql")
    service = reader(topic, target, commit=LENIENT)
    kafka.send(topic, {"id": 1, "name": "a"})
    service.copy()
    kafka.send(topic, record, {"id": 3, "name": "c"})
    service.copy()
    assert target.run("select * from copy") == [(1, "a"), (3, "c")] and len(service.letters()) == 1


@pytest.mark.parametrize(
    ("source", "records", "why"),
    [
        ({"key": "email", "mask": {"email": None}}, [(b"SECRET", {"v": 1})], "would show the private field email"),
        ({"omit": "ssn"}, [with_schema(id=1, ssn="x"), with_schema(id=2, tax_id="SECRET")], "renamed to tax_id"),
        ({"omit": "snn"}, [{"id": 1, "ssn": "SECRET"}], "names snn, and the source has no such column"),
    ],
)
def test_a_private_value_does_not_pass_under_another_name(kafka, reader, scratch, source, records, why):
    topics = [kafka.new_topic(), kafka.new_topic()]
    kafka.send(topics[0], *records)
    sinks = {"copy": GROWING["copy"] | {"columns": {"k": '"#key"'}, "other_columns": True}}
    with pytest.raises(Misconfigured, match=why):
        reader(topics, scratch(), source=source, sinks=sinks).copy()


def test_a_mask_of_the_key_holds_in_any_letter_case(kafka, reader, scratch):
    topic, target = kafka.new_topic(), scratch()
    kafka.send(topic, (b"SECRET", {"v": 1}))
    sinks = {"copy": GROWING["copy"] | {"columns": {"k": '"#key"'}}}
    reader(topic, target, source={"mask": {"#Key": {"constant": "x"}}}, sinks=sinks).copy()
    assert target.run("select * from copy") == [("x",)]
