"""Records whose topic, key, value, headers, partition and time come from a row."""

import json
import uuid

import pytest

from ismstream.model.errors import BadRow, Misconfigured, WrongCall
from tests.log.follower import Follower, drop_slots

TABLE = "create table orders (seq serial primary key, kind text, key uuid, payload jsonb, at timestamptz, part int)"
KEY = "123e4567-e89b-12d3-a456-426614174000"
LENIENT = {"rollback": "failed_rows", "max_failed_share": "100%"}


@pytest.fixture
def outbox(scratch):
    source = scratch("postgresql")
    source.run(TABLE)
    source.prefix = f"e{uuid.uuid4().hex[:8]}"
    source.sink = {"topic": f"{source.prefix}.#kind#", "format": "raw", "key": "key", "value": "payload"}
    yield source
    drop_slots(source)


def add(source, *kinds, at="now()", part="null"):
    for kind in kinds:
        source.run(f"""insert into orders values (default, {kind}, '{KEY}', '{{"n": "é"}}', {at}, {part})""")


def test_each_part_of_a_record_comes_from_its_row(outbox, direct, kafka):
    kafka.new_topic(f"{outbox.prefix}.orders.a", partitions=2)
    add(outbox, "'a'", at="'2024-01-01 00:00:00.1234Z'", part=1)
    add(outbox, "'b'")
    sink = outbox.sink | {
        "headers": {"id": "seq", "type": "upper(kind)", "none": None},
        "partition": "part",
        "time": "at",
    }
    sink["topic"] = f"{outbox.prefix}.#service_id#.#kind#"
    service = direct(outbox, kafka=kafka, sinks={"events": sink})
    service.copy()
    [record] = kafka.messages(f"{outbox.prefix}.orders.a", 1)
    assert (record.key(), json.loads(record.value()), record.timestamp()[1]) == (
        KEY.encode(),
        {"n": "é"},
        1704067200123,
    )
    assert record.headers() == [("id", b"1"), ("type", b"A"), ("none", None)]
    assert len(kafka.records(f"{outbox.prefix}.orders.b")) == 1
    add(outbox, "'a'")
    assert "#header.type" in service.rig.cli("preview", "orders") and "raw" in service.rig.cli("check")


def test_a_row_that_names_no_possible_record_is_a_bad_row(outbox, direct, kafka):
    add(outbox, "null", "'a b'", "'a'")
    add(outbox, "'a'", part=1)
    add(outbox, "'a'", at="now() + interval '9 days'")
    sink = outbox.sink | {"format": "json", "partition": "part", "time": "at", "omit": "payload"}
    del sink["value"]
    service = direct(outbox, kafka=kafka, sinks={"events": sink}, commit=LENIENT)
    service.copy()
    causes = ("names no topic", "not a name that a topic may have", "no partition 1", "further from now")
    assert all(cause in letter.reason for cause, letter in zip(causes, service.letters(), strict=True))
    assert [list(json.loads(value)) for _, value in kafka.records(f"{outbox.prefix}.a")] == [
        ["seq", "kind", "key", "at", "part"]
    ]


def test_columns_name_only_so_many_topics_however_often_it_restarts(outbox, direct, kafka):
    service = direct(outbox, kafka=kafka, sinks={"events": outbox.sink | {"max_topics": 2}})
    add(outbox, "'a'", "'b'")
    service.copy()
    add(outbox, "'c'")
    with pytest.raises(Misconfigured, match=r"more than 2 topics.*max_topics"):
        service.copy()
    assert not kafka.topics.describe([f"{outbox.prefix}.c"])


def test_a_service_can_stop_on_a_row_that_no_sink_takes(outbox, direct, kafka):
    add(outbox, "'a'", "'typo'")
    service = direct(outbox, kafka=kafka, sinks={"events": outbox.sink | {"where": "kind = 'a'"}}, unmatched="stop")
    with pytest.raises(BadRow, match="no sink takes serial 2"):
        service.copy()


def test_an_outbox_that_is_cleared_at_once_is_read_from_the_log(outbox, rig, kafka):
    rig.systems(source=outbox)
    rig.log_service(sinks={"events": outbox.sink | {"headers": {"id": "seq"}}}, unmatched="stop")
    service = Follower(rig, outbox, None)
    service.copy()
    for _ in range(2):
        add(outbox, "'a'")
        outbox.run("delete from orders")
    service.copy()
    service.close()
    assert [(one.key(), one.headers()) for one in kafka.messages(f"{outbox.prefix}.a")] == [
        (KEY.encode(), [("id", seq)]) for seq in (b"1", b"2")
    ]


@pytest.mark.parametrize(
    ("sink", "cause"),
    [
        ({"topic": "t", "format": "raw"}, "raw and value go together"),
        ({"topic": "t", "format": "raw", "value": "v", "key": ["a", "b"]}, "a raw key is one value"),
        ({"topic": "a b.#c#"}, "not a topic's name"),
        ({"headers": {"a": "b"}}, "headers has no effect"),
        ({"columns": {"a": "a"}, "omit": "b"}, "add other_columns: true"),
    ],
)
def test_a_wrong_setting_is_refused(local_rig, sink, cause):
    local_rig.systems(source="sqlite:///s.db", target="sqlite:///t.db")
    local_rig.service(sinks={"events": sink})
    with pytest.raises(WrongCall, match=cause):
        _ = local_rig.project


def test_a_topic_that_would_collide_with_another_is_a_bad_row(direct, kafka, scratch):
    source, prefix = scratch(), kafka.new_topic()
    source.run("create table orders (seq integer primary key, kind text)")
    source.insert("orders", [(1, "a.b"), (2, "a_b"), (3, "c")])
    sinks = {"events": {"topic": f"{prefix}.#kind#", "format": "raw", "value": "kind"}}
    (service := direct(source, kafka=kafka, sinks=sinks, commit={"rollback": "failed_rows"})).copy()
    assert [letter.serial for letter in service.letters()] == [2] and len(kafka.records(f"{prefix}.c")) == 1
