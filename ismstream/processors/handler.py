"""A sink's Python handler, and which source row each row of its answer comes from."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.model.arrow_types import typed_array
from ismstream.model.columns import ColumnType, columns_of, make_table, serials_in
from ismstream.model.errors import BadRow, Misconfigured
from ismstream.model.handlers import load_handler


class MappingHandler:
    def __init__(self, name: str, folder: Path) -> None:
        self._name = name
        self._function = load_handler(name, folder)

    def __call__(self, rows: pa.Table, serial: str) -> tuple[pa.Table, pa.Array | None]:
        """The handler's rows in serial order, and their positions among `rows`; None if those are the same."""
        if not rows.num_rows:  # A handler need not cope with that.
            return pa.table({}), None
        answer = self._function(rows)
        answer = pa.table(answer) if isinstance(answer, pa.RecordBatch) else answer
        if not isinstance(answer, pa.Table) or not answer.num_columns:
            raise self._wrong(f"returned {type(answer).__name__}", "It must return a pyarrow.Table with columns.")
        if len(set(answer.column_names)) < answer.num_columns:
            raise self._wrong("returned two columns of one name", "Rename or drop one.")
        given = {name: type_ for name, type_, _ in columns_of(rows)}
        columns = []
        for name, column in zip(answer.column_names, answer.columns, strict=True):
            array, type_ = column.combine_chunks(), given.get(name)
            # Chosen by the Arrow type and not by the values, so that every block gets the same.
            if type_ is not None and array.type == rows[name].type and not _is_sized(type_):
                columns.append((name, type_, array))
            else:
                columns.append((name, *self._typed(name, array)))
        mapped = make_table(columns)
        positions = self._positions(rows, mapped, serial)
        if positions is None:
            return mapped, None
        order = pc.sort_indices(positions)
        return mapped.take(order), positions.take(order)

    def _wrong(self, what: str, remedy: str) -> Misconfigured:
        return Misconfigured(f"the handler {self._name} {what}", remedy)

    def _positions(self, rows: pa.Table, mapped: pa.Table, serial: str) -> pa.Array | None:
        if serial not in mapped.column_names:
            if mapped.num_rows == rows.num_rows:
                return None
            raise self._wrong(f"changed the number of rows and dropped {serial}", "Keep the serial column.")
        if mapped[serial].equals(rows[serial]):
            return None
        serials = serials_in(rows, serial)
        places = {number: at for at, number in enumerate(serials)}
        if len(places) < len(serials):
            raise self._wrong(
                "added, dropped or moved rows, and several rows share a serial",
                "Return one row for each row, in order, and filter with `where`.",
            )
        try:
            return pa.array([places[number] for number in serials_in(mapped, serial)], pa.int64())
        except (KeyError, BadRow):
            raise self._wrong(f"changed a value of {serial}", "Put the new value into another column.") from None

    def _typed(self, name: str, array: pa.Array) -> tuple[ColumnType, pa.Array]:
        try:
            return typed_array(array)
        except TypeError:
            remedy = "Cast it to a number, text, bytes, a date or a time."
            raise self._wrong(f"returned {name} as {array.type}", remedy) from None
        except ValueError as error:
            raise BadRow(f"column {name}: {error}") from None


def _is_sized(type_: ColumnType) -> bool:
    """Whether a handler can make a value of the same Arrow type that the source's type does not hold."""
    return type_.kind in ("integer", "text", "binary", "timestamp", "timestamptz", "enum") and not type_.is_loose
