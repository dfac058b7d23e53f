"""Automatic serials, for a table whose writers give it none."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ismstream.databases.numbering import numberer_for
from ismstream.databases.schema import Table
from ismstream.databases.session import Session
from ismstream.model import faults
from ismstream.model.errors import Misconfigured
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
            self._numberer = numberer_for(session, table, serial.name)

    @contextmanager
    def _locked(self) -> Iterator[Session]:
        with self.source.database.session() as session, self._numberer.transaction(session):
            yield session

    def writers(self, after: int) -> set[str]:
        """Wait out a frozen predecessor, which could still commit rows for the period that is ending."""
        with self._locked():
            return set()

    def fill(self, after: int, limit: int, still_ours: Callable[[], None]) -> int:
        """Number up to `limit` rows and return how many. `still_ours` raises if the service has moved."""
        table, day = self._table.sql, self.source.values(self.view)["DATE"]
        with self.source.database.session() as session:
            if not session.rows(f"select 1 from {table} where {self._serial} is null limit 1"):
                return 0
        with self._locked() as session:
            still_ours()
            today = (f"where {self._date} = {PARAM}", day) if self._date else ("",)
            highest = session.value(f"select max({self._serial}) from {table} {today[0]}", *today[1:])
            # Delivered rows may have been deleted since, and their serials must not come back.
            last = max(after, int(highest or 0))
            also = {self._date: day} if self._date else {}
            count = self._numberer.number(session, last, limit, also)
            faults.reach(faults.Point.NUMBERED)
        return count
