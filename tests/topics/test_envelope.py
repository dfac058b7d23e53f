"""What Debezium's envelope may hold, in records that the tests write. `test_debezium.py` has Debezium write them."""

import pytest

from ismstream.model.errors import BadRow, Misconfigured
from tests.servers import until
from tests.topics.test_rows import LENIENT, replay

DEBEZIUM = {"format": "debezium", "columns": {"id": "integer", "v": "text"}}
MIRROR = {"copy": {"table": "t", "create": True}}


def change(op, key, v=None, before=None):
    after = {"id": key, "v": v} if op in "rcu" else None
    return {"id": key}, {"before": before, "after": after, "op": op, "source": {"ts_ms": 1}}


def test_a_tombstone_deletes_only_where_its_delete_is_gone(kafka, reader, scratch):
    topic, target = kafka.new_topic(), scratch()
    sinks = MIRROR | {"history": {"table": "h", "create": True, "operation": "insert"}}
    service = reader(topic, target, source=DEBEZIUM, sinks=sinks)
    kafka.send(topic, *(change("r", n, "a") for n in (1, 2, 3, 4)), change("d", 1), ({"id": 1}, None), change("d", 2))
    service.copy()
    kafka.send(topic, ({"id": 2}, None), ({"id": 3}, None))
    service.copy()
    assert target.run("select * from t") == [(4, "a")]
    assert target.column("select id from h where _operation = 'delete'") == [1, 2, 3]


def test_records_without_a_key_need_their_old_rows(kafka, reader, scratch):
    topic, target = kafka.new_topic(), scratch()
    one = {"id": 1, "v": "a"}
    records = [
        change("c", 1, "a"),
        change("c", 1, "a"),
        change("u", 1, "b", one),
        change("c", 2, "c"),
        change("d", 1, before=one),
    ]
    kafka.send(topic, *(value for _, value in [*records, change("u", 2, "d")]))
    service = reader(topic, target, source=DEBEZIUM, sinks=MIRROR, commit=LENIENT)
    service.copy()
    assert sorted(target.run("select * from t")) == [(1, "b"), (2, "c")]
    assert ["neither an old row nor a key" in letter.reason for letter in service.letters()] == [True]


def test_a_truncate_is_followed_only_in_a_topic_of_one_partition(kafka, reader, scratch):
    for partitions in (1, 2):
        topic, target = kafka.new_topic(partitions=partitions), scratch()
        kafka.send(topic, change("c", 1, "a"), {"op": "t"}, {"op": "m"}, change("c", 2, "b"), {"id": 3}, partition=0)
        service = reader(topic, target, source=DEBEZIUM, sinks=MIRROR, commit=LENIENT)
        service.copy()
        assert target.column("select id from t") == [1, 2][-partitions:] and len(service.letters()) == partitions


def test_a_dead_letter_does_not_overwrite_a_newer_change(kafka, reader, scratch):
    topic, target = kafka.new_topic(), scratch("postgresql").make_copy("t", "id int primary key, v varchar(2)")
    kafka.send(topic, change("c", 1, "long"), change("c", 2, "long"), change("c", 3, "ok"))
    service = reader(topic, target, source=DEBEZIUM, sinks=MIRROR, commit=LENIENT)
    service.copy()
    kafka.send(topic, change("u", 1, "ne"))
    service.copy()
    target.run("alter table t alter v type text")
    replay(service)
    assert (
        target.run("select id, v from t order by id") == [(1, "ne"), (2, "long"), (3, "ok")] and not service.letters()
    )


def test_a_dead_letter_is_not_taken_for_a_record_of_a_topic_that_was_made_again(kafka, reader, scratch):
    topic, target = kafka.new_topic(), scratch("postgresql").make_copy("t", "id int primary key, v varchar(2)")
    kafka.send(topic, change("c", 1, "long"))
    (service := reader(topic, target, source=DEBEZIUM, sinks=MIRROR, commit=LENIENT)).copy()
    kafka.topics.delete([topic], ["none"])
    until(lambda: not kafka.topics.describe([topic]))
    kafka.send(kafka.new_topic(topic), change("c", 2, "ok"))
    service.rig.operate(lambda operator: operator.adopt())
    service.restart()
    service.copy()
    for _ in range(2):
        replay(service)
        [letter] = service.letters()
        assert "its record is gone from the topic" in letter.reason


def test_without_schemas_and_without_a_target_nothing_is_guessed(kafka, reader, scratch):
    topic = kafka.new_topic()
    kafka.send(topic, change("c", 1, 1700000000123))
    with pytest.raises(Misconfigured, match=r"no target has id.*source\.columns"):
        reader(topic, scratch(), source={"format": "debezium"}, sinks=MIRROR).drain()
    target = scratch("postgresql").make_copy("t", "id int primary key, v timestamp")
    with pytest.raises(BadRow, match="looks like milliseconds"):
        reader(topic, target, source={"format": "debezium"}, sinks=MIRROR).drain()
    reader(topic, target, source={"format": "debezium", "columns": {"v": "timestamp(3)"}}, sinks=MIRROR).copy()
    assert target.column("select v::text from t") == ["2023-11-14 22:13:20.123"]


def test_two_topics_cannot_share_a_mirror(kafka, reader, scratch):
    prefix = kafka.new_topic()
    for shard in "ab":
        kafka.send(kafka.new_topic(f"{prefix}.{shard}.t"), change("c", 1, shard))
    with pytest.raises(Misconfigured, match="would write both"):
        reader(f"{prefix}.*", scratch(), source=DEBEZIUM, sinks={"copy": {"create": True}}).drain()


def test_a_new_key_whose_large_value_was_left_out_is_a_bad_row(kafka, reader, scratch):
    topic, target = kafka.new_topic(), scratch()
    kafka.send(topic, change("c", 9, "x"), change("c", 2, "__debezium_unavailable_value"))
    (service := reader(topic, target, source=DEBEZIUM, sinks=MIRROR, commit=LENIENT)).copy()
    assert target.run("select * from t") == [(9, "x")] and "whose key has changed" in service.letters()[0].reason


def test_a_tombstone_after_a_block_that_ends_in_another_keys_delete_deletes(kafka, reader, scratch):
    topic, target = kafka.new_topic(), scratch()
    service = reader(topic, target, source=DEBEZIUM, sinks=MIRROR)
    kafka.send(topic, change("c", 1, "a"), change("c", 2, "a"), change("d", 1))
    service.copy()
    kafka.send(topic, ({"id": 2}, None))
    service.copy()
    assert target.count("t") == 0


def test_a_replay_brings_no_truncated_row_back_and_a_where_can_pass_a_truncate_over(kafka, reader, scratch):
    topic, target = kafka.new_topic(), scratch("postgresql")
    target.run("create table t (id int primary key, v varchar(2))")
    sinks = MIRROR | {"archive": {"table": "archive", "create": True, "where": "\"#operation\" <> 'truncate'"}}
    kafka.send(topic, change("c", 1, "long"), change("c", 2, "ok"))
    (service := reader(topic, target, source=DEBEZIUM, sinks=sinks, commit=LENIENT)).copy()
    kafka.send(topic, {"op": "t"})
    service.copy()
    target.run("alter table t alter v type text")
    replay(service)
    assert target.count("t") == 0 and target.run("select * from archive") == [(2, "ok")]


def test_the_changes_of_two_schemas_in_one_topic_reach_their_own_tables(kafka, reader, scratch):
    topic, target = kafka.new_topic(f"{kafka.new_topic()}.t"), scratch("postgresql")
    for op, key, schema in [("c", 1, "a"), ("c", 2, "b"), ("c", 3, "b"), ("d", 2, "b")]:
        key, value = change(op, key, "v")
        kafka.send(topic, (key, value | {"source": {"connector": "postgresql", "db": "d", "schema": schema}}))
    reader(topic, target, source=DEBEZIUM, sinks={"copy": {"create": True}}).copy()
    assert (target.column("select id from a.t"), target.column("select id from b.t")) == ([1], [3])


def test_a_decimal_that_may_be_digits_or_base64_asks_for_the_setting(kafka, reader, scratch):
    topic, target = kafka.new_topic(), scratch("postgresql")
    target.run("create table t (id int primary key, v numeric(12, 0))")
    kafka.send(topic, change("c", 1, "1000"))
    with pytest.raises(Misconfigured, match="may be digits or Base64"):
        reader(topic, target, source={"format": "debezium"}, sinks=MIRROR).copy()


def test_an_update_of_a_key_that_is_not_debezium_s_is_not_taken_for_a_new_row(kafka, reader, scratch):
    topic, target = kafka.new_topic(), scratch()
    records = [change("c", 1, "a"), change("u", 1, "b", {"id": 1, "v": "a"}), change("u", 2, "b", {"id": 1, "v": "b"})]
    kafka.send(topic, *(value for _, value in records))
    service = reader(topic, target, source=DEBEZIUM | {"key": "id"}, sinks=MIRROR, commit=LENIENT)
    service.copy()
    assert target.run("select * from t") == [(1, "b")]
    assert ["it changes id" in letter.reason for letter in service.letters()] == [True]


def test_a_hashed_field_without_a_schema_needs_its_type(kafka, reader, scratch):
    topic, target = kafka.new_topic(), scratch().make_copy("t", "id int unique, v text")
    kafka.send(topic, change("c", 1, 19000))
    source = {"format": "debezium", "mask": {"v": "hash"}, "mask_key": "k" * 32}
    with pytest.raises(Misconfigured, match=r"Give v its type in source\.columns"):
        reader(topic, target, source=source, sinks=MIRROR).copy()
