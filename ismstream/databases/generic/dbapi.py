"""Transactions, reads and error classes with only what PEP 249 promises."""

import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import count
from typing import Any, ClassVar

import pyarrow as pa

from ismstream.databases.cursors import stream
from ismstream.databases.generic.values import Refusals, from_driver, not_encodable, to_driver
from ismstream.databases.schema import Column, Query, Relation, Table
from ismstream.databases.session import Chunk, Server, Session
from ismstream.model.columns import ColumnType, make_table
from ismstream.model.errors import BadRow, Duplicate, IsmError, Misconfigured, NoSuchTable, Unavailable
from ismstream.model.sqltext import PARAM

# The first prefix that matches decides.
_STATES: dict[tuple[str, ...], type[IsmError]] = {
    ("08", "40", "53", "57", "58", "55P03", "25006", "25P03", "HYT", "HY008"): Unavailable,
    ("23505",): Duplicate,
    ("22", "23", "44", "P0001"): BadRow,
    ("42P01", "42S02", "42704"): NoSuchTable,
}
_CLASSES: dict[str, type[IsmError]] = {
    "IntegrityError": BadRow, "DataError": BadRow, "OperationalError": Unavailable, "InterfaceError": Unavailable,
    "OSError": Unavailable,
}  # fmt: skip
_PERCENT = re.compile(r"""('[^']*'|"[^"]*")|%""")
_MARKS = {"qmark": "?", "format": "%s", "pyformat": "%s", "numeric": ":{}", "named": ":{}", "numeric_dollar": "${}"}


def state_and_text(error: Exception) -> tuple[str, str]:
    """PEP 249 has no place for the SQLSTATE, so each driver has its own."""
    first = error.args[0] if error.args else None
    if isinstance(first, dict):
        return str(first.get("C", "")), str(first.get("M", first))
    if isinstance(first, str) and len(first) == 5 and len(error.args) > 1:
        return first, str(error.args[1])
    named = re.search(r"SQLSTATE=(\w{5})", str(error))
    state = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or (named[1] if named else "")
    return str(state), str(error).strip()


class DbapiSession(Session):
    """The driver opens a transaction by itself, so one that nobody asked for ends with its statement."""

    other_errors = (OSError,)
    snapshot_statements: ClassVar[tuple[str, ...]] = ()
    integer_cast = "decimal(31)"
    moments_as_text: ClassVar[bool] = False

    @classmethod
    def translate(cls, error: Exception, server: Server) -> IsmError:
        state, text = state_and_text(error)
        if state:
            kind = next((kind for states, kind in _STATES.items() if state.startswith(states)), Misconfigured)
        else:
            names = [base.__name__ for base in type(error).__mro__]
            kind = next((_CLASSES[name] for name in names if name in _CLASSES), Misconfigured)
        kind = cls.own_class(error, text) or kind
        return kind(f"{server.name}: {text}", "Check the system's URL and password." if state[:2] == "28" else "")

    @classmethod
    def own_class(cls, error: Exception, text: str) -> type[IsmError] | None:
        """Where the server's own error number says more than the SQLSTATE."""
        return None

    def configure(self) -> None:
        for statement in self.settings():
            self.execute(statement)

    def settings(self) -> list[str]:
        return []

    def driver_sql(self, sql: str) -> str:
        mark, numbers = _MARKS[self.server.engine.dialect.paramstyle], count(1)
        # Without parameters, most drivers leave a percent sign alone.
        if mark == "%s" and PARAM in sql:
            in_quotes_too = "%%" in self.server.engine.dialect.identifier_preparer.quote_identifier("%")
            sql = sql.replace("%", "%%") if in_quotes_too else _PERCENT.sub(lambda found: found[1] or "%%", sql)
        return re.sub(PARAM, lambda _: mark.format(next(numbers)), sql)

    @contextmanager
    def _statement(self) -> Iterator[Any]:
        with self.errors():
            try:
                with closing(self._driver.cursor()) as cursor:
                    yield cursor
            except BaseException:
                if not self._open:
                    with suppress(*self.server.driver_errors):
                        self._driver.rollback()
                raise
            if not self._open:
                self._driver.commit()

    def run(self, cursor: Any, sql: str, parameters: Sequence[object]) -> None:
        cursor.execute(sql, tuple(parameters)) if parameters else cursor.execute(sql)

    def run_many(self, cursor: Any, sql: str, rows: Sequence[Sequence[object]]) -> None:
        cursor.executemany(sql, list(map(tuple, rows)))

    @contextmanager
    def cursor(self, sql: str, parameters: Sequence[object]) -> Iterator[Any]:
        with self._statement() as cursor:
            self.run(cursor, self.driver_sql(sql), parameters)
            yield cursor

    def fetched(self, cursor: Any) -> Iterator[Any]:
        return iter(cursor.fetchone, None)

    def rows(self, sql: str, *parameters: object) -> list[tuple[Any, ...]]:
        with self.cursor(sql, parameters) as cursor:
            return list(map(tuple, self.fetched(cursor)))

    def execute_many(self, sql: str, rows: Sequence[Sequence[object]]) -> None:
        with self._statement() as cursor:
            self.run_many(cursor, self.driver_sql(sql), rows)

    def begin(self, xid: str | None = None) -> None:
        self._open = True

    def commit(self) -> None:
        with self.errors():
            self._driver.commit()
        self._open = False

    def rollback(self) -> None:
        with self.errors():
            self._driver.rollback()
        self._open = False

    @contextmanager
    def reading(self, *, uncommitted: bool = False) -> Iterator[None]:
        self.begin()
        yield
        if self._open:
            self.commit()

    def locked_rows(self, table: Table, columns: Sequence[str], where: str, *parameters: object) -> list[Any]:
        # FOR UPDATE is missing here and holds no lock there, but every database locks what it updates.
        last = self.quote(columns[-1])
        self.execute(f"update {table.sql} set {last} = {last} where {where}", *parameters)
        return self.rows(f"select {self.names(columns)} from {table.sql} where {where}", *parameters)

    def result_columns(self, query: Query) -> list[Column]:
        with self.cursor(f"select * from ({query.sql}) ismstream_q where 1 = 0", query.parameters) as cursor:
            description = list(cursor.description)
        if (table := query.table) is None:
            return [Column(entry[0], self.described(entry)) for entry in description]
        shape = (table.sql, *(repr(tuple(entry)) for entry in description))
        current = self.remembered(shape, lambda: self.load_table(table.name, table.schema, table.bare_name))
        columns = [(entry, current.column(entry[0])) for entry in description]
        return [
            replace(column, origin=(table.sql, column.name)) if column else Column(entry[0], self.described(entry))
            for entry, column in columns
        ]

    def described(self, entry: Any) -> ColumnType:
        """The type of a query's column, from its entry in the cursor's description."""
        return ColumnType("any")

    def as_selected(self, name: str, type_: ColumnType) -> str:
        """SQL for a column, as text where the driver would not give its value exactly."""
        return name

    def chunks(
        self, relation: Relation, rest: str, parameters: Sequence[object], limit: int | None, budget: int
    ) -> Generator[Chunk]:
        selected = ", ".join(self.as_selected(self.quote(column.name), column.type) for column in relation.columns)
        query = relation.select(selected, rest, *parameters, limit=limit)
        with self.cursor(query.sql, query.parameters) as cursor:
            for values, more in stream(self.fetched(cursor), len(relation.columns), budget):
                columns = zip(relation.columns, values, strict=True)
                yield make_table((c.name, c.type, from_driver(column, c)) for c, column in columns), more

    def values(self, type_: ColumnType, array: pa.Array) -> list[Any]:
        return to_driver(type_, array, moments_as_text=self.moments_as_text)

    @classmethod
    def refused(cls, array: pa.Array, target: ColumnType) -> Refusals:
        return not_encodable(array, target)
