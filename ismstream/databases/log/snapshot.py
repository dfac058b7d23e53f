"""Reads the rows of a log's tables, at a snapshot that meets the log exactly or as they are now."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import closing

import pyarrow as pa

from ismstream.databases.keyset import with_keys
from ismstream.databases.log.tables import LogColumn, LogTable, Partition
from ismstream.databases.schema import Column, Query, Relation
from ismstream.databases.session import Session
from ismstream.model.columns import ColumnType, make_table
from ismstream.model.errors import Superseded

Texts = Sequence[str | None]


class Outdated(Superseded):
    """A table was truncated, rewritten or altered after the snapshot, which would show it empty or otherwise."""

    def __init__(self, partition: Partition) -> None:
        super().__init__(f"{partition.sql} has been altered since the snapshot, so a new one is taken")


class TableReader(ABC):
    """How a dialect selects a table's rows in key order. A key is kept as texts, which an offset can hold."""

    origin = "{}"  # a partition in FROM

    def __init__(self, session: Session) -> None:
        self.session = session
        self.omits: Callable[[LogTable, str], bool] = lambda _table, _column: False

    def _columns(self, table: LogTable) -> list[Column]:
        return [Column(one.name, self.column_type(one)) for one in table.columns if not self.omits(table, one.name)]

    @abstractmethod
    def column_type(self, column: LogColumn) -> ColumnType: ...

    @abstractmethod
    def key_texts(self, rows: pa.Table, key: Sequence[str], row: int) -> list[str | None]: ...

    @abstractmethod
    def in_key_order(self, table: LogTable, after: Texts | None) -> Query:
        """The clauses after FROM."""

    @abstractmethod
    def equal_to(self, table: LogTable, values: dict[str, str | None]) -> Query:
        """A WHERE clause."""

    def relation(self, table: LogTable, partition: Partition) -> Relation:
        columns, origin = tuple(self._columns(table)), self.origin.format(partition.sql)
        return Relation(Query(f"select {self.session.names([one.name for one in columns])} from {origin}"), columns)

    def blank_row(self, table: LogTable) -> pa.Table:
        """One row of NULLs, for a change that has no values."""
        return make_table((one.name, one.type, pa.nulls(1, one.type.arrow)) for one in self._columns(table))


class Snapshot(ABC):
    """Holds what committed before `lsn`, and nothing later, once it is ready. One thread uses it."""

    reader: TableReader
    waits_for: str  # while it is not ready, for `status`
    lsn = 0

    @abstractmethod
    def is_ready(self, patience: float) -> bool: ...

    @abstractmethod
    def blocks_others(self, session: Session) -> bool:
        """DDL that waits for a load makes all later statements on that table wait too."""

    @abstractmethod
    def _lock(self, table: LogTable, partition: Partition) -> None:
        """Take the lock of any SELECT, which holds up only DDL. Raises Outdated."""

    @abstractmethod
    def _unlock(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def rows(
        self, table: LogTable, partition: Partition, after: Texts | None, budget: int
    ) -> Generator[tuple[pa.Table, bool]]:
        """In key order, and after a key if one is given. Each piece says whether more may follow."""
        self._lock(table, partition)
        relation, rest = self.reader.relation(table, partition), self.reader.in_key_order(table, after)
        with closing(self.reader.session.chunks(relation, rest.sql, rest.parameters, None, budget)) as chunks:
            for rows, has_more in chunks:
                if not has_more:
                    self._unlock()
                yield rows, has_more

    def among(self, table: LogTable, keys: pa.Table) -> list[pa.Table]:
        """The rows with these keys, by partition."""
        found = []
        for partition in table.partitions:
            self._lock(table, partition)
            found.append(with_keys(self.reader.session, self.reader.relation(table, partition), keys))
            self._unlock()
        return found

    def find(self, table: LogTable, values: dict[str, str | None]) -> pa.Table | None:
        """A row with these values."""
        for partition in table.partitions:
            self._lock(table, partition)
            relation, where = self.reader.relation(table, partition), self.reader.equal_to(table, values)
            rows, _ = self.reader.session.read(relation, where.sql, *where.parameters, limit=1, budget=2**30)
            self._unlock()
            if rows.num_rows:
                return rows
        return None
