"""Packed and zoned numbers, EBCDIC, and several kinds of record in one file."""

import io
from datetime import date
from decimal import Decimal
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from ismstream.config.format import Format, SourceFormat
from ismstream.files.readers import fixed
from ismstream.files.readers.choice import file_reader
from ismstream.files.readers.reader import ReadSettings
from ismstream.files.writers.choice import file_writer
from ismstream.model.columns import KIND, ColumnType, make_table
from tests.files.test_readers import read, refusal, tables


def layout(*fields, encoding="cp037", end="", **more):
    return {"type": "fixed", "encoding": encoding, "record_delimiter": end, "fields": list(fields), **more}


def field(type_, length, **more):
    return {"name": "n", "type": type_, "length": length, **more}


def rows_of(**columns):
    kinds = {int: ColumnType("integer", 64), Decimal: ColumnType("decimal", 38, 2), date: ColumnType("date")}
    types = {name: kinds.get(type(next(filter(None, own), None)), ColumnType("text")) for name, own in columns.items()}
    return make_table((name, types[name], pa.array(own, types[name].arrow)) for name, own in columns.items())


def written(rows, **settings):
    """The file, or why rows are refused."""
    writer = file_writer(Format.model_validate(settings), None)
    encoded = writer.encode(rows)
    refused = {row: str(why) for row, why in encoded.rejected.items()}
    return refused or b"".join(writer.content(rows, encoded.records, {"DATA_COUNT": rows.num_rows}))


CODED = [
    (field("packed", 4, scale=2), "cp037", "1234567d", Decimal("-12345.67")),
    (field("packed", 2), "cp037", "000c", 0),
    (field("packed", 2, signed=False), "utf-8", "123f", 123),
    (field("packed", 19), "cp037", "99" * 18 + "9c", Decimal("9" * 37)),
    (field("packed", 2, scale=3), "cp037", "001d", Decimal("-0.001")),
    (field("packed", 2), "cp037", "4040", None),
    (field("packed", 2, scale=1, null_text="0"), "cp037", "000c", None),
    (field("packed", 5, format="yyyyMMdd", signed=False), "cp037", "020240131f", date(2024, 1, 31)),
    (field("zoned", 3), "cp037", "f1f2d3", -123),
    (field("zoned", 3, scale=1), "cp273", "f1f2c0", Decimal("12.0")),
    (field("zoned", 3, signed=False), "cp1047", "f0f0f7", 7),
    (field("zoned", 3), "ascii", b"12L".hex(), -123),
    (field("zoned", 3), "ascii", b"12{".hex(), 120),
    (field("date", 8, format="yyyyMMdd"), "cp500", "40" * 8, None),
    (field("date", 8, format="yyyyMMdd", null_text="00000000"), "cp500", "f0" * 8, None),
    (field("text", 3), "cp1141", "c1c05b", "Aä$"),
]


@pytest.mark.parametrize(("spec", "encoding", "data", "value"), CODED)
def test_a_value_and_its_bytes(spec, encoding, data, value):
    settings, data = (
        layout({"value": "R", "length": 1}, spec, encoding=encoding),
        "R".encode(encoding) + bytes.fromhex(data),
    )
    assert read(data, **settings) == [{"n": value}]
    assert written(next(tables(data, **settings)), **settings) == data


@pytest.mark.parametrize(
    ("spec", "data", "result"),
    [
        (field("packed", 2), "123f", {"n": 123}),
        (field("packed", 2), "123b", {"n": -123}),
        (field("packed", 2), "0000", {"n": None}),
        (field("packed", 2), "1a3c", "field n: the bytes 1a 3c are no packed number"),
        (field("packed", 2), "1234", "field n: the bytes 12 34 are no packed number"),
        (field("packed", 2, signed=False), "123d", "field n: the bytes 12 3d are no unsigned packed number"),
        (field("zoned", 2), "c1c2", "field n: the bytes c1 c2 are no zoned number"),
        (field("packed", 5, format="yyyyMMdd"), "000000000c", {"n": None}),
        (field("packed", 5, format="yyyyMMdd"), "120240131c", "field n: the bytes 12 02 40 13 1c are no packed date"),
        (field("date", 8, format="yyyyMMdd"), "f0" * 8, {"n": None}),
        (field("date", 10), "0000-00-00".encode("cp037").hex(), {"n": None}),
    ],
)
def test_other_bytes_that_come(spec, data, result):
    assert read(bytes.fromhex(data), **layout(spec)) == [result]


def test_a_number_that_its_field_cannot_hold_is_refused():
    rows = rows_of(n=[Decimal("10.00"), Decimal("-1.00"), Decimal("0.50")])
    assert written(rows, **layout(field("packed", 2, scale=2, signed=False))) == {
        0: "column n: the value 10.00 does not fit 3 packed digits without a sign",
        1: "column n: the value -1.00 does not fit 3 packed digits without a sign",
    }
    assert "would be rounded" in written(rows, **layout(field("zoned", 5)))[2]


@pytest.mark.parametrize(
    ("encoding", "end"), [("latin-1", b"\n"), ("latin-1", b"\r\n"), ("cp037", b"\x25"), ("cp037", b"\x15")]
)
def test_a_record_is_not_split_inside_a_packed_field(encoding, end):
    settings = layout(field("packed", 3), encoding=encoding, end="\n")
    data = end.join(map(bytes.fromhex, ("15250a", "25150d", "00000a")))
    assert [row["n"] for row in read(data, **settings)] == [15250, -25150, 0]
    assert read(data + 2 * end, **settings) == read(data, **settings)
    assert "record 1: its 3 bytes are followed by 00" in refusal(data[:3] + b"\0" + data[4:], **settings)
    assert "record 3: the file ends 2 bytes into a record of 3" in refusal(data[:-1], **settings)


@given(st.data(), st.sampled_from(["packed", "zoned"]), st.integers(1, 19), st.sampled_from(["cp037", "ascii"]))
def test_any_number_comes_back(data, type_, length, encoding):
    digits = 2 * length - 1 if type_ == "packed" else length
    scale, limit = data.draw(st.integers(0, digits)), 10**digits - 1
    whole = data.draw(st.lists(st.integers(-limit, limit), min_size=1))
    numbers = [Decimal(f"{number}e-{scale}") for number in whole]
    rows = make_table([("n", ColumnType("decimal", 38, scale), pa.array(numbers, pa.decimal128(38, scale)))])
    settings = layout(field(type_, length, scale=scale), encoding=encoding, end=data.draw(st.sampled_from(["", "\n"])))
    assert [row["n"] for row in read(written(rows, **settings), **settings)] == numbers


def kinds(type_="fixed", amount="decimal", **more):
    def sized(length, **own):
        return {**own, "length": length} if type_ == "fixed" else own

    count, money = sized(2, value="#DATA_COUNT#"), {"type": amount, "scale": 2}
    return {
        "type": type_,
        "records": {
            "order": {
                "fields": [sized(1, value="H"), sized(2, name="id", type="integer"), sized(4, name="fee", **money)]
            },
            "line": {
                "parent": "order",
                "inherit": "id",
                "fields": [sized(1, value="L"), sized(3, name="sku"), sized(5, name="fee", **money)],
            },
            "tax": {"parent": "line", "inherit": ["id", "sku"], "fields": [sized(1, value="X"), sized(1, name="code")]},
        },
        "trailer": [
            sized(1, value="T"),
            count,
            {**count, "record": "line"},
            sized(5, sum="fee", record="line", **money),
        ],
        **more,
    }


FIXED = "H1 1.00\nLa  2.00 \nXp\nXp\nLb  3.50 \nH2 1.00\nH3 0.00\nLa  2.00 \nT8 3 7.50 \n"
CSV = "H,1,1.00\nL,a,2.00\nX,p\nX,p\nL,b,3.50\nH,2,1.00\nH,3,0.00\nL,a,2.00\nT,8,3,7.50\n"
JOINED = rows_of(
    id=[1, 1, 1, 2, 3],
    fee=[*map(Decimal, "11110")],
    sku=["a", "a", "b", None, "a"],
    code=["p", "p", None, None, None],
    **{"line.fee": [Decimal(2), Decimal(2), Decimal("3.5"), None, Decimal(2)]},
)
FORMS = {
    "fixed": (kinds(), FIXED.encode()),
    "unbroken": (kinds(record_delimiter="", encoding="cp037"), FIXED.replace("\n", "").encode("cp037")),
    "csv": (kinds("csv"), CSV.encode()),
    "delimited": (kinds("delimited", delimiter="||"), CSV.replace(",", "||").encode()),
}


def own_values(data, settings):
    return [
        (row[KIND], *(value for name, value in row.items() if name.startswith(row[KIND])))
        for row in read(data, **settings)
    ]


@pytest.mark.parametrize(("settings", "data"), FORMS.values(), ids=FORMS)
def test_each_record_is_read_as_its_kind_wherever_the_file_is_cut(settings, data, monkeypatch):
    expected = [
        ("order", 1, 1), ("line", 1, "a", 2), ("tax", 1, "a", "p"), ("tax", 1, "a", "p"), ("line", 1, "b", 3.5),
        ("order", 2, 1), ("order", 3, 0), ("line", 3, "a", 2),
    ]  # fmt: skip
    for size in (2**20, 7, 1):
        monkeypatch.setattr(fixed, "_CHUNK", size)
        monkeypatch.setattr("ismstream.files.readers.splitting._CHUNK", size)
        assert own_values(data, settings) == expected


@pytest.mark.parametrize(("settings", "data"), FORMS.values(), ids=FORMS)
def test_a_join_is_written_with_each_master_once_wherever_its_blocks_end(settings, data):
    assert written(JOINED, **settings) == data
    assert written(pa.concat_tables(tables(data, **settings)), **settings) == data
    writer = file_writer(Format.model_validate(settings), None)
    singles = [JOINED[at : at + 1] for at in range(len(JOINED))]
    pieces = b"".join(writer.piece(row, writer.encode(row).records, {}).body for row in singles)
    assert b"".join(writer.whole(lambda: io.BytesIO(pieces), {"DATA_COUNT": len(JOINED)}, {})) == data


def test_totals_may_stand_in_the_header():
    settings = kinds("csv")
    settings["header"] = settings.pop("trailer")
    *body, totals = CSV.splitlines(keepends=True)
    assert (data := written(JOINED, **settings)).decode() == totals + "".join(body)
    assert len(read(data, **settings)) == 8


def test_a_row_that_makes_no_whole_record_is_refused():
    rows = rows_of(id=[None, None, 1], fee=[None, None, Decimal(1)], sku=["a", None, None], code=[None, None, "p"])
    assert written(rows, **kinds("csv")) == {
        0: "it has a line and no order",
        1: "it makes no record of order, line, tax, since all is NULL in it",
        2: "it has a tax and no line",
    }


@pytest.mark.parametrize("form", ["fixed", "unbroken"])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("H1 1.00\n", "", "record 1: this record of the kind line follows no order"),
        ("H2 1.00\n", "H2 1.00\nXq\n", "record 7: this record of the kind tax follows no line"),
        ("H2 1", "Q2 1", "record 6: 'Q2 1.00"),
        ("T8 3 ", "T8 2 ", "the trailer: field 3 is '2', and the line records make it '3'"),
        ("T8", "T9", "the trailer: field 2 is '9', and the records make it '8'"),
        ("7.50", "9.50", "the trailer: field 4 is '9.50', and the sum of fee is '7.50'"),
    ],
)
def test_a_damaged_file_names_the_record(form, old, new, message):
    settings, text = FORMS[form][0], FIXED.replace(old, new)
    data = text.encode() if form == "fixed" else text.replace("\n", "").encode("cp037")
    assert message in refusal(data, **settings)


def test_the_details_of_a_master_that_cannot_be_read_are_bad_rows_too():
    assert read("H,x,1\nL,a,2\nT,2,1,2\n", **kinds("csv")) == [
        "field id: the value 'x' is not a number",
        "in its order, field id: the value 'x' is not a number",
    ]
    assert "record 2: as line, 'L,a' has 2 fields" in refusal("H,1,1\nL,a\nT,2,1,2\n", **kinds("csv"))


def test_a_headers_fields_come_with_each_row():
    header = [{"name": "branch", "length": 2}, {"name": "day", "length": 5, "type": "packed", "format": "yyyyMMdd"}]
    settings = SourceFormat.model_validate(layout(field("zoned", 1), header=header))
    reader = file_reader(settings, "in.dat", ReadSettings(zone=ZoneInfo("UTC"), header_names=["BRANCH", "DAY"]))
    rows = pa.concat_tables(reader.read([bytes.fromhex("c1c2020240131cf1f2")]))
    assert rows.select(["n", "#BRANCH#", "#DAY#"]).to_pydict() == {
        "n": [1, 2], "#BRANCH#": ["AB"] * 2, "#DAY#": [date(2024, 1, 31)] * 2,
    }  # fmt: skip


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"type": "csv", "fields": [field("packed", 2)]}, "packed is for type: fixed"),
        (layout(field("packed", 20)), "39 digits"),
        (layout(field("zoned", 2), encoding="utf-16"), "whose digits have one byte"),
        (kinds(fields=["a"]), "each kind of record lists its own fields"),
        (kinds("csv", trailer=[{"sum": "fee", "record": "tax"}]), "no such record has a field fee"),
        ({"type": "csv", "records": {"a": {"fields": ["x"]}, "b": {"fields": ["x"]}}}, "a value that no other kind"),
        ({"type": "csv", "records": {"a": {"fields": ["x"], "parent": "b"}}}, "one of the kinds above it"),
        ({"type": "csv", "records": {"a": {"fields": ["x"], "inherit": "y"}}}, "no parent with a column y"),
    ],
)
def test_a_format_that_cannot_work(settings, message):
    with pytest.raises(ValidationError, match=message):
        SourceFormat.model_validate(settings)
