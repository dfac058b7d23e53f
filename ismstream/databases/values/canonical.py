"""A canonical text for each value, so that `verify` can compare rows from different databases."""

import json
import re
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.databases.schema import Table
from ismstream.databases.sqlite.session import turns_text_into_numbers
from ismstream.databases.values.convert import is_padded
from ismstream.databases.values.spelling import in_utc
from ismstream.databases.values.text import as_text
from ismstream.model.columns import MIXED, ColumnType, columns_of, from_text, to_values

_NUMBER = re.compile(r"\s*[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?\s*", re.IGNORECASE | re.ASCII)
_FINAL_ZEROS = [(r"(\.\d*?)0+($| BC$)", r"\1\2"), (r"\.($| BC$)", r"\1")]
_MOMENT = [(r"\+00(:00)?($| BC$)", r"\2"), *_FINAL_ZEROS]
_RULES = {
    "decimal": _FINAL_ZEROS,
    "timestamp": _MOMENT,
    "timestamptz": _MOMENT,
    "time": [(r"^(-?)(\d:)", r"\10\2"), (r"^(-?\d+:\d\d)$", r"\1:00"), *_FINAL_ZEROS],
}


def canonical(array: pa.Array, type_: ColumnType) -> pa.Array:
    if type_.kind == "float" and array.type == pa.string():
        array = from_text(array, type_)
    if array.type == MIXED:
        text = _each(array, lambda value: value.hex() if isinstance(value, bytes) else str(value))
    else:
        text = as_text(array)
    if type_.kind == "json":
        return _each(text, _json)
    if type_.kind in ("array", "other") and type_.dialect == "postgresql":
        return _each(text, in_utc)
    if type_.kind == "timestamptz" and type_.dialect == "postgresql" and array.type == pa.string():
        text = _each(text, in_utc)  # One value that Arrow cannot hold leaves them all in the session's zone.
    if type_.dialect == "sqlite" and array.type != pa.binary() and not pa.types.is_integer(array.type):
        text = _each(text, _number) if turns_text_into_numbers(type_) or type_.kind == "any" else text
    for pattern, replacement in _RULES.get(type_.kind, ()):
        text = pc.replace_substring_regex(text, pattern, replacement)
    return pc.utf8_rtrim(text, " ") if type_.kind == "text" and is_padded(type_) else text


def key_texts(keys: pa.Table, table: Table | None = None) -> list[tuple[str | None, ...]]:
    """Each row, by the types of a table's columns or else by its own."""
    columns = (canonical(array, table.columns[name].type if table else own) for name, own, array in columns_of(keys))
    return list(zip(*(column.to_pylist() for column in columns), strict=True))


def keys_not_in(keys: pa.Table, others: pa.Table) -> pa.Table:
    """Compared as text, so that a key is the same in whichever type it was read."""
    present = set(key_texts(others))
    return keys.filter(pa.array([key not in present for key in key_texts(keys)], pa.bool_()))


def _each(array: pa.Array, spell: Any) -> pa.Array:
    return pa.array([None if value is None else spell(value) for value in to_values(array)], pa.string())


def _number(text: str) -> str:
    if not _NUMBER.fullmatch(text):
        return text
    plain = f"{Decimal(text):f}"
    plain = plain.rstrip("0").rstrip(".") if "." in plain else plain
    return "0" if plain == "-0" else plain


def _json(text: str) -> str:
    """A database may sort the keys and respell the numbers."""

    def spell(value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ", ".join(f"{json.dumps(key)}: {spell(value[key])}" for key in sorted(value)) + "}"
        if isinstance(value, list):
            return "[" + ", ".join(map(spell, value)) + "]"
        return _number(str(value)) if isinstance(value, Decimal) else json.dumps(value)

    try:
        return spell(json.loads(text, parse_int=Decimal, parse_float=Decimal))
    except (ValueError, RecursionError):
        return text
