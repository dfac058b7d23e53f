"""The decoders of other programs' records, with fastavro as the judge of ours."""

import io
import json
from decimal import Decimal

import fastavro
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ismstream.kafka.records.avro import AvroReader
from ismstream.kafka.records.decoder import Decoder
from ismstream.kafka.records.values import typed
from ismstream.model.columns import to_values

INNER = {
    "type": "record",
    "name": "Inner",
    "fields": [{"name": "t", "type": "string"}, {"name": "b", "type": "boolean"}],
}
TYPES = {
    "n": ("long", st.integers(-(2**63), 2**63 - 1)),
    "i": (["int", "null"], st.none() | st.integers(-(2**31), 2**31 - 1)),
    "t": (["null", "string"], st.none() | st.text(max_size=200)),
    "f": ("float", st.floats(width=32)),
    "d": (["null", "double"], st.none() | st.floats()),
    "e": ({"type": "enum", "name": "E", "symbols": ["A", "B"]}, st.sampled_from("AB")),
    "x": ({"type": "fixed", "name": "X", "size": 3}, st.binary(min_size=3, max_size=3)),
    "m": (
        {"type": "bytes", "logicalType": "decimal", "precision": 38, "scale": 4},
        st.integers(1 - 10**38, 10**38 - 1).map(lambda number: Decimal(f"{number}e-4")),
    ),
    "r": (["null", INNER], st.none() | st.fixed_dictionaries({"t": st.text(max_size=5), "b": st.booleans()})),
}
SCHEMA = {
    "type": "record",
    "name": "R",
    "fields": [{"name": name, "type": type_} for name, (type_, _) in TYPES.items()],
}
READER = AvroReader([SCHEMA])
ROWS = st.lists(st.fixed_dictionaries({name: values for name, (_, values) in TYPES.items()}), min_size=1, max_size=6)


def encoded(row, schema=SCHEMA):
    fastavro.schemaless_writer(body := io.BytesIO(), schema, row)
    return b"head" + body.getvalue()


def texts(read):
    values, problems = read
    return [
        None if row in problems else text for row, text in enumerate(typed(READER.field, values, {})[1].to_pylist())
    ]


@given(ROWS)
def test_flat_avro_is_read_as_fastavro_reads_it(rows):
    records = list(map(encoded, rows))
    found = texts(READER.read(records, 4))
    assert None not in found and found == texts(READER.read_each(records, 4))
    assert [json.loads(text, parse_float=Decimal)["m"] for text in found] == [row["m"] for row in rows]


@settings(max_examples=200)
@given(ROWS, st.data())
def test_a_damaged_avro_record_harms_no_other(rows, data):
    records = list(map(encoded, rows))
    whole, at = texts(READER.read(records, 4)), data.draw(st.integers(0, len(records[0])))
    records[0] = records[0][:at] + data.draw(st.binary(max_size=12)) + records[0][at + data.draw(st.integers(0, 300)) :]
    found = texts(READER.read(records, 4))
    assert found[1:] == whole[1:] and found[0] in (None, texts(READER.read_each(records[:1], 4))[0])


def test_avro_with_collections_unions_and_recursion_becomes_json():
    day = {"type": "int", "connect.name": "io.debezium.time.Date"}
    types = {"days": {"type": "map", "values": {"type": "array", "items": day}}, "u": ["null", "long", "string"]}
    fields = [{"name": name, "type": type_} for name, type_ in (types | {"next": ["null", "R"]}).items()]
    reader = AvroReader([schema := {"type": "record", "name": "R", "fields": fields}])
    row = {"days": {"a": [1]}, "u": "x", "next": {"days": {}, "u": 5, "next": None}}
    [text] = typed(reader.field, reader.read([encoded(row, schema)], 4)[0], {})[1].to_pylist()
    assert json.loads(text) == row | {"days": {"a": ["1970-01-02"]}}


DECIMAL = {"name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "2"}}


@pytest.mark.parametrize("spacing", [{"separators": (",", ":")}, {"indent": 1, "sort_keys": True}])
@pytest.mark.parametrize(
    ("schema", "value", "expected"),
    [
        ({"type": "bytes", **DECIMAL}, "+y4=", "-12.34"),
        ({"type": "bytes", **DECIMAL}, 1.5, "1.50"),
        ({"type": "bytes", **DECIMAL}, 1.505, "Expected a decimal with the scale 2"),
        ({"type": "double"}, "-Infinity", "-inf"),
        ({"type": "double"}, "secret", "Expected a number - at `$.v`"),
        ({"type": "int64"}, 2**63, "Expected `int` <="),
        ({"type": "int32", "name": "io.debezium.time.Date"}, 4_000_000, "outside the years"),
        ({"type": "int64", "name": "io.debezium.time.NanoTimestamp"}, -1, "1969-12-31 23:59:59.999999999"),
        ({"type": "int64", "name": "io.debezium.time.MicroTimestamp"}, 9223372036825200000, "infinity"),
        ({"type": "int64", "name": "io.debezium.time.MicroTime"}, -90_000_500_000, "-25:00:00.5"),
        ({"type": "int64", "name": "org.apache.kafka.connect.data.Timestamp"}, 1500, "1970-01-01 00:00:01.500000"),
        ({"type": "bytes", "name": "io.debezium.data.Bits", "parameters": {"length": "10"}}, "AQI=", "513"),
        ({"type": "map", "keys": {"type": "int8"}, "values": {"type": "string"}}, [[1, "a"]], '[[1,"a"]]'),
        ({"type": "money"}, 1, "Kafka Connect has not"),
    ],
)
def test_connects_json_gives_each_type_its_meaning(spacing, schema, value, expected):
    record = {"schema": {"type": "struct", "fields": [{**schema, "field": "v"}]}, "payload": {"v": value}}
    decoded = Decoder(None, []).decode([json.dumps(record, **spacing).encode()])
    for piece in decoded.pieces if not decoded.problems else ():
        [found] = to_values(typed(piece.field.fields[0], piece.values.values["v"], decoded.problems)[1])
    assert (
        (expected in decoded.problems[0] and "secret" not in decoded.problems[0])
        if decoded.problems
        else str(found) == expected
    )
