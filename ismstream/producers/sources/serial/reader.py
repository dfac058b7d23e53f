"""Bounded reads from a service's table or query. No transaction outlives a call."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

from ismstream.config.project import Project
from ismstream.databases.pool import Databases
from ismstream.databases.schema import Column, Query, Relation, Table
from ismstream.databases.session import Session, UnreadableRow
from ismstream.databases.sqlite.session import turns_text_into_numbers
from ismstream.model import sqltext
from ismstream.model.columns import read_serial
from ismstream.model.dates import format_date, has_date
from ismstream.model.errors import BadRow, Misconfigured, NoSuchTable
from ismstream.model.handlers import Period, table_namer
from ismstream.model.sqltext import PARAM
from ismstream.producers.privacy import Privacy
from ismstream.producers.row_set import RowSet
from ismstream.producers.source import BLOCK_BUDGET

BEFORE_ALL = -(2**63)
_LOWEST_START = -(10**9)  # what #STARTSEQ# is then
SCAN_ROWS = 50_000
_SERIAL_KINDS = ("integer", "decimal", "text", "any")


@dataclass(frozen=True)
class PeriodView:
    """The source as it is in one period."""

    period: int
    date: date
    table: str | None


@dataclass(frozen=True)
class OpenQuery:
    """A view's rows above a serial, ready to be selected from."""

    session: Session
    relation: Relation
    serial: Column
    key: str  # the SQL by which serials are compared and sorted
    width: int | None  # of zero-padded text that is compared as text
    after: int | None

    def bound(self, serial: int) -> object:
        return serial if self.width is None else str(serial).zfill(self.width)

    def where(self, upto: int | None = None, among: Sequence[int] = ()) -> tuple[str, list[object]]:
        tests = {
            f"{self.key} > {PARAM}": None if self.after == BEFORE_ALL else self.after,
            f"{self.key} <= {PARAM}": upto,
        }
        conditions = [test for test, serial in tests.items() if serial is not None] or [f"{self.key} is not null"]
        conditions += [f"{self.key} in ({', '.join([PARAM] * len(among))})"] if among else []
        serials = [serial for serial in tests.values() if serial is not None]
        return f"where {' and '.join(conditions)}", [self.bound(serial) for serial in (*serials, *among)]

    def select(self, what: str, tail: str = "", upto: int | None = None) -> list[tuple[Any, ...]]:
        where, parameters = self.where(upto)
        query = self.relation.select(what, f"{where} {tail}", *parameters)
        return self.session.rows(query.sql, *query.parameters)

    def first_keys(self, limit: int, upto: int | None = None, direction: str = "asc") -> list[tuple[Any, ...]]:
        where, parameters = self.where(upto)
        query = self.relation.select(self.key, f"{where} order by {self.key} {direction}", *parameters, limit=limit)
        return self.session.rows(query.sql, *query.parameters)


class SerialReader:
    """Makes and runs the SELECTs of one serial source. It knows no position; `SerialSource` does."""

    def __init__(self, name: str, project: Project, databases: Databases) -> None:
        service = project.services[name]
        self.name = name
        self.config = config = service.source
        self.privacy = Privacy(config)
        self.folder = project.folder
        self.database = databases.get(config.system, project.settings.database(config.system), source=True)
        self.dialect = self.database.kind.dialect
        self._query = config.query and sqltext.without_tail(config.query, self.dialect)[0]
        self._table_in = table_namer(config.table, config.table_handler, project.folder)
        self.filters_by_date = bool(config.date_column) or "DATE" in sqltext.placeholders(
            self._query or "", self.dialect
        )
        self.table_changes = bool(config.table_handler) or has_date(config.table or "")
        self._block_limit = service.block_limit
        self.budget = min(BLOCK_BUDGET, service.message_limit // 5)
        self._fitting = config.fetch_count  # rows, by the bytes that the last ones had
        self._full = self.budget  # the bytes in memory at which a read has reached its budget
        self._tables: dict[str, Table] = {}
        self._is_text = False
        self._lowest_start = 0
        self._widths: dict[PeriodView, int] = {}
        self._empty: tuple[PeriodView, OpenQuery, RowSet] | None = None  # the last read, if it found no row

    def view(self, period: int, day: date) -> PeriodView:
        return PeriodView(period, day, self._table_in(Period(self.name, day, period)))

    def has_same_rows(self, view: PeriodView, other: PeriodView) -> bool:
        """Two days of one month do, where the table's name and the date are written without the day."""
        is_same_date = not self.filters_by_date or self.values(view)["DATE"] == self.values(other)["DATE"]
        return view.table == other.table and is_same_date

    def forget(self) -> None:
        """Look the table up again, since another may have taken its name."""
        self._tables, self._widths, self._empty = {}, {}, None

    def is_still_to_come(self, view: PeriodView, error: NoSuchTable) -> bool:
        """Whether the missing table is the period's own, and not some other that a query names."""
        name = str(view.table).rpartition(".")[2].strip('"`')
        return self.table_changes and name.casefold() in error.cause.casefold()

    def values(self, view: PeriodView, after: object = 0) -> dict[str, object]:
        """What the placeholders stand for."""
        named = {"TABLE_NAME": view.table} if view.table else {}
        return {"STARTSEQ": after, "DATE": format_date(view.date, self.config.date_format), **named}

    def _describe(self, session: Session, view: PeriodView, after: object) -> Relation:
        if self._query:
            relation = session.describe(Query(*sqltext.bind(self._query, self.dialect, self.values(view, after))))
            self.privacy.check_query(relation, view.table)
        else:
            name = str(view.table)
            if name not in self._tables or self.config.omit:  # Without `select *`, a new column must be looked for.
                self._tables = {name: session.table(name)}
            relation = self.privacy.of_table(session, self._tables[name])
        if not self.config.date_column:
            return relation
        dated = session.quote(relation.named(self.config.date_column, "date_column").name)
        query = relation.select("*", f"where {dated} = {PARAM}", self.values(view)["DATE"])
        return replace(relation, query=query, aliases="")

    def _start(self, view: PeriodView, after: int | None) -> tuple[object, int | None]:
        """#STARTSEQ#, and the width at which text serials can be compared as text, which an index can serve."""
        if not self._is_text:
            return self._lowest_start if after == BEFORE_ALL else after or 0, None
        width = self._widths.get(view)
        # Near the end of the width a longer serial may follow, which as text would sort too low.
        if width and after == BEFORE_ALL:
            return "0" * abs(width), abs(width)
        if width and (after or 0) >= 0 and (width < 0 or (after or 0) < 9 * 10 ** (width - 1)):
            return str(after or 0).zfill(abs(width)), abs(width)
        return "0", None

    @contextmanager
    def open(self, view: PeriodView, after: int | None, *, uncommitted: bool = False) -> Iterator[OpenQuery]:
        with self.database.session() as session:
            if view not in self._widths:
                self._learn_serial(session, view)
            start, width = self._start(view, after)
            with session.reading(uncommitted=uncommitted):
                relation = self._describe(session, view, start)
                serial = relation.named(self.config.serial, "serial")
                key = session.quote(serial.name)
                if self._is_text and width is None:
                    key = f"cast({key} as {session.integer_cast})"
                yield OpenQuery(session, relation, serial, key, width, after)

    def _learn_serial(self, session: Session, view: PeriodView) -> None:
        """Find out whether the serial is text. A width is negative if the column allows no other."""
        try:
            relation = self._describe(session, view, 0)
        except Misconfigured as error:
            if isinstance(error, NoSuchTable) or "operator does not exist" not in error.cause:
                raise
            relation = self._describe(session, view, "0")  # PostgreSQL compares no text with a number.
        serial = relation.named(self.config.serial, "serial")
        if serial.type.kind not in _SERIAL_KINDS and not (serial.type.is_loose and serial.type.kind == "float"):
            raise Misconfigured(
                f"the serial {serial.name} is of type {serial.type}",
                "Name a column of whole numbers that grow, or let `auto_serial` fill one.",
            )
        stored_as_text = serial.type.is_loose and serial.type.kind != "any" and not turns_text_into_numbers(serial.type)
        self._is_text, width = serial.type.kind == "text" or stored_as_text, 0
        if self._query and not self._is_text:
            with suppress(BadRow, Misconfigured):  # A query may compute with #STARTSEQ#, or cast it.
                probe = self._describe(session, view, _LOWEST_START).select("1", "where 1 = 0")
                session.rows(probe.sql, *probe.parameters)
                self._lowest_start = _LOWEST_START
        if self._is_text:
            name = session.quote(serial.name)
            query = self._describe(session, view, "0").select(f"min({name}), max({name})")
            [(low, high)] = session.rows(query.sql, *query.parameters)
            if low is None:
                return
            if low.startswith("0") and low.isdecimal() and high.isdecimal() and len(low) == len(high) > 1:
                width = -len(low) if serial.type.size == len(low) else len(low)
        self._widths = dict([*self._widths.items(), (view, width)][-8:])

    def _read(
        self,
        view: PeriodView,
        after: int,
        limit: int | None,
        budget: int,
        *,
        upto: int | None = None,
        among: Sequence[int] = (),
    ) -> tuple[RowSet, bool]:
        try:
            with self.open(view, after) as reading:
                where, parameters = reading.where(upto=upto, among=among)
                rest = f"{where} order by {reading.key}"
                rows, cut = reading.session.read(reading.relation, rest, *parameters, limit=limit, budget=budget)
        except UnreadableRow as error:
            serials = among or self.serials(view, after, None, error.before + 1)
            serial = serials[min(error.before, len(serials) - 1)]
            raise BadRow(f"the row with serial {serial} cannot be read: {error.cause}", error.remedy) from None
        row_set = RowSet.of(self.privacy.hide(rows, view.table), reading.serial.name)
        self._empty = None if row_set else (view, reading, row_set)
        if (
            self._is_text
            and row_set.serials
            and (row_set.serials[0] <= after or row_set.serials != sorted(row_set.serials))
        ):
            raise BadRow(
                f"a serial after {after} is not padded to the same width as the others",
                "Correct that row at the source.",
            )
        return row_set, cut

    def _still_empty(self, view: PeriodView, after: int) -> RowSet | None:
        """Most polls find nothing, which one small query can tell. A whole read explains any error."""
        if self._empty is None or (self._empty[0], self._empty[1].after) != (view, after) or self._is_text:
            return None
        _, reading, row_set = self._empty
        with suppress(Misconfigured, BadRow), self.database.session() as session:
            return None if replace(reading, session=session).first_keys(1) else row_set
        return None

    def fetch(self, view: PeriodView, after: int, limit: int) -> RowSet:
        """The next rows: at most `limit` or the byte budget, and never a part of one serial's rows."""
        if (nothing := self._still_empty(view, after)) is not None:
            return nothing
        limit = min(limit, self._fitting)
        row_set, cut = self._read(view, after, limit + 1, self.budget)
        if row_set:
            self._fitting = self._rows_that_fit(row_set, cut)
        if cut or len(row_set) > limit:
            last = row_set.serials[-1]
            row_set = row_set.upto(last - 1) or replace(self.between(view, after, last), more=True)
        if large := row_set.first_larger_than(self.config.max_row_size):
            row_set = row_set.upto(large[0] - 1)
            if not row_set:
                raise BadRow(
                    f"the row with serial {large[0]} has {large[1]:,} bytes, and max_row_size is "
                    f"{self.config.max_row_size:,}",
                    "Raise source.max_row_size (48MB at most), or make the row smaller.",
                )
        return self.within_limit(row_set)

    def _rows_that_fit(self, row_set: RowSet, cut: bool) -> int:
        """Stopping a read early costs the connection, so no more rows are asked for than will fit."""
        size = max(1, row_set.rows.nbytes)
        self._full = min(size, self.budget) if cut else self._full
        return max(1, len(row_set) * self._full * 4 // (5 * size))

    def scan(self, view: PeriodView, after: int, upto: int | None, limit: int = SCAN_ROWS) -> Iterator[RowSet]:
        """A range of any length, in batches of about `limit` rows. There is at least one, which may be empty."""
        while True:
            row_set, cut = self._read(view, after, limit + 1, self.budget, upto=upto)
            if not cut and len(row_set) <= limit:
                yield row_set
                return
            limit = min(limit, self._rows_that_fit(row_set, cut)) if cut else limit
            row_set = row_set.upto(row_set.serials[-1] - 1) or self.between(view, after, row_set.serials[-1])
            yield row_set
            after = row_set.serials[-1]

    def within_limit(self, row_set: RowSet) -> RowSet:
        if row_set.rows.nbytes > self._block_limit:
            raise self._too_large(row_set)
        return row_set

    def _too_large(self, row_set: RowSet) -> BadRow:
        return BadRow(
            f"the rows with serial {row_set.serials[-1]} do not fit into a block of {self._block_limit:,} bytes",
            "Raise source.max_row_size (48MB at most).",
        )

    def between(self, view: PeriodView, after: int, upto: int, among: Sequence[int] = ()) -> RowSet:
        """All rows in a range, or those with the listed serials."""
        # Text can take more than twice the room of the value, as bytes in hexadecimal do.
        row_set, cut = self._read(view, after, None, 3 * self._block_limit, upto=upto, among=among)
        if cut:
            raise self._too_large(row_set)
        return row_set

    def some_of(self, view: PeriodView, serials: Sequence[int]) -> RowSet:
        """The rows of as many of these serials as fit into a block."""
        row_set, cut = self._read(view, serials[0] - 1, None, self.budget, among=serials)
        if cut:
            row_set = row_set.upto(row_set.serials[-1] - 1) or self.between(
                view, serials[0] - 1, serials[-1], row_set.serials[:1]
            )
        return self.within_limit(row_set)

    def serials(
        self, view: PeriodView, after: int, upto: int | None, limit: int, *, uncommitted: bool = False
    ) -> list[int]:
        with self.open(view, after, uncommitted=uncommitted) as reading:
            found = reading.first_keys(limit, upto)
        return [read_serial(serial) for (serial,) in found]

    def highest(self, view: PeriodView, after: int | None = None, upto: int | None = None) -> int | None:
        with self.open(view, after) as reading:
            found = reading.first_keys(1, upto, "desc")
        return read_serial(found[0][0]) if found else None

    def count(self, view: PeriodView, after: int, limit: int, upto: int | None = None) -> int | None:
        """The number of rows above a serial, or None if there are more than `limit`."""
        with self.open(view, after) as reading:
            where, parameters = reading.where(upto)
            query = reading.relation.select("1 as one", where, *parameters, limit=limit + 1)
            count = int(reading.session.value(f"select count(*) from ({query.sql}) counted", *query.parameters))
        return count if count <= limit else None
