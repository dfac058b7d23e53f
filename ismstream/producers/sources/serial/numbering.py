"""Automatic serials, for a table whose writers give it none."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ismstream.databases.schema import Table
from ismstream.databases.session import Session
from ismstream.model import faults
from ismstream.model.errors import Misconfigured, Unavailable
from ismstream.model.sqltext import PARAM
from ismstream.producers.sources.serial.guard import Guard
from ismstream.producers.sources.serial.reader import PeriodView, SerialReader


def missing_ddl(source: SerialReader, session: Session, table: Table) -> tuple[list[str], list[str]]:
    """The statements that add the columns which numbering needs, and those that add its indexes."""
    config = source.config
    wanted = {config.serial: "bigint"} | ({config.date_column: "varchar(10)"} if config.date_column else {})
    columns = [
        f"alter table {table.sql} add column {session.quote(name)} {type_};"
        for name, type_ in wanted.items()
        if table.column(name) is None
    ]
    names = [found.name if (found := table.column(name)) else name for name in reversed(wanted)]
    # One index finds the rows that have no serial; with a date, another finds a day's highest.
    needed = dict.fromkeys([tuple(names[-1:]), tuple(names)])
    existing = session.indexes(table)
    return columns, [
        f"create index {session.quote(f'{table.bare_name[:50]}_ismstream{n}')} on {table.sql} ({session.names(key)});"
        for n, key in enumerate(needed, 1)
        if not any(index.columns[: len(key)] == key for index in existing)
    ]


class Numbering(Guard):
    """Numbers rows that are already committed, under a lock, so serials commit in their own order."""

    def __init__(self, source: SerialReader, view: PeriodView) -> None:
        super().__init__(source, view, "exact. ismstream numbers the rows itself, after they have committed")
        config = source.config
        with source.database.session() as session:
            self._table = table = session.table(str(view.table))
            columns, self.missing_indexes = missing_ddl(source, session, table)
            if columns:
                raise Misconfigured(
                    f"auto_serial needs columns that {table.name} does not have",
                    f"Run: {' '.join(columns + self.missing_indexes)}",
                )
            serial, dated = table.column(config.serial), table.column(config.date_column or "")
            assert serial is not None
            if serial.type.kind not in ("integer", "decimal") or not serial.nullable:
                raise Misconfigured(
                    f"auto_serial fills a numeric column in which new rows have NULL, and {serial.name} is not one",
                    f"Add one, such as: alter table {table.sql} add column ismstream_serial bigint;",
                )
            self._serial = session.quote(serial.name)
            self._date = dated and session.quote(dated.name)
            self._key = next((index.columns for index in session.indexes(table) if index.primary), ())
            self._new = f"{self._serial} is null"

    @contextmanager
    def _locked(self) -> Iterator[Session]:
        """A transaction that no other producer's numbering overlaps. Writers do not wait for this lock."""
        lock = zlib.crc32(f"{self._table.schema}.{self._table.bare_name}".encode())
        with self.source.database.session() as session:
            if session.dialect == "mysql":
                if not session.value(
                    f"select get_lock({PARAM}, {PARAM})", f"ismstream.{lock}", session.server.lock_timeout
                ):
                    raise Unavailable(f"another producer is numbering {self._table.name}")
                try:
                    session.begin()
                    yield session
                    session.commit()
                    session.execute(f"do release_lock({PARAM})", f"ismstream.{lock}")
                except BaseException:
                    session.discard()
                    raise
                return
            session.begin()
            if session.dialect == "postgresql":
                session.execute(f"select pg_advisory_xact_lock({PARAM})", lock)
            yield session
            session.commit()

    def writers(self, after: int) -> set[str]:
        """Wait out a frozen predecessor, which could still commit rows for the period that is ending."""
        with self._locked():
            return set()

    def fill(self, after: int, still_ours: Callable[[], None]) -> int:
        """Number up to `fetch_count` rows and return how many. `still_ours` raises if the service has moved."""
        table, day = self._table.sql, self.source.values(self.view)["DATE"]
        with self.source.database.session() as session:
            if not session.rows(f"select 1 from {table} where {self._new} limit 1"):
                return 0
        with self._locked() as session:
            still_ours()
            today = (f"where {self._date} = {PARAM}", day) if self._date else ("",)
            highest = session.value(f"select max({self._serial}) from {table} {today[0]}", *today[1:])
            # Delivered rows may have been deleted since, and their serials must not come back.
            last = max(after, int(highest or 0))
            stamp, values = (f", {self._date} = {PARAM}", [day]) if self._date else ("", [])
            count = self._update(session, last, stamp, values)
            faults.reach(faults.Point.NUMBERED)
        return count

    def _update(self, session: Session, last: int, stamp: str, values: list[object]) -> int:
        table, serial, count = self._table.sql, self._serial, self.source.config.fetch_count
        key = session.names(self._key)
        order = f"order by {key}" if key else ""
        if session.dialect == "postgresql":
            return session.execute(
                f"update {table} t set {serial} = {last:d} + numbered.n{stamp} from ("
                f"  select o, c, row_number() over () as n from (select tableoid as o, ctid as c from {table}"
                f"  where {self._new} {order} limit {count:d} for no key update skip locked) unnumbered"
                ") numbered where t.tableoid = numbered.o and t.ctid = numbered.c",
                *values,
            )
        if session.dialect == "mysql" and not key:
            # Without a key to go by, this waits for the writers whose rows it meets.
            session.execute(f"set @ismstream_serial = {last:d}")
            next_serial = "(@ismstream_serial := @ismstream_serial + 1)"
            return session.execute(
                f"update {table} set {serial} = {next_serial}{stamp} where {self._new} limit {count:d}",
                *values,
            )
        columns = [session.quote(name) for name in self._key] or ["rowid"]
        listing = ", ".join(columns)
        rows = session.rows(f"select {listing} from {table} where {self._new} order by {listing} limit {count:d}")
        match = " and ".join(f"{column} = {PARAM}" for column in columns)
        session.execute_many(
            f"update {table} set {serial} = {PARAM}{stamp} where {match} and {self._new}",
            [(last + n, *values, *row) for n, row in enumerate(rows, 1)],
        )
        return len(rows)
