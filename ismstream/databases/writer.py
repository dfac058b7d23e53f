"""Applies rows to a table one by one, in SQL that every database has."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any

import pyarrow as pa

from ismstream.databases.schema import Index, Table
from ismstream.databases.session import Session
from ismstream.model.columns import Operation, columns_of
from ismstream.model.errors import BadRow, Misconfigured
from ismstream.model.sqltext import PARAM

Row = Any  # whatever a writer's `cells` gives for a row
Step = tuple[Operation, list[Row]]


class MissingRow(BadRow):
    """An update has found no row."""


@dataclass(frozen=True)
class Destination:
    """A table and how a sink writes to it. All names are the table's own."""

    table: Table
    key: tuple[str, ...] = ()
    functions: Mapping[str, str] = field(default_factory=dict)  # column: SQL, with PARAM for the value
    ignore_duplicates: bool = False
    indexes: Sequence[Index] = ()
    reacts: bool = False  # whether writing one row can depend on another in a way that no index shows

    def is_key(self, index: Index) -> bool:
        return index.unique and sorted(index.columns) == sorted(self.key)

    @property
    def key_is_unique(self) -> bool:
        return any(map(self.is_key, self.indexes))


class Writer:
    """Writes rows that were fitted to the table. After an error, the caller rolls back to a savepoint."""

    def __init__(self, session: Session, destination: Destination, rows: pa.Table) -> None:
        self.session = session
        self.destination = destination
        self.table = destination.table
        self.key = destination.key
        self.rows = rows
        self.given = {name: at for at, name in enumerate(rows.column_names)}
        self.written = list(dict.fromkeys([*self.given, *destination.functions]))
        # With nothing but the key to set, an update must still find its row.
        settable = [name for name in self.written if not self.table.columns[name].fixed]
        self.changed = [name for name in settable if name not in self.key] or settable[:1]

    def write(self, operations: Sequence[Operation]) -> None:
        self.session.expect(self.rows)
        if set(operations) == {"insert"} and not (self.destination.functions or self.destination.ignore_duplicates):
            self.load()
            return
        for operation, rows in self.steps(operations, self.cells()):
            match operation:
                case "insert" | "insert_ignore" if self._ignores_any_duplicate(operation):
                    self.insert_unique(rows)
                case "insert":
                    self.insert(rows)
                case "insert_ignore" | "upsert" if self._lacks_values:
                    # The database's own statement would check the incomplete row before it looks for the key.
                    (Writer.upsert if operation == "upsert" else Writer.insert_new)(self, rows)
                case "insert_ignore":
                    self.insert_new(rows)
                case "upsert":
                    self.upsert(rows)
                case "delete":
                    self.delete(rows)
                case _ if not self.update(rows) and operation == "update":
                    raise MissingRow(f"there is no row to update with this {', '.join(self.key)}")

    @cached_property
    def _lacks_values(self) -> bool:
        others = (column for name, column in self.table.columns.items() if name not in self.written)
        return not all(column.nullable or column.has_default or column.generated for column in others)

    def _ignores_any_duplicate(self, operation: Operation) -> bool:
        return self.destination.ignore_duplicates or (operation == "insert_ignore" and not self.key)

    def cells(self) -> list[Row]:
        return list(zip(*(self.session.values(type_, array) for _, type_, array in columns_of(self.rows)), strict=True))

    def steps(self, operations: Sequence[Operation], rows: list[Row]) -> Iterator[Step]:
        for operation, run in groupby(zip(operations, rows, strict=True), lambda pair: pair[0]):
            yield operation, [row for _, row in run]

    def value(self, name: str) -> str:
        return self.destination.functions.get(name) or self.session.bound(self.table.columns[name], compared=False)

    def has_key(self, alias: str = "") -> str:
        bound = {name: self.session.bound(self.table.columns[name], compared=True) for name in self.key}
        tests = {name: self.destination.functions.get(name, value) for name, value in bound.items()}
        return " and ".join(f"{alias}{self.session.quote(name)} = {value}" for name, value in tests.items())

    def parameters(self, names: Sequence[str], rows: list[Row]) -> list[list[Any]]:
        places = [self.given[name] for name in names for _ in range(self.value(name).count(PARAM))]
        return [[row[at] for at in places] for row in rows]

    def settings(self, names: Sequence[str]) -> str:
        return ", ".join(f"{self.session.quote(name)} = {self.value(name)}" for name in names)

    def load(self) -> None:
        """Insert all rows as they are, by the fastest way that the database has."""
        self.insert(self.cells())

    def insert(self, rows: list[Row], clause: str = "") -> None:
        values = ", ".join(map(self.value, self.written))
        self.session.execute_many(
            f"insert into {self.table.sql} ({self.session.names(self.written)}) values ({values}){clause}",
            self.parameters(self.written, rows),
        )

    def insert_unique(self, rows: list[Row]) -> None:
        """Pass over rows that repeat any unique value, or raise Duplicate for the caller to do so."""
        self.insert(rows)

    def insert_new(self, rows: list[Row]) -> None:
        """Pass over rows whose key is there."""
        for row in rows:
            if not self.exist([row]):
                self.insert([row])

    def upsert(self, rows: list[Row]) -> None:
        for row in rows:
            if not self.update([row]):
                self.insert([row])

    def exist(self, rows: list[Row]) -> bool:
        sql = f"select count(*) from {self.table.sql} where {self.has_key()}"
        return all(self.session.value(sql, *key) for key in self.parameters(self.key, rows))

    def update(self, rows: list[Row]) -> bool:
        """Returns whether every row had a match."""
        sql = f"update {self.table.sql} set {self.settings(self.changed)}"
        sql += f" where {self.has_key()}"
        counts = [self.session.execute(sql, *values) for values in self.parameters([*self.changed, *self.key], rows)]
        # Some drivers count only the rows that changed, and some count none.
        return self.exist([row for row, count in zip(rows, counts, strict=True) if count < 1])

    def delete(self, rows: list[Row]) -> None:
        sql = f"delete from {self.table.sql} where {self.has_key()}"
        self.session.execute_many(sql, self.parameters(self.key, rows))

    def change_key(self) -> None:
        """The writer's rows are two keys: the row that has the first gets the second."""
        old, new = self.parameters(self.key, self.cells())
        self.session.execute(
            f"update {self.table.sql} set {self.settings(self.key)} where {self.has_key()}", *new, *old
        )

    def delete_equal(self) -> None:
        """For each of the writer's rows, delete one that equals it. For a table without a key."""
        raise Misconfigured(f"{self.session.dialect} cannot mirror a table without a key")

    def on_conflict(self, *, update: bool) -> str:
        """The clause of PostgreSQL and SQLite."""
        settings = ", ".join(f"{name} = excluded.{name}" for name in map(self.session.quote, self.changed))
        return f" on conflict ({self.session.names(self.key)}) do {f'update set {settings}' if update else 'nothing'}"


class SqliteWriter(Writer):
    """SQLite runs in this process, where a prepared statement for each row is the fastest way."""

    def insert_unique(self, rows: list[Row]) -> None:
        self.insert(rows, " on conflict do nothing")

    def insert_new(self, rows: list[Row]) -> None:
        self.insert(rows, self.on_conflict(update=False))

    def upsert(self, rows: list[Row]) -> None:
        self.insert(rows, self.on_conflict(update=True))

    def delete_equal(self) -> None:
        names = list(self.given)
        tests = " and ".join(f"{self.session.quote(name)} is {self.value(name)} collate binary" for name in names)
        self.session.execute_many(
            f"delete from {self.table.sql} where _rowid_ = (select _rowid_ from {self.table.sql} where {tests})",
            self.parameters(names, self.cells()),
        )
