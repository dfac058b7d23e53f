"""A value arrives exactly or is a row error, between any two of the three databases."""

import json
import time
import uuid
from datetime import UTC, date, datetime, timedelta
from datetime import time as clock_time
from decimal import Decimal
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ismstream.model.errors import BadRow
from tests.conftest import DIALECTS

CREATE = {"copy": {"create": True}}
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12) | st.sampled_from(
    ["", " ", "a ", "\\N", "\\.", "NULL", '"', "a,b", "\r\n", "\t\\", "\ufeff", "007", "1e3", "%s", "😀"]
)
MOMENTS = st.datetimes(datetime(1000, 1, 2), datetime(9999, 12, 30))


def moment(value):
    return value if isinstance(value, datetime) else datetime.fromisoformat(value)


def instant(value):
    return moment(value).astimezone(UTC) if moment(value).tzinfo else moment(value).replace(tzinfo=UTC)


def of_day(value):
    if isinstance(value, timedelta):
        return (datetime.min + value).time()
    return clock_time.fromisoformat(str(value))


def in_utc(dialect, value):
    return str(value.replace(tzinfo=None) if dialect == "mysql" else value)


# Column: its type in PostgreSQL, MariaDB and SQLite; its values; how to compare what a driver returns.
COLUMNS = {
    "small": (("smallint", "smallint", "integer"), st.integers(-(2**15), 2**15 - 1), int),
    "big": (("bigint", "bigint", "integer"), st.integers(-(2**63), 2**63 - 1), int),
    "money": (
        ("numeric(12, 2)", "decimal(12, 2)", "decimal(12, 2)"),
        st.decimals("-9999999999.99", "9999999999.99", places=2),
        lambda value: Decimal(str(value)),
    ),
    "wide": (
        ("numeric", "decimal(65, 30)", "decimal text"),
        st.integers(-(10**60), 10**60).map(lambda n: Decimal(f"{n}e-27")),
        Decimal,
    ),
    "fine": (("numeric(30, 20)", "decimal(30, 20)", "decimal text"), st.decimals(-9, 9, places=20), Decimal),
    "dbl": (("float8", "double", "real"), st.floats(allow_nan=False, allow_infinity=False), float),
    "words": (("text", "text", "text"), TEXT, str),
    "short": (("varchar(12)", "varchar(12)", "varchar(12)"), TEXT, str),
    "bytes": (("bytea", "blob", "blob"), st.binary(max_size=12), bytes),
    "flag": (("boolean", "boolean", "boolean"), st.booleans(), bool),
    "day": (("date", "date", "date"), st.dates(date(1000, 1, 1)), lambda value: date.fromisoformat(str(value))),
    "clock": (("time", "time(6)", "time"), st.times(), of_day),
    "wall": (("timestamp", "datetime(6)", "datetime"), MOMENTS, moment),
    "zoned": (
        ("timestamptz", "timestamp(6) null", "timestamptz"),
        st.datetimes(datetime(1970, 1, 2), datetime(2038, 1, 1), timezones=st.just(UTC)),
        instant,
    ),
    "id": (("uuid", "uuid", "uuid"), st.uuids(version=4), lambda value: uuid.UUID(str(value))),
    "doc": (
        ("jsonb", "json", "json"),
        st.dictionaries(TEXT, st.lists(st.integers() | TEXT, max_size=2), max_size=2),
        lambda value: value if isinstance(value, dict) else json.loads(value),
    ),
}
ROWS = st.lists(st.tuples(*(st.none() | values for _, values, _ in COLUMNS.values())), min_size=1, max_size=12)


def for_driver(dialect, value):
    if isinstance(value, dict):
        return json.dumps(value)
    if isinstance(value, datetime) and value.tzinfo:
        return in_utc(dialect, value)
    return str(value) if isinstance(value, Decimal | date | clock_time | uuid.UUID) else value


def in_utc_session(db):
    return ["set time_zone = '+00:00'"] * (db.dialect == "mysql")


@pytest.fixture
def host_zone(monkeypatch):
    """A third zone, beside those of the two servers."""
    monkeypatch.setenv("TZ", "Australia/Lord_Howe")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


UPSERT = {"operation": "upsert", "key": "seq"}  # Its values take another way into the database than an insert's.


@pytest.mark.parametrize("way", ["created", "existing", "upserted"])
@pytest.mark.parametrize(("origin", "into"), [*product(DIALECTS, DIALECTS), ("plain", "mysql"), ("mysql", "plain")])
def test_random_rows_of_every_common_type(direct, scratch, origin, into, way, host_zone):
    def definition(dialect):
        return ", ".join(f"{name} {types[DIALECTS.index(dialect)]}" for name, (types, _, _) in COLUMNS.items())

    db, target, expected = scratch(origin), scratch(into), []
    db.run(f"create table orders (seq integer, {definition(db.dialect)})")
    if way != "created":
        target.run(f"create table copy (seq integer primary key, {definition(target.dialect)})")
    run = direct(db, target, sinks={"copy": {"create": True, **(UPSERT if way == "upserted" else {})}})

    @settings(max_examples=25)
    @given(ROWS)
    def check(rows):
        first = len(expected) + 1
        expected.extend(rows)
        values = [(first + n, *(for_driver(db.dialect, value) for value in row)) for n, row in enumerate(rows)]
        db.insert("orders", values, before=in_utc_session(db))
        run.copy()
        found = target.run(
            *in_utc_session(target), f"select {', '.join(COLUMNS)} from copy where seq >= {first} order by seq"
        )
        readers = [read for _, _, read in COLUMNS.values()]
        assert [
            tuple(None if v is None else read(v) for v, read in zip(row, readers, strict=True)) for row in found
        ] == rows

    check()
    verdict = run.verify()
    assert (verdict.rows, verdict.differences) == (len(expected), [])
    assert verdict.unseen == []


@pytest.fixture
def carry(direct, scratch):
    """Copies literals in a column of one type into a column of another, or into a created one."""

    def go(origin, type_, literals, into, into_type=None, shown="v", **sink):
        source, target = scratch(origin), scratch(into)
        values = ", ".join(f"({n}, {literal})" for n, literal in enumerate(literals, 1))
        source.run(f"create table orders (seq integer, v {type_})", f"insert into orders values {values}")
        if into_type is not None:
            target.run(f"create table copy (seq integer primary key, v {into_type})")
        run = direct(source, target, sinks={"copy": {"create": True, **sink}})
        run.copy()
        assert run.verify().differences == []
        go.source, go.target = source, target
        return target.column(f"select {shown} from copy order by seq")

    return go


OWN_VALUES = {
    "postgresql": {
        "numeric": ["0.05", "12345678901234567890.123456789", "'NaN'", "'-Infinity'", "1e1000", "1.50"],
        "numeric(5, -2)": ["1200"],
        "numeric(8, 2)": ["'NaN'", "1.5"],
        "real": ["0.1", "3.4028235e38", "1e-45", "'NaN'", "'-Infinity'", "'-0'"],
        "date": ["'infinity'", "'0044-03-15 BC'", "'5874897-12-31'", "'0001-01-01'"],
        "timestamp": ["'-infinity'", "'294276-12-31 23:59:59.999999'"],
        "timestamptz": ["'1800-01-01 00:00+00'", "'infinity'", "'9999-12-31 23:59:59-12'"],
        "time": ["'24:00:00'"],
        "timetz": ["'01:02:03+05:30'"],
        "interval": ["'1 year -2 mons 3 days -04:05:06.000007'"],
        "char(4)": ["'a'", "''"],
        "json": ["""'{"b": 1,  "b": 1.0e400}'"""],
        "integer[]": ["'{{1,2},{3,NULL}}'", "'[0:1]={5,6}'", "'{}'"],
        "text[]": ["""array['a,b', '"', null, 'NULL']"""],
        "money": ["1234.5"],
        "bit varying": ["b'0101'"],
        "inet": ["'::1/64'"],
        "xml": ["'<a>1</a>'"],
        "tsvector": ["'a:1 b'"],
        "point": ["'(0.1,1e100)'"],
        "int4range": ["'[1,5)'", "'empty'"],
        "oid": ["4294967295"],
    },
    "mysql": {
        "date": ["'0000-00-00'", "'2024-00-10'", "'0001-01-01'"],
        "datetime(3)": ["'0000-00-00 00:00:00'", "'2024-03-10 02:30:00.123'"],
        "timestamp(6) null": ["'0000-00-00 00:00:00'", "'2024-03-10 02:30:00.123456'", "null"],
        "time(2)": ["'-838:59:59'", "'838:59:59.99'"],
        "year": ["0", "1901", "2155"],
        "bigint unsigned": ["18446744073709551615"],
        "int(5) zerofill": ["42"],
        "tinyint(1)": ["0", "1", "-128", "7"],
        "double": ["1.7976931348623157e308", "5e-324"],
        "float": ["0.1", "3.40282e38", "16777217", "1.2345678"],
        "float(7, 3)": ["1.125", "0.1"],
        "bit(64)": ["18446744073709551615", "49"],
        "binary(4)": ["x'00ff'"],
        "enum('a', 'it''s', '2', 'b\\\\c')": ["'it''s'", "3", "4"],
        "set('x', 'y')": ["'x,y'", "''"],
        "text character set latin1": ["'é'", "concat('a', char(0), 'b')"],
        "json": ["""'{"b": 1,  "b": 2}'"""],
        "inet6": ["'::1'"],
        "point": ["point(1, 2)"],
    },
    "sqlite": {
        "": ["1", "1.0", "'1'", "x'31'", "null", "9e999"],
        "integer": ["1", "'one'", "1.5"],
        "decimal(5, 2)": ["0.1", "123456.789", "5", "0.30000000000000004"],
        "date": ["'31/01/2024'", "1706659200"],
        "datetime": ["'2024-01-31T10:00Z'"],
        "varchar(2)": ["'longer'", "'a' || char(0) || 'b'"],
    },
}
AS_STORED = {
    "postgresql": "v::text",
    "mysql": "if(charset(v) = 'latin1', hex(convert(v using utf8mb4)), hex(concat(v)))",
    "sqlite": "typeof(v) || hex(v) || quote(v)",
}


@pytest.mark.parametrize(
    ("dialect", "type_"), [(dialect, type_) for dialect in OWN_VALUES for type_ in OWN_VALUES[dialect]]
)
@pytest.mark.parametrize("sink", [{}, UPSERT], ids=["insert", "upsert"])
def test_every_legal_value_arrives_in_a_database_of_the_same_kind(carry, dialect, type_, sink):
    found = carry(dialect, type_, OWN_VALUES[dialect][type_], dialect, shown=AS_STORED[dialect], **sink)
    assert found == carry.source.column(f"select {AS_STORED[dialect]} from orders order by seq")


PG, MY, LITE = DIALECTS
NUMERICS = ["0.05", "12345678901234567890.123456789"]


@pytest.mark.parametrize(
    ("origin", "type_", "literals", "into", "into_type", "expected"),
    [
        (PG, "numeric", NUMERICS, MY, None, list(map(Decimal, NUMERICS))),
        (PG, "numeric", NUMERICS, LITE, None, NUMERICS),
        (PG, "numeric", ["1.500"], MY, "decimal(3, 1)", [Decimal("1.5")]),
        (PG, "real", ["0.1"], LITE, None, [0.1]),
        (PG, "real", ["0.1", "3.4028235e38"], MY, "double", [0.1, 3.4028235e38]),
        (PG, "float8", ["0.1", "0.5"], PG, "real", [0.1, 0.5]),
        (PG, "char(4)", ["'a'"], MY, "char(2)", ["a"]),
        (PG, "uuid", ["'00000000-0000-f000-1000-00000000000a'"], MY, None, ["00000000-0000-f000-1000-00000000000a"]),
        (PG, "numeric[]", ["'{{1.50,NULL},{NaN,2}}'"], MY, None, ['[[1.50,null],["NaN",2]]']),
        (PG, "text[]", ["""array['a,"b', 'NULL', '']"""], LITE, None, ['["a,\\"b","NULL",""]']),
        (PG, "timestamptz", ["'1800-01-01 00:00+00'"], MY, None, [datetime(1800, 1, 1)]),
        (PG, "timestamp", ["'2024-03-10 02:30:00.123456'"], MY, None, [datetime(2024, 3, 10, 2, 30, 0, 123456)]),
        (PG, "date", ["'infinity'"], LITE, None, ["infinity"]),
        (PG, "boolean", ["true"], MY, "varchar(5)", ["true"]),
        (MY, "int unsigned", ["4176160650"], PG, None, [4176160650]),
        (MY, "bigint unsigned", ["18446744073709551615"], PG, None, [Decimal(2**64 - 1)]),
        (MY, "bigint unsigned", ["18446744073709551615"], LITE, None, [str(2**64 - 1)]),
        (MY, "time", ["'-838:59:59'"], PG, None, [-timedelta(hours=838, minutes=59, seconds=59)]),
        (MY, "time", ["'13:14:15'"], PG, "time", [clock_time(13, 14, 15)]),
        (MY, "float", ["1.2345678"], PG, None, [1.2345678]),
        (MY, "date", ["'0000-00-00'"], LITE, None, ["0000-00-00"]),
        (MY, "bit(1)", ["1"], PG, "boolean", [True]),
        (MY, "bit(4)", ["b'1011'", "b'0010'"], PG, "varbit", ["1011", "0010"]),
        (PG, "varbit", ["b'0110'"], MY, "bit(4)", [b"\x06"]),
        (MY, "tinyint(1)", ["2", "1"], PG, None, [2, 1]),
        (PG, "money", ["1234567.5", "-0.01"], MY, "decimal(12, 2)", [Decimal("1234567.5"), Decimal("-0.01")]),
        (PG, "numeric", ["1234.5", "-2"], PG, "money", ["$1,234.50", "-$2.00"]),
        (PG, "text", ["'$1,234.5'"], PG, "money", ["$1,234.50"]),
        (PG, "numeric(10, 4)[]", ["'{{1.23,NULL}}'"], PG, "numeric(10, 2)[]", [[[Decimal("1.23"), None]]]),
        (PG, "jsonb", ["""'["a,\\"b", null, "NULL", 1.50]'"""], PG, "text[]", [['a,"b', None, "NULL", "1.50"]]),
        (PG, "boolean[]", ["'{t,f}'"], PG, "text[]", [["true", "false"]]),
        (PG, "text", ["'{ 1 , \"2\" }'"], PG, "integer[]", [[1, 2]]),
        (PG, "box[]", ["'{(1,1),(0,0);(2,2),(0,0)}'"], LITE, None, ['["(1,1),(0,0)","(2,2),(0,0)"]']),
        (PG, "text", ["'1.5 hours'"], PG, "interval minute", [timedelta(minutes=90)]),
        (PG, "text", ["'(1, 2.50)'"], PG, "point", ["(1,2.5)"]),
        (LITE, "", ["1", "2.5", "'3'"], PG, "numeric", [1, Decimal("2.5"), 3]),
        (LITE, "text", ["'2024-01-31T09:00:00+09:00'"], PG, "timestamptz", [datetime(2024, 1, 31, tzinfo=UTC)]),
        (LITE, "text", ["'20240131'"], MY, "date", [date(2024, 1, 31)]),
    ],
)
def test_a_value_changes_its_type_and_not_its_meaning(carry, origin, type_, literals, into, into_type, expected):
    assert carry(origin, type_, literals, into, into_type) == expected


@pytest.mark.parametrize(
    ("origin", "type_", "literal", "into", "into_type", "reason"),
    [
        (PG, "numeric(5, 3)", "1.005", PG, "numeric(5, 2)", "would be rounded"),
        (PG, "numeric(5, 3)", "1.005", MY, "integer", "not a whole number"),
        (PG, "numeric", "1e40", MY, None, "outside the range"),
        (PG, "numeric", "12345678901234567890.1", LITE, "decimal(30, 2)", "would be changed by SQLite"),
        (PG, "bigint", "9007199254740993", LITE, "real", "would be rounded"),
        (PG, "float8", "0.123456789012", MY, "float", "would be rounded"),
        (PG, "float8", "'NaN'", MY, None, "not a finite number"),
        (PG, "float8", "'NaN'", LITE, None, "store as NULL"),
        (PG, "integer", "-1", MY, "int unsigned", "outside the range"),
        (PG, "integer", "24", MY, "year", "another year"),
        (PG, "integer", "null", MY, "integer not null default 0", "NOT NULL"),
        (PG, "text", "'abc  '", PG, "varchar(3)", "too long"),
        (PG, "text", "'a '", MY, "char(3)", "ends in a space"),
        (PG, "text", "'😀'", MY, "text character set latin1", "Incorrect string value"),
        (PG, "text", "repeat('é', 200)", MY, "tinytext", "`v`|'v'"),
        (PG, "text", "repeat('x', 70000)", MY, "text", "`v`|'v'"),
        (PG, "bytea", "repeat('x', 256)::bytea", MY, "tinyblob", "`v`|'v'"),
        (PG, "text", "'A'", MY, "enum('a')", "not a label"),
        (PG, "text", "'01/02/2024'", PG, "date", "not a date"),
        (PG, "text", "'now'", PG, "timestamp", "not a date"),
        (PG, "text", "'{'", MY, "json", "not JSON"),
        (PG, "bytea", "'\\x01'", MY, "binary(2)", "add zeros"),
        (PG, "timestamp", "'2024-01-01 00:00:00.5'", MY, "datetime", "fraction of a second"),
        (PG, "timestamp", "'2024-01-01 01:00'", MY, "date", "time of day"),
        (PG, "timestamptz", "'2040-01-01'", MY, "timestamp null", "column 'v'|`v`"),
        (PG, "date", "'infinity'", MY, None, "not a date"),
        (MY, "date", "'0000-00-00'", PG, None, "not a date"),
        (MY, "time", "'-838:59:59'", PG, "time", "outside the range"),
        (MY, "text", "concat('a', char(0))", PG, None, "column v: the value holds a NUL"),
        (MY, "tinyint(1)", "7", PG, "boolean", "neither true nor false"),
        (LITE, "integer", "'one'", MY, None, "not a number"),
        (PG, "numeric(10, 4)[]", "'{1.2345}'", PG, "numeric(10, 2)[]", "element '1.2345' would be rounded"),
        (PG, "timestamp[]", "'{2024-01-01 00:00:00.5}'", PG, "timestamp(0)[]", "fraction of a second"),
        (PG, "text[]", "array['ab  ']", PG, "varchar(2)[]", "too long"),
        (PG, "float8[]", "'{0.123456789012}'", PG, "real[]", "would be rounded"),
        (PG, "jsonb", "'{}'", PG, "text[]", "not a list"),
        (PG, "jsonb", "'[[]]'", PG, "text[]", "empty list"),
        (PG, "numeric", "1.005", PG, "money", "would be rounded"),
        (PG, "integer", "101", PG, "varbit", "no exact form"),
        (PG, "varbit", "b'101'", PG, "integer", "no exact form"),
        (MY, "bit(4)", "1", PG, "bit(8)", "has 4 bits"),
        (PG, "interval", "'1 day 00:00:01'", PG, "interval day", "would be changed"),
        (PG, "text", "'1.1 months'", PG, "interval", "may round"),
        (PG, "timetz", "'01:02:03.5+00'", PG, "timetz(0)", "would be changed"),
        (PG, "text", "repeat('x', 64)", PG, "name", "would be changed"),
        (PG, "text", "'(0.12345678901234567890123,1)'", PG, "point", "would be changed"),
        (PG, "text", "'2024-01-31+09:00'", PG, "timestamp", "is not a date"),
        (PG, "text", "'2024-01-31 10.30'", PG, "timestamp", "is not a date"),
        (PG, "text", "'2024-01-31 10:30.5'", LITE, "timestamp", "is not a date"),
        (PG, "text", "'2024-01-31T103045.1234567'", PG, "timestamp", "would round"),
        (PG, "numeric", "1234567890123450000.00", LITE, "decimal(30, 2)", "would be changed"),
        (PG, "text", "'5.0'", LITE, "string", "would be changed"),
        (PG, "text", "'nonsense'", PG, "inet", "invalid input syntax"),
        (PG, "json", """'{"a": 1, "a": 2}'""", PG, "jsonb", "repeats a key"),
        (PG, "json", "'[0.12345678901234567890123]'", "mysql8", "json", "would be changed"),
        (PG, "text", "'3'", MY, "set('x', 'y')", "does not list labels"),
        (PG, "text", "'¥'", "mysql8", "text character set sjis", "would be changed"),
    ],
)
def test_a_value_that_would_change_is_a_row_error(carry, origin, type_, literal, into, into_type, reason):
    for sink in ({}, UPSERT):
        with pytest.raises(BadRow, match=rf"serial 1 .*({reason})"):
            carry(origin, type_, [literal], into, into_type, **sink)


@pytest.mark.parametrize(("into", "stored"), [(PG, "mood"), (MY, "enum('sad','it''s ok')")])
def test_an_enum_is_created_as_an_enum(direct, scratch, into, stored):
    source, target = scratch(PG), scratch(into)
    source.run(
        "create type mood as enum ('sad', 'it''s ok')",
        "create domain positive as integer check (value > 0)",
        "create table orders (seq positive, v mood)",
        "insert into orders values (1, 'it''s ok')",
    )
    direct(source, target, sinks=CREATE).copy()
    name = "udt_name" if into == PG else "column_type"
    place = f"table_catalog = '{target.name}' or table_schema = '{target.name}'"
    assert target.column(f"select {name} from information_schema.columns where column_name = 'v' and ({place})") == [
        stored
    ]
    assert target.run("select * from copy") == [(1, "it's ok")]


@pytest.mark.parametrize("into", DIALECTS)
def test_a_column_that_is_null_in_the_first_block_has_values_in_the_second(direct, scratch, db, into):
    db.run("create table orders (seq integer, v integer)", "insert into orders values (1, null), (2, 7)")
    target = scratch(into)
    sinks = {"copy": {"create": True, "columns": {"v": "v", "next": "v + 1"}}}
    direct(db, target, source={"fetch_count": 1}, sinks=sinks).copy()
    assert target.run("select * from copy") == [(None, None), (7, 8)]


def test_mariadb_without_load_data_takes_the_same_values(carry, mariadb):
    mariadb.connect().cursor().execute("set global local_infile = off")
    try:
        for type_ in (
            "bit(64)",
            "float",
            "timestamp(6) null",
            "binary(4)",
            "year",
            "text character set latin1",
            "date",
        ):
            found = carry(MY, type_, OWN_VALUES[MY][type_], MY, shown=AS_STORED[MY])
            assert found == carry.source.column(f"select {AS_STORED[MY]} from orders order by seq")
    finally:
        mariadb.connect().cursor().execute("set global local_infile = on")
