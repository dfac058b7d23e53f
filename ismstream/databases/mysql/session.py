"""MySQL and MariaDB: streamed reads, LOAD DATA from memory, and XA."""

import math
import socket
import time
import uuid
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any, ClassVar, cast

import pyarrow as pa
import pyarrow.compute as pc
import pymysql
from pymysql.constants import CLIENT, COMMAND
from pymysql.protocol import OKPacketWrapper

from ismstream.databases.cursors import stream
from ismstream.databases.mysql.catalog import MySqlCatalog
from ismstream.databases.schema import Column, Relation
from ismstream.databases.session import Chunk, OpenTransaction, Server
from ismstream.databases.values.spelling import read_json
from ismstream.databases.values.text import as_text
from ismstream.model.columns import ColumnType, from_text, make_table, type_of
from ismstream.model.errors import BadRow, Duplicate, IsmError, Misconfigured, NoSuchTable, Unavailable
from ismstream.model.sqltext import PARAM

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
    1411, 1365, 1526, 1586, 1644, 1690, 1977, 3140, 3141, 3157, 3819, 4025,
}  # fmt: skip
_NO_SUCH_TABLE, _UNKNOWN_XID, _EMPTY_BRANCH, _UNSAFE_FOR_BINLOG = 1146, 1397, 1402, 1592
# MySQL gives an unknown user a sign-in method at random, and 1524 if that is one which it has not loaded.
_SIGN_IN = (1044, 1045, 1049, 1130, 1524, 1698)
_WRITING_MODE = "STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,NO_ENGINE_SUBSTITUTION,ALLOW_INVALID_DATES"
_DUPLICATE = (1062, 1586)
_HARMLESS = (_UNSAFE_FOR_BINLOG, 1287)  # and a deprecated syntax
_PACKET = 2**18
_ONE_TO_ONE = ("utf", "ucs2", "latin1", "ascii", "binary")  # Other character sets store some look-alikes as one.
_OTHERS_WRITE = {
    **dict.fromkeys(("read_only", "innodb_read_only", "wsrep_on", "slave_running"), "ON"),
    "group_replication_single_primary_mode": "OFF",
}
_NO_RECOVER = (
    "may not list prepared transactions (run `grant XA_RECOVER_ADMIN on *.* to` its user, as `ismstream ddl` shows)"
)


class MySqlSession(MySqlCatalog):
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

    def configure(self) -> None:
        timeout, lock = math.ceil(self.server.timeout), math.ceil(self.server.lock_timeout)
        settings = [f"innodb_lock_wait_timeout = {lock}", f"lock_wait_timeout = {lock}"]
        settings.append(f"sql_select_limit = {2**64 - 1}")  # The server's own would cut a result short.
        if self.is_mariadb:
            settings += [f"idle_transaction_timeout = {timeout}", f"max_statement_time = {timeout}"]
        else:
            settings += [f"wait_timeout = {timeout}", f"max_execution_time = {timeout * 1000}"]
            if not self._driver.get_server_info().startswith("5."):
                settings.append("information_schema_stats_expiry = 0")
        if self.server.writing:
            settings.append(f"sql_mode = '{_WRITING_MODE}'")
        self.execute(f"set session {', '.join(settings)}")
        self.execute("set session transaction isolation level read committed")

    def setting(self, name: str) -> int:
        return int(self.remembered(name, lambda: self.value(f"select @@{name}")))

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        self.execute(f"set session {'max_statement_time' if self.is_mariadb else 'max_execution_time'} = 0")
        idle = "idle_transaction_timeout" if self.is_mariadb else "wait_timeout"
        self.execute(f"set session net_write_timeout = 86400, {idle} = 86400")  # The reader may wait for its sinks.
        with super().snapshot():
            yield

    @contextmanager
    def as_replica(self) -> Iterator[None]:
        self.execute("set foreign_key_checks = 0")
        try:
            yield
        finally:
            if not self._gone:  # A rollback would not undo the setting.
                self.execute("set foreign_key_checks = default")

    def interrupt(self) -> None:
        with suppress(Exception), closing(self.server.engine.raw_connection()) as other:
            other.cursor().execute(f"kill query {int(self._driver.thread_id())}")

    def another(self) -> "MySqlSession":
        """A further connection, for one use. Discard it after that."""
        with self.errors():
            session = MySqlSession(self.server.engine.raw_connection(), self.server)
        session.configure()
        return session

    def command(self, code: int, payload: bytes) -> socket.socket:
        """Send a command of the protocol. The caller reads the answer."""
        with self.errors():
            self._driver._execute_command(code, payload)
        return cast(socket.socket, self._driver._sock)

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

    def _recovered(self) -> list[tuple[Any, ...]] | None:
        with self.errors(), closing(self._driver.cursor()) as cursor:
            try:
                cursor.execute("xa recover")
            except pymysql.Error as error:
                if error.args[0] not in (1401, 1227):  # MySQL reports the missing privilege as XAER_RMERR.
                    raise
                return None
            return list(cursor.fetchall())

    def has_other_writers(self) -> bool:
        """Whether it is a replica, or one of several primaries."""
        names = ", ".join(f"'{name}'" for name in _OTHERS_WRITE)
        return any(
            _OTHERS_WRITE[name.lower()] == value
            for kind in ("variables", "status")
            for name, value in self.rows(f"show global {kind} where variable_name in ({names})")
        )

    def clock(self) -> tuple[float, int]:
        since_1970 = "timestampdiff(microsecond, '1970-01-01', utc_timestamp(6))"
        [(now, zone)] = self.rows(f"select {since_1970}, timestampdiff(second, utc_timestamp(), now())")
        return now / 1e6, int(zone)

    def hides_transactions(self) -> str | None:
        def reason() -> str | None:
            try:
                self.rows("select count(*) from information_schema.innodb_buffer_pool_stats")
            except Misconfigured:
                return "its user lacks the PROCESS privilege"
            return "the server is a replica or one of several primaries" if self.has_other_writers() else None

        return self.remembered("hides transactions", reason)

    def open_transactions(self) -> list[OpenTransaction] | None:
        """A statement takes its time before InnoDB knows of it. And InnoDB's list is renewed only if nobody has
        read it for 0.1 s, which shows in whether it has this very query.
        """
        statements = self.rows(
            "select id, time from information_schema.processlist "
            "where command in ('Query', 'Execute') and id <> connection_id() and info not regexp '^[[:space:]]*select'"
        )
        found = [OpenTransaction(f"{thread} {uuid.uuid4().hex[:8]}", age + 1) for thread, age in statements]
        for attempt in range(3):
            time.sleep(0.11 * bool(attempt))
            mark = uuid.uuid4().hex
            self._open = True
            self.execute("start transaction with consistent snapshot")
            listed = self.rows(f"select '{mark}', trx_id, trx_started, trx_query from information_schema.innodb_trx")
            self.commit()
            own = [started for _, _, started, query in listed if mark in (query or "")]
            if own:  # It has begun just now, by the clock that the others' starts are on.
                return found + [
                    OpenTransaction(f"{name} {started}", (own[0] - started).total_seconds() + 1, continues=True)
                    for _, name, started, query in listed
                    if mark not in (query or "")
                ]
        return None

    def cannot_prepare(self) -> str | None:
        if self.rows("show variables where variable_name = 'wsrep_on' and value = 'ON'"):
            return f"{self.server.name} is a Galera cluster, which has no XA"
        return f"{self.server.name} {_NO_RECOVER}" if self._recovered() is None else None

    def needs_to_prepare(self, grantee: str) -> list[str]:
        return [] if self.is_mariadb else [f"grant XA_RECOVER_ADMIN on *.* to {grantee};"]

    def prepared(self) -> list[str]:
        if (found := self._recovered()) is None:
            raise Misconfigured(f"{self.server.name} {_NO_RECOVER}")
        return [row[3] if isinstance(row[3], str) else row[3].decode("latin-1") for row in found]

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

    def _within_packet(self, cursor: Any, sql: str, parameters: Sequence[object]) -> bytes:
        limit = self.setting("max_allowed_packet")
        statement: bytes = cursor.mogrify(self.driver_sql(sql), parameters).encode()
        if len(statement) >= limit - 1:  # The server would drop the connection, at every attempt.
            raise BadRow(f"{self.server.name}: the row is larger than max_allowed_packet, {limit:,} bytes")
        return statement

    def execute_strictly(self, sql: str, *parameters: object) -> int:
        with self.errors(), closing(self._driver.cursor()) as cursor:
            statement = self._within_packet(cursor, sql, parameters)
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
    def respells(cls, column: Column, *, is_same: bool) -> bool:
        if column.type.kind == "json":
            return not column.collation  # MariaDB's is text, and MySQL's is parsed.
        if column.type.kind == "text":
            return not column.collation.startswith(_ONE_TO_ONE)
        return column.type.native in ("inet4", "inet6") and not is_same

    def read_back(self, column: Column, texts: Sequence[str]) -> list[str | None]:
        stored = f"cast({PARAM} as {column.type.native})"
        if column.type.kind == "text":
            stored = f"convert({PARAM} using {column.collation.partition('_')[0]})"
        sql = "select " + ", ".join([f"convert({stored} using utf8mb4)"] * len(texts))
        with self.errors(), closing(self._driver.cursor()) as cursor:
            cursor.execute(self._within_packet(cursor, sql, texts))
            pairs = zip(texts, cursor.fetchall()[0], strict=True)
        same = {"json": _same_json, "text": str.__eq__}.get(column.type.kind, lambda *_: True)
        return [found if found is not None and same(given, found) else None for given, found in pairs]

    @classmethod
    def refused(cls, array: pa.Array, target: ColumnType) -> Iterator[tuple[pa.Array, str]]:
        if pa.types.is_floating(array.type):
            yield pc.invert(pc.is_finite(array)), "is not a finite number, which MySQL cannot store"
        if target.native.startswith("year"):
            early = pc.and_(pc.greater(array, 0), pc.less(array, 1901))
            yield early, "is before 1901, which a YEAR column would turn into another year"


def _same_json(given: str, stored: str) -> bool:
    with suppress(KeyError, ValueError):
        return bool(read_json(given) == read_json(stored))
    return False


def _parse(values: Sequence[Any], type_: ColumnType) -> pa.Array:
    if type_.kind == "binary":
        return pa.array(values, pa.binary())
    return from_text(pa.array(values, pa.string()), type_)
