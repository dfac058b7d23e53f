"""Rows become exactly the bytes that a layout describes, or row errors."""

import csv
import gzip
import io
import json
from datetime import UTC, date, datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import duckdb
import fastavro
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from ismstream.config.format import Format
from ismstream.files.writers.choice import file_writer
from ismstream.model.columns import ColumnType, make_table
from ismstream.model.date_formats import format_dates
from ismstream.model.dates import Pattern
from ismstream.model.errors import Misconfigured

KINDS = {str: "text", int: "integer", date: "date", float: "float", bool: "boolean", datetime: "timestamp"}


def table(**columns):
    def typed(values):
        array, kind = pa.array(values), next((type(value) for value in values if value is not None), str)
        if kind is Decimal:
            return ColumnType("decimal", array.type.precision, array.type.scale), array
        return ColumnType(KINDS[kind]), array.cast(ColumnType(KINDS[kind]).arrow)

    return make_table((name, *typed(values)) for name, values in columns.items())


def write(rows, **layout):
    """The file without the rejected rows, and their reasons."""
    writer = file_writer(Format.model_validate(layout), None)
    encoded = writer.encode(rows)
    kept = pa.array([row not in encoded.rejected for row in range(rows.num_rows)])
    parameters = {"DATA_COUNT": kept.true_count, "PROC_DT": "20240131"}
    content = writer.content(rows.filter(kept), encoded.records.filter(kept), parameters)
    return b"".join(content), {row: str(why) for row, why in encoded.rejected.items()}


def fixed(values, encoding="utf-8", **field):
    data, rejected = write(table(v=values), type="fixed", encoding=encoding, fields=[{"name": "v", **field}])
    return data.decode(encoding).split("\n")[:-1], rejected


def test_a_line_break_and_a_comma_stay_inside_their_fields():
    data, _ = write(table(a=[1], b=["a\nb"], c=["c,d"]), type="csv", header=False)
    assert data == b'1,"a\nb","c,d"\n'


def test_csv_tells_null_from_any_text():
    rows = table(a=[None, "", "NULL", 'say "hi"'], b=[True, False, None, True])
    assert write(rows, type="csv")[0] == b'a,b\n,true\n"",false\nNULL,\n"say ""hi""",true\n'
    data, _ = write(rows, type="csv", null_text="NULL", delimiter=";", record_delimiter="\r\n", fields=["A"])
    assert data == b'A\r\nNULL\r\n""\r\n"NULL"\r\n"say ""hi"""\r\n'


def test_csv_can_keep_text_from_being_a_formula():
    rows = table(**{"=a": ["=1+1", "+A1", "-2+3", "@SUM(1)", " =x", "\tx", "-5", "a=b"], "n": [-1] * 8})
    lines = list(csv.reader(io.StringIO(write(rows, type="csv", escape_formulas=True)[0].decode())))
    assert [line[0] for line in lines] == ["'=a", "'=1+1", "'+A1", "'-2+3", "'@SUM(1)", "' =x", "'\tx", "-5", "a=b"]
    assert {line[1] for line in lines[1:]} == {"-1"}


def test_lengths_are_bytes():
    fields = [
        {"name": "n", "length": 1},
        {"name": "who", "length": 6},
        {"name": "on", "length": 8, "format": "yyyyMMdd"},
    ]
    rows = table(n=[1], who=["홍길동"], on=[date(2020, 12, 18)])
    data, _ = write(rows, type="fixed", encoding="CP949", record_delimiter="", fields=fields)
    assert (data, len(data)) == ("1홍길동20201218".encode("cp949"), 15)


def test_a_long_value_is_a_row_error_or_is_cut_between_characters():
    lines, rejected = fixed(["홍길동", "ab"], "cp949", length=5)
    assert (lines, rejected) == (["ab   "], {0: "column v: the value '홍길동' is longer than the 5 bytes of its field"})
    assert fixed(["홍길동", "abcdefg", None], "cp949", length=5, truncate=True) == (["홍길 ", "abcde", "     "], {})


@pytest.mark.parametrize(("text", "encoding"), [("똠", "euc_kr"), ("😀", "cp932"), ("¥", "shift_jis"), ("é", "ascii")])
@pytest.mark.parametrize(
    "layout", [{"type": "fixed", "fields": [{"name": "v", "length": 10}]}, {"type": "csv"}, {"type": "jsonl"}]
)
def test_a_character_that_the_encoding_lacks_is_a_row_error(text, encoding, layout):
    _, rejected = write(table(v=["a", f"x{text}"]), encoding=encoding, **layout)
    assert list(rejected) == [1]
    assert f"holds '{text}', which {encoding} cannot store" in rejected[1]


def test_a_second_byte_that_looks_like_the_delimiter_is_none():
    data, rejected = write(table(a=["ポ"], b=["x"]), type="delimited", delimiter="|", encoding="cp932")
    assert (data.decode("cp932").split("|"), data.count(b"|"), rejected) == (["ポ", "x\n"], 2, {})


def test_numbers_keep_their_value():
    zeros = {"length": 6, "align": "right", "fill": "0"}
    assert fixed([42, -42, None, 1234567], type="integer", **zeros)[0] == ["000042", "-00042", "      "]
    amounts = [Decimal("1.50"), Decimal("-0.05"), Decimal("0.00")]
    assert fixed(amounts, type="decimal", scale=3, **zeros)[0] == ["01.500", "-0.050", "00.000"]
    assert fixed(amounts, type="decimal", scale=2, point=False, **zeros)[0] == ["000150", "-00005", "000000"]
    assert fixed([7], type="decimal", scale=1, length=4)[0] == ["7.0 "]
    lines, rejected = fixed(amounts, type="decimal", scale=1, **zeros)
    assert (lines, list(rejected)) == (["0001.5", "0000.0"], [1])
    lines, rejected = fixed(["12", "1.5", "x"], type="integer", **zeros)
    assert (lines, rejected[2]) == (["000012"], "column v: the value 'x' is not a number")
    assert "would be rounded by an integer field" in rejected[1]


def test_header_and_trailer_count_and_sum_the_rows_that_are_written():
    number = {"align": "right", "fill": "0"}
    layout = {
        "header": [{"value": "H", "length": 1}, {"value": "#PROC_DT#", "format": "dd.MM.yy", "length": 8}],
        "fields": [{"value": "D", "length": 1}, {"name": "who", "length": 3}, {"name": "amount", "length": 5}],
        "trailer": [
            {"value": "T", "length": 1},
            {"value": "#DATA_COUNT#", "length": 2, **number},
            {"sum": "amount", "length": 6, "type": "decimal", "scale": 2, "point": False, **number},
        ],
    }
    rows = table(who=["a", "too long", "c", "d"], amount=[Decimal("1.25"), Decimal(9), Decimal("-3.50"), None])
    assert write(rows, type="fixed", **layout)[0] == b"H31.01.24\nDa  1.25 \nDc  -3.50\nDd       \nT03-00225\n"
    layout["trailer"][2]["length"] = 3
    with pytest.raises(Misconfigured, match=r"field 3 of the file's trailer: .* longer than the 3 bytes"):
        write(rows, type="fixed", **layout)


def test_a_sum_is_exact_beyond_64_bits_and_for_floats():
    trailer = [{"sum": "a"}, {"sum": "b"}]
    data, _ = write(table(a=[2**63 - 1] * 3, b=[0.1] * 3), type="delimited", delimiter="|", trailer=trailer)
    assert data.splitlines()[-1] == f"{3 * (2**63 - 1)}|0.3".encode()


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig", "utf-32-be", "cp037", "iso2022_jp"])
def test_a_byte_order_mark_stands_once_and_any_encoding_works(encoding):
    text = "abc" if encoding == "cp037" else "日本"
    data, _ = write(table(a=[text, text], b=[1, 2]), type="csv", encoding=encoding, compression="gzip")
    assert gzip.decompress(data).decode(encoding) == f"a,b\n{text},1\n{text},2\n"


SIGNS = st.text('ab|~,"\r\n 한', max_size=4)
RECORDS = st.lists(st.tuples(SIGNS, SIGNS, SIGNS), min_size=1, max_size=6)


def as_table(records):
    return table(**dict(zip("abc", map(list, zip(*records, strict=True)), strict=True)))


@given(RECORDS, st.sampled_from(",|\t"))
def test_any_text_comes_back_from_csv(records, delimiter):
    data, rejected = write(as_table(records), type="csv", delimiter=delimiter, header=False, encoding="cp949")
    read = csv.reader(io.StringIO(data.decode("cp949"), newline=""), delimiter=delimiter)
    assert (list(map(tuple, read)), rejected) == (records, {})


@settings(max_examples=300)
@given(RECORDS, st.sampled_from([("|", "\n"), ("||", "\r\n"), ("|~|", "~~"), ("|", "||"), ("|", "|\n"), ("||", "")]))
def test_a_delimited_record_is_split_back_or_is_a_row_error(records, delimiters):
    between, end = delimiters
    data, rejected = write(as_table(records), type="delimited", delimiter=between, record_delimiter=end)
    pieces = data.decode().split(end or between)[:-1]
    read = [line.split(between) for line in pieces] if end else [pieces[at : at + 3] for at in range(0, len(pieces), 3)]
    assert list(map(tuple, read)) == [record for row, record in enumerate(records) if row not in rejected]
    assert all(set("".join(records[row])) & set("|~\r\n") or "" in records[row] for row in rejected)


@given(RECORDS, st.sampled_from(["utf-8", "cp949", "utf-16-le"]), st.booleans())
def test_every_fixed_record_has_its_length(records, encoding, truncate):
    fields = [{"name": name, "length": 4, "truncate": truncate, "fill": "_"} for name in "abc"]
    data, rejected = write(as_table(records), type="fixed", fields=fields, encoding=encoding, record_delimiter="")
    kept = [value for row, record in enumerate(records) if row not in rejected for value in record]
    read = [data[at : at + 4].decode(encoding).rstrip("_") for at in range(0, len(data), 4)]
    assert len(data) == 4 * len(kept)
    assert all(value.startswith(cut) if truncate else value == cut for value, cut in zip(kept, read, strict=True))


@given(
    st.lists(st.datetimes(timezones=st.just(UTC)) | st.none(), min_size=1, max_size=4),
    st.sampled_from(["UTC", "Asia/Seoul", "America/New_York", "Australia/Lord_Howe"]),
)
def test_the_fast_way_to_spell_dates_agrees_with_the_slow_one(moments, zone):
    pattern, array = Pattern("yyyy yy/MM/dd'日' HH:mm:ss.SSS"), pa.array(moments, pa.timestamp("us", "UTC"))
    _, texts, refused = format_dates(pattern, ZoneInfo(zone), ColumnType("timestamptz"), array)
    for row, (moment, text) in enumerate(zip(moments, texts.to_pylist(), strict=True)):
        assert row in refused or text == (moment and pattern.format(moment.astimezone(ZoneInfo(zone))))


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ({"type": "fixed"}, "needs fields"),
        ({"type": "fixed", "fields": ["a"]}, "field a: give its length"),
        ({"type": "fixed", "fields": [{"name": "a", "length": 3, "type": "integer", "fill": "0"}]}, "align: right"),
        ({"type": "csv", "delimiter": "\\t"}, "only in double quotes"),
        ({"type": "csv", "delimiter": "||"}, "type: delimited"),
        ({"type": "csv", "encoding": "base64"}, "not an encoding"),
        ({"type": "csv", "trailer": ["a"]}, "give it a value"),
        ({"type": "parquet", "header": True}, "header has no effect"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(layout, cause):
    with pytest.raises(ValidationError, match=cause):
        Format.model_validate(layout)


COLUMNS = "seq bigserial primary key, n integer, d numeric(30, 9), f float8, t text, ok boolean, day date, at timestamp, z timestamptz"  # noqa: E501
ROWS = [
    (1, -(2**31), Decimal("123456789012345678901.123456789"), 0.1, 'a\r\nb,"한"\\', True, date(1, 1, 1),
     datetime(2024, 3, 10, 2, 30, 0, 123456), datetime(2024, 3, 10, 7, 30, 0, 1, UTC)),
    (2, 0, Decimal("-0.000000001"), -1e300, "", False, date(9999, 12, 31), datetime(1969, 12, 31, 23, 59, 59),
     datetime(1900, 1, 1, tzinfo=UTC)),
    (3, *[None] * 8),
]  # fmt: skip
SCHEMA = pa.schema(
    {"seq": pa.int64(), "n": pa.int64(), "d": pa.decimal128(30, 9), "f": pa.float64(), "t": pa.string(),
     "ok": pa.bool_(), "day": pa.date32(), "at": pa.timestamp("us"), "z": pa.timestamp("us", "UTC")}
)  # fmt: skip


def test_other_programs_read_our_files_back_to_the_sources_values(direct, scratch, place):
    source, out = scratch("postgresql"), place()
    source.run(f"create table orders ({COLUMNS})")
    source.insert("orders", ROWS)
    sinks = {name: {"file": f"all.{name}", "if_exists": "append"} for name in ("csv", "csv.gz", "jsonl", "avro")}
    sinks["deflate"] = {"file": "all.deflate", "if_exists": "append", "format": {"type": "avro", "compression": "gzip"}}
    sinks["parquet"] = {"file": "#JOB_ORDER#.parquet"}
    direct(source, out, source={"fetch_count": 2}, sinks=sinks).copy()

    def values(read):
        return [tuple(row.values()) for row in (read if isinstance(read, list) else read.cast(SCHEMA).to_pylist())]

    def duck(reader, name, options=""):
        return values(duckdb.sql(f"from {reader}('{out.folder / name}'{options})").to_arrow_table())

    types = {"seq": "bigint", "n": "int", "d": "decimal(30, 9)", "f": "double", "t": "text", "ok": "bool"}
    types |= {"day": "date", "at": "timestamp", "z": "timestamptz"}
    for name in ("all.csv", "all.csv.gz"):
        assert duck("read_csv", name, f", types = {types}, allow_quoted_nulls = false") == ROWS
        nulls = {"strings_can_be_null": True, "quoted_strings_can_be_null": False}
        options = (
            pyarrow.csv.ParseOptions(newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=SCHEMA, **nulls),
        )
        assert values(pyarrow.csv.read_csv(out.folder / name, None, *options)) == ROWS
    assert duck("read_json", "all.jsonl", f", columns = {types}") == ROWS
    as_text = pyarrow.json.ParseOptions(pa.schema([SCHEMA.field("at"), SCHEMA.field("z"), ("day", pa.string())]))
    assert values(pyarrow.json.read_json(out.folder / "all.jsonl", None, as_text).select(SCHEMA.names)) == ROWS
    assert json.loads(out.files()["all.jsonl"].splitlines()[0])["t"] == ROWS[0][4]
    assert duck("read_parquet", "*.parquet") == ROWS
    assert values(pa.concat_tables(pyarrow.parquet.read_table(out.folder / f"{n}.parquet") for n in "12")) == ROWS
    for name in ("all.avro", "all.deflate"):
        assert values(list(fastavro.reader(io.BytesIO(out.files()[name])))) == ROWS


def test_every_format_takes_sqlites_loose_values_and_bytes(direct, scratch, place):
    source, out = scratch(), place()
    source.run("create table orders (seq integer primary key, loose, raw blob)")
    source.insert("orders", [(1, 7, b"\x00\xff"), (2, "x", None), (3, 0.5, b"")])
    direct(source, out, sinks={name: {"file": f"f.{name}"} for name in ("csv", "jsonl", "avro", "parquet")}).copy()
    assert out.files()["f.csv"] == b"seq,loose,raw\n1,7,\\x00ff\n2,x,\n3,0.5,\\x\n"
    assert [row["loose"] for row in fastavro.reader(io.BytesIO(out.files()["f.avro"]))] == [7, "x", 0.5]
    read = pyarrow.parquet.read_table(out.folder / "f.parquet").to_pydict()
    assert (read["loose"], read["raw"]) == (["7", "x", "0.5"], [b"\x00\xff", None, b""])
