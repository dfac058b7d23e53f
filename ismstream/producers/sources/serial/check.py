"""What `ismstream check` tries for a serial source."""

from ismstream.databases.schema import Table
from ismstream.model.clock import wall_clock
from ismstream.model.errors import NoSuchTable
from ismstream.model.findings import Notes
from ismstream.producers.sources.serial.exact_guards import choose_guard, has_serial_index, table_behind
from ismstream.producers.sources.serial.numbering import Numbering
from ismstream.producers.sources.serial.periods import Periods
from ismstream.producers.sources.serial.position import SerialPosition
from ismstream.producers.sources.serial.reader import PeriodView, SerialReader


class SerialCheck:
    def __init__(
        self, reader: SerialReader, periods: Periods, view: PeriodView, position: SerialPosition | None
    ) -> None:
        self._reader = reader
        self._config = reader.config
        self._periods = periods
        self._view = view
        self._position = position
        self._is_readable = False

    def subjects(self) -> list[tuple[str, Notes]]:
        """To be gone through in order, since the others say nothing unless the first has read the source."""
        return [("source", self._source()), ("guard", self._guard()), ("serial", self._serial())]

    def _source(self) -> Notes:
        reader, config, view = self._reader, self._config, self._view
        try:
            if config.auto_serial and (missing := Numbering(reader, view).missing_indexes):
                yield "warning", f"numbering scans the whole table until you run: {' '.join(missing)}"
            with reader.open(view, None) as query:
                columns = query.relation.columns
                if config.reset.field:
                    query.relation.named(config.reset.field, "reset.field")
                dated = query.relation.named(config.date_column, "date_column") if config.date_column else None
        except NoSuchTable as error:
            if not reader.is_still_to_come(view, error):
                raise
            yield "warning", f"the table {view.table} does not exist yet, and will be waited for"
            return
        self._is_readable = True
        yield "ok", f"{config.system}: {'a query' if config.query else view.table} with {len(columns)} columns"
        if dated and dated.type.kind in ("timestamp", "timestamptz") and not config.auto_serial:
            yield (
                "warning",
                f"{dated.name} must equal the date, so a row with a time of day is not delivered. For such rows, "
                "write a query that compares the column's day with #DATE#",
            )
        if reader.database.system.accept_row_security:
            yield "warning", "accept_row_security is set, so rows that a policy hides are not delivered"
        if config.auto_serial and config.date_column:
            yield (
                "warning",
                f"auto_serial overwrites {config.date_column} with the business date in each row that it numbers. "
                "To keep the values in it, give date_column a column of its own",
            )
        final, reset = self._periods.final_serial(view), config.reset
        if reset.withholds_marker:
            marker = f"{reset.field} = {reset.value}" if reset.field else f"serial {final or 'at the final value'}"
            yield (
                "warning",
                f"the row with {marker} is an end marker and is not delivered. If it is data, set send_final: true",
            )

    def _guard(self) -> Notes:
        if self._is_readable:
            guarantee = choose_guard(self._reader, self._view, wall_clock).guarantee
            yield "ok" if guarantee.startswith("exact") else "warning", guarantee

    def _serial(self) -> Notes:
        if not self._is_readable:
            return
        reader, view, config, position = self._reader, self._view, self._config, self._position
        with reader.open(view, None) as query:
            if query.key.startswith("cast"):
                yield "warning", "it is text that is not padded with zeros to one width, so no index can serve a fetch"
            nulls = query.relation.select("1", f"where {query.session.quote(query.serial.name)} is null", limit=1)
            if not config.auto_serial and query.session.rows(nulls.sql, *nulls.parameters):
                yield "warning", f"some rows have NULL in {config.serial}, and are not delivered while they do"
        if not config.auto_serial and (behind := table_behind(reader, view)):
            yield from self._index(*behind)
        highest = reader.highest(view)
        if position and not position.rewinding and position.serial > (highest or 0):
            yield (
                "warning",
                f"the source's highest serial is {highest}, below the checkpoint's {position.serial}. "
                "If the source was restored, truncated or reset, its new rows up to there are not delivered",
            )
        else:
            yield "ok", "the source has no rows" if highest is None else f"the highest is {highest}"

    def _index(self, table: Table, column: str) -> Notes:
        dated = table.column(self._config.date_column or "")
        with self._reader.database.session() as session:
            if not has_serial_index(self._reader, self._view):
                wanted = session.names([dated.name, column] if dated else [column])
                statement = f"create index {session.quote(f'{table.bare_name[:50]}_serial')} on {table.sql} ({wanted});"
                yield (
                    "warning",
                    f"{table.bare_name}.{column} has no index, so every fetch scans the table. Run: {statement}",
                )
            indexes = session.indexes(table)
            key = next((index.columns for index in indexes if index.primary and column in index.columns), ())
            is_unique = table.columns[column].numbered or (column,) in [one.columns for one in indexes if one.unique]
            if set(key) - {column, dated and dated.name} and not is_unique:
                yield (
                    "warning",
                    f"{column} is only a part of the primary key, so a later row with a delivered serial is missed",
                )
            if session.reuses_numbers(table, column):
                yield "warning", "without AUTOINCREMENT, a row that reuses the serial of a deleted last row is missed"
