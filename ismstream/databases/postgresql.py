"""PostgreSQL: COPY in both directions, and prepared transactions."""

import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any, ClassVar

import psycopg
import psycopg.generators
import pyarrow as pa
import pyarrow.compute as pc
from psycopg.waiting import Wait
from pyarrow import csv

from ismstream.columns import ColumnType, from_text, make_table
from ismstream.databases import postgresql_types
from ismstream.databases.postgresql_arrays import AsItIs
from ismstream.databases.schema import Column, Index, Query, Relation, Table
from ismstream.databases.session import Chunk, Server, Session
from ismstream.errors import BadRow, Duplicate, IsmError, Misconfigured, NoSuchTable, Unavailable
from ismstream.sqltext import PARAM

# Connection, transaction rollback, resources, operator intervention, system error; read-only, idle, locked.
_UNAVAILABLE = ("08", "40", "53", "57", "58", "25006", "25P03", "55P03", "55006")
# Data, constraint, view check option, raised by a trigger, too large for an index or a page.
_BAD_ROW = ("22", "23", "44", "P0001", "54000")
# libpq gives no code for an error at sign-in.
_REFUSED_AT_SIGN_IN = re.compile(
    r"authentication failed|no password supplied|pg_hba\.conf|does not exist|not permitted to log in"
    r"|permission denied|invalid connection option|invalid \w+ value"
)
_CSV_IN = csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False)


class PostgresSession(Session):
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
        timeout = int(self.server.timeout * 1000)
        self.execute(
            "set datestyle = 'ISO'; set intervalstyle = 'postgres'; set extra_float_digits = 3; "
            "set bytea_output = 'hex'; set standard_conforming_strings = on; "
            f"set statement_timeout = {timeout}; set lock_timeout = {int(self.server.lock_timeout * 1000)}; "
            f"set idle_in_transaction_session_timeout = {timeout}; "
            "set default_transaction_isolation = 'read committed'; "
            # A commit that a crash can undo would not be a decision.
            "select set_config('synchronous_commit', 'on', false) "
            "where current_setting('synchronous_commit') = 'off'"
        )

    def cannot_prepare(self) -> str | None:
        if int(self.value("show max_prepared_transactions")):
            return None
        return (
            f"{self.server.name} has max_prepared_transactions = 0 "
            "(set it to at least the number of services and restart PostgreSQL)"
        )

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

    def tables_like(self, schema: str | None, name: str) -> list[tuple[str, str]]:
        place = f"lower(nspname) = lower({PARAM})" if schema else "pg_table_is_visible(c.oid)"
        return self.rows(
            "select nspname, relname from pg_class c join pg_namespace n on n.oid = relnamespace "
            f"where relkind in ('r', 'p', 'v', 'm', 'f') and lower(relname) = lower({PARAM}) and {place}",
            name,
            *([schema] if schema else []),
        )

    def load_table(self, name: str, schema: str, bare_name: str) -> Table:
        sql = f"{self.quote(schema)}.{self.quote(bare_name)}"
        columns = {
            column: Column(
                column,
                self._type(oid, modifier),
                nullable,
                has_default,
                generated,
                numbered=numbered,
                cast=self._bare(oid),
                collation=loose,
            )
            for column, oid, modifier, nullable, has_default, generated, numbered, loose in self.rows(
                "select attname, atttypid, atttypmod, not attnotnull, atthasdef or attidentity <> '', "
                "attgenerated <> '', attidentity <> '' or coalesce(pg_get_expr(adbin, adrelid), '') like '%nextval(%', "
                "case when not collisdeterministic then attcollation::regcollation::text else '' end "
                "from pg_attribute left join pg_attrdef on adrelid = attrelid and adnum = attnum "
                f"left join pg_collation c on c.oid = attcollation where attrelid = {PARAM}::regclass "
                "and attnum > 0 and not attisdropped order by attnum",
                sql,
            )
        }
        kind = self.value(f"select relkind from pg_class where oid = {PARAM}::regclass", sql)
        unsafe = "it is a foreign table, whose server commits apart. Write to that server" if kind == "f" else None
        return Table(name, sql, schema, bare_name, columns, unsafe)

    def indexes(self, table: Table) -> list[Index]:
        return [
            Index(tuple(columns), *traits)
            for columns, *traits in self.rows(
                "select array(select coalesce(attname::text, '') from unnest(indkey) with ordinality k(num, at) "
                "left join pg_attribute on attrelid = indrelid and attnum = num where at <= indnkeyatts "
                "order by at), indisunique and indimmediate and indpred is null, indisprimary, "
                "indisunique or indisexclusion "
                f"from pg_index where indrelid = {PARAM}::regclass and indisvalid",
                table.sql,
            )
        ]

    def reacts(self, table: Table) -> bool:
        return bool(
            self.value(
                f"with family as (select {PARAM}::regclass as id union select relid from pg_partition_tree({PARAM})) "
                "select exists (select from pg_trigger join family on tgrelid = id where not tgisinternal) "
                "or exists (select from pg_rewrite join family on ev_class = id) "
                "or exists (select from pg_constraint join family on conrelid = id "
                "where confrelid = conrelid or contype = 'x' or (condeferrable and contype <> 'f'))",
                table.sql,
                table.sql,
            )
        )

    def _bare(self, oid: int) -> str:
        """A type without its domain, whose size would make a cast cut text."""
        sql = f"select typbasetype, format_type(oid, -1) from pg_type where oid = {PARAM}"
        [(base, name)] = self.remembered(("bare", oid), lambda: self.rows(sql, oid))
        return self._bare(base) if base else str(name)

    def _type(self, oid: int, modifier: int) -> ColumnType:
        def look_up() -> ColumnType:
            [(name, native, sort, base, base_modifier, element, labels)] = self.rows(
                f"select typname, format_type(oid, {PARAM}), typtype, typbasetype, typtypmod, "
                "case when typcategory = 'A' then typelem end, "
                "array(select enumlabel::text from pg_enum where enumtypid = t.oid order by enumsortorder) "
                f"from pg_type t where oid = {PARAM}",
                modifier,
                oid,
            )
            if sort == "d":
                return self._type(base, base_modifier)
            plain = postgresql_types.from_catalog(name, modifier, native)
            if element and native.endswith("[]"):
                inner = self._type(element, modifier)
                return replace(inner, kind="array", element=inner.kind, native=native)
            return replace(plain, kind="enum", labels=tuple(labels)) if sort == "e" else plain

        return self.remembered((oid, modifier), look_up)

    def _origin(self, table: int, number: int) -> tuple[str, str] | None:
        def look_up() -> tuple[str, str] | None:
            found = self.rows(
                "select format('%I.%I', nspname, relname), attname from pg_attribute "
                "join pg_class c on c.oid = attrelid join pg_namespace n on n.oid = relnamespace "
                f"where attrelid = {PARAM} and attnum = {PARAM}",
                table,
                number,
            )
            return found[0] if found else None

        return self.remembered(("origin", table, number), look_up) if table else None

    def declare(self, types: Sequence[ColumnType], in_key: Sequence[bool]) -> list[str]:
        return [self._own_type(type_) or postgresql_types.declaration(type_) for type_ in types]

    def _own_type(self, type_: ColumnType) -> str | None:
        """The source's own type, if this database has it or it is an enum that can be made here."""
        if type_.dialect != self.dialect or ";" in type_.native or "--" in type_.native:
            return None
        exists = f"select to_regtype({PARAM}) is not null"
        if type_.labels and not self.value(exists, type_.native):
            marks = ", ".join([PARAM] * len(type_.labels))
            with suppress(Misconfigured, BadRow):  # Its schema is missing, or another worker was first.
                self.execute(f"create type {type_.native.removesuffix('[]')} as enum ({marks})", *type_.labels)
        return type_.native if self.value(exists, type_.native) else None

    def result_columns(self, query: Query) -> list[Column]:
        with self.cursor(f"select * from ({query.sql}) ismstream_q limit 0", query.parameters) as cursor:
            result = cursor.pgresult
            return [
                Column(
                    result.fname(at).decode(),
                    self._type(result.ftype(at), result.fmod(at)),
                    origin=self._origin(result.ftable(at), result.ftablecol(at)),
                )
                for at in range(result.nfields)
            ]

    def chunks(
        self, relation: Relation, rest: str, parameters: Sequence[object], limit: int | None, budget: int
    ) -> Generator[Chunk]:
        names = self.names([column.name for column in relation.columns])
        query = relation.select(names, rest, *parameters, limit=limit)
        statement = self.driver_sql(f"copy ({query.sql}) to stdout (format csv)")
        # With a header of our own, no first row can be mistaken for a byte order mark.
        numbers = [f"c{at}" for at in range(len(relation.columns))]
        header, more = ",".join(numbers).encode() + b"\n", False
        options = csv.ConvertOptions(
            column_types=dict.fromkeys(numbers, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        )

        def receive() -> Chunk:
            data = bytearray(header)
            cut = self._driver.wait(self._receive(data, len(data) + budget))
            reading = csv.ReadOptions(use_threads=False, block_size=len(data) + 1)
            text = csv.read_csv(pa.BufferReader(data), reading, _CSV_IN, options)
            columns = zip(relation.columns, text.columns, strict=True)
            return make_table((c.name, c.type, _parse(values.combine_chunks(), c.type)) for c, values in columns), cut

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

    def copy_in(self, statement: str, data: memoryview) -> None:
        with self.errors(), closing(self._driver.cursor()) as cursor, cursor.copy(statement) as copy:
            copy.write(data)

    @classmethod
    def refused(cls, array: pa.Array, target: ColumnType) -> Iterator[tuple[pa.Array, str]]:
        if array.type == pa.string() and (data := array.buffers()[2]) and b"\0" in data.to_pybytes():
            yield (
                pc.match_substring(array, "\0"),
                "holds a NUL character, which PostgreSQL cannot store in text",
            )


def _parse(text: pa.Array, type_: ColumnType) -> pa.Array:
    if type_.kind == "boolean":
        return pc.equal(text, "t")
    if type_.kind == "binary":
        return pa.array([value and bytes.fromhex(value[2:]) for value in text.to_pylist()], pa.binary())
    return from_text(text, type_)
