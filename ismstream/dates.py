"""Java date patterns, such as yyyyMMdd, which ISM's users already know."""

import re
from datetime import date

_CODES = {
    "yyyy": "%Y", "yy": "%y", "MMMM": "%B", "MMM": "%b", "MM": "%m", "M": "%-m", "dd": "%d", "d": "%-d",
    "DDD": "%j", "EEEE": "%A", "EEE": "%a",
}  # fmt: skip
_PIECE = re.compile(r"'((?:[^']|'')*)'|(([A-Za-z])\3*)|(.)", re.DOTALL)
_IN_BRACES = re.compile(r"\{([yMdDE][^{}]*)\}")


def strftime_pattern(pattern: str) -> str:
    """Translate a Java pattern. Raises ValueError for a field that is not known."""

    def translate(piece: re.Match[str]) -> str:
        quoted, letters, _, other = piece.groups()
        if letters is None:
            return (other or quoted.replace("''", "'") or "'").replace("%", "%%")
        if letters not in _CODES:
            raise ValueError(f"'{letters}' in the date pattern '{pattern}' is none of {', '.join(_CODES)}")
        return _CODES[letters]

    return _PIECE.sub(translate, pattern)


def format_date(day: date, pattern: str) -> str:
    return day.strftime(strftime_pattern(pattern))


def has_date(name: str) -> bool:
    return _IN_BRACES.search(name) is not None


def fill_date(name: str, day: date) -> str:
    """Turn `orders_{yyyyMMdd}` into `orders_20240101`."""
    return _IN_BRACES.sub(lambda found: format_date(day, found[1]), name)


def read_date(value: object) -> date:
    """Read a date as a database, a handler or a person gives it: a date, 20240131 or 2024-01-31."""
    if isinstance(value, date):
        return date(value.year, value.month, value.day)
    found = re.fullmatch(r"(\d{4})(?:(\d\d)(\d\d)|[-/.](\d\d?)[-/.](\d\d?))(?:[ T][\d:.]+)?", str(value).strip())
    if not found:
        raise ValueError(f"'{value}' is not a date in the form 20240131 or 2024-01-31")
    return date(*(int(part) for part in found.groups() if part))
