"""A view of the database that meets the log exactly: it holds what committed before `lsn`, and nothing later."""

import uuid
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import pyarrow as pa

from ismstream.databases.pool import Database
from ismstream.databases.postgresql.log.connection import ReplicationConnection, read_lsn
from ismstream.databases.postgresql.log.tables import LABELS, LogTable, Partition
from ismstream.databases.postgresql.session import PostgresSession, spelled
from ismstream.databases.schema import Column, Query, Relation
from ismstream.databases.session import Session
from ismstream.model.columns import ColumnType, make_table
from ismstream.model.errors import IsmError, NoSuchTable, Superseded
from ismstream.model.sqltext import PARAM

# As the snapshot sees it, or from outside as it is now.
_DEFINITION = f"""
select relfilenode, relname, relnamespace, (select string_agg(concat(attname, ' ', atttypid, ' ', atttypmod), ','
    order by attnum) from pg_attribute where attrelid = c.oid and attnum > 0) from pg_class c where oid = {PARAM}
"""


class Outdated(Superseded):
    """A table was truncated, rewritten or altered after the snapshot, which would show it empty or otherwise."""


def type_of_column(session: Session, oid: int, modifier: int) -> ColumnType:
    assert isinstance(session, PostgresSession)
    type_ = session.column_type(oid, modifier)
    if type_.labels:  # A new label may be in the very next change.
        return replace(type_, labels=tuple(session.value(f"select {LABELS.format(PARAM)}", oid) or type_.labels))
    return type_


def relation_of(session: Session, table: LogTable, partition: Partition) -> Relation:
    columns = tuple(Column(one.name, type_of_column(session, one.type, one.modifier)) for one in table.columns)
    return Relation(Query(f"select {session.names(table.names)} from only {partition.sql}"), columns)


def blank_row(session: Session, table: LogTable) -> pa.Table:
    """One row of NULLs, for a change that has no values."""
    types = [type_of_column(session, one.type, one.modifier) for one in table.columns]
    return make_table((name, type_, pa.nulls(1, type_.arrow)) for name, type_ in zip(table.names, types, strict=True))


def key_texts(rows: pa.Table, key: Sequence[str], row: int) -> list[str | None]:
    return [spelled(rows[name].combine_chunks()[row : row + 1])[0].as_py() for name in key]


def are_upto(session: Session, table: LogTable, keys: Sequence[pa.Array], bound: Sequence[str]) -> list[bool]:
    """Which of these keys, given as text, a load in key order has passed. Only the server knows that order."""
    columns = [next(one for one in table.columns if one.name == name) for name in table.key]
    typed = ", ".join(
        f"c{at}::{type_of_column(session, one.type, one.modifier)}" + f" collate {one.collation}" * bool(one.collation)
        for at, one in enumerate(columns)
    )
    found = session.rows(
        f"select ({typed}) <= ({', '.join([PARAM] * len(bound))}) "
        f"from unnest({', '.join([f'{PARAM}::text[]'] * len(keys))}) "
        f"with ordinality v ({', '.join(f'c{at}' for at in range(len(keys)))}, at) order by at",
        *bound,
        *(array.to_pylist() for array in keys),
    )
    return [bool(is_upto) for (is_upto,) in found]


class Snapshot:
    """It comes from a temporary slot, once the transactions that were open at its start have ended."""

    def __init__(self, database: Database) -> None:
        self.lsn = 0
        self._database = database
        self._stack = ExitStack()
        self.session = self._stack.enter_context(database.session())
        self._connection: ReplicationConnection | None = None
        try:
            self._process = self.session.value("select pg_backend_pid()")
            self._connection = ReplicationConnection(self.session.server)
            name = f"ismstream_load_{uuid.uuid4().hex}"
            self._connection.send(f"CREATE_REPLICATION_SLOT {name} TEMPORARY LOGICAL pgoutput (snapshot 'export')")
        except BaseException:
            self.close()
            raise

    def is_ready(self, patience: float) -> bool:
        if self._connection is not None and (row := self._connection.answer(patience)) is not None:
            self._stack.enter_context(self.session.snapshot())
            # A sort would keep the server silent for as long as the table is large.
            self.session.execute(f"set transaction snapshot {PARAM}; set local enable_sort = off", row[2])
            self._connection.close()
            self.lsn, self._connection = read_lsn(row[1]), None
        return self._connection is None

    def blocks_others(self, session: Session) -> bool:
        """DDL that waits for a load makes all later statements on that table wait too."""
        waiting = f"select 1 from pg_locks where not granted and {PARAM} = any(pg_blocking_pids(pid))"
        return bool(session.rows(waiting, self._process))

    def _lock(self, partition: Partition) -> None:
        """The lock of any SELECT, which holds up only DDL."""
        self.session.savepoint("ismstream_table")
        with suppress(NoSuchTable), self._database.session() as outside:
            self.session.execute(f"lock table only {partition.sql} in access share mode")
            if self.session.rows(_DEFINITION, partition.oid) == outside.rows(_DEFINITION, partition.oid):
                return
        raise Outdated(f"{partition.sql} has been altered since the snapshot, so a new one is taken")

    def _unlock(self) -> None:
        self.session.execute("rollback to ismstream_table; release ismstream_table")

    def rows(
        self, table: LogTable, partition: Partition, after: Sequence[str] | None, budget: int
    ) -> Generator[tuple[pa.Table, bool]]:
        """In key order, and after a key if one is given. Each piece says whether more may follow."""
        self._lock(partition)
        key = self.session.names(table.key)
        rest = f"where ({key}) > ({', '.join([PARAM] * len(after))}) " if after else ""
        rest += f"order by {key}" * bool(key)
        relation = relation_of(self.session, table, partition)
        with closing(self.session.chunks(relation, rest, after or (), None, budget)) as chunks:
            for rows, has_more in chunks:
                if not has_more:
                    self._unlock()
                yield rows, has_more

    def find(self, table: LogTable, values: dict[str, str | None]) -> pa.Table | None:
        """A row with these values. Without a key they are compared as text, since some types have no equality."""
        for partition in table.partitions:
            self._lock(partition)
            relation = relation_of(self.session, table, partition)
            tests = (
                f"{self.session.quote(one.name)} = {PARAM}"
                if table.key
                else f"{self.session.quote(one.name)}::text is not distinct from {PARAM}::{one.type}::text"
                for one in relation.columns
                if one.name in values
            )
            given = [values[name] for name in table.names if name in values]
            rows, _ = self.session.read(relation, f"where {' and '.join(tests)}", *given, limit=1, budget=2**30)
            self._unlock()
            if rows.num_rows:
                return rows
        return None

    def close(self) -> None:
        if self._connection is not None:
            with suppress(IsmError):
                self._connection.cancel()
            self._connection.close()
        self._stack.close()
