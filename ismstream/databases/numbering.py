"""Gives serials to the committed rows of a table that have none, in each dialect's own SQL."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ismstream.databases.schema import Table
from ismstream.databases.session import Session
from ismstream.model.errors import Unavailable
from ismstream.model.sqltext import PARAM


@dataclass(frozen=True)
class Numberer:
    """For a database whose transactions exclude each other anyway. Names are quoted, except those of the key."""

    table: Table
    serial: str
    key: Sequence[str]

    @property
    def _lock(self) -> int:
        return zlib.crc32(f"{self.table.schema}.{self.table.bare_name}".encode())

    @contextmanager
    def transaction(self, session: Session) -> Iterator[None]:
        """One that no other producer's numbering overlaps. The table's writers do not wait for it."""
        session.begin()
        yield
        session.commit()

    def number(self, session: Session, last: int, count: int, also: Mapping[str, object]) -> int:
        """Number up to `count` rows after `last`, and set the columns in `also`. Returns how many it numbered."""
        columns = [session.quote(name) for name in self.key] or ["rowid"]
        listing, new = ", ".join(columns), f"{self.serial} is null"
        rows = session.rows(f"select {listing} from {self.table.sql} where {new} order by {listing} limit {count:d}")
        match = " and ".join(f"{column} = {PARAM}" for column in columns)
        session.execute_many(
            f"update {self.table.sql} set {self.serial} = {PARAM}{_settings(also)} where {match} and {new}",
            [(last + n, *also.values(), *row) for n, row in enumerate(rows, 1)],
        )
        return len(rows)


def _settings(also: Mapping[str, object]) -> str:
    return "".join(f", {column} = {PARAM}" for column in also)


class _PostgresNumberer(Numberer):
    @contextmanager
    def transaction(self, session: Session) -> Iterator[None]:
        with super().transaction(session):
            session.execute(f"select pg_advisory_xact_lock({PARAM})", self._lock)
            yield

    def number(self, session: Session, last: int, count: int, also: Mapping[str, object]) -> int:
        table, order = self.table.sql, f"order by {session.names(self.key)}" if self.key else ""
        return session.execute(
            f"update {table} t set {self.serial} = {last:d} + numbered.n{_settings(also)} from ("
            f"  select o, c, row_number() over () as n from (select tableoid as o, ctid as c from {table}"
            f"  where {self.serial} is null {order} limit {count:d} for no key update skip locked) unnumbered"
            ") numbered where t.tableoid = numbered.o and t.ctid = numbered.c",
            *also.values(),
        )


class _MySqlNumberer(Numberer):
    @contextmanager
    def transaction(self, session: Session) -> Iterator[None]:
        name = f"ismstream.{self._lock}"
        if not session.value(f"select get_lock({PARAM}, {PARAM})", name, session.server.lock_timeout):
            raise Unavailable(f"another producer is numbering {self.table.name}")
        try:
            with super().transaction(session):
                yield
            session.execute(f"do release_lock({PARAM})", name)
        except BaseException:
            session.discard()
            raise

    def number(self, session: Session, last: int, count: int, also: Mapping[str, object]) -> int:
        if self.key:
            return super().number(session, last, count, also)
        # Without a key to go by, this waits for the writers whose rows it meets.
        session.execute(f"set @ismstream_serial = {last:d}")
        settings = f"{self.serial} = (@ismstream_serial := @ismstream_serial + 1){_settings(also)}"
        return session.execute(
            f"update {self.table.sql} set {settings} where {self.serial} is null limit {count:d}", *also.values()
        )


def numberer_for(session: Session, table: Table, serial: str) -> Numberer:
    kind = {"postgresql": _PostgresNumberer, "mysql": _MySqlNumberer}.get(session.dialect, Numberer)
    key = next((index.columns for index in session.indexes(table) if index.primary), ())
    return kind(table, session.quote(serial), key)
