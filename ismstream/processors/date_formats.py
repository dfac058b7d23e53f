"""`date_formats`: a date becomes text by a Java pattern, and anything else is read by it."""

from collections.abc import Callable
from datetime import UTC, date, datetime, time
from functools import cache
from typing import Any
from zoneinfo import ZoneInfo

import pyarrow as pa

from ismstream.columns import ColumnType, shown, to_values
from ismstream.dates import Pattern
from ismstream.errors import Misconfigured

Converted = tuple[ColumnType, pa.Array, dict[int, str]]  # with the reason for each row that fails


def convert_dates(setting: str, pattern: Pattern, zone: ZoneInfo, type_: ColumnType, array: pa.Array) -> Converted:
    if type_.kind in ("date", "time", "timestamp", "timestamptz"):
        if type_.kind == "time" and pattern.has_date:
            raise Misconfigured(f"{setting}: the column is a time of day, and '{pattern.text}' needs a date")
        return _each(array, ColumnType("text"), lambda value: pattern.format(_moment(value, type_, zone)))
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
