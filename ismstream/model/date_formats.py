"""`date_formats`: a date becomes text by a Java pattern, and anything else is read by it."""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from functools import cache
from typing import Any
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.model.columns import ColumnType, shown, to_values, within_calendar
from ismstream.model.dates import Pattern
from ismstream.model.errors import Misconfigured

Converted = tuple[ColumnType, pa.Array, dict[int, str]]  # with the reason for each row that fails


def convert_dates(setting: str, pattern: Pattern, zone: ZoneInfo, type_: ColumnType, array: pa.Array) -> Converted:
    if type_.kind in ("date", "time", "timestamp", "timestamptz"):
        if type_.kind == "time" and pattern.has_date:
            raise Misconfigured(f"{setting}: the column is a time of day, and '{pattern.text}' needs a date")
        return format_dates(pattern, zone, type_, array)
    try:
        pattern.regex  # noqa: B018
    except ValueError as error:
        raise Misconfigured(f"{setting}: {error}") from None
    if not pattern.has_date:
        return _each(array, ColumnType("time"), lambda value: pattern.parse(str(value)).time().isoformat())
    if not pattern.has_time:
        return _each(array, ColumnType("date"), lambda value: pattern.parse(str(value)).date())
    if "tzinfo" in pattern.parts:
        return _each(array, ColumnType("timestamptz"), lambda value: pattern.parse(str(value)).astimezone(UTC))
    return _each(array, ColumnType("timestamp"), lambda value: pattern.parse(str(value)))


def format_dates(pattern: Pattern, zone: ZoneInfo, type_: ColumnType, array: pa.Array) -> Converted:
    if pattern.parts and pattern.iso_pieces and (iso := _iso_texts(array, zone)) is not None:
        pieces = [
            piece.encode() if isinstance(piece, str) else pc.binary_slice(iso, piece.start, piece.stop)
            for piece in pattern.iso_pieces
        ]
        return ColumnType("text"), pc.binary_join_element_wise(*pieces, b"").cast(pa.string()), {}
    return _each(array, ColumnType("text"), lambda value: pattern.format(_moment(value, type_, zone)))


def _iso_texts(array: pa.Array, zone: ZoneInfo) -> pa.Array | None:
    """The wall times, where that needs no call for each value."""
    if array.type != pa.date32() and not pa.types.is_timestamp(array.type):
        return None
    wall = array.cast(pa.timestamp("us"))
    if getattr(array.type, "tz", None) and zone.key != "UTC":
        # Arrow's zone data lacks the rules for later years, so Python gives the offset of each quarter of an hour.
        quarters = pc.floor_temporal(wall, 15, "minute").dictionary_encode()
        offsets = []
        with suppress(OverflowError):
            for start in quarters.dictionary.to_pylist():
                ends = (start, start + timedelta(minutes=15, microseconds=-1))
                offsets.append({end.replace(tzinfo=UTC).astimezone(zone).utcoffset() for end in ends})
        if len(offsets) < len(quarters.dictionary) or any(len(found) > 1 for found in offsets):
            return None
        wall = pc.add(wall, pa.array([found.pop() for found in offsets], pa.duration("us")).take(quarters.indices))
    return wall.cast(pa.string()).cast(pa.binary()) if within_calendar(wall) else None


def _moment(value: Any, type_: ColumnType, zone: ZoneInfo) -> datetime:
    if not isinstance(value, date):
        try:
            if type_.kind == "time":
                return datetime.combine(date.min, time.fromisoformat(value))
            value = datetime.fromisoformat(value)
        except (ValueError, TypeError):
            raise ValueError("is not a date or time that a pattern can spell") from None
    moment = value if isinstance(value, datetime) else datetime.combine(value, time())
    return moment.astimezone(zone) if moment.tzinfo else moment


def _each(array: pa.Array, result: ColumnType, convert: Callable[[Any], Any]) -> Converted:
    values, reasons, convert = to_values(array), {}, cache(convert)
    for row, value in enumerate(values):
        try:
            values[row] = None if value is None else convert(value)
        except (ValueError, OverflowError) as error:
            why = error if isinstance(error, ValueError) else "is outside the years 1 to 9999"
            values[row], reasons[row] = None, f"the value {shown(value)} {why}"
    return result, pa.array(values, result.arrow), reasons
