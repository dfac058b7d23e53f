"""Oracle, SQL Server, Db2 and Informix without their servers: the SQL that is sent, and how answers are read."""

import socket
from contextlib import closing
from datetime import UTC, datetime
from decimal import Decimal
from types import SimpleNamespace
from unittest.mock import MagicMock

import ibm_db_dbi
import oracledb
import pyarrow as pa
import pytest
from oracledb.errors import _Error

from ismstream.config.project import System
from ismstream.databases.pool import Database
from ismstream.databases.schema import Column, Query, Relation, Table
from ismstream.databases.session import Server
from ismstream.databases.values.fit import fit
from ismstream.databases.vendors.db2 import Db2Session
from ismstream.databases.vendors.informix import InformixSession, declaration
from ismstream.databases.vendors.mssql import SqlServerSession
from ismstream.databases.vendors.oracle import OracleSession
from ismstream.databases.vendors.vendor import MergeWriter
from ismstream.databases.writer import Destination
from ismstream.model import sqltext
from ismstream.model.columns import ColumnType, make_table
from ismstream.model.errors import BadRow, Duplicate, Misconfigured, NoSuchTable, Unavailable
from ismstream.model.sqltext import PARAM

ORACLE, MSSQL, DB2, INFORMIX = OracleSession, SqlServerSession, Db2Session, InformixSession


class Recorder:
    """Stands in for a connection. Each statement gets the next of the answers."""

    def __init__(self, kind, *answers):
        self.sent, self.answers, self.driver = [], list(answers), MagicMock()
        self.cursor = self.driver.cursor.return_value
        self.cursor.configure_mock(rowcount=1, **{"nextset.return_value": False})
        self.cursor.execute.side_effect = self.execute
        self.cursor.executemany.side_effect = lambda sql, rows: [self.execute(sql, row) for row in rows]
        dialect = SimpleNamespace(paramstyle="named" if kind is ORACLE else "qmark", loaded_dbapi=oracledb)
        self.pooled = MagicMock(driver_connection=self.driver)
        self.session = kind(self.pooled, Server("db", 30, True, SimpleNamespace(dialect=dialect), (oracledb.Error,)))

    def execute(self, sql, parameters=(), **_):
        self.sent.append((sql, *parameters))
        self.cursor.fetchone.side_effect = [*(self.answers.pop(0) if self.answers else ()), None]


def table_of(kind, **columns):
    return Table("t", "T", "S", "T", {name: Column(name, kind.parse(native)) for name, native in columns.items()})


def rows_of(**columns):
    return make_table((name, ColumnType("text"), pa.array(values)) for name, values in columns.items())


def read(kind, native, value):
    recorder = Recorder(kind, [(value,)])
    relation = Relation(Query("select * from T"), (Column("c", kind.parse(native)),), paging=kind.paging)
    rows, _ = recorder.session.read(relation, f"where s > {PARAM} order by s", 7, limit=100, budget=999)
    return recorder.sent[0], rows["c"][0].as_py()


@pytest.mark.parametrize(
    ("kind", "sql"),
    [
        (ORACLE, 'select "c" from (select * from T) ismstream_q where s > :1 order by s fetch first 100 rows only'),
        (MSSQL, "select top (100) [c] from (select * from T) ismstream_q where s > ? order by s"),
        (DB2, 'select "c" from (select * from T) ismstream_q where s > ? order by s fetch first 100 rows only'),
        (INFORMIX, 'select first 100 "c" from (select * from T) ismstream_q where s > ? order by s'),
    ],
)
def test_a_fetch_is_bounded_on_the_server(kind, sql):
    assert read(kind, "char(1)", "x") == ((sql, 7), "x")


@pytest.mark.parametrize(
    ("kind", "native", "selected", "given", "value"),
    [
        (ORACLE, "date", "to_char(", " 2024-02-29 01:02:03", datetime(2024, 2, 29, 1, 2, 3)),
        (ORACLE, "timestamp(9)", "FF9", " 2024-02-29 01:02:03.123456789", "2024-02-29 01:02:03.123456789"),
        (
            *(ORACLE, "timestamp(6) with time zone", "sys_extract_utc(", " 2024-02-29 01:02:03.500000000+00:00"),
            datetime(2024, 2, 29, 1, 2, 3, 500000, UTC),
        ),
        (ORACLE, "number", '"c"', Decimal("1E+40"), "1" + "0" * 40),
        (MSSQL, "datetime2(7)", "121)", "2024-02-29 01:02:03.1234567", "2024-02-29 01:02:03.1234567"),
        (
            *(MSSQL, "datetimeoffset(7)", "switchoffset(", "2024-02-29 01:02:03.0000000 +00:00"),
            datetime(2024, 2, 29, 1, 2, 3, 0, UTC),
        ),
        (MSSQL, "datetimeoffset(0)", "121)", "2024-02-29 01:02:03 +00:00", datetime(2024, 2, 29, 1, 2, 3, 0, UTC)),
        (MSSQL, "money", "[c]", Decimal("1.2300"), Decimal("1.23")),
        (DB2, "timestamp(12)", "FF12", "2024-02-29 01:02:03.000000000001", "2024-02-29 01:02:03.000000000001"),
        (DB2, "blob(10)", '"c"', memoryview(b"\0"), b"\0"),
        (INFORMIX, "datetime hour to fraction(3)", "as lvarchar", "01:02:03.400", "01:02:03.4"),
    ],
)
def test_values_are_read_with_all_their_digits(kind, native, selected, given, value):
    (sql, _), found = read(kind, native, given)
    assert selected in sql
    assert found == value


@pytest.mark.parametrize(
    ("kind", "sql"),
    [
        (
            ORACLE,
            'merge into T t using (select 1 ismstream_one from dual) v on (t."k" = :1) when matched then update '
            'set "v" = :2 when not matched then insert ("k", "v") values (:3, :4)',
        ),
        (
            MSSQL,
            "merge into T with (holdlock) as t using (select 1 as ismstream_one) as v on (t.[k] = ?) when matched "
            "then update set [v] = ? when not matched then insert ([k], [v]) values (?, ?);",
        ),
        (
            DB2,
            'merge into T as t using (values (1)) as v (ismstream_one) on (t."k" = ?) when matched then update '
            'set "v" = ? when not matched then insert ("k", "v") values (?, ?)',
        ),
        (
            INFORMIX,
            "merge into T as t using (select tabid as ismstream_one from systables where tabid = 1) as v on "
            '(t."k" = ?) when matched then update set "v" = ? when not matched then insert ("k", "v") values (?, ?)',
        ),
    ],
)
def test_an_upsert_is_a_merge_for_each_row(kind, sql):
    recorder = Recorder(kind)
    destination = Destination(table_of(kind, k="varchar(1)", v="char(1)"), ("k",))
    recorder.session.begin()
    MergeWriter(recorder.session, destination, rows_of(k=["a", "a"], v=["1", "2"])).write(["upsert"] * 2)
    assert recorder.sent == [(sql, "a", "1", "a", "1"), (sql, "a", "2", "a", "2")]
    recorder.driver.commit.assert_not_called()


def test_the_standard_merge_applies_rows_in_order_on_postgresql(scratch):
    db = scratch("plain")
    db.run("create table t (k text primary key, v text)", "insert into t values ('a', '0'), ('c', '0')")
    with closing(Database("db", System.model_validate(db.url))) as database, database.session() as session:
        session.merge_head, session.merge_tail = DB2.merge_head, DB2.merge_tail
        writer = MergeWriter(session, Destination(session.table("t"), ("k",)), rows_of(k=[*"abbcd"], v=[*"12345"]))
        writer.write(["upsert"] * 3 + ["insert_ignore"] * 2)
    assert db.run("select k, v from t order by k") == [("a", "1"), ("b", "3"), ("c", "0"), ("d", "5")]


@pytest.mark.parametrize(
    ("kind", "sql"),
    [
        (
            ORACLE,
            'create table "ORDERS" ("ID" varchar2(10 char) not null, "Amount" decimal(12, 2), "HUGE" varchar2(63 char)'
            ', "AT" timestamp(9) with time zone, "NOTE" clob, primary key ("ID"))',
        ),
        (
            MSSQL,
            "create table [orders] ([id] nvarchar(20) collate Latin1_General_100_BIN2 not null, [Amount] decimal(12, 2)"
            ", [huge] nvarchar(126), [at] datetimeoffset(7), [note] nvarchar(max), primary key ([id]))",
        ),
        (
            DB2,
            'create table "ORDERS" ("ID" varchar(40) not null, "Amount" decimal(12, 2), "HUGE" varchar(252), '
            '"AT" timestamp(6), "NOTE" clob(1G), primary key ("ID"))',
        ),
        (
            INFORMIX,
            'create table "orders" ("id" varchar(40) not null, "Amount" decimal(12, 2), "huge" lvarchar(252), '
            '"at" datetime year to fraction(5), "note" lvarchar(4000), primary key ("id")) lock mode row',
        ),
    ],
)
def test_a_created_table(kind, sql):
    columns = {"id": ("text", 10), "Amount": ("decimal", 12, 2), "huge": ("decimal", 60, 2)}
    columns |= {"at": ("timestamptz",), "note": ("text",)}
    types = [(name, ColumnType(*type_)) for name, type_ in columns.items()]
    assert Recorder(kind).session.table_definition("orders", types, ["id"]) == sql


@pytest.mark.parametrize(
    ("kind", "sql"),
    [
        (ORACLE, ["savepoint s", "rollback to savepoint s"]),
        (MSSQL, ["if @@trancount = 0 select top (1) 1 from sys.objects; save transaction s", "rollback transaction s"]),
        (DB2, ["savepoint s on rollback retain cursors", "rollback to savepoint s", "release savepoint s"]),
        (INFORMIX, ["savepoint s", "rollback to savepoint s", "release savepoint s"]),
    ],
)
def test_savepoints(kind, sql):
    recorder = Recorder(kind)
    for step in (recorder.session.savepoint, recorder.session.rollback_to, recorder.session.release):
        step("s")
    assert [sent for (sent,) in recorder.sent] == sql


@pytest.mark.parametrize(
    ("kind", "native", "encoding", "good", "bad", "reason"),
    [
        (ORACLE, "varchar2(5)", "", " ", "", "would store as NULL"),
        (ORACLE, "varchar2(5)", "cp949", "한", "😀", "code page"),
        (ORACLE, "date", "", "2024-02-29 01:02:03", "2024-02-29 01:02:03.5", "fraction"),
        (ORACLE, "number", "", "1e100", "0." + "1" * 39, "rounded"),
        (ORACLE, "float(10)", "", "1.234", "1.2345", "rounded"),
        (MSSQL, "varchar(5)", "cp1252", "é", "한", "code page"),
        (MSSQL, "datetime", "", "2024-02-29 01:02:03.997", "2024-02-29 01:02:03.999", "rounded"),
        (MSSQL, "smalldatetime", "", "2024-02-29 01:02:00", "2024-02-29 01:02:03", "seconds"),
        (MSSQL, "float", "", "1e308", "nan", "finite"),
        (MSSQL, "tinyint", "", "255", "-1", "range"),
        (DB2, "decfloat(16)", "", "1" * 16, "1" * 17, "rounded"),
        (DB2, "time", "", "01:02:03", "01:02:03.5", "fraction"),
        (INFORMIX, "varchar(4)", "", "éé", "ééé", "too many bytes"),
        (
            INFORMIX,
            "datetime year to fraction(5)",
            "",
            "2024-02-29 01:02:03.12345",
            "2024-02-29 01:02:03.123456",
            "frac",
        ),
    ],
)
def test_a_value_that_the_server_would_change_is_refused(kind, native, encoding, good, bad, reason):
    table = Table("t", "T", "S", "T", {"c": Column("c", kind.parse(native, encoding))})
    _, rejected = fit(rows_of(c=[good, bad, None]), table, kind)
    assert list(rejected) == [1]
    assert reason in rejected[1].reason


@pytest.mark.parametrize(
    ("kind", "native", "given", "sent"),
    [
        (ORACLE, "date", "2024-02-29", "2024-02-29 00:00:00"),
        (ORACLE, "timestamp(9)", "2024-02-29 01:02:03.000000009", "2024-02-29 01:02:03.000000009"),
        (ORACLE, "timestamp(6) with time zone", "2024-02-29 10:02:03+09:00", "2024-02-29 01:02:03.0+00:00"),
        (MSSQL, "datetime", "2024-02-29 01:02:03.120", "2024-02-29 01:02:03.12"),
        (MSSQL, "bit", "true", True),
        (DB2, "decimal(5,2)", "1.5", Decimal("1.50")),
    ],
)
def test_what_the_driver_is_given(kind, native, given, sent):
    recorder, table = Recorder(kind), table_of(kind, c=native)
    MergeWriter(recorder.session, Destination(table), fit(rows_of(c=[given]), table, kind)[0]).write(["insert"])
    assert recorder.sent[0][1] == sent


def test_oracle_is_told_of_floats_and_long_values():
    recorder = Recorder(ORACLE)
    recorder.session.execute_many("", [(None, "a", 1), (1e300, "a" * 5000, 2)])
    recorder.cursor.setinputsizes.assert_called_once_with(oracledb.DB_TYPE_BINARY_DOUBLE, oracledb.DB_TYPE_CLOB, None)


@pytest.mark.parametrize(
    ("kind", "answers", "expected"),
    [
        (
            ORACLE,
            [[("KO16MSWIN949",)], [
                ("A", "number", None, Decimal(0), 0, 22, "N", 9, "NO", "NO"),
                ("B", "varchar2", None, None, 5, 10, "Y", None, "NO", "YES"),
                ("C", "timestamp(3) with time zone", None, 3, 0, 13, "Y", None, "YES", "NO"),
            ]],
            [("decimal", 38, 0, "", False, True, False), ("text", 5, None, "cp949", True, False, False),
             ("timestamptz", None, 3, "", True, False, True)],
        ),
        (
            MSSQL,
            [[("b",)], [
                ("a", "bigint", False, None, False, True), ("b", "varchar(max)", True, 949, True, False),
                ("c", "nvarchar(7)", True, 949, False, False),
            ]],
            [("integer", 64, None, "", False, True, False), ("text", None, None, "cp949", True, True, False),
             ("text", 7, None, "", True, False, True)],
        ),
        (
            DB2,
            [[("A", "decimal", 9, 2, 0, "N", 1, " ", "N"), ("B", "character", 16, 0, 0, "Y", 0, "A", "N")]],
            [("decimal", 9, 2, "", False, True, False), ("binary", 16, None, "", True, False, True)],
        ),
        (
            INFORMIX,
            [[("a", 256 + 53, 8, None, None), ("b", 41, 1, "boolean", "L")]],
            [("integer", 64, None, "", False, True, False), ("boolean", None, None, "", True, True, False)],
        ),
    ],
)  # fmt: skip
def test_the_catalog_is_read(kind, answers, expected):
    columns = Recorder(kind, *answers).session.load_table("t", "S", "T").columns.values()
    found = [
        (c.type.kind, c.type.size, c.type.scale, c.type.encoding, c.nullable, c.has_default, c.generated)
        for c in columns
    ]
    assert found == expected


@pytest.mark.parametrize(
    ("code", "length", "native"),
    [
        (5, 12 * 256 + 2, "decimal(12,2)"),
        (5, 16 * 256 + 255, "decimal(16)"),
        (13, 20 * 256 + 100, "varchar(100)"),
        (10, 3594, "datetime year to second"),
        (10, 4879, "datetime year to fraction(5)"),
        (10, 1642, "datetime hour to second"),
    ],
)
def test_informix_packs_a_type_into_two_numbers(code, length, native):
    assert declaration(code, length, None) == native


def oracle_error(number):
    return oracledb.DatabaseError(_Error(f"ORA-{number:05}: why", code=number))


def odbc_error(state, number):
    return Exception(state, f"[{state}] [Microsoft][SQL Server]The value is (1). ({number}) (SQLExecDirectW)")


def ibm_error(name, state, code):
    return ibm_db_dbi._get_exception(Exception(f"[IBM][CLI Driver] {name} Why.  SQLSTATE={state} SQLCODE={code}"))


@pytest.mark.parametrize(
    ("kind", "error", "expected"),
    [
        (ORACLE, oracle_error(1), Duplicate),
        (ORACLE, oracle_error(12899), BadRow),
        (ORACLE, oracle_error(20001), BadRow),
        (ORACLE, oracle_error(942), NoSuchTable),
        (ORACLE, oracle_error(1017), Misconfigured),
        (ORACLE, oracle_error(1653), Unavailable),
        (ORACLE, oracle_error(3113), Unavailable),
        (MSSQL, odbc_error("23000", 2627), Duplicate),
        (MSSQL, odbc_error("23000", 547), BadRow),
        (MSSQL, odbc_error("42000", 2628), BadRow),
        (MSSQL, odbc_error("42S02", 208), NoSuchTable),
        (MSSQL, odbc_error("42000", 9002), Unavailable),
        (MSSQL, odbc_error("08S01", 10054), Unavailable),
        (MSSQL, odbc_error("28000", 18456), Misconfigured),
        (MSSQL, odbc_error("23000", 544), Misconfigured),
        *((MSSQL, odbc_error("42000", number), Unavailable) for number in (615, 926, 4060, 4221, 49918, 49920)),
        (MSSQL, odbc_error("42000", 51234), BadRow),
        (INFORMIX, ibm_error("ISAM error: -107", "IX000", -271), Unavailable),
        (INFORMIX, ibm_error("ISAM error: -100", "IX000", -346), Duplicate),
        (INFORMIX, ibm_error("ISAM error: -150", "IX000", -240), BadRow),
        (INFORMIX, ibm_error("", "IX000", -271), Unavailable),
        (DB2, ibm_error("SQL0803N", "23505", -803), Duplicate),
        (DB2, ibm_error("SQL0438N", "75001", -438), BadRow),
        (DB2, ibm_error("SQL0204N", "42704", -204), NoSuchTable),
        (DB2, ibm_error("SQL0911N", "40001", -911), Unavailable),
        (DB2, ibm_error("SQL30082N", "08001", -30082), Misconfigured),
        (INFORMIX, ibm_error("", "23000", -268), Duplicate),
        (INFORMIX, ibm_error("", "IX000", -244), Unavailable),
        (INFORMIX, ibm_error("", "42000", -206), NoSuchTable),
    ],
)
def test_error_classes(kind, error, expected):
    assert type(kind.translate(error, SimpleNamespace(name="db"))) is expected


@pytest.mark.parametrize("scheme", ["oracle", "db2", "informix"])
def test_the_real_driver_finds_a_closed_port_unavailable(scheme):
    with closing(socket.socket()) as closed:
        closed.bind(("127.0.0.1", 0))
        system = System.model_validate(f"{scheme}://app:hunter2@127.0.0.1:{closed.getsockname()[1]}/shop")
        with closing(Database("db", system)) as database, pytest.raises(Unavailable) as raised:
            database.session()
    assert "hunter2" not in str(raised.value)


def test_oracle_detaches_a_branch_before_it_prepares_and_leaves_it_alone_after():
    recorder = Recorder(ORACLE)
    with recorder.session as session:
        session.begin("ismstream-1")
        session.execute("update t set a = 1")
        session.prepare("ismstream-1")
    calls = [name for name, _, _ in recorder.driver.method_calls if name not in ("xid", "cursor")]
    assert calls == ["tpc_begin", "tpc_end", "tpc_prepare"]
    recorder.pooled.invalidate.assert_called_once()


def test_oracle_recovers_its_own_branches_and_one_that_is_gone():
    recorder = Recorder(ORACLE)
    recorder.driver.tpc_recover.return_value = [(0x49534D, b"ismstream-1", b"1"), (7, b"\xff", b"")]
    recorder.driver.tpc_commit.side_effect = oracle_error(24756)
    assert recorder.session.prepared() == ["ismstream-1"]
    recorder.session.settle("ismstream-1", commit=True)
    recorder.driver.tpc_recover.side_effect = oracle_error(942)
    assert "DBA_PENDING_TRANSACTIONS" in recorder.session.cannot_prepare()


@pytest.mark.parametrize(
    ("dialect", "query"),
    [
        ("oracle", "select * from t where seq > #STARTSEQ# and rownum <= 100"),
        ("mssql", "select top 100 * from t order by seq"),
        ("informix", "select first 100 * from t order by seq"),
    ],
)
def test_a_querys_own_row_limit_is_refused(dialect, query):
    with pytest.raises(ValueError, match="fetch_count bounds"):
        sqltext.without_tail(query, dialect)
