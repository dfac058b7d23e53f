"""Files become exactly their records, however they were saved, or an error that says where."""

import gzip
import io
import tracemalloc
from datetime import UTC, date, datetime
from decimal import Decimal
from itertools import chain, repeat

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ismstream.config.format import Format, SourceFormat
from ismstream.databases.values.file_text import SEPARATOR_ADVICE
from ismstream.databases.values.fit import converted
from ismstream.files.readers import splitting
from ismstream.files.readers.choice import file_reader
from ismstream.files.readers.reader import ReadSettings
from ismstream.files.writers.choice import file_writer
from ismstream.model.columns import FILE, PROBLEM, RECORD, ColumnType, from_text, to_values
from ismstream.model.errors import BadRow
from tests.files.test_formats import table, write


def tables(data, known=(), limit=2**24, folder=None, **layout):
    chunks = [data.encode()] if isinstance(data, str) else [data] if isinstance(data, bytes) else data
    around = ReadSettings(limit, folder=folder, known_names=known)
    return file_reader(SourceFormat.model_validate({"type": "csv", **layout}), "in.dat", around).read(chunks)


def read(data, **options):
    rows = [row for some in tables(data, **options) for row in some.to_pylist()]
    assert [row.pop(RECORD) for row in rows] == list(range(1, len(rows) + 1))
    return [row.pop(PROBLEM, None) or row for row in rows]


def refusal(data, **options):
    with pytest.raises(BadRow) as caught:
        read(data, **options)
    assert str(caught.value).startswith("in.dat")
    assert caught.value.remedy
    return str(caught.value)


CLEAN = [{"id": "1", "name": "a b"}, {"id": "2", "name": "c"}]
SAVED = {
    "clean": "id,name\n1,a b\n2,c\n",
    "bom": "\ufeffid,name\n1,a b\n2,c\n",
    "crlf": "id,name\r\n1,a b\r\n2,c\r\n",
    "cr": "id,name\r1,a b\r2,c\r",
    "no last break": "id,name\n1,a b\n2,c",
    "semicolon": "id;name\n1;a b\n2;c\n",
    "tab": "id\tname\n1\ta b\n2\tc\n",
    "declared": "sep=;\r\nid;name\r\n1;a b\r\n2;c\r\n",
    "spaces": ' id , "name" \n1,a b\n2,c\n'.replace('" \n', '"\n'),
    "quotes": '"id","name"\n"1","a b"\n"2","c"\n',
    "empty rows": "\n,\nid,name\n\n1,a b\n,\n  \n2,c\n\n\n\x1a",
    "spare columns": "id,name,,\n1,a b,,\n2,c,,\n",
    "title": "Customers\n\nid,name\n1,a b\n2,c\n",
    "padded title": "Customers,\n,\nid,name\n1,a b\n2,c\n",
    "title with a comma": "Customers, as of today\nid,name\n1,a b\n2,c\n",
    "title and semicolon": "Customers\nid;name\n1;a b\n2;c\n",
}


@pytest.mark.parametrize("name", SAVED)
def test_a_csv_as_people_save_it_gives_the_clean_rows(name):
    assert read(SAVED[name], known=["ID", "Name"]) == CLEAN


@pytest.mark.parametrize("name", ["title", "padded title", "title and semicolon"])
def test_a_title_that_no_known_name_exposes_is_not_guessed(name):
    line = next(at for at, text in enumerate(SAVED[name].split("\n")) if text.startswith("id"))
    assert f"skip_lines: {line}" in refusal(SAVED[name])
    assert read(SAVED[name], skip_lines=line) == CLEAN


@pytest.mark.parametrize(
    "data", ["3,d,e\nid,name,city\n1,a,b\n", "3,d,\nid,name,city\n1,a,b\n", "3,d,e\nid,name,city\n"]
)
def test_records_above_a_header_are_not_taken_for_a_title(data):
    assert "skip_lines: 1" in refusal(data, known=["ID", "Name", "City"])


def test_a_sparse_record_above_a_header_is_not_taken_for_a_title():
    assert "skip_lines: 1" in refusal("1,,,,x\na,b,c,d,e\n2,p,q,r,s\n", known=list("abcde"))


def test_a_title_of_two_fields_is_passed_over_also_on_a_day_without_rows():
    known = ["name", "city", "amount"]
    assert len(read("Report,Daily sales\nname,city,amount\nann,rome,2\n", known=known)) == 1
    assert read("Account:,12345,\nname,city,amount\n", known=known) == []


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_the_header_of_a_joined_file_is_no_row(mark, end):
    assert "record 2: it repeats the header" in refusal(f"{mark}name,city{end}Ann,Oslo{end}" * 2)


def test_quotes_keep_breaks_and_tell_empty_text_from_null():
    data = 'a,b,c\n1,"a\nb","c,d"\n2,"x\r\n""y""",""\n3,5" disk,\n'
    assert read(data) == [
        {"a": "1", "b": "a\nb", "c": "c,d"},
        {"a": "2", "b": 'x\r\n"y"', "c": ""},
        {"a": "3", "b": '5" disk', "c": None},
    ]


def test_rows_of_nulls_are_kept_on_request():
    assert read("a,b\n,\n\n1,2\n", keep_empty_rows=True) == [{"a": None, "b": None}, {"a": "1", "b": "2"}]
    assert read("a\n\n1\n", keep_empty_rows=True) == [{"a": None}, {"a": "1"}]


def test_a_file_without_records_still_has_its_columns():
    [rows] = tables("a,b\n")
    assert (rows.column_names, rows.num_rows) == (["a", "b", RECORD], 0)
    assert list(tables("")) == []


KOREAN = [{"name": "id", "length": 1}, {"name": "who", "length": 6}, {"name": "day", "length": 8}]


def test_fixed_lengths_count_bytes():
    data = "1홍길동20201218".encode("cp949")
    expected = [{"id": "1", "who": "홍길동", "day": "20201218"}]
    for end in ("", "\n"):
        assert (
            read(data + end.encode(), type="fixed", encoding="cp949", fields=KOREAN, record_delimiter=end) == expected
        )
    uneven = [{"name": "a", "length": 2}, {"name": "b", "length": 13}]
    assert "record 1: field a begins or ends in the middle" in refusal(
        data, type="fixed", encoding="cp949", fields=uneven
    )


def test_a_second_byte_is_no_delimiter():
    data = "1|ポスト|x\n".encode("cp932")
    assert data.count(b"|") == 3
    assert read(data, type="delimited", delimiter="|", encoding="cp932", fields=["a", "b", "c"])[0]["b"] == "ポスト"


def test_typed_fields_are_read_exactly_and_a_bad_value_is_named():
    fields = [
        {"name": "n", "type": "integer"},
        {"name": "amount", "type": "decimal", "scale": 2, "point": False},
        {"name": "day", "format": "dd.MM.yyyy"},
    ]
    assert read("DAY;N;amount;more\n31.01.2024;-007;-5;x\n;;;y\n1.2.2024;1;1;z\n;1,5;1;\n;1;1.5;\n", fields=fields) == [
        {"day": date(2024, 1, 31), "n": -7, "amount": Decimal("-0.05"), "more": "x"},
        {"day": None, "n": None, "amount": None, "more": "y"},
        "field day: the value '1.2.2024' is not a date in the form dd.MM.yyyy",
        "field n: the value '1,5' is not a number. " + SEPARATOR_ADVICE,
        "field amount: the value '1.5' is not a number with an implied point",
    ]


GROUPS = {
    "type": "delimited",
    "delimiter": "|",
    "header": [{"value": "H"}, {"name": "made_on"}, {"value": "#DATA_COUNT#"}],
    "fields": [{"value": "D"}, "id", {"name": "amount", "type": "decimal", "scale": 2}],
    "trailer": [{"value": "T"}, {"value": "#DATA_COUNT#"}, {"sum": "amount"}],
}
WHOLE = "H|20240131|2\nD|1|1.50\nD|2|2.25\nT|0002|3.75\n\n"


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (WHOLE.replace("0002", "3"), "the trailer: field 2 is '3', and the records make it '2'"),
        (WHOLE.replace("3.75", "3.70"), "field 3 is '3.70', and the sum of amount is '3.75'"),
        (WHOLE.replace("|2\n", "|9\n"), "the header: field 3 is '9'"),
        (WHOLE.partition("T")[0], "the trailer: it is missing"),
        (WHOLE.replace("D|2", "X|2"), "record 2: field 1 is 'X' and not 'D'"),
        ("H|20240131|0\n", "the trailer: it is missing"),
        ("", "the header: it is missing"),
    ],
)
def test_the_header_and_the_trailer_are_checked(data, expected):
    assert [row["amount"] for row in read(WHOLE, **GROUPS)] == [Decimal("1.5"), Decimal("2.25")]
    assert expected in refusal(data, **GROUPS)


@pytest.mark.parametrize(
    ("data", "layout", "expected"),
    [
        ('a,b\n1,"x\ny"\n\n3\n', {}, "record 2: '3' has 1 fields at ',', not 2"),
        ('a,b\n1,2\n3,"x\n4,5\n', {}, "record 2: a quote in"),
        ('a,b\n1,"x\n2,"y"\n', {}, "record 1: field 2: text follows the closing quote"),
        ("a,A\n1,2\n", {}, "the header: the name 'A' is given twice"),
        ("a,,c\n1,2,3\n", {}, "field 2 has no usable name"),
        ("1,x\n2,y\n", {}, "looks like a record"),
        ("a;b|c\n", {}, "could be split at ';' or at '|'"),
        ("a,b\n1,2\n", {"fields": ["a", "c"]}, "it has no field c"),
        ("1;2\n", {"header": False, "fields": ["a", "b"]}, "It would fit with ';'"),
        ("A,B\n1,2\n", {"header": False, "fields": ["a", "b"]}, "Set header: true"),
        ("a,b\n1,2\n3,café\n".encode("cp1252"), {}, "line 3: the bytes e9 after '3,caf' are not utf-8 text"),
        ("a,b\n".encode("utf-16"), {}, "Set source.format.encoding: utf-16"),
        ("a,b\n".encode("utf-16-le"), {}, "encoding"),
        ("\ufeffa,b\n".encode(), {"encoding": "latin-1"}, "Set source.format.encoding: utf-8"),
        (gzip.compress(b"a,b\n1,2\n", mtime=0)[:-5], {"compression": "gzip"}, "not a whole gzip file"),
        (",".join(f"c{n}" for n in range(5000)), {}, "the limit is 4,096"),
        ('{"a":1}\n\n{"a":\n', {"type": "jsonl"}, "record 2:"),
        ('"a"', {"type": "jsonl"}, "it is no object"),
        ('{"a":1,"A":2}', {"type": "jsonl"}, "given twice"),
        ('{"a":"\\ud800"}', {"type": "jsonl"}, "record 1"),
        ('{"a":' + "[" * 5000 + "]" * 5000 + "}", {"type": "jsonl"}, "nests deeper"),
        ("1ab\n2a\n", {"type": "fixed", "fields": [{"name": "a", "length": 3}]}, "record 2: '2a' has 2 bytes"),
        ("1ab2a", {"type": "fixed", "fields": [{"name": "a", "length": 3}], "record_delimiter": ""}, "2 bytes into"),
        ("a,b\n", {"type": "avro"}, "cannot be read as Avro"),
        ("a,b\n", {"type": "parquet"}, "cannot be read as Parquet"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_damage_is_named(data, layout, expected):
    assert expected in refusal(data, **layout)


@pytest.mark.parametrize(
    ("start", "more", "layout"),
    [
        (b'a,b\n1,"x', b"2,y\n", {}),
        (b"1|", b"x", {"type": "delimited", "delimiter": "|", "fields": ["a", "b"]}),
        (b"1|", b"x", {"type": "delimited", "delimiter": "|", "fields": ["a", "b"], "record_delimiter": ""}),
        (b'{"a":"', b"x", {"type": "jsonl"}),
        (b"title", b"x", {"skip_lines": 1}),
    ],
)
def test_an_endless_record_is_refused_in_bounded_memory(start, more, layout):
    endless = chain([start], repeat(more * 2**16))
    tracemalloc.start()
    try:
        assert "larger than max_row_size" in refusal(endless, limit=2**21, **layout)
        assert tracemalloc.get_traced_memory()[1] < 10 * 2**21
    finally:
        tracemalloc.stop()


def test_a_json_key_fills_the_field_that_it_spells_otherwise():
    data, fields = '{"Paid On": "01/02/2024"}\n{"paidOn": null}', [{"name": "paid_on", "format": "dd/MM/yyyy"}]
    assert read(data, type="jsonl", fields=fields) == [{"paid_on": date(2024, 2, 1)}, {"paid_on": None}]
    both = read('{"Paid On": "x", "paid_on": null}', type="jsonl", fields=fields)
    assert both == [{"paid_on": None, "Paid On": "x"}]
    later = '{"_id": "a"}\n{"_id": "b", "id": 7}'
    assert "record 2: it has both _id and id" in refusal(later, type="jsonl", fields=[{"name": "id"}])


def test_json_values_keep_their_spelling():
    data = '\ufeff{"Id": 1, "n": 0.10000000000000000001}\r\n\r\n{"id": 2, "tags": [1.50, {"é": null}], "ok": true}'
    assert read(data, type="jsonl") == [
        {"Id": "1", "n": "0.10000000000000000001", "tags": None, "ok": None},
        {"Id": "2", "n": None, "tags": '[1.50,{"é":null}]', "ok": "true"},
    ]


def test_a_splitter_cuts_the_records(tmp_path):
    (tmp_path / "cutting.py").write_text(
        "def by_prefix(file):\n    while size := file.read(2):\n        yield file.read(int(size))\n"
    )
    layout = {"type": "delimited", "delimiter": "|", "fields": ["id", "name"], "splitter": "cutting:by_prefix"}
    assert read("051|a b032|c", folder=tmp_path, **layout) == CLEAN
    assert "the splitter cutting:by_prefix raised ValueError" in refusal("xx", folder=tmp_path, **layout)


TYPED = table(
    n=[1, None],
    amount=[Decimal("1.50"), Decimal("-2.25")],
    day=[date(2024, 1, 31), None],
    at=[datetime(2024, 1, 31, 1, 2, 3, 4), None],
    ok=[True, False],
    note=["é\n", ""],
)


@pytest.mark.parametrize("kind", ["avro", "parquet"])
@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_binary_formats_bring_their_types(kind, compression):
    assert read(write(TYPED, type=kind, compression=compression)[0], type=kind) == TYPED.to_pylist()


@pytest.mark.parametrize(
    "layout",
    [
        {"type": "parquet"},
        {"type": "avro"},
        {"type": "csv", "compression": "gzip", "trailer": [{"sum": "amount"}]},
        {"type": "csv", "fields": ["n", "amount"], "header": [{"value": "#DATA_COUNT#"}], "encoding": "utf-16"},
    ],
)
def test_pieces_make_one_file(layout):
    writer, counted, sums = (
        file_writer(Format.model_validate(layout), None),
        {"DATA_COUNT": 6},
        {"amount": Decimal("-2.25")},
    )
    piece = writer.piece(TYPED, writer.encode(TYPED).records, {})
    data = b"".join(writer.whole(lambda: io.BytesIO(piece.head + 3 * piece.body), counted, sums))
    assert read(data, **layout) == 3 * read(write(TYPED, **layout)[0], **layout)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(splitting, "_CHUNK", 7)


@st.composite
def files(draw):
    kind, width = draw(st.sampled_from(["csv", "delimited", "fixed"])), draw(st.integers(1, 3))
    layout = {"type": kind, "encoding": draw(st.sampled_from(["utf-8", "cp949", "cp932", "utf-16"]))}
    layout["record_delimiter"] = draw(st.sampled_from(["\n", "\r\n"] + ["", "~", "<>"] * (kind != "csv")))
    sized = {"length": 12} if kind == "fixed" else {}
    layout |= {"fields": [{"name": f"c{n}", **sized} for n in range(width)], "header": False}
    if kind != "fixed":
        layout["delimiter"] = draw(st.sampled_from(["|", ",", "\t"] + ["::", "<"] * (kind != "csv")))
    if draw(st.booleans()):
        layout["header"] = [{"value": "H", **sized}, {"value": "x", **sized}]
        layout["trailer"] = [{"value": "T", **sized}, {"value": "#DATA_COUNT#", **sized}]
    value = st.none() | st.text('ab ,|"\r\n\t:~<>홍ポ', max_size=4)
    rows = draw(st.lists(st.lists(value, min_size=width, max_size=width), min_size=1, max_size=6))
    data, rejected = write(
        table(**{f"c{n}": list(column) for n, column in enumerate(zip(*rows, strict=True))}), **layout
    )
    return layout, data, [row for at, row in enumerate(rows) if at not in rejected]


@settings(max_examples=500)
@given(files())
def test_what_is_written_is_read_back(small_chunks, file):
    layout, data, rows = file
    if layout["type"] != "csv":  # Without quotes an empty text is NULL, and a fixed field's fill is no part of it.
        rows = [[(value or "").rstrip(" " * (layout["type"] == "fixed")) or None for value in row] for row in rows]
    assert [list(row.values()) for row in read(data, keep_empty_rows=True, **layout)] == rows


def damaged(data, changes):
    for at, length, other in changes:
        at %= len(data) + 1
        data = data[:at] + other + data[at + length :]
    return data


CHANGES = st.lists(
    st.tuples(st.integers(0, 5000), st.sampled_from([0, 1, 3, 5000]), st.binary(max_size=2) | st.just(b'"')),
    min_size=1,
    max_size=3,
)


def assert_read_or_named(data, layout):
    try:
        read(data, **layout)
    except BadRow as error:
        assert error.cause.startswith("in.dat") and error.remedy


@settings(max_examples=400)
@given(files(), CHANGES)
def test_a_damaged_text_file_is_read_or_named(file, changes):
    assert_read_or_named(damaged(file[1], changes), file[0])


@settings(max_examples=400)
@given(st.sampled_from(["csv", "jsonl", "avro", "parquet"]), st.sampled_from(["none", "gzip"]), CHANGES)
def test_a_damaged_file_of_any_format_is_read_or_named(kind, compression, changes):
    layout = {"type": kind, "compression": compression}
    assert_read_or_named(damaged(write(TYPED, **layout)[0], changes), layout)


TARGETS = [
    ColumnType("integer", 16),
    ColumnType("decimal", 5, 2),
    ColumnType("float", 32),
    ColumnType("float", 64),
    ColumnType("date"),
    ColumnType("timestamp", scale=0),
    ColumnType("timestamp"),
    ColumnType("timestamptz"),
]
MOMENTS = st.from_regex(
    r"(0000|2024|9999)-(02|12|13)-(01|29|31)([ T](00|23|24):(00|59):(00|60)(\.[05]{1,7})?(Z|[+-]09(:?30)?)?)?",
    fullmatch=True,
)


@settings(max_examples=200)
@given(
    st.sampled_from(TARGETS),
    st.text("0159-.xe+", min_size=1, max_size=7).filter(lambda text: text[-1] != "-") | MOMENTS,
)
def test_whole_columns_are_typed_as_single_values_are(target, text):
    def outcome(dialect):
        reasons = {}
        array = converted(pa.array([text]), ColumnType("text", dialect=dialect), target, reasons)
        return bool(reasons) or to_values(from_text(array, target) if array.type == pa.string() else array)

    assert outcome(FILE) == outcome("postgresql")


def test_a_zoned_time_keeps_its_instant():
    texts, target = pa.array(["2024-01-31T09:00:00+09:00", None]), ColumnType("timestamptz")
    array = converted(texts, ColumnType("text", dialect=FILE), target, {})
    assert array.to_pylist() == [datetime(2024, 1, 31, tzinfo=UTC), None]


def test_a_space_after_each_separator_is_no_part_of_a_value():
    assert read('id, name\n1, a b\n2, "c, d"\n') == [{"id": "1", "name": "a b"}, {"id": "2", "name": "c, d"}]
    assert read("id,name\n1, a\n") == [{"id": "1", "name": " a"}]


def test_a_point_that_may_mark_thousands_is_not_guessed():
    reasons = {}
    converted(pa.array(["1.000", "1.0", "1000.000"]), ColumnType("text", dialect=FILE), ColumnType("integer"), reasons)
    assert list(reasons) == [0] and "may be thousands" in reasons[0]
