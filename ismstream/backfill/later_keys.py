"""For a sink in which a serial source's later row replaces an earlier one: the keys that later rows have."""

import pyarrow as pa

from ismstream.databases.values.canonical import key_texts
from ismstream.model.allowance import Allowance
from ismstream.model.columns import match_name
from ismstream.model.errors import NoSuchTable
from ismstream.producers.row_set import RowSet
from ismstream.producers.sources.serial.reader import PeriodView
from ismstream.producers.sources.serial.source import SerialSource
from ismstream.state.records import Position

Key = tuple[str | None, ...]


class LaterKeys:
    """Of all rows above a serial, whether they have been delivered or not, and of the late ones after a block."""

    def __init__(self, source: SerialSource, sink: str, key: list[str], after: int, block: int) -> None:
        from ismstream.processors.routing import Router  # Slow to load.

        assert source.context.holder is not None
        self._holder = source.context.holder
        self._block = block
        self._reader = source.reader
        self._router = Router(source.context.service, source.context.project.folder)
        self._sink = sink
        self._key = key
        self._after = after
        self._period: int | None = None
        self._keys: set[Key] = set()

    def _keys_of(self, rows: RowSet) -> list[tuple[int, Key]]:
        """Each with the position of its row."""
        route = self._router.route_rows(self._sink, source := rows.table(), rows.column, Allowance())
        if not (mapped := route.apply(source)).num_rows:
            return []
        keys = mapped.select([match_name(name, mapped.column_names) or name for name in self._key])
        positions = range(len(rows)) if route.picked is None else route.picked.to_pylist()
        return list(zip(positions, key_texts(keys), strict=True))

    def _look(self, position: Position) -> set[Key]:
        for entry in self._holder.state.ledger.entries(self._holder.task.id, self._block + 1, 2**62, behind=True):
            if entry.late and not entry.backfill:
                late = self._reader.between(
                    PeriodView(entry.period, entry.date, entry.table), entry.after, entry.upto, entry.late
                )
                self._keys.update(key for _, key in self._keys_of(late))
            self._block = entry.number
        after = self._after if self._period in (None, position.period) else 0
        try:
            for rows in filter(None, self._reader.scan(self._reader.view(position.period, position.date), after, None)):
                self._keys.update(key for _, key in self._keys_of(rows))
        except NoSuchTable:
            return self._keys
        # Above the position, a row may still commit in a gap.
        self._after, self._period = max(after, position.serial), position.period
        return self._keys

    def without_later_row(self, position: Position, rows: RowSet) -> list[bool]:
        later = self._look(position)
        replaced = {at for at, key in self._keys_of(rows) if key in later}
        return [at not in replaced for at in range(len(rows))]

    def without_later_key(self, position: Position, keys: pa.Table) -> list[bool]:
        later = self._look(position)
        return [key not in later for key in key_texts(keys)]
