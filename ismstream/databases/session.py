"""One connection to a database: the contract that every dialect fills."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar, cast

import pyarrow as pa
from sqlalchemy import Engine, inspect

from ismstream.databases.schema import PAGING, Column, Index, Query, Relation, Table, spellings, with_unique_names
from ismstream.model.columns import ColumnType, match_name, to_values
from ismstream.model.errors import BadRow, IsmError, Misconfigured, NoSuchTable, Unavailable
from ismstream.model.sqltext import PARAM

T = TypeVar("T")
Chunk = tuple[pa.Table, bool]  # and whether more may follow
Ties = Literal["none", "keys", "code"]
_CATALOG_SECONDS = 60


class UnreadableRow(BadRow):
    """A row of a result cannot be read. `before` is the number of rows ahead of it."""

    def __init__(self, cause: str, before: int) -> None:
        super().__init__(cause, "Correct that row at the source.")
        self.before = before


class OpenTransaction(NamedTuple):
    name: str
    age: float  # in seconds
    continues: bool = False  # It may be older than that, and have been listed under another name.


@dataclass
class Server:
    """What the sessions of one system share."""

    name: str
    timeout: float
    writing: bool
    engine: Engine
    driver_errors: tuple[type[Exception], ...]
    catalog: dict[Hashable, tuple[float, Any]] = field(default_factory=dict)
    whole: bool = False  # whether a read must fail if the server would hide rows from it

    @property
    def lock_timeout(self) -> float:
        """Shorter than `timeout`, so that the server names the cause before the client gives up."""
        return self.timeout * 2 / 3


class Session(ABC):
    """Runs in autocommit mode outside `begin`. Every driver error leaves as an `IsmError`."""

    dialect: ClassVar[str]
    other_errors: ClassVar[tuple[type[Exception], ...]] = ()  # that the driver raises beside its own
    folds_case: ClassVar[bool] = True  # whether two column names may not differ by case alone
    for_update: ClassVar[str] = " for update"
    has_two_phase: ClassVar[bool] = False
    single_writer: ClassVar[bool] = False
    ordered_subquery: ClassVar[str] = "{query}"  # one whose ORDER BY the server does not drop
    paging: ClassVar[str] = PAGING
    integer_cast: ClassVar[str] = "decimal(65)"
    snapshot_statements: ClassVar[tuple[str, ...]] = ("begin",)
    connect_arguments: ClassVar[dict[str, Any]] = {}

    def __init__(self, pooled: Any, server: Server) -> None:
        self.server = server
        self._pooled = pooled
        self._driver = pooled.driver_connection
        self._open = False
        self._gone = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Give the connection back. An open transaction is rolled back; a prepared one is left alone."""
        if self._open:
            with suppress(IsmError):
                self.rollback()
        if self._open:
            self.discard()
        elif not self._gone:
            self._gone = True
            self._pooled.close()

    def discard(self) -> None:
        """Drop the connection, which makes the server end whatever it is doing."""
        self._open = False
        if not self._gone:
            self._gone = True
            self._pooled.invalidate()

    def interrupt(self) -> None:  # noqa: B027
        """From another thread: end the statement that is running, where the driver can."""

    @contextmanager
    def errors(self) -> Iterator[None]:
        if self._gone:
            raise Unavailable(f"{self.server.name}: the connection was lost")
        try:
            yield
        except self.server.driver_errors as error:
            translated = self.translate(error, self.server)
            if isinstance(translated, Unavailable):
                self.discard()
            raise translated from error

    def remembered(self, key: Hashable, look_up: Callable[[], T]) -> T:
        """A fact from the catalog, which is not asked for again on every poll."""
        expires, value = self.server.catalog.get(key, (0.0, None))
        if expires < time.monotonic():
            value = look_up()
            self.server.catalog[key] = (time.monotonic() + _CATALOG_SECONDS, value)
        return cast(T, value)

    def driver_sql(self, sql: str) -> str:
        return sql.replace("%", "%%").replace(PARAM, "%s")

    @contextmanager
    def cursor(self, sql: str, parameters: Sequence[object]) -> Iterator[Any]:
        with self.errors(), closing(self._driver.cursor()) as cursor:
            cursor.execute(self.driver_sql(sql), tuple(parameters))
            yield cursor

    def execute(self, sql: str, *parameters: object) -> int:
        with self.cursor(sql, parameters) as cursor:
            return int(cursor.rowcount)

    def execute_strictly(self, sql: str, *parameters: object) -> int:
        """For a statement that stores values: a warning that one was changed is an error."""
        return self.execute(sql, *parameters)

    def execute_many(self, sql: str, rows: Sequence[Sequence[object]]) -> None:
        with self.errors(), closing(self._driver.cursor()) as cursor:
            cursor.executemany(self.driver_sql(sql), rows)

    def rows(self, sql: str, *parameters: object) -> list[tuple[Any, ...]]:
        with self.cursor(sql, parameters) as cursor:
            return list(cursor.fetchall())

    def value(self, sql: str, *parameters: object) -> Any:
        rows = self.rows(sql, *parameters)
        return rows[0][0] if rows else None

    def quote(self, name: str) -> str:
        return '"' + name.replace('"', '""') + '"'

    def names(self, names: Sequence[str]) -> str:
        return ", ".join(map(self.quote, names))

    def sortable(self, column: Column) -> str:
        """SQL for a column that ORDER BY and a comparison with its values put in the same order."""
        return self.quote(column.name)

    def as_moment(self, sql: str) -> str:
        """A column of times in a form that sorts as they do."""
        return sql

    def clock(self) -> tuple[float, int] | None:
        """The server's time in seconds since 1970, and the offset of the session's zone."""
        return None

    # Transactions

    def hides_transactions(self) -> str | None:
        """Why `open_transactions` would not list every one that can still write a row."""
        return f"{self.dialect} does not show its open transactions to ismstream"

    def open_transactions(self) -> list[OpenTransaction] | None:
        """None if the server cannot tell just now."""
        return None

    def begin(self, xid: str | None = None) -> None:
        """Start a transaction. One with an `xid` can be prepared."""
        self._open = True
        self.execute("begin")

    def commit(self) -> None:
        self.execute("commit")
        self._open = False

    def rollback(self) -> None:
        self.execute("rollback")
        self._open = False

    @contextmanager
    def reading(self, *, uncommitted: bool = False) -> Iterator[None]:
        """Keep a table's definition still between `describe` and `read`. Only MySQL can read `uncommitted`."""
        if uncommitted:
            self.execute("set transaction isolation level read uncommitted")
        self._open = True
        self.execute("begin")
        yield
        if self._open:
            self.commit()

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """Read as of one moment, for as long as that takes. The connection is not used again."""
        try:
            self._open = True
            for statement in self.snapshot_statements:
                self.execute(statement)
            yield
        finally:
            self.discard()

    def locked_rows(self, table: Table, columns: Sequence[str], where: str, *parameters: object) -> list[Any]:
        """Locks them until the transaction ends, in the order of the first column."""
        select = f"select {self.names(columns)} from {table.sql} where {where} order by {self.quote(columns[0])}"
        return self.rows(select + self.for_update, *parameters)

    def savepoint(self, name: str) -> None:
        self.execute(f"savepoint {name}")

    def rollback_to(self, name: str) -> None:
        self.execute(f"rollback to savepoint {name}")

    def release(self, name: str) -> None:
        self.execute(f"release savepoint {name}")

    def check_at_once(self) -> None:  # noqa: B027
        """Make deferred constraints refuse a row when it is written, in this transaction."""

    @contextmanager
    def as_replica(self) -> Iterator[None]:
        """Within a transaction: keep triggers and foreign keys from acting, as far as `replica_ties` says."""
        yield

    def cannot_be_replica(self) -> str | None:
        """The statement that would allow this user `as_replica`, if it needs one."""
        return None

    def cannot_prepare(self) -> str | None:
        """The setting that keeps this server from preparing a transaction, if there is one."""
        return None

    def needs_to_prepare(self, grantee: str) -> list[str]:
        """For `ddl`: the statements, or comments, that a user who prepares transactions needs."""
        return []

    def prepare(self, xid: str) -> None:
        """Make the open transaction durable and undecided."""
        raise Misconfigured(f"{self.dialect} has no two-phase commit")

    def settle(self, xid: str, *, commit: bool) -> None:
        """Commit or roll back a prepared transaction. Success proves nothing: read the checkpoint."""
        raise Misconfigured(f"{self.dialect} has no two-phase commit")

    def prepared(self) -> list[str]:
        """The ids of all prepared transactions, other programs' included."""
        return []

    # Tables

    def table_names(self) -> list[str]:
        return inspect(self.server.engine).get_table_names()

    def stored_name(self, name: str) -> str:
        """The name for something new, in the letter case in which the database's users need no quotes."""
        return name

    def find_table(self, name: str) -> Table | None:
        """Look up `table` or `schema.table`, exactly or else in another letter case."""
        for schema, bare in spellings(name):
            found = {
                f"{in_schema}.{table}" if schema else table: (in_schema, table)
                for in_schema, table in self.tables_like(schema, bare)
            }
            if match := match_name(f"{schema}.{bare}" if schema else bare, found):
                return self.load_table(name, *found[match])
        return None

    def table(self, name: str, remedy: str = "Create it, or correct the name.") -> Table:
        table = self.find_table(name)
        if table is None:
            raise NoSuchTable(f"{self.server.name} has no table {name}", remedy)
        return table

    def table_definition(self, name: str, columns: Sequence[tuple[str, ColumnType]], key: Sequence[str]) -> str:
        schema, bare = spellings(name)[0]
        declared = self.declare(
            [self._wide_enough(type_) for _, type_ in columns], [column in key for column, _ in columns]
        )
        names = [self.quote(self.stored_name(column)) for column, _ in columns]
        lines = [f"{column} {sql}" for column, sql in zip(names, declared, strict=True)]
        lines += [f"primary key ({self.names([self.stored_name(column) for column in key])})"] if key else []
        qualified = ".".join(self.quote(self.stored_name(part)) for part in (schema, bare) if part)
        return f"create table {qualified} ({', '.join(lines)})"

    def create_table(self, name: str, columns: Sequence[tuple[str, ColumnType]], key: Sequence[str] = ()) -> Table:
        try:
            self.execute(self.table_definition(name, columns, key))
        except IsmError as error:
            # Several workers may create it at once; the losers get a different error from each database.
            if isinstance(error, Unavailable) or self.find_table(name) is None:
                raise
        return self.table(name)

    def describe(self, query: Query) -> Relation:
        """Learn a query's columns without running it."""
        columns = self.result_columns(query)
        unique = with_unique_names(columns, fold=self.folds_case)
        repeated = frozenset(old.name for old, new in zip(columns, unique, strict=True) if old.name != new.name)
        aliases = self.names([column.name for column in unique]) if repeated else ""
        return Relation(query, tuple(unique), aliases, repeated, self.paging)

    def describe_table(self, table: Table, omits: Callable[[str], bool] = lambda _: False) -> Relation:
        """With the columns that `select *` leaves out. The user need not be allowed to read those that it omits."""
        if len(names := [name for name in table.columns if not omits(name)]) < len(table.columns):
            return self.describe(Query(f"select {self.names(names)} from {table.sql}", table=table))
        relation = self.describe(Query(f"select * from {table.sql}", table=table))
        if not (hidden := self.hidden_columns(table)):
            return relation
        names = [*(column.name for column in relation.columns), *hidden]
        return self.describe(Query(f"select {self.names(names)} from {table.sql}", table=table))

    def hidden_columns(self, table: Table) -> list[str]:
        return [name for name, column in table.columns.items() if column.hidden]

    def add_column(self, table: Table, name: str, type_: ColumnType) -> None:
        try:
            self.execute(f"alter table {table.sql} add {self.quote(self.stored_name(name))} {self.added_type(type_)}")
        except IsmError as error:
            if isinstance(error, Unavailable) or self.table(table.name).column(name) is None:
                raise

    def added_type(self, type_: ColumnType) -> str:
        return self.declare([self._wide_enough(type_)], [False])[0]

    def _wide_enough(self, type_: ColumnType) -> ColumnType:
        """MySQL's boolean is a TINYINT, and may hold any of its values."""
        is_tiny = (type_.kind, type_.dialect) == ("boolean", "mysql") and self.dialect not in ("mysql", "sqlite")
        return ColumnType("integer", 16) if is_tiny else type_

    def definition(self, table: Table) -> object:  # noqa: B027
        """What `table.definition` would be now."""

    def table_state(self, table: Table, column: str) -> tuple[str | None, int | None]:
        """A text that changes when the table is truncated or replaced, and the last number drawn for a column."""
        return None, None

    def reuses_numbers(self, table: Table, column: str) -> bool:
        """Whether a new row can get the number of a last row that was deleted."""
        return False

    def cannot_create(self, name: str) -> str | None:
        """What is missing for a table of this name to be made."""
        return None

    def reacts(self, table: Table) -> bool:
        """Whether writing a row can depend on other rows in a way that `indexes` does not show."""
        return True

    def ties(self, table: Table) -> Ties:
        """How writing to it can depend on another table: by foreign keys alone, or by triggers, rules or views."""
        return "code"

    def replica_ties(self, table: Table) -> Ties:
        """Those of its `ties` that act even under `as_replica`."""
        return self.ties(table)

    def create_schema(self, name: str) -> None:  # noqa: B027
        """Unless it is there."""

    def retyping(self, table: Table, name: str, type_: ColumnType) -> str | None:
        """The statement that lets a column hold a source's type. None where a type cannot be changed."""
        return None

    def adding_labels(self, table: Table, name: str, labels: Sequence[str]) -> str | None:
        """The statement that lets an enum column hold more labels."""
        own = table.columns[name].type
        return self.retyping(table, name, ColumnType("enum", labels=(*own.labels, *labels)))

    def bound(self, column: Column, *, compared: bool) -> str:
        """SQL for a parameter that is stored in a column, or compared with it."""
        return PARAM

    def read(self, relation: Relation, rest: str, *parameters: object, limit: int | None, budget: int) -> Chunk:
        """Select all columns. Stops once it has `budget` bytes, and says whether it did."""
        with closing(self.chunks(relation, rest, parameters, limit, budget)) as chunks:
            return next(chunks)

    @classmethod
    def respells(cls, column: Column, *, is_same: bool) -> bool:
        """Whether only the server can tell what it would store. `is_same` says that values come from this type."""
        return False

    def read_back(self, column: Column, texts: Sequence[str]) -> list[str | None]:
        """Each value as the column would store it, or None if that is another value. May raise BadRow."""
        return list(texts)

    def range_digests(
        self, relation: Relation, columns: Sequence[Column], key: str, width: int, where: str, *parameters: object
    ) -> dict[int, tuple[int, int]] | None:
        """The count and a digest of the rows for each value of `key` div `width`. None if the server makes none.

        Two servers of one dialect give the same digest only for the same values.
        """
        return None

    def expect(self, rows: pa.Table) -> None:  # noqa: B027
        """Get ready to be sent these rows."""

    def values(self, type_: ColumnType, array: pa.Array) -> list[Any]:
        """A column as parameters."""
        return to_values(self.for_driver(array))

    def for_driver(self, array: pa.Array) -> pa.Array:
        """A column in the form whose Python values the driver sends unchanged."""
        return array

    @classmethod
    @abstractmethod
    def translate(cls, error: Exception, server: Server) -> IsmError:
        """Classify a driver's error."""

    @abstractmethod
    def configure(self) -> None:
        """Set up a new connection."""

    @abstractmethod
    def tables_like(self, schema: str | None, name: str) -> list[tuple[str, str]]:
        """Schema and name of the tables and views that match in any letter case."""

    @abstractmethod
    def load_table(self, name: str, schema: str, bare_name: str) -> Table: ...

    @abstractmethod
    def indexes(self, table: Table) -> list[Index]: ...

    @abstractmethod
    def declare(self, types: Sequence[ColumnType], in_key: Sequence[bool]) -> list[str]:
        """The column types that hold every value of these source types."""

    @abstractmethod
    def result_columns(self, query: Query) -> list[Column]: ...

    @abstractmethod
    def chunks(
        self, relation: Relation, rest: str, parameters: Sequence[object], limit: int | None, budget: int
    ) -> Generator[Chunk]:
        """Select all columns, about `budget` bytes at a time. Stopping early may cost the connection."""

    @classmethod
    @abstractmethod
    def refused(cls, array: pa.Array, target: ColumnType) -> Iterator[tuple[pa.Array, str]]:
        """Masks of the values that this database would lose although their type fits, with the reason."""
