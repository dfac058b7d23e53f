"""Each database's exact way to see that a gap is final. All need nothing but SELECT."""

import math
import time
from contextlib import suppress

from ismstream.databases.mysql.session import MySqlSession
from ismstream.databases.schema import Table
from ismstream.databases.session import Session
from ismstream.model.clock import Clock
from ismstream.model.dates import fill_date
from ismstream.model.errors import Misconfigured, Unavailable
from ismstream.model.sqltext import PARAM
from ismstream.producers.sources.serial.guard import NAMELESS, Guard, Pending, TimedGuard, listed
from ismstream.producers.sources.serial.numbering import Numbering
from ismstream.producers.sources.serial.reader import PeriodView, SerialReader

_UNKNOWN_TABLE = "the table behind the serial is not known; name it in guard.table"


def choose_guard(source: SerialReader, view: PeriodView, clock: Clock) -> Guard:
    settings = source.config.guard
    if source.config.auto_serial:
        return Numbering(source, view)
    if settings.method == "off":
        return Guard(source, view, "off. A row that commits after a higher serial was read is lost")
    exact = {"postgresql": PostgresGuard, "mysql": MySqlGuard, "sqlite": SqliteGuard}.get(source.dialect)
    if exact is None:
        return TimedGuard(Guard(source, view, ""), f"{source.database.system.dialect} has no exact method", clock)
    guard = exact(source, view)
    reason = "guard.method asks for it" if settings.method == "timed" else guard.inexact
    return TimedGuard(guard, reason, clock) if reason else guard


def table_behind(source: SerialReader, view: PeriodView) -> tuple[Table, str] | None:
    """The table and the column from which the source's serial comes."""
    settings = source.config.guard
    with source.open(view, None) as reading:
        name, column = reading.serial.origin or (
            None if source.config.query else view.table,
            reading.serial.name,
        )
        if settings.table:
            named = fill_date(settings.table, view.date).replace("#TABLE_NAME#", view.table or "")
            table = reading.session.table(named, "Correct guard.table.")
        elif (found := reading.session.find_table(name or view.table or "")) is not None:
            table = found
        else:
            return None
    serial = table.column(settings.column or column)
    if serial is None and (settings.table or settings.column):
        raise Misconfigured(f"the table {table.name} has no column {settings.column or column}", "Set guard.column.")
    return (table, serial.name) if serial else None


def has_serial_index(source: SerialReader, view: PeriodView) -> bool:
    """True also where the table behind a query or a view cannot be told."""
    if (behind := table_behind(source, view)) is None:
        return True
    with source.database.session() as session:
        keys = [index.columns for index in session.indexes(behind[0])]
    return behind[1] in [name for key in keys for name in key[: 1 + source.filters_by_date]]


class ExactGuard(Guard):
    def __init__(self, source: SerialReader, view: PeriodView) -> None:
        super().__init__(source, view, "")
        behind = table_behind(source, view)
        self.table = behind[0] if behind else None
        with source.database.session() as session:
            self.inexact = self._inspect(session, *behind) if behind else _UNKNOWN_TABLE

    def _inspect(self, session: Session, table: Table, column: str) -> str | None:
        """Set the guard up for a table, or say why it would not be exact there."""
        return None


class PostgresGuard(ExactGuard):
    """Whoever draws from a sequence holds a lock on it until the end of the transaction."""

    _sequence: int | None = None

    def _inspect(self, session: Session, table: Table, column: str) -> str | None:
        sequences = session.rows(
            # From the column to its sequences. The other way would search the catalog once for each sequence.
            "select seqrelid::bigint, seqrelid::regclass::text, seqcache, seqincrement from pg_sequence "
            "where seqrelid = any(array(select id from pg_attribute, lateral ("
            "  select refobjid as id from pg_attrdef d join pg_depend on objid = d.oid"
            "  where classid = 'pg_attrdef'::regclass and adrelid = attrelid and adnum = attnum"
            "  union all select objid from pg_depend where classid = 'pg_class'::regclass and deptype = 'i'"
            "  and refclassid = 'pg_class'::regclass and refobjid = attrelid and refobjsubid = attnum"
            f") s where attrelid = {PARAM}::regclass and attname = {PARAM}))",
            table.sql,
            column,
        )
        if session.value("select pg_is_in_recovery()"):
            return "the server is a standby, which cannot see the primary's writers"
        if session.value(f"select count(*) from pg_subscription_rel where srrelid = {PARAM}::regclass", table.sql):
            return "the table is filled by logical replication, whose writers are on another server"
        if len(sequences) != 1:
            return f"no sequence fills {table.bare_name}.{column}, so its values come from the application"
        [(self._sequence, name, cache, increment)] = sequences
        if cache > 1:
            return f"the sequence {name} has CACHE {cache}; `alter sequence {name} cache 1` makes it exact"
        if increment < 0:
            return f"the sequence {name} counts down"
        self.guarantee = f"exact. A gap is held until the transactions that drew from {name} have ended"
        self.horizon, self._pending = -math.inf, Pending()
        return None

    def _holders(self, relations: str, *parameters: object) -> set[str]:
        with self.source.database.session() as session:
            locks = session.rows(
                "select virtualtransaction, pid from pg_locks where mode = 'RowExclusiveLock' "
                "and database = (select oid from pg_database where datname = current_database()) "
                f"and relation in ({relations})",
                *parameters,
            )
        return {NAMELESS if name.startswith("-1/") else f"transaction {name}" for name, _ in locks}

    def advance(self, after: int) -> None:
        highest = self.source.highest(self.view, after)
        if highest is not None:
            final = self._pending.settle(highest, self._holders(PARAM, self._sequence))
            self.horizon = self.horizon if final is None else max(self.horizon, final)
            self.waiting = self._describe(self._pending.blockers)

    def _describe(self, blockers: set[str]) -> str:
        if not blockers:
            return ""
        with self.source.database.session() as session:
            processes = session.rows(
                f"select distinct pid from pg_locks where 'transaction ' || virtualtransaction = any({PARAM})",
                list(blockers),
            )
        names = {"a prepared transaction" if pid is None else f"process {pid}" for (pid,) in processes}
        return f"the open transaction of {listed(names or blockers)}"

    def writers(self, after: int) -> set[str]:
        if self.table is None:
            return set()
        family = (
            f"select relid from pg_partition_tree({PARAM}) union select {PARAM}::regclass union select {PARAM}::oid"
        )
        return self._holders(family, self.table.sql, self.table.sql, self._sequence)


class MySqlGuard(ExactGuard):
    """Once no statement is between drawing a number and inserting it, a dirty read shows every open row."""

    _WINDOW = 200_000

    def _inspect(self, session: Session, table: Table, column: str) -> str | None:
        extra = session.value(
            "select extra from information_schema.columns "
            f"where table_schema = {PARAM} and table_name = {PARAM} and column_name = {PARAM}",
            table.schema,
            table.bare_name,
            column,
        )
        assert isinstance(session, MySqlSession)
        if session.has_other_writers():
            return "the server is a replica or one of several primaries, and cannot see the other servers' writers"
        if "auto_increment" not in str(extra).lower():
            return f"{table.bare_name}.{column} is not AUTO_INCREMENT, so its values come from the application"
        self.guarantee = f"exact. A gap is held while an open transaction has a row of {table.bare_name} in it"
        self.horizon = self._inserted = -math.inf
        self._pending = Pending()
        return None

    def advance(self, after: int) -> None:
        if self._inserted <= max(after, self.horizon):
            self._await_statements(after)
        if self._inserted <= after:
            return
        start, top = int(max(after, self.horizon)), int(self._inserted)
        with self.source.open(self.view, start) as reading:
            beyond = reading.select(reading.key, f"order by {reading.key} limit 1 offset {self._WINDOW}", top)
        top = int(beyond[0][0]) if beyond else top
        # The server compares a long range at little cost; only one that differs is listed.
        if self._summary(start, top, uncommitted=True) != self._summary(start, top, uncommitted=False):
            top, open_serials = self._uncommitted(start, top)
            if open_serials:
                top = min(open_serials) - 1
                self.waiting = f"the open transaction that has inserted serial {top + 1}"
        self.horizon = max(self.horizon, top)

    def _summary(self, after: int, upto: int, *, uncommitted: bool) -> object:
        with self.source.open(self.view, after, uncommitted=uncommitted) as reading:
            return reading.select(f"count(*), sum({reading.key}), bit_xor(crc32({reading.key}))", upto=upto)

    def _uncommitted(self, after: int, upto: int | None) -> tuple[int, set[int]]:
        """How far the comparison went, and the serials there that only a dirty read sees."""
        limit = max(1000, self.source.config.fetch_count)
        dirty = self.source.serials(self.view, after, upto, limit, uncommitted=True)
        if not dirty:
            return after if upto is None else upto, set()
        top = dirty[-1] if len(dirty) == limit or upto is None else upto
        return top, set(dirty) - set(self.source.serials(self.view, after, top, 2 * limit))

    def _await_statements(self, after: int) -> None:
        assert self.table is not None
        highest = self.source.highest(self.view, after)
        if highest is None:
            return
        self.waiting = f"the statements that are running on {self.table.bare_name}"
        with self.source.database.session() as session:
            in_use = f"show open tables from {session.quote(self.table.schema)} where `Table` = {PARAM}"
            for _ in range(20):
                users = [row[2] for row in session.rows(in_use, self.table.bare_name)]
                if users and not any(users):
                    self._inserted, self._pending = highest, Pending()
                    return
                time.sleep(0.002)
            if (writers := self._lock_holders(session, self.table)) is not None:
                self._inserted = self._pending.settle(highest, writers) or self._inserted

    def _lock_holders(self, session: Session, table: Table) -> set[str] | None:
        """Where metadata locks are shown, a long SELECT need not be taken for a writer."""
        with suppress(Misconfigured), session.reading():
            session.rows(f"select 1 from {table.sql} limit 1")
            locks = session.rows(
                "select owner_thread_id, lock_type from performance_schema.metadata_locks "
                f"where object_schema = {PARAM} and object_name = {PARAM}",
                table.schema,
                table.bare_name,
            )
            if locks:  # Our own is among them if they are recorded at all.
                return {f"thread {thread}" for thread, kind in locks if kind != "SHARED_READ"}
        return None

    def writers(self, after: int) -> set[str]:
        return {f"the transaction with serial {serial}" for serial in self._uncommitted(after, None)[1]}


class SqliteGuard(ExactGuard):
    def __init__(self, source: SerialReader, view: PeriodView) -> None:
        super().__init__(source, view)
        self.inexact = None
        self.guarantee = "exact. SQLite has one writer at a time, so serials that it draws commit in order"

    def writers(self, after: int) -> set[str]:
        """Try for the write lock, which nothing else reveals."""
        session = self.source.database.session()
        try:
            session.execute("pragma busy_timeout = 0")
            session.begin()
        except Unavailable as error:
            return {"the file's writer"} if "locked" in error.cause else set()
        finally:
            session.discard()
        return set()
