"""MySQL and MariaDB: streamed reads, LOAD DATA from memory, and XA."""

import math
import re
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import groupby
from typing import Any, ClassVar

import pyarrow as pa
import pyarrow.compute as pc
import pymysql
from pymysql.constants import CLIENT, COMMAND
from pymysql.protocol import OKPacketWrapper

from ismstream.columns import ColumnType, from_text, make_table, type_of
from ismstream.databases import mysql_types
from ismstream.databases.schema import Column, Index, Query, Relation, Table
from ismstream.databases.session import Chunk, Server, Session, stream
from ismstream.databases.text import as_text
from ismstream.errors import BadRow, Duplicate, IsmError, Misconfigured, NoSuchTable, Unavailable
from ismstream.sqltext import PARAM

_UNAVAILABLE = {
    0, 2002, 2003, 2006, 2013, 2014, 2026, 2055, 1040, 1043, 1047, 1053, 1152, 1158, 1159, 1160, 1161, 1184,
    1203, 1226, 1927, 4031,  # the connection
    1205, 1213, 1020, 1317, 1412, 1613, 1614, 1969, 3024,  # locks and timeouts
    1036, 1223, 1290, 1792, 1836,  # read-only
    3, 1021, 1026, 1030, 1037, 1038, 1041, 1114, 1180, 1197, 1206, 1598,  # disk and memory
    1397, 1399, 1401, 1402, 1440,  # XA, which recovery settles
}  # fmt: skip
_NO_CONNECTION = 2003
_BAD_ROW = {
    1048, 1062, 1153, 1216, 1217, 1263, 1264, 1265, 1292, 1300, 1366, 1367, 1369, 1406, 1416, 1451, 1452,
    1411, 1365, 1526, 1586, 1644, 1690, 1977, 3140, 3819, 4025,
}  # fmt: skip
_NO_SUCH_TABLE, _SIGN_IN, _UNKNOWN_XID, _EMPTY_BRANCH, _UNSAFE_FOR_BINLOG = (
    1146,
    (1044, 1045, 1049),
    1397,
    1402,
    1592,
)
_WRITING_MODE = "STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,NO_ENGINE_SUBSTITUTION,ALLOW_INVALID_DATES"
_DUPLICATE = (1062, 1586)
_HARMLESS = (_UNSAFE_FOR_BINLOG, 1287)  # and a deprecated syntax
_PACKET = 2**18


class MySqlSession(Session):
    dialect = "mysql"
    has_two_phase = True
    # LOCAL_FILES lets us send rows from memory. PyMySQL's own `local_infile` stays off, because with it
    # a server may ask for any file of this host.
    connect_arguments: ClassVar[dict[str, Any]] = {
        "autocommit": True,
        "charset": "utf8mb4",
        "client_flag": CLIENT.LOCAL_FILES | CLIENT.FOUND_ROWS,
        "max_allowed_packet": 2**27,
    }
    snapshot_statements = (
        "set transaction isolation level repeatable read",
        "start transaction with consistent snapshot",
    )
    ordered_subquery = "{query} limit 18446744073709551615"
    _xid: str | None = None

    @classmethod
    def translate(cls, error: Exception, server: Server) -> IsmError:
        code = error.args[0] if error.args and isinstance(error.args[0], int) else 0
        cause = f"{server.name}: {error.args[-1] if error.args and error.args[-1] else 'the connection was lost'}"
        if "timed out" in cause and code == 2013:
            return Unavailable(cause, "If the statement needs that long, raise the system's `timeout`.")
        if code == _NO_CONNECTION and server.engine.url.port:  # The driver names only the host.
            return Unavailable(f"{cause}, port {server.engine.url.port}")
        if code in _UNAVAILABLE:
            return Unavailable(cause)
        if code in _BAD_ROW:
            return (Duplicate if code in _DUPLICATE else BadRow)(cause)
        remedy = "Check the system's URL and password." if code in _SIGN_IN else ""
        return (NoSuchTable if code == _NO_SUCH_TABLE else Misconfigured)(cause, remedy)

    @property
    def is_mariadb(self) -> bool:
        return "mariadb" in self._driver.get_server_info().lower()

    def configure(self) -> None:
        timeout, lock = math.ceil(self.server.timeout), math.ceil(self.server.lock_timeout)
        settings = [f"innodb_lock_wait_timeout = {lock}", f"lock_wait_timeout = {lock}"]
        if self.is_mariadb:
            settings += [f"idle_transaction_timeout = {timeout}", f"max_statement_time = {timeout}"]
        else:
            settings += [f"wait_timeout = {timeout}", f"max_execution_time = {timeout * 1000}"]
        if self.server.writing:
            settings.append(f"sql_mode = '{_WRITING_MODE}'")
        self.execute(f"set session {', '.join(settings)}")
        self.execute("set session transaction isolation level read committed")

    def setting(self, name: str) -> int:
        return int(self.remembered(name, lambda: self.value(f"select @@{name}")))

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        self.execute(f"set session {'max_statement_time' if self.is_mariadb else 'max_execution_time'} = 0")
        self.execute("set session net_write_timeout = 86400")  # The reader may wait for its sinks.
        with super().snapshot():
            yield

    def interrupt(self) -> None:
        with suppress(Exception), closing(self.server.engine.raw_connection()) as other:
            other.cursor().execute(f"kill query {int(self._driver.thread_id())}")

    def quote(self, name: str) -> str:
        return "`" + name.replace("`", "``") + "`"

    def begin(self, xid: str | None = None) -> None:
        self._open, self._xid = True, xid
        self.execute(f"xa start {PARAM}", xid) if xid else self.execute("begin")

    def rollback(self) -> None:
        # Whatever state an XA branch is in, the server undoes it on disconnect unless it is prepared.
        self.discard() if self._xid else super().rollback()

    def prepare(self, xid: str) -> None:
        self.execute(f"xa end {PARAM}", xid)
        self.execute(f"xa prepare {PARAM}", xid)

    def settle(self, xid: str, *, commit: bool) -> None:
        own = xid == self._xid
        if not own:
            time.sleep(0.1)  # Right after the owner's disconnect, MariaDB can answer OK and do nothing.
        with self.errors():
            try:
                self._driver.cursor().execute(f"xa {'commit' if commit else 'rollback'} %s", [xid])
            except pymysql.Error as error:
                if own or error.args[0] not in (_UNKNOWN_XID, _EMPTY_BRANCH):
                    raise
        self._open, self._xid = False, None

    def prepared(self) -> list[str]:
        return [row[3] if isinstance(row[3], str) else row[3].decode("latin-1") for row in self.rows("xa recover")]

    def tables_like(self, schema: str | None, name: str) -> list[tuple[str, str]]:
        place = f"lower(table_schema) = lower({PARAM})" if schema else "table_schema = database()"
        return self.rows(
            "select table_schema, table_name from information_schema.tables "
            f"where lower(table_name) = lower({PARAM}) and {place}",
            name,
            *([schema] if schema else []),
        )

    def load_table(self, name: str, schema: str, bare_name: str) -> Table:
        engine = self.value(
            "select engine from information_schema.tables join information_schema.engines using (engine) "
            f"where table_schema = {PARAM} and table_name = {PARAM} and transactions <> 'YES'",
            schema,
            bare_name,
        )
        sql = f"{self.quote(schema)}.{self.quote(bare_name)}"
        unsafe = engine and f"its engine, {engine}, ignores a rollback. Run: alter table {sql} engine = InnoDB"
        return Table(name, sql, schema, bare_name, self._columns(schema, bare_name), unsafe)

    def _columns(self, schema: str, table: str) -> dict[str, Column]:
        checks = set()
        if self.is_mariadb:  # Its JSON is LONGTEXT with a check.
            sql = "select check_clause from information_schema.check_constraints"
            checks = {
                c
                for (c,) in self.rows(
                    f"{sql} where constraint_schema = {PARAM} and table_name = {PARAM}", schema, table
                )
            }
        columns = {}
        for name, native, nullable, default, extra, collation in self.rows(
            "select column_name, column_type, is_nullable, column_default, lower(extra), collation_name "
            f"from information_schema.columns where table_schema = {PARAM} and table_name = {PARAM} "
            "order by ordinal_position",
            schema,
            table,
        ):
            is_json = f"json_valid({self.quote(name)})" in checks
            type_ = mysql_types.from_declaration("json" if is_json else native.partition(" /*")[0])
            numbered = "auto_increment" in extra or "nextval(" in (default or "")
            columns[name] = Column(
                name,
                type_,
                nullable == "YES",
                default is not None or numbered,
                " generated" in extra,
                numbered=numbered,
                collation=collation or "",
            )
        return columns

    def indexes(self, table: Table) -> list[Index]:
        entries = self.rows(
            "select index_name, non_unique, sub_part, column_name from information_schema.statistics "
            f"where table_schema = {PARAM} and table_name = {PARAM} order by index_name, seq_in_index",
            table.schema,
            table.bare_name,
        )
        indexes = []
        for name, group in groupby(entries, lambda entry: entry[0]):
            parts = list(group)
            unique = not any(non_unique or prefix for _, non_unique, prefix, _ in parts)
            indexes.append(Index(tuple(part[3] for part in parts), unique, name == "PRIMARY", not parts[0][1]))
        return indexes

    def reacts(self, table: Table) -> bool:
        names = (table.schema, table.bare_name)
        return bool(
            self.rows(
                "select 1 from information_schema.triggers "
                f"where event_object_schema = {PARAM} and event_object_table = {PARAM} "
                "union select 1 from information_schema.key_column_usage "
                f"where table_schema = {PARAM} and table_name = {PARAM} and referenced_table_name = table_name",
                *names,
                *names,
            )
        )

    def added_type(self, type_: ColumnType) -> str:
        # The table's own character set may lack some characters.
        declared = super().added_type(type_)
        is_text = re.match(r"(var)?char|longtext|enum|set", declared)
        return f"{declared} collate {self._collation}" if is_text else declared

    @property
    def _collation(self) -> str:
        """Under any other, keys that differ by case or by a final space would be one key."""
        return "utf8mb4_nopad_bin" if self.is_mariadb else "utf8mb4_0900_bin"

    def declare(self, types: Sequence[ColumnType], in_key: Sequence[bool]) -> list[str]:
        return mysql_types.declarations(types, in_key, mariadb=self.is_mariadb)

    def table_definition(self, name: str, columns: Sequence[tuple[str, ColumnType]], key: Sequence[str]) -> str:
        return f"{super().table_definition(name, columns, key)} engine = InnoDB collate = {self._collation}"

    def result_columns(self, query: Query) -> list[Column]:
        # A subquery would refuse repeated names, and hide the table behind each column.
        with self.cursor(f"{query.sql} limit 0", query.parameters) as cursor:
            fields = cursor._result.fields
        return [self._result_column(field) for field in fields]

    def _result_column(self, field: Any) -> Column:
        plain, schema = mysql_types.from_field(field), field.db.decode()
        if not (schema and field.org_table):
            return Column(field.name, plain)
        declared = self.remembered(
            (schema, field.org_table, field.org_name, plain, field.length),
            lambda: self._columns(schema, field.org_table).get(field.org_name),
        )
        origin = (f"{self.quote(schema)}.{self.quote(field.org_table)}", field.org_name)
        return replace(declared, name=field.name, origin=origin) if declared else Column(field.name, plain)

    def _as_selected(self, column: Column) -> str:
        name = self.quote(column.name)
        if column.type.kind == "float":
            return f"{name} + 0e0"  # A FLOAT alone is printed with six digits.
        if column.type.native.startswith("bit"):
            return f"cast({name} as unsigned)"
        if column.type.kind == "timestamptz":
            # In the session's zone, the hour that repeats each autumn would be ambiguous.
            instant = f"timestamp '1970-01-01 00:00:00' + interval unix_timestamp({name}) second"
            return f"if({name} + 0 = 0, '0000-00-00 00:00:00', concat({instant}, '+00'))"
        return name

    def chunks(
        self, relation: Relation, rest: str, parameters: Sequence[object], limit: int | None, budget: int
    ) -> Generator[Chunk]:
        query = relation.select(", ".join(map(self._as_selected, relation.columns)), rest, *parameters, limit=limit)
        decoders, self._driver.decoders = self._driver.decoders, {}
        more = False
        try:
            with self.errors():
                cursor = self._driver.cursor(pymysql.cursors.SSCursor)
                cursor.execute(self.driver_sql(query.sql), tuple(query.parameters))
                for values, more in stream(cursor, len(relation.columns), budget):
                    columns = zip(relation.columns, values, strict=True)
                    yield make_table((c.name, c.type, _parse(column, c.type)) for c, column in columns), more
        finally:
            self._driver.decoders = decoders
            if self._driver._result is not None:
                self._driver._result.unbuffered_active = False  # Else PyMySQL reads all the rest on close.
            if more:
                self.discard()

    def for_driver(self, array: pa.Array) -> pa.Array:
        if array.type == pa.float32():
            return array.cast(pa.float64())  # The shortest text of the largest FLOAT reads as out of range.
        return as_text(array, "") if pa.types.is_temporal(array.type) else array

    def expect(self, rows: pa.Table) -> None:
        # The zone also feeds the table's defaults, so it changes only where a TIMESTAMP needs it.
        zoned = any(type_of(field).kind == "timestamptz" for field in rows.schema)
        zone = "'+00:00'" if zoned else "default"
        self.execute(f"set time_zone = {zone}")

    def execute_strictly(self, sql: str, *parameters: object) -> int:
        limit = self.setting("max_allowed_packet")
        with self.errors(), closing(self._driver.cursor()) as cursor:
            statement = cursor.mogrify(self.driver_sql(sql), parameters).encode()
            if len(statement) >= limit - 1:  # The server would drop the connection, at every attempt.
                raise BadRow(f"{self.server.name}: the row is larger than max_allowed_packet, {limit:,} bytes")
            count, warnings = cursor.execute(statement), cursor.warning_count
        self._refuse_warnings(warnings)
        return int(count)

    def send_file(self, statement: str, data: bytes) -> int:
        """Run LOAD DATA LOCAL, and return how many rows it stored."""
        with self.errors():
            self._driver._execute_command(COMMAND.COM_QUERY, statement)
            self._driver._read_packet()
            for start in range(0, len(data), _PACKET):
                self._driver.write_packet(data[start : start + _PACKET])
            self._driver.write_packet(b"")
            answer = OKPacketWrapper(self._driver._read_packet())
        self._refuse_warnings(answer.warning_count)
        return int(answer.affected_rows)

    def _refuse_warnings(self, count: int) -> None:
        """A warning means that something else was stored, or nothing. LOCAL turns every error into one."""
        for _, code, text in self.rows("show warnings") if count else ():
            if code not in _HARMLESS:
                raise (Duplicate if code in _DUPLICATE else BadRow)(f"{self.server.name}: {text}")

    @classmethod
    def refused(cls, array: pa.Array, target: ColumnType) -> Iterator[tuple[pa.Array, str]]:
        if pa.types.is_floating(array.type):
            yield pc.invert(pc.is_finite(array)), "is not a finite number, which MySQL cannot store"
        if target.native.startswith("year"):
            early = pc.and_(pc.greater(array, 0), pc.less(array, 1901))
            yield early, "is before 1901, which a YEAR column would turn into another year"


def _parse(values: Sequence[Any], type_: ColumnType) -> pa.Array:
    if type_.kind == "binary":
        return pa.array(values, pa.binary())
    return from_text(pa.array(values, pa.string()), type_)
