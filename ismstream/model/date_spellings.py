"""Dates as people type them, wherever the spelling leaves nothing to guess."""

import re

from ismstream.model.dates import MONTHS

_NUMBERS = {"sept": 9} | {
    spelled.lower(): number for number, name in enumerate(MONTHS.split(), 1) for spelled in (name, name[:3])
}
_DAY, _MONTH, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th)?", r"(?P<month>[a-z]{3,9})", r"(?P<year>\d{4})"
_TIME = (
    r"(?:(?:T|,? +)(?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:[.,]\d+)?)?) *(?P<half>[ap]m)? *(?P<zone>Z|[+-][\d:]+)?)?"
)
_FORMS = [
    re.compile(form + _TIME, re.IGNORECASE | re.ASCII)
    for form in (
        rf"{_YEAR}[-/.] ?(?P<month>\d\d?|[a-z]{{3,9}})[-/.] ?{_DAY}\.?",
        rf"{_DAY}[-/. ]{{0,2}}{_MONTH}[-/., ]{{0,2}}{_YEAR}",
        rf"{_MONTH}[-/. ]{{1,2}}{_DAY}[-/., ]{{1,2}}{_YEAR}",
        rf"(?P<first>\d\d?)[-/.](?P<second>\d\d?)[-/.]{_YEAR}",
    )
]


class AmbiguousDate(ValueError):
    """Its day and its month could be each other."""


def as_iso(text: str) -> str:
    """Any other text is left as it is."""
    found = next(filter(None, (form.fullmatch(text) for form in _FORMS)), None)
    if found is None:
        return text
    if "first" in (parts := found.groupdict()):
        month, day = sorted((int(parts["first"]), int(parts["second"])))
        if 0 < month < day <= 12:
            raise AmbiguousDate
    else:
        month = int(parts["month"]) if parts["month"].isdigit() else _NUMBERS.get(parts["month"].lower(), 0)
        day = int(parts["day"])
    iso = f"{parts['year']}-{month:02}-{day:02}"
    if parts["hour"] is None:
        return iso
    hour = int(parts["hour"])
    if parts["half"]:
        if not 1 <= hour <= 12:
            return text
        hour = hour % 12 + 12 * (parts["half"].lower() == "pm")
    return f"{iso} {hour:02}{parts['rest']}{(parts['zone'] or '').upper()}"
