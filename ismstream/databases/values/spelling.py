"""Whether two texts say the same, for values that a server stores in a spelling of its own."""

import json
import re
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

_ZONED = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[+-]\d\d(:?\d\d){0,2})")
_TOKEN = re.compile(r"(-?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,4})?)|[^\W\d]+", re.IGNORECASE)


def in_utc(text: str) -> str:
    """With every timestamp that has an offset moved to UTC, since each server prints them in its own zone."""

    def moved(found: re.Match[str]) -> str:
        with suppress(ValueError, OverflowError):
            return str(datetime.fromisoformat(found[0]).astimezone(UTC))
        return found[0]

    return _ZONED.sub(moved, text)


def same_words_and_numbers(given: str, stored: str) -> bool:
    """Punctuation may differ, and so may the zeros with which a server fills up a time."""

    def tokens(text: str) -> list[object]:
        found = (Decimal(token[1]) if token[1] else token[0] for token in _TOKEN.finditer(in_utc(text)))
        return [token for token in found if token]

    return given == stored or tokens(given) == tokens(stored)


def read_json(text: str) -> Any:
    """With exact numbers. Raises KeyError for a key that an object repeats, of which a server keeps one."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            raise KeyError
        return found

    return json.loads(text, parse_int=Decimal, parse_float=Decimal, parse_constant=int, object_pairs_hook=unique)
