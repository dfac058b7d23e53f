"""Numbers, dates, escapes, JSON arrays and workbooks, as people save them."""

import io
import sys
import zipfile
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ismstream.databases.values.fit import converted
from ismstream.files.readers import splitting
from ismstream.jobs.known_names import KnownNames
from ismstream.model.columns import ColumnType, columns_of, to_values
from ismstream.model.errors import Misconfigured
from tests.files.test_mainframe import rows_of, written
from tests.files.test_readers import read, refusal, tables
from tests.files.test_wrappings import unzipped, zipped

GERMAN = {"decimal_separator": ",", "thousands_separator": "."}


def in_column(text, target, **settings):
    """What a column of this type gets for a field that has none, or why it gets nothing."""
    (_, type_, array), reasons = columns_of(next(tables(f'v,w\n"{text}",1\n', **settings)))[0], {}
    [value] = to_values(converted(array, type_, target, reasons))
    return reasons.get(0) or (value if value is None else str(value))


@pytest.mark.parametrize(
    ("text", "settings", "result"),
    [
        ("1.234,50", GERMAN, "1234.50"),
        ("-1.234.567", GERMAN, "-1234567.00"),
        ("1234,5", GERMAN, "1234.50"),
        ("1,234.50", {"thousands_separator": ","}, "1234.50"),
        ("1\u202f234,50", {**GERMAN, "thousands_separator": " "}, "1234.50"),
        ("1\u2019234.50", {"thousands_separator": "'"}, "1234.50"),
        ("(20.50)", {}, "-20.50"),
        ("1.234,50- ", GERMAN, "-1234.50"),
        ("\u221220", {}, "-20.00"),
        ("\uff11\uff12\uff0e\uff15", {}, "12.50"),
        ("(-20)", {}, "is not a number"),
        ("-20-", {}, "is not a number"),
        ("1.5", GERMAN, "is not a number like 1.234,5. Set source.format.decimal_separator"),
        ("1.234", {"decimal_separator": ","}, "is not a number like 1234,5"),
        ("1,5", {"thousands_separator": ","}, "is not a number like 1,234.5"),
        ("1.234,50", {}, "is not a number. Set source.format.decimal_separator and thousands_separator"),
        ("12,5", {}, "decimal_separator"),
        ("1.234.567", {}, "thousands_separator"),
    ],
)
def test_a_number(text, settings, result):
    assert result in in_column(text, ColumnType("decimal", 12, 2), **settings)
    [typed] = read(f'v\n"{text}"\n', fields=[{"name": "v", "type": "decimal", "scale": 2}], **settings)
    assert result in (typed if isinstance(typed, str) else str(typed["v"]))


def test_separators_leave_text_alone_and_hold_for_totals():
    assert in_column("1.234,50", ColumnType("text"), **GERMAN) == "1.234,50"
    assert in_column("1,000", ColumnType("integer", 64), **GERMAN) == "1"
    settings = {"type": "csv", "delimiter": ";", "trailer": [{"value": "T"}, {"sum": "v"}], **GERMAN}
    data = written(rows_of(k=["1.5", "b"], v=[Decimal("-1234567.5"), Decimal(12)]), **settings)
    assert data == b"k;v\n1.5;-1.234.567,50\nb;12,00\nT;-1.234.555,50\n"
    assert len(read(data, **settings)) == 2
    assert "the sum of v is" in refusal(data.replace(b"555", b"556"), **settings)


@pytest.mark.parametrize(
    ("text", "result"),
    [
        *(
            (text, "2024-01-31 00:00:00")
            for text in ("2024/01/31", "2024.1.31", "31 Jan 2024", "31-JAN-2024", "31Jan2024")
        ),
        *((text, "2024-01-31 00:00:00") for text in ("January 31st, 2024", "31/01/2024", "1/31/2024", "31.01.2024")),
        ("02/02/2024", "2024-02-02 00:00:00"),
        ("1/31/2024 12:05 AM", "2024-01-31 00:05:00"),
        ("2024/01/31 1:05:09.5 pm", "2024-01-31 13:05:09.500000"),
        ("2024-01-31 9:05", "2024-01-31 09:05:00"),
        ("01/02/2024", "could have its day or its month first. Give the field a `format`"),
        *((text, "give the field a `format`") for text in ("31/01/24", "30 Feb 2024", "13/13/2024", "31 Mai 2024")),
    ],
)
def test_a_date(text, result):
    assert result in in_column(text, ColumnType("timestamp"))


@pytest.mark.parametrize("text", ["00000000", "0000-00-00", "0000-00-00 00:00:00", "00.00.0000", "   "])
def test_a_date_of_zeros_is_null(text):
    assert in_column(text, ColumnType("date")) is None


def test_a_heading_finds_its_column_only_where_no_other_could_be_meant():
    def names(header, *wanted, **more):
        rows = next(tables(f"{header}\n{','.join('1' * len(header.split(',')))}\n"))
        return KnownNames(wanted, **{"may_rename": True, **more}).renamed(rows).column_names[:-1]

    assert names("ID,Paid On,unitPrice,E-Mail", "id", "paid_on", "unit_price", "email") == [
        "ID",
        "paid_on",
        "unit_price",
        "email",
    ]
    assert names("Paid On,paid_on", "paid_on") == ["Paid On", "paid_on"]
    assert names("Paid On,Paid-On", "paid_on") == ["Paid On", "Paid-On"]
    assert names("Paid On", "paid_on", "paidon") == names("Paid On", "paid_on", spelled=("Paid On",)) == ["Paid On"]
    assert read("Report\nPaid On,ID\n2024-01-31,1\n", fields=[{"name": "paid_on", "type": "date"}, "id"]) == [
        {"paid_on": date(2024, 1, 31), "id": "1"}
    ]


def test_a_backslash_escapes():
    data = 'a,b\n"say \\"hi\\"",x\\,y\n\\N,\\\\N\nline\\\nbreak,tab\\t\n'
    assert read(data, escape="\\", null_text="\\N") == [
        {"a": 'say "hi"', "b": "x,y"}, {"a": None, "b": "\\N"}, {"a": "line\nbreak", "b": "tab\t"},
    ]  # fmt: skip
    assert "source.format.escape" in refusal(data)
    assert "source.format.escape" in refusal("a,b\n1,2\n3,x\\,y\n")
    assert "ends with the escape" in refusal("a\nb\\", escape="\\")


@given(
    st.lists(st.text('a\\,|"\r\nNn\ufdd0 ', min_size=1) | st.none(), min_size=1), st.sampled_from(["csv", "delimited"])
)
def test_any_text_comes_back_through_escapes(texts, type_):
    settings = {"type": type_, "delimiter": "|", "escape": "\\", "null_text": "\\N", "header": True}
    data = written(rows_of(id=[1] * len(texts), text=texts), **settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(splitting, "_CHUNK", 11)
        assert [row["text"] for row in read(data, **settings)] == texts


@pytest.mark.parametrize("size", [2**20, 3])
def test_a_json_array_is_read_as_its_lines_would_be(size, monkeypatch):
    monkeypatch.setattr(splitting, "_CHUNK", size)
    objects = ['{"id": 1, "x": 0.10000000000000000001}', '{"id": 2,\n "x": {"a": "],"}}']
    expected = [{"id": "1", "x": "0.10000000000000000001"}, {"id": "2", "x": '{"a":"],"}'}]
    array = f"\ufeff[\n{' , '.join(objects)}\n]\n"
    assert read(array, type="json") == read(array, type="jsonl") == expected
    assert read("\n".join(one.replace("\n", "") for one in objects), type="json") == expected
    assert read("[ ]", type="json") == []
    assert "record 3: the array is not closed" in refusal(array[:-2], type="json")
    assert 'record 2: \'{"id": 2' in refusal(array[:-8], type="json")
    assert "record 2: '7]' stands where the array needs an object" in refusal('[{"a": 1},7]', type="json").replace(
        "'7'", "'7]'"
    )
    assert "follows the array" in refusal(array + "[]", type="json")


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def test_a_sheet_has_the_rows_of_its_csv():
    rows = [
        ["Payments, January"],
        [],
        ["id", "paid_on", "amount", "note", "at"],
        ["4111111111111111", date(2024, 1, 31), 0.1 + 0.2, 'a "b",\nc', datetime(2024, 1, 31)],
        [],
        ["0042", None, 1e-7, True, time(9, 5)],
        ["7", None, 1234, "#DIV/0!", timedelta(hours=30, seconds=1)],
    ]
    csv = (
        'id,paid_on,amount,note,at\n4111111111111111,2024-01-31,0.3,"a ""b"",\nc",2024-01-31 00:00:00\n'
        "0042,,0.0000001,true,09:05:00\n7,,1234,#DIV/0!,30:00:01\n"
    )
    assert read(workbook(one=rows, empty=[]), type="xlsx", known=["id", "amount", "note"]) == read(csv)
    two = workbook(one=[["a"], [1]], two=rows)
    assert "it has several sheets. Set source.format.sheet to one of one, two" in refusal(two, type="xlsx")
    assert read(two, type="xlsx", sheet="TWO", skip_lines=2) == read(csv)
    assert "cell B2: its formula has no saved result" in refusal(workbook(one=[["a", "b"], [1, "=1+2"]]), type="xlsx")
    assert "it has no sheet three" in refusal(two, type="xlsx", sheet="three")
    assert "is not an Excel workbook, or not whole" in refusal(two[:-30], type="xlsx")


def with_shared_text(data, text):
    """Spreadsheets keep texts in a table of their own, and the library writes them into the cells."""
    parts, space = unzipped(data), "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    sheet, kind = "xl/worksheets/sheet1.xml", "application/vnd.openxmlformats-officedocument.spreadsheetml"
    cell = f't="inlineStr"><is><t>{text}</t></is>'.encode()
    assert cell in parts[sheet]
    parts[sheet] = parts[sheet].replace(cell, b't="s"><v>0</v>')
    parts["xl/sharedStrings.xml"] = f'<sst xmlns="{space}"><si><t>{text}</t></si></sst>'
    entry = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{kind}.sharedStrings+xml"/></Types>'
    parts["[Content_Types].xml"] = parts["[Content_Types].xml"].replace(b"</Types>", entry.encode())
    return zipped(parts)


@pytest.mark.parametrize(
    ("stored", "meant"), [("a_x000D_\nb", "a\r\nb"), ("a_x005F_x0020_b", "a_x0020_b"), ("_xD83D__xDE00_", "😀")]
)
def test_a_sheet_s_escapes_are_read(stored, meant):
    data = workbook(one=[["note"], [stored]])
    assert read(data, type="xlsx") == read(with_shared_text(data, stored), type="xlsx") == [{"note": meant}]


def test_a_workbook_beyond_the_limit_is_refused_by_its_index(monkeypatch):
    monkeypatch.setattr("ismstream.files.readers.workbook._IN_MEMORY", 10_000)
    with zipfile.ZipFile(file := io.BytesIO(workbook(one=[["a"]])), "a") as archive:
        archive.writestr("xl/more.xml", " " * 10_000)
    assert "and the limit is 10,000" in refusal(file.getvalue(), type="xlsx")


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(Misconfigured, match=r"pip install 'ismstream\[excel\]'"):
        pa.concat_tables(tables(b"", type="xlsx"))
