"""SQLite, in which any column may hold any value and a declared type only suggests one."""

import re
import sqlite3
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.databases.cursors import stream
from ismstream.databases.schema import Column, Index, Query, Relation, Table
from ismstream.databases.session import Chunk, Server, Session, Ties, UnreadableRow
from ismstream.databases.values.text import as_text
from ismstream.model.columns import ColumnType, Kind, from_values, make_table
from ismstream.model.errors import BadRow, Duplicate, IsmError, Misconfigured, NoSuchTable, Unavailable
from ismstream.model.sqltext import PARAM

_UNAVAILABLE = ("BUSY", "LOCKED", "NOMEM", "READONLY", "INTERRUPT", "IOERR", "FULL", "PROTOCOL", "SCHEMA")
_BAD_ROW = ("CONSTRAINT", "MISMATCH", "TOOBIG")
_DUPLICATE = ("CONSTRAINT_UNIQUE", "CONSTRAINT_PRIMARYKEY", "CONSTRAINT_ROWID")
_KINDS: dict[str, Kind] = {
    r"^BOOL": "boolean", r"^(DECIMAL|NUMERIC|NUMBER|MONEY)": "decimal", r"^UUID": "uuid", r"^JSON": "json",
    r"^TIMESTAMP(TZ|.* WITH TIME)": "timestamptz", r"^(DATETIME|TIMESTAMP)": "timestamp", r"^DATE": "date",
    r"^TIME": "time", r"^INTERVAL": "other", r"INT(?<!POINT)": "integer", r"CHAR|CLOB|TEXT|STRING": "text",
    r"BLOB|BINARY": "binary", r"REAL|FLOA|DOUB": "float",
}  # fmt: skip
# "TEXT" in a declaration stops SQLite from turning 0.10 into a float; the first word keeps the meaning.
_DECLARATIONS: dict[Kind, str] = {
    "boolean": "BOOLEAN", "integer": "INTEGER", "decimal": "DECIMAL TEXT", "float": "REAL", "binary": "BLOB",
    "date": "DATE", "time": "TIME", "timestamp": "TIMESTAMP", "timestamptz": "TIMESTAMPTZ",
    "uuid": "UUID TEXT", "json": "JSON TEXT", "array": "JSON TEXT", "any": "",
}  # fmt: skip
_NUMBER = r"^\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\s*$"


def from_declaration(native: str) -> ColumnType:
    """SQLite enforces no declared size, so none is kept."""
    kind: Kind = next((kind for pattern, kind in _KINDS.items() if re.search(pattern, native.upper())), "any")
    return ColumnType(kind, 64 if kind in ("integer", "float") else None, dialect="sqlite", native=native)


def turns_text_into_numbers(type_: ColumnType) -> bool:
    """SQLite's rule of column affinity."""
    declared = type_.native.upper()
    return "INT" in declared or not re.search(r"CHAR|CLOB|TEXT|BLOB|^$|^ANY$", declared)


class SqliteSession(Session):
    dialect = "sqlite"
    for_update = ""
    single_writer = True
    integer_cast = "integer"

    @classmethod
    def translate(cls, error: Exception, server: Server) -> IsmError:
        code = getattr(error, "sqlite_errorname", "").removeprefix("SQLITE_")
        cause = f"{server.name}: {error}"
        if code.startswith(_UNAVAILABLE):
            return Unavailable(cause)
        if code.startswith(_BAD_ROW):
            return (Duplicate if code in _DUPLICATE else BadRow)(cause)
        if code.startswith("CANTOPEN"):
            return Misconfigured(cause, "Check that the file in the system's URL exists and may be read.")
        return (NoSuchTable if str(error).startswith("no such table") else Misconfigured)(cause)

    def interrupt(self) -> None:
        with suppress(sqlite3.Error):
            self._driver.interrupt()

    def configure(self) -> None:
        self.execute("pragma synchronous = full")

    def driver_sql(self, sql: str) -> str:
        return sql.replace(PARAM, "?")

    def as_moment(self, sql: str) -> str:
        """Any of its spellings, or seconds since 1970."""
        return f"strftime('%Y-%m-%d %H:%M:%f000', {sql}, 'auto')"

    def begin(self, xid: str | None = None) -> None:
        self.execute("begin immediate")
        self._open = True

    def tables_like(self, schema: str | None, name: str) -> list[tuple[str, str]]:
        if schema not in (None, "main"):
            return []
        return self.rows("select 'main', name from sqlite_master where type in ('table', 'view')")

    def load_table(self, name: str, schema: str, bare_name: str) -> Table:
        entries = self.rows(
            f'select name, type, "notnull", dflt_value, pk, hidden from pragma_table_xinfo({PARAM})',
            bare_name,
        )
        keys = sum(bool(entry[4]) for entry in entries)
        columns = {}
        for column, native, required, default, key, hidden in entries:
            is_rowid = bool(key) and keys == 1 and native.upper() == "INTEGER"
            # A NULL in the rowid column would be replaced by an invented number.
            nullable = not required and not is_rowid
            columns[column] = Column(
                column, from_declaration(native), nullable, is_rowid or default is not None, hidden > 0
            )
        return Table(name, self.quote(bare_name), schema, bare_name, columns)

    def table_state(self, table: Table, column: str) -> tuple[str | None, int | None]:
        found = self.rows(f"select rootpage, sql from sqlite_master where name = {PARAM}", table.bare_name)
        [(page, definition)], counter = found or [(0, "")], None
        if "autoincrement" in definition.lower() and table.columns[column].has_default:
            counter = self.value(f"select seq from sqlite_sequence where name = {PARAM}", table.bare_name) or 0
        return f"{self._pooled.info['file']} {page}", counter

    def reuses_numbers(self, table: Table, column: str) -> bool:
        is_rowid = table.columns[column].has_default and Index((column,), True, True, True) in self.indexes(table)
        return is_rowid and self.table_state(table, column)[1] is None

    def ties(self, table: Table) -> Ties:
        """Its foreign keys are not enforced."""
        triggers = f"select 1 from sqlite_master where type = 'trigger' and tbl_name = {PARAM} collate nocase"
        return "code" if self.rows(triggers, table.bare_name) else "none"

    def indexes(self, table: Table) -> list[Index]:
        def names(sql: str, of: str) -> tuple[str, ...]:
            return tuple(name or "" for (name,) in self.rows(sql, of))

        key = names(f"select name from pragma_table_info({PARAM}) where pk order by pk", table.bare_name)
        others = self.rows(
            f"select name, \"unique\", partial from pragma_index_list({PARAM}) where origin <> 'pk'",
            table.bare_name,
        )
        members = f"select name from pragma_index_info({PARAM}) order by seqno"
        return [Index(key, True, True, True)] * bool(key) + [
            Index(names(members, index), bool(unique and not partial), False, bool(unique))
            for index, unique, partial in others
        ]

    def declare(self, types: Sequence[ColumnType], in_key: Sequence[bool]) -> list[str]:
        def one(type_: ColumnType) -> str:
            if type_.dialect == self.dialect and re.fullmatch(r"[\w ]*(\([\d, +-]+\))?", type_.native):
                return "" if type_.native.upper() == "ANY" else type_.native
            too_large = type_.kind == "integer" and type_.unsigned and type_.size == 64
            return _DECLARATIONS.get("decimal" if too_large else type_.kind, "TEXT")

        return list(map(one, types))

    def result_columns(self, query: Query) -> list[Column]:
        with self.cursor(f"{query.sql} limit 0", query.parameters) as cursor:
            names = [entry[0] for entry in cursor.description]
        # Python's driver hides declared types, but a view's are in the catalog.
        self.execute("drop view if exists temp.ismstream_q")
        self.execute(f"create temp view ismstream_q as {query.sql.replace(PARAM, 'null')}")
        declared = self.rows("select type from pragma_table_info('ismstream_q', 'temp')")
        self.execute("drop view temp.ismstream_q")
        return [Column(name, from_declaration(native)) for name, (native,) in zip(names, declared, strict=True)]

    def chunks(
        self, relation: Relation, rest: str, parameters: Sequence[object], limit: int | None, budget: int
    ) -> Generator[Chunk]:
        names = self.names([column.name for column in relation.columns])
        query = relation.select(names, rest, *parameters, limit=limit)
        try:
            with self.cursor(query.sql, query.parameters) as cursor:
                for values, more in stream(cursor, len(relation.columns), budget):
                    columns = zip(relation.columns, values, strict=True)
                    yield make_table((c.name, c.type, from_values(column, c.type)) for c, column in columns), more
        except Misconfigured as error:
            if (column := re.search(r"Could not decode to UTF-8 column '(.*?)' with", error.cause)) is None:
                raise
            before = 0
            with suppress(Misconfigured), self.cursor(query.sql, query.parameters) as cursor:
                for _ in cursor:
                    before += 1
            raise UnreadableRow(f"the text in {column[1]} is not UTF-8", before) from None

    def for_driver(self, array: pa.Array) -> pa.Array:
        return as_text(array) if pa.types.is_temporal(array.type) or pa.types.is_decimal(array.type) else array

    @classmethod
    def refused(cls, array: pa.Array, target: ColumnType) -> Iterator[tuple[pa.Array, str]]:
        if pa.types.is_floating(array.type):
            yield pc.is_nan(array), "is NaN, which SQLite would store as NULL"
        if array.type == pa.uint64():
            yield pc.greater(array, pa.scalar(2**63 - 1, pa.uint64())), "is larger than SQLite's integers"
        is_text = array.type == pa.string() or pa.types.is_decimal(array.type)
        if is_text and turns_text_into_numbers(target):
            text = as_text(array)
            if pc.any(pc.match_substring_regex(text, _NUMBER)).as_py():
                changed = [value is not None and _changes(value, target) for value in text.to_pylist()]
                yield (
                    pa.array(changed),
                    f"would be changed by SQLite in a column of type {target}. Declare it as TEXT",
                )


def _changes(text: str, target: ColumnType) -> bool:
    """Whether text that SQLite stores as a number comes back as something else."""
    if not re.match(_NUMBER, text):
        return False
    if re.fullmatch(r"-?[1-9]\d{0,18}|0", text) and abs(int(text)) < 2**63:
        return False
    number = float(text)
    stored = repr(int(number) if number.is_integer() and abs(number) < 2**63 and target.kind != "float" else number)
    return Decimal(stored) != Decimal(text) if target.kind == "decimal" else stored != text
