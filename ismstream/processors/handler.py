"""A sink's Python handler, and which source row each row of its answer comes from."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.columns import ColumnType, Kind, columns_of, make_table, serials_in, to_values, within_calendar
from ismstream.errors import BadRow, Misconfigured
from ismstream.handlers import load_handler

_TYPES = pa.types


class MappingHandler:
    def __init__(self, name: str, folder: Path) -> None:
        self._name = name
        self._function = load_handler(name, folder)

    def __call__(self, rows: pa.Table, serial: str) -> tuple[pa.Table, pa.Array | None]:
        """The handler's rows in serial order, and their positions among `rows`; None if those are the same."""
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
        array = array.dictionary_decode() if _TYPES.is_dictionary(array.type) else array
        arrow = array.type
        if _TYPES.is_nested(arrow):
            texts = [None if value is None else json.dumps(value, default=str) for value in array.to_pylist()]
            return ColumnType("json"), pa.array(texts, pa.string())
        if isinstance(arrow, pa.UuidType):
            return ColumnType("uuid"), pa.array([value and str(value) for value in to_values(array)], pa.string())
        type_ = _type_for(arrow)
        if type_ is None:
            raise self._wrong(f"returned {name} as {arrow}", "Cast it to a number, text, bytes, a date or a time.")
        try:
            array = array.cast(type_.arrow)
        except pa.ArrowInvalid as error:
            raise BadRow(f"column {name}: {error}") from None
        if not within_calendar(array):
            raise BadRow(f"column {name}: the date is outside the years 1 to 9999")
        return type_, array


def _is_sized(type_: ColumnType) -> bool:
    """Whether a handler can make a value of the same Arrow type that the source's type does not hold."""
    return type_.kind in ("integer", "text", "binary", "timestamp", "timestamptz", "enum") and type_.dialect != "sqlite"


def _type_for(arrow: pa.DataType) -> ColumnType | None:
    if _TYPES.is_integer(arrow):
        return ColumnType("integer", 64, unsigned=arrow == pa.uint64())
    if _TYPES.is_floating(arrow):
        return ColumnType("float", max(32, arrow.bit_width))
    if _TYPES.is_decimal(arrow):
        return ColumnType("decimal", arrow.precision, arrow.scale)
    if _TYPES.is_timestamp(arrow):
        return ColumnType("timestamptz" if arrow.tz else "timestamp")
    kinds: dict[Kind, bool] = {
        "boolean": _TYPES.is_boolean(arrow),
        "text": arrow in (pa.string(), pa.large_string(), pa.string_view()),
        "binary": arrow in (pa.binary(), pa.large_binary(), pa.binary_view()) or _TYPES.is_fixed_size_binary(arrow),
        "date": _TYPES.is_date(arrow),
        "time": _TYPES.is_time(arrow),
        "any": _TYPES.is_null(arrow),
    }
    return next((ColumnType(kind) for kind, matches in kinds.items() if matches), None)
