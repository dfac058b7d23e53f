"""Arrays from outside, a handler's or a file's, as the columns that a block carries."""

import json
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from ismstream.model.columns import ColumnType, Kind, for_json, to_values, within_calendar

_TYPES = pa.types


def json_texts(values: Iterable[Any]) -> tuple[ColumnType, pa.Array]:
    texts = [None if value is None else json.dumps(value, default=for_json) for value in values]
    return ColumnType("json"), pa.array(texts, pa.string())


def typed_array(array: pa.Array) -> tuple[ColumnType, pa.Array]:
    """Raises TypeError for a type that no column has, and ValueError for a value that would change."""
    array = array.dictionary_decode() if _TYPES.is_dictionary(array.type) else array
    arrow = array.type
    if _TYPES.is_nested(arrow):
        return json_texts(array.to_pylist())
    if isinstance(arrow, pa.UuidType):
        return ColumnType("uuid"), pa.array([value and str(value) for value in to_values(array)], pa.string())
    type_ = _type_for(arrow)
    if type_ is None:
        raise TypeError(f"no column has the type {arrow}")
    array = array.cast(type_.arrow)
    if not within_calendar(array):
        raise ValueError("the date is outside the years 1 to 9999")
    return type_, array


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
