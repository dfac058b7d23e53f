"""A view of the database that meets the log exactly: it holds what committed before `lsn`, and nothing later."""

import uuid
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

import pyarrow as pa

from ismstream.databases.log.snapshot import Outdated, Snapshot, TableReader, Texts
from ismstream.databases.log.tables import LogColumn, LogTable, Partition
from ismstream.databases.pool import Database
from ismstream.databases.postgresql.log.connection import ReplicationConnection, read_lsn
from ismstream.databases.postgresql.log.tables import LABELS
from ismstream.databases.postgresql.session import PostgresSession, spelled
from ismstream.databases.schema import Query
from ismstream.databases.session import Session
from ismstream.model.columns import ColumnType
from ismstream.model.errors import IsmError, NoSuchTable
from ismstream.model.sqltext import PARAM

# As the snapshot sees it, or from outside as it is now.
_DEFINITION = f"""
select relfilenode, relname, relnamespace, (select string_agg(concat(attname, ' ', atttypid, ' ', atttypmod), ','
    order by attnum) from pg_attribute where attrelid = c.oid and attnum > 0) from pg_class c where oid = {PARAM}
"""


def type_of_column(session: Session, oid: int, modifier: int) -> ColumnType:
    assert isinstance(session, PostgresSession)
    type_ = session.column_type(oid, modifier)
    if type_.labels:  # A new label may be in the very next change.
        return replace(type_, labels=tuple(session.value(f"select {LABELS.format(PARAM)}", oid) or type_.labels))
    return type_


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


class PostgresReader(TableReader):
    origin = "only {}"

    def column_type(self, column: LogColumn) -> ColumnType:
        return type_of_column(self.session, column.type, column.modifier)

    def key_texts(self, rows: pa.Table, key: Sequence[str], row: int) -> list[str | None]:
        return [spelled(rows[name].combine_chunks()[row : row + 1])[0].as_py() for name in key]

    def in_key_order(self, table: LogTable, after: Texts | None) -> Query:
        key = self.session.names(table.key)
        rest = f"where ({key}) > ({', '.join([PARAM] * len(after))}) " if after else ""
        return Query(rest + f"order by {key}" * bool(key), after or ())

    def equal_to(self, table: LogTable, values: dict[str, str | None]) -> Query:
        """Without a key the values are compared as text, since some types have no equality."""
        columns, quote = [one for one in table.columns if one.name in values], self.session.quote
        tests = (
            f"{quote(one.name)} = {PARAM}"
            if table.key
            else f"{quote(one.name)}::text is not distinct from {PARAM}::{self.column_type(one)}::text"
            for one in columns
        )
        return Query(f"where {' and '.join(tests)}", [values[one.name] for one in columns])


class PostgresSnapshot(Snapshot):
    """It comes from a temporary slot, once the transactions that were open at its start have ended."""

    waits_for = "open transactions at the source to end, before tables can be loaded"

    def __init__(self, database: Database) -> None:
        self._database = database
        self._stack = ExitStack()
        self.session = self._stack.enter_context(database.session())
        self.reader = PostgresReader(self.session)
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
        waiting = f"select 1 from pg_locks where not granted and {PARAM} = any(pg_blocking_pids(pid))"
        return bool(session.rows(waiting, self._process))

    def _lock(self, table: LogTable, partition: Partition) -> None:
        self.session.savepoint("ismstream_table")
        with suppress(NoSuchTable), self._database.session() as outside:
            self.session.execute(f"lock table only {partition.sql} in access share mode")
            if self.session.rows(_DEFINITION, partition.oid) == outside.rows(_DEFINITION, partition.oid):
                return
        raise Outdated(partition)

    def _unlock(self) -> None:
        self.session.execute("rollback to ismstream_table; release ismstream_table")

    def close(self) -> None:
        if self._connection is not None:
            with suppress(IsmError):
                self._connection.cancel()
            self._connection.close()
        self._stack.close()
