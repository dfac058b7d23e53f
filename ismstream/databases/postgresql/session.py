"""PostgreSQL: COPY in both directions, and prepared transactions."""

import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any, ClassVar

import psycopg
import psycopg.generators
import pyarrow as pa
import pyarrow.compute as pc
from psycopg.waiting import Wait
from pyarrow import csv

from ismstream.databases.postgresql.binary_arrays import AsItIs
from ismstream.databases.postgresql.catalog import PostgresCatalog
from ismstream.databases.schema import Column, Relation
from ismstream.databases.session import Chunk, OpenTransaction, Server, UnreadableRow
from ismstream.databases.values.spelling import same_words_and_numbers
from ismstream.databases.values.text import as_text
from ismstream.model.columns import ColumnType, from_text, make_table
from ismstream.model.errors import BadRow, Duplicate, IsmError, Misconfigured, NoSuchTable, Unavailable
from ismstream.model.sqltext import PARAM

# Connection, transaction rollback, resources, operator intervention, system error; read-only, idle, locked.
_UNAVAILABLE = ("08", "40", "53", "57", "58", "25006", "25P03", "55P03", "55006")
# Data, constraint, view check option, raised by a trigger, too large for an index or a page.
_BAD_ROW = ("22", "23", "44", "P0001", "54000")
# libpq gives no code for an error at sign-in.
_REFUSED_AT_SIGN_IN = re.compile(
    r"authentication failed|no password supplied|pg_hba\.conf|does not exist|not permitted to log in"
    r"|permission denied|must be superuser|invalid connection option|invalid \w+ value"
)
# How the server spells values, in a COPY and in the log alike.
TEXT_SETTINGS: dict[str, object] = {
    "client_encoding": "utf8", "datestyle": "ISO", "intervalstyle": "postgres", "extra_float_digits": 3,
    "bytea_output": "hex",
}  # fmt: skip
_CSV_IN = csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False)
# Their input refuses what it cannot keep, so a difference is one of spelling.
_RESPELLED_ONLY = {
    "inet", "cidr", "macaddr", "macaddr8", "pg_lsn", "xml", "jsonpath", "tsquery", "int4range", "int8range",
    "int4multirange", "int8multirange",
}  # fmt: skip
# Behind a pooler, each transaction may get a connection on which another client has changed any setting.
_UNDO_OTHERS = (
    "set local role to default; select set_config(name, reset_val, true) from pg_settings where source = 'session' "
    "and name not in ('client_encoding', 'application_name') and name not like 'transaction%'"
)
_IN_TRANSACTION = re.compile(r"\s*(select|with|insert|update|delete|merge|show|(create|alter) (table|type))\b", re.I)


class PostgresSession(PostgresCatalog):
    dialect = "postgresql"
    has_two_phase = True
    folds_case = False
    snapshot_statements = (
        "begin isolation level repeatable read read only",
        "set local statement_timeout = 0; set local idle_in_transaction_session_timeout = 0",
        # So that a query without an ORDER BY gives the same order twice.
        "set local synchronize_seqscans = off; set local max_parallel_workers_per_gather = 0",
    )
    # Values are bound in the client, as COPY needs, so a query means the same in every statement.
    connect_arguments: ClassVar[dict[str, Any]] = {
        "autocommit": True,
        "cursor_factory": psycopg.ClientCursor,
        "client_encoding": "utf8",
    }

    @classmethod
    def translate(cls, error: Exception, server: Server) -> IsmError:
        assert isinstance(error, psycopg.Error)
        code, said = error.sqlstate or "", error.diag
        text = " ".join((said.message_primary or str(error).partition("\n")[0]).split())
        cause = f"{server.name}: {text}"
        if code == "57014" or text.startswith("timeout"):
            return Unavailable(cause, "If the statement needs that long, raise the system's `timeout`.")
        if code == "42501" and said.source_function == "ExecWithCheckOptions":
            return BadRow(cause)
        if code == "42501" and said.source_function == "check_enable_rls":
            return Misconfigured(
                f"{cause}, which may hide rows from ismstream",
                "Run ALTER ROLE ... BYPASSRLS for the system's user. To deliver only the rows that the policies "
                "show, set accept_row_security: true on the system.",
            )
        if code.startswith(_UNAVAILABLE):
            return Unavailable(cause)
        if code.startswith(_BAD_ROW):
            column = re.search(r", column (.+?): ", said.context or "")
            key = re.match(r"Key \((.+?)\)=", said.message_detail or "")
            named = column or key
            return (Duplicate if code == "23505" else BadRow)(f"{cause}, in column {named[1]}" if named else cause)
        if not code and not _REFUSED_AT_SIGN_IN.search(text) and isinstance(error, psycopg.OperationalError):
            return Unavailable(cause)
        remedy = said.message_hint or ("" if code else "Check the system's URL and password.")
        return (NoSuchTable if code == "42P01" else Misconfigured)(cause, remedy)

    def interrupt(self) -> None:
        with suppress(psycopg.Error):
            self._driver.cancel_safe(timeout=5)

    def configure(self) -> None:
        # A pooler makes up the process id that it gives a client at sign-in.
        is_pooled = self.value("select pg_backend_pid()") != self._driver.info.backend_pid
        self._pooled.info["behind_pooler"] = is_pooled
        if not is_pooled:
            self.execute(self._settings(local=False))

    def _settings(self, *, local: bool) -> str:
        timeout = int(self.server.timeout * 1000)
        settings = {
            **TEXT_SETTINGS, "standard_conforming_strings": "on", "array_nulls": "on",
            "statement_timeout": timeout, "lock_timeout": int(self.server.lock_timeout * 1000),
            "idle_in_transaction_session_timeout": timeout, "default_transaction_isolation": "read committed",
            "row_security": "off" if self.server.whole else "on",
        }  # fmt: skip
        calls = ", ".join(f"set_config('{name}', '{value}', {local})" for name, value in settings.items())
        # A commit that a crash can undo would not be a decision.
        durable = f"set_config('synchronous_commit', 'on', {local})"
        return f"select {calls}, case current_setting('synchronous_commit') when 'off' then {durable} end"

    @contextmanager
    def cursor(self, sql: str, parameters: Sequence[object]) -> Iterator[Any]:
        """Behind a pooler, the settings are made anew for each transaction, and leave no trace after it."""
        skipped = 0
        is_idle = not self._gone and self._driver.info.transaction_status == psycopg.pq.TransactionStatus.IDLE
        if is_idle and self._pooled.info.get("behind_pooler"):
            settings = f"{_UNDO_OTHERS}; {self._settings(local=True)}"
            if sql.startswith("begin"):
                sql = f"{'begin isolation level read committed' if sql == 'begin' else sql}; {settings}"
            elif _IN_TRANSACTION.match(sql):
                sql, skipped = f"{settings}; {sql}", settings.count(";") + 1
        with super().cursor(sql, parameters) as cursor:
            for _ in range(skipped):
                cursor.nextset()
            yield cursor

    def clock(self) -> tuple[float, int]:
        [(now, zone)] = self.rows("select extract(epoch from clock_timestamp()), extract(timezone from now())")
        return float(now), int(zone)

    def hides_transactions(self) -> str | None:
        reasons = (
            "select case when pg_is_in_recovery() then 'the server is a standby' "
            "when not current_setting('track_activities')::bool then 'track_activities is off' "
            "when not pg_has_role('pg_read_all_stats', 'usage') "
            "then format('its user lacks pg_read_all_stats (run `grant pg_read_all_stats to %I`)', current_user) end"
        )
        reason: str | None = self.remembered("hides transactions", lambda: self.value(reasons))
        return reason

    def open_transactions(self) -> list[OpenTransaction]:
        """One that is prepared in between is in both lists."""
        running = self.rows(
            "select concat(pid, ' ', extract(epoch from xact_start)), "
            "extract(epoch from clock_timestamp() - least(xact_start, query_start)) "
            "from pg_stat_activity where datname = current_database() and xact_start is not null "
            "and pid <> pg_backend_pid() and backend_type not in ('autovacuum worker', 'walsender')"
        )
        prepared = self.rows(
            "select transaction::text, extract(epoch from clock_timestamp() - prepared) from pg_prepared_xacts "
            "where database = current_database()"
        )
        return [
            OpenTransaction(name, float(age), found is prepared) for found in (running, prepared) for name, age in found
        ]

    def cannot_prepare(self) -> str | None:
        if int(self.value("show max_prepared_transactions")):
            return None
        return (
            f"{self.server.name} has max_prepared_transactions = 0 "
            "(set it to at least the number of services and restart PostgreSQL)"
        )

    def needs_to_prepare(self, grantee: str) -> list[str]:
        return [
            "-- each service with several targets takes one of max_prepared_transactions, unless this system decides"
        ]

    @contextmanager
    def as_replica(self) -> Iterator[None]:
        self.execute("set local session_replication_role = replica")
        yield
        self.execute("set local session_replication_role to default")

    def check_at_once(self) -> None:
        self.execute("set constraints all immediate")

    def prepare(self, xid: str) -> None:
        self._end(f"prepare transaction {PARAM}", xid)

    def commit(self) -> None:
        self._end("commit")

    def _end(self, sql: str, *parameters: object) -> None:
        with self.cursor(sql, parameters) as cursor:
            self._open = False
            # After an error PostgreSQL answers both statements with success, and keeps nothing.
            if cursor.statusmessage == "ROLLBACK":
                raise Unavailable(f"{self.server.name} rolled the transaction back")

    def settle(self, xid: str, *, commit: bool) -> None:
        with self.errors(), suppress(psycopg.errors.UndefinedObject):
            try:
                self._driver.execute(f"{'commit' if commit else 'rollback'} prepared %s", [xid])
            except psycopg.errors.ObjectNotInPrerequisiteState as error:
                raise Unavailable(f"{self.server.name}: another session is settling {xid}") from error

    def prepared(self) -> list[str]:
        return [gid for (gid,) in self.rows("select gid from pg_prepared_xacts where database = current_database()")]

    def chunks(
        self, relation: Relation, rest: str, parameters: Sequence[object], limit: int | None, budget: int
    ) -> Generator[Chunk]:
        names = self.names([column.name for column in relation.columns])
        query = relation.select(names, rest, *parameters, limit=limit)
        statement = self.driver_sql(f"copy ({query.sql}) to stdout (format csv)")
        # With a header of our own, no first row can be mistaken for a byte order mark.
        numbers = [f"c{at}" for at in range(len(relation.columns))]
        header, more, count = ",".join(numbers).encode() + b"\n", False, 0
        options = csv.ConvertOptions(
            column_types=dict.fromkeys(numbers, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        )

        def texts(data: bytearray) -> pa.Table:
            reading = csv.ReadOptions(use_threads=False, block_size=len(data) + 1)
            return csv.read_csv(pa.BufferReader(data), reading, _CSV_IN, options)

        def receive() -> Chunk:
            nonlocal count
            data = bytearray(header)
            try:
                cut = self._driver.wait(self._receive(data, len(data) + budget))
            except (psycopg.errors.CharacterNotInRepertoire, psycopg.errors.UntranslatableCharacter) as error:
                raise UnreadableRow(str(error.diag.message_primary), count + texts(data).num_rows) from None
            text = texts(data)
            count += text.num_rows
            columns = zip(relation.columns, text.columns, strict=True)
            return make_table(
                (c.name, c.type, parse_text(values.combine_chunks(), c.type)) for c, values in columns
            ), cut

        try:
            with self.errors():
                with closing(self._driver.cursor()) as cursor, cursor.copy(statement, query.parameters):
                    rows, more = receive()
                while more:
                    yield rows, True
                    rows, more = receive()
            yield rows, False
        finally:
            if more:
                self.discard()

    def range_digests(
        self, relation: Relation, columns: Sequence[Column], key: str, width: int, where: str, *parameters: object
    ) -> dict[int, tuple[int, int]]:
        # As text, since a type's own hash takes some different values for equal, such as '1 day' and '24 hours'.
        values = (self.quote(one.name) + " at time zone 'UTC'" * (one.type.kind == "timestamptz") for one in columns)
        hashed = f"""hashtextextended(row({", ".join(values)})::text collate "C", 0)"""
        query = relation.select(f"{key} / {width:d}, count(*), sum({hashed})", f"{where} group by 1", *parameters)
        return {at: (count, int(total)) for at, count, total in self.rows(query.sql, *query.parameters)}

    def _receive(self, data: bytearray, budget: int) -> Any:
        """Drain COPY in one wait. psycopg's own loop sets up a wait for every row."""
        connection = self._driver.pgconn
        next_row = connection.get_copy_data
        while len(data) <= budget:
            size, row = next_row(1)
            if size > 0:
                data += row
            elif size < 0:
                for result in (yield from psycopg.generators.fetch_many(connection)):
                    if result.status != psycopg.pq.ExecStatus.COMMAND_OK:
                        raise psycopg.errors.error_from_result(result)
                return False
            elif (yield Wait.R):
                connection.consume_input()
        return True

    @contextmanager
    def with_arrays(self, sql: str, arrays: Sequence[object]) -> Iterator[psycopg.Cursor[Any]]:
        """Run a statement whose parameters are packed arrays."""
        with self.errors(), psycopg.Cursor(self._driver) as cursor:
            cursor.adapters.register_dumper(bytes, AsItIs)
            yield cursor.execute(self.driver_sql(sql).encode(), arrays, prepare=False)

    def copy_in(self, statement: str, pieces: Iterable[bytes | memoryview]) -> None:
        with self.errors(), closing(self._driver.cursor()) as cursor, cursor.copy(statement) as copy:
            for piece in pieces:
                copy.write(piece)

    @classmethod
    def respells(cls, column: Column, *, is_same: bool) -> bool:
        return not is_same and column.type.kind in ("interval", "array", "other")

    def read_back(self, column: Column, texts: Sequence[str]) -> list[str | None]:
        type_ = column.type
        # What the value is before the column's precision applies, where the server can say.
        whole = {"interval": "v::interval", "money": "v::numeric::money"}.get(
            type_.native.partition(" ")[0].partition("(")[0], "v"
        )
        found = self.rows(
            f"select {whole}::text, format('%s', {whole}::{type_.native}) "
            f"from unnest({PARAM}::text[]) with ordinality u (v, at) order by at",
            list(texts),
        )
        if type_.kind == "array" or type_.native in _RESPELLED_ONLY:
            return [stored for _, stored in found]
        same = same_words_and_numbers if whole == "v" and type_.native not in ("name", '"char"') else str.__eq__
        return [stored if same(given, stored) else None for given, stored in found]

    @classmethod
    def refused(cls, array: pa.Array, target: ColumnType) -> Iterator[tuple[pa.Array, str]]:
        if array.type == pa.string() and (data := array.buffers()[2]) and b"\0" in data.to_pybytes():
            yield (
                pc.match_substring(array, "\0"),
                "holds a NUL character, which PostgreSQL cannot store in text",
            )


def parse_text(text: pa.Array, type_: ColumnType) -> pa.Array:
    if type_.kind == "boolean":
        return pc.equal(text, "t")
    if type_.kind == "binary":
        return pa.array([value and bytes.fromhex(value[2:]) for value in text.to_pylist()], pa.binary())
    return from_text(text, type_)


def spelled(array: pa.Array) -> pa.Array:
    """Values as text that the server reads."""
    text = as_text(array, "+00")
    return pc.binary_join_element_wise("\\x", text, "") if array.type == pa.binary() else text
