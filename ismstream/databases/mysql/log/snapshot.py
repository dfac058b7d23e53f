"""A view of the database that meets the log exactly."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

import pyarrow as pa

from ismstream.databases.keyset import Term, beyond
from ismstream.databases.log.positions import Timeline
from ismstream.databases.log.snapshot import Outdated, Snapshot, TableReader, Texts
from ismstream.databases.log.tables import LogColumn, LogTable, Partition
from ismstream.databases.mysql.log.server import FILE_SHIFT, BinaryLog, Place, lsn_of
from ismstream.databases.mysql.log.tables import column_names
from ismstream.databases.mysql.types import from_declaration
from ismstream.databases.schema import Column, Query
from ismstream.databases.session import Session
from ismstream.databases.values.text import as_text
from ismstream.model.columns import ColumnType
from ismstream.model.errors import Misconfigured, NoSuchTable, Unavailable
from ismstream.model.sqltext import PARAM

_TRIES_WITHOUT_LOCK, _RETRY_SECONDS, _ASKED_KEYS = 50, 3.0, 500
_OTHERS = "from information_schema.processlist where id <> connection_id() and info is not null"


class MySqlReader(TableReader):
    """Instants are texts in UTC, which a snapshot's session is set to."""

    def column_type(self, column: LogColumn) -> ColumnType:
        return from_declaration(column.type)

    def texts(self, array: pa.Array) -> list[str | None]:
        return list(as_text(self.session.for_driver(array)).to_pylist())

    def key_texts(self, rows: pa.Table, key: Sequence[str], row: int) -> list[str | None]:
        return [self.texts(rows[name].combine_chunks()[row : row + 1])[0] for name in key]

    def _typed(self, column: LogColumn) -> str:
        """A text as a value that sorts as the column does."""
        type_ = self.column_type(column)
        if column.collation:
            return f"convert({PARAM} using {column.collation.partition('_')[0]}) collate {column.collation}"
        forms = {
            "binary": f"unhex({PARAM})",
            "float": f"({PARAM} + 0e0)",
            "decimal": f"cast({PARAM} as decimal({type_.size}, {type_.scale}))",
            "time": f"cast({PARAM} as time(6))",
            "timestamptz": f"replace({PARAM}, '+00', '')",
            **dict.fromkeys(("integer", "boolean"), f"cast({PARAM} as {'unsigned' if type_.unsigned else 'signed'})"),
            **dict.fromkeys(("uuid", "other", "json"), f"cast({PARAM} as {type_.native})"),
        }
        return forms.get(type_.kind, PARAM)

    def _terms(self, table: LogTable, names: Sequence[str], texts: Texts) -> list[Term]:
        columns = [table.columns[table.names.index(name)] for name in names]
        sorted_as = (self.session.sortable(Column(one.name, self.column_type(one))) for one in columns)
        return list(map(Term, sorted_as, map(self._typed, columns), texts))

    def in_key_order(self, table: LogTable, after: Texts | None) -> Query:
        terms = self._terms(table, table.key, after or [None] * len(table.key))
        order = f"order by {', '.join(term.column for term in terms)}" * bool(terms)
        return Query(f"where {beyond(terms).sql} {order}", beyond(terms).parameters) if after else Query(order)

    def equal_to(self, table: LogTable, values: dict[str, str | None]) -> Query:
        terms = self._terms(table, list(values), list(values.values()))
        tests = " and ".join(f"{term.column} <=> {term.placeholder}" for term in terms)
        return Query(f"where {tests}", [term.value for term in terms])

    def are_upto(self, table: LogTable, keys: Sequence[pa.Array], bound: Texts) -> list[bool]:
        """Which of these keys a load in key order has passed. Only the server knows that order."""
        key, found = ", ".join(term.placeholder for term in self._terms(table, table.key, bound)), list[int]()
        rows = list(zip(*map(self.texts, keys), strict=True))
        for start in range(0, len(rows), _ASKED_KEYS):
            some = rows[start : start + _ASKED_KEYS]
            tests = ", ".join([f"({key}) <= ({key})"] * len(some))
            found += self.session.rows(f"select {tests}", *(text for row in some for text in (*row, *bound)))[0]
        return list(map(bool, found))


class MySqlSnapshot(Snapshot):
    """Its catalog is no part of it, so `tables` are read before and after it begins, and must be the same."""

    waits_for = "a pause in the source's commits, or for its long statements to end, before tables can be loaded"

    def __init__(self, log: BinaryLog, timeline: Timeline, read_tables: Callable[[], list[LogTable]]) -> None:
        self.place = Place(0)
        self.tables: list[LogTable] = []
        self._read_tables = read_tables
        self._due, self._locked = 0.0, ""
        self._stack = ExitStack()
        self._log = BinaryLog(log.session.another())
        self.reader = MySqlReader(session := self._log.session)
        try:
            self._stack.callback(session.discard)
            self._log.confirm(timeline)
            self._stack.enter_context(session.snapshot())
            idle = ", idle_transaction_timeout = 0" * log.is_mariadb
            session.execute(f"set time_zone = '+00:00', sql_mode = 'ALLOW_INVALID_DATES', wait_timeout = 86400{idle}")
        except BaseException:
            self.close()
            raise

    def is_ready(self, patience: float) -> bool:
        if not self.lsn:
            time.sleep(max(0.0, min(patience, self._due - time.monotonic())))
        if not self.lsn and time.monotonic() >= self._due:
            self.tables = self._read_tables()
            place = self._in_a_pause() or self._under_lock()
            if place is None:
                self._due = time.monotonic() + _RETRY_SECONDS
            elif self.tables == self._read_tables():
                self.place, self.lsn = self._with_gtids(place), place.lsn
        return bool(self.lsn)

    def _begin(self) -> Place:
        """MySQL's place is the snapshot's only if nothing has committed meanwhile."""
        for statement in ("rollback", *self._log.session.snapshot_statements):
            self._log.session.execute(statement)
        if not self._log.is_mariadb:
            return self._log.end()
        status = {name.lower(): value for name, value in self._log.session.rows("show status like 'binlog_snapshot_%'")}
        return Place(lsn_of(status["binlog_snapshot_file"], status["binlog_snapshot_position"]))

    def _with_gtids(self, place: Place) -> Place:
        if not self._log.is_mariadb:
            return place
        file, offset = self._log.file_at(place.lsn) or "", place.lsn % (1 << FILE_SHIFT)
        gtids = self._log.session.value(f"select binlog_gtid_pos({PARAM}, {PARAM})", file, offset)
        return place._replace(gtids=None if gtids is None else str(self._log.gtids(gtids)))

    def _commits(self) -> object:
        """Changes with each commit that a snapshot could see otherwise than the log. On MariaDB those are XA's."""
        return (
            self._log.session.rows("show global status like 'Com_xa_commit'")
            if self._log.is_mariadb
            else self._log.end()
        )

    def _is_committing(self) -> bool:
        """MySQL's transactions own their GTID, or count as anonymous, from before they are logged until they show."""
        session = self._log.session
        if self._log.is_mariadb:
            return bool(
                session.rows(
                    f"select 1 {_OTHERS} and info regexp 'xa[[:space:]]+commit' and info not like '%processlist%'"
                )
            )
        [(_, anonymous)] = session.rows("show global status like 'Ongoing_anonymous_transaction_count'")
        return bool(int(anonymous) or session.value("select @@global.gtid_owned"))

    def _in_a_pause(self) -> Place | None:
        for _ in range(_TRIES_WITHOUT_LOCK):
            before = self._commits()
            if not self._is_committing():
                place = self._begin()
                if self._commits() == before:
                    return place
        return None

    def _under_lock(self) -> Place | None:
        """The lock would wait for a long statement, and everyone else for the lock."""
        locker = BinaryLog(self._log.session.another())
        try:
            locker.confirm(self._log.timeline)
            if locker.session.rows(f"select 1 {_OTHERS} and time > 1"):
                return None
            # If this process hangs, the server ends the session and with it the lock.
            locker.session.execute("set lock_wait_timeout = 1, wait_timeout = 2")
            with suppress(Unavailable):
                locker.session.execute("flush no_write_to_binlog tables with read lock")
                place = self._begin()
                locker.session.execute("unlock tables")  # It fails if the lock has not lasted.
                return place
        except Misconfigured:
            self.waits_for = f"a pause in the source's commits. To do without one, run: {self._log.grants()}"
        finally:
            locker.session.discard()
        return None

    def blocks_others(self, session: Session) -> bool:
        waiting = (
            f"select 1 {_OTHERS} and state like 'Waiting for table%' and (state like '%flush' or instr(info, {PARAM}))"
        )
        return bool(self._locked and session.rows(waiting, self._locked))

    def _lock(self, table: LogTable, partition: Partition) -> None:
        """A table that was rewritten is refused by the server itself, and one that was swapped shows in the log."""
        session, self._locked = self._log.session, table.name
        session.savepoint("ismstream_table")
        with suppress(NoSuchTable, Unavailable):
            session.rows(f"select 1 from {table.sql} limit 1")
            if column_names(self._log, table) == table.names:
                return
        raise Outdated(partition)

    def _unlock(self) -> None:
        self._log.session.rollback_to("ismstream_table")
        self._locked = ""

    def close(self) -> None:
        self._stack.close()
