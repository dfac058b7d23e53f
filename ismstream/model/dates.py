"""Java date patterns, such as yyyyMMdd, which ISM's users already know. Names are English in any locale."""

import re
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta, timezone
from functools import cache, cached_property
from typing import Any, NamedTuple

_PIECE = re.compile(r"'((?:[^']|'')*)'|(([A-Za-z])\3*)|(.)", re.DOTALL)
_IN_BRACES = re.compile(r"\{([yMdDE][^{}]*)\}")
_ANY_IN_BRACES = re.compile(r"\{([^{}]+)\}")
MONTHS = "January February March April May June July August September October November December"
_WEEKDAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"


class _Field(NamedTuple):
    part: str
    regex: str
    read: Callable[[str], Any]
    write: Callable[[datetime], str]


def _number(part: str, width: int, get: Callable[[datetime], int] | None = None) -> _Field:
    value = get or (lambda moment: getattr(moment, part))
    return _Field(part, r"\d{1,2}" if width == 1 else rf"\d{{{width}}}", int, lambda at: f"{value(at):0{width}d}")


def _named(part: str, names: str, letters: int, get: Callable[[datetime], int]) -> _Field:
    words = [name[:letters] for name in names.split()]
    numbers = {word.lower(): number for number, word in enumerate(words, 1)}
    return _Field(part, "|".join(words), lambda word: numbers[word.lower()], lambda at: words[get(at) - 1])


def _fraction(digits: int) -> _Field:
    def read(text: str) -> int:
        if text[6:].strip("0"):
            raise ValueError
        return int(text[:6].ljust(6, "0"))

    return _Field("microsecond", rf"\d{{{digits}}}", read, lambda at: f"{at.microsecond:06d}000"[:digits])


def _offset(colon: str, zero: str) -> _Field:
    def write(moment: datetime) -> str:
        text = f"{moment if moment.tzinfo else moment.replace(tzinfo=UTC):%z}"
        return zero if text == "+0000" else colon.join(filter(None, (text[:3], text[3:5], text[5:])))

    def read(text: str) -> timezone:
        return timezone(datetime.strptime(text.upper(), "%z").utcoffset() or timedelta())

    return _Field("tzinfo", rf"Z|[+-]\d\d{colon}\d\d", read, write)


_DATE_FIELDS = {
    "yyyy": _number("year", 4),
    "yy": _number("short_year", 2, lambda at: at.year % 100),
    "MMMM": _named("month", MONTHS, 9, lambda at: at.month),
    "MMM": _named("month", MONTHS, 3, lambda at: at.month),
    "MM": _number("month", 2),
    "M": _number("month", 1),
    "dd": _number("day", 2),
    "d": _number("day", 1),
    "DDD": _number("day_of_year", 3, lambda at: at.timetuple().tm_yday),
    "EEEE": _named("weekday", _WEEKDAYS, 9, datetime.isoweekday),
    "EEE": _named("weekday", _WEEKDAYS, 3, datetime.isoweekday),
}
_TIME_FIELDS = {
    **{"H" * width: _number("hour", width) for width in (2, 1)},
    **{"h" * width: _number("clock_hour", width, lambda at: at.hour % 12 or 12) for width in (2, 1)},
    "a": _named("half", "AM PM", 2, lambda at: 1 + at.hour // 12),
    **{"m" * width: _number("minute", width) for width in (2, 1)},
    **{"s" * width: _number("second", width) for width in (2, 1)},
    **{"S" * digits: _fraction(digits) for digits in (1, 2, 3, 6, 9)},
    "XXX": _offset(":", "Z"),
    "XX": _offset("", "Z"),
    "Z": _offset("", "+0000"),
}


# Where each field stands in `2024-01-31 13:45:59.123456`.
_IN_ISO = {
    (_DATE_FIELDS | _TIME_FIELDS)[letters]: range(start, start + len(letters))
    for letters, start in {
        "yyyy": 0, "yy": 2, "MM": 5, "dd": 8, "HH": 11, "mm": 14, "ss": 17, "S": 20, "SS": 20, "SSS": 20, "SSSSSS": 20,
    }.items()
}  # fmt: skip


class Pattern:
    """Every method raises ValueError with the reason."""

    def __init__(self, text: str, *, with_time: bool = True) -> None:
        self.text = text
        known = _DATE_FIELDS | (_TIME_FIELDS if with_time else {})
        self._pieces: list[_Field | str] = []
        for piece in _PIECE.finditer(text):
            quoted, letters, _, other = piece.groups()
            if letters is not None and letters not in known:
                raise ValueError(f"'{letters}' in the date pattern '{text}' is none of {', '.join(known)}")
            self._pieces.append(known[letters] if letters else other or quoted.replace("''", "'") or "'")
        self._fields = [piece for piece in self._pieces if isinstance(piece, _Field)]
        self.parts = {field.part for field in self._fields}
        self.has_date = any(field in self._fields for field in _DATE_FIELDS.values())
        self.has_time = any(field in self._fields for field in _TIME_FIELDS.values())

    def format(self, moment: datetime) -> str:
        return "".join([piece if isinstance(piece, str) else piece.write(moment) for piece in self._pieces])

    @cached_property
    def iso_pieces(self) -> list[str | range] | None:
        """Its fixed texts and the parts of an ISO timestamp, if those are all that it needs."""
        if not all(field in _IN_ISO for field in self._fields):
            return None
        return [piece if isinstance(piece, str) else _IN_ISO[piece] for piece in self._pieces]

    @cached_property
    def regex(self) -> re.Pattern[str]:
        """Only a pattern that leaves nothing to guess can be read."""
        if self.has_date and not ({"year", "month", "day"} <= self.parts or {"year", "day_of_year"} <= self.parts):
            raise ValueError(f"'{self.text}' does not give a whole date. It needs yyyy, with MM and dd or with DDD")
        if ("clock_hour" in self.parts) != ("half" in self.parts):
            raise ValueError(f"'{self.text}' needs hh together with a, or else HH for hours from 0 to 23")
        if "tzinfo" in self.parts and not self.has_date:
            raise ValueError(f"'{self.text}' has a zone and no date")
        pieces = [re.escape(piece) if isinstance(piece, str) else f"({piece.regex})" for piece in self._pieces]
        if re.search(r"\{1,2\}\)(\(\\d\{\d\}\))*\(\\d\{1,2\}", "".join(pieces)):
            raise ValueError(f"'{self.text}' does not show where a number ends. Double the letters, as in MMdd")
        return re.compile("".join(pieces), re.IGNORECASE | re.ASCII)

    def parse(self, text: str) -> datetime:
        found = self.regex.fullmatch(text.strip())
        try:
            if found is None:
                raise ValueError
            given = [(field, field.read(piece)) for field, piece in zip(self._fields, found.groups(), strict=True)]
            parts = {field.part: value for field, value in given}
            day = date(parts.get("year", 1970), parts.get("month", 1), parts.get("day", 1))
            if "day_of_year" in parts and "day" not in parts:
                day = day.replace(month=1) + timedelta(parts["day_of_year"] - 1)
            hour = parts.get("hour", parts.get("clock_hour", 0) % 12 + 12 * (parts.get("half", 1) - 1))
            clock = time(hour, parts.get("minute", 0), parts.get("second", 0), parts.get("microsecond", 0))
            moment = datetime.combine(day, clock, parts.get("tzinfo"))
            # Such as day 366 of a common year, or a weekday that the date does not fall on.
            if any(field.read(field.write(moment)) != value for field, value in given):
                raise ValueError
        except (ValueError, OverflowError):
            raise ValueError(f"is not a date in the form {self.text}") from None
        return moment


@cache
def _day_pattern(text: str) -> Pattern:
    return Pattern(text, with_time=False)


def format_date(day: date, pattern: str) -> str:
    return _day_pattern(pattern).format(datetime.combine(day, time()))


def has_date(name: str) -> bool:
    return _IN_BRACES.search(name) is not None


def fill_date(name: str, day: date) -> str:
    """Turn `orders_{yyyyMMdd}` into `orders_20240101`."""
    return _IN_BRACES.sub(lambda found: format_date(day, found[1]), name)


def patterns_in(name: str) -> list[Pattern]:
    """Those of a file's name, which may show the time of day."""
    return [Pattern(found[1]) for found in _ANY_IN_BRACES.finditer(name)]


def fill_moment(name: str, moment: Callable[[Pattern], datetime]) -> str:
    return _ANY_IN_BRACES.sub(lambda found: (pattern := Pattern(found[1])).format(moment(pattern)), name)


def read_date(value: object) -> date:
    """Read a date as a database, a handler or a person gives it: a date, 20240131 or 2024-01-31."""
    if isinstance(value, date):
        return date(value.year, value.month, value.day)
    found = re.fullmatch(r"(\d{4})(?:(\d\d)(\d\d)|[-/.](\d\d?)[-/.](\d\d?))(?:[ T][\d:.]+)?", str(value).strip())
    if not found:
        raise ValueError(f"'{value}' is not a date in the form 20240131 or 2024-01-31")
    return date(*(int(part) for part in found.groups() if part))
