"""Columns from JSON that has no schema, by the types that are known for them or by the values themselves."""

import binascii
import re
from dataclasses import replace
from decimal import Decimal
from types import NoneType
from typing import Any

import pyarrow as pa

from ismstream.databases.values.fit import converted
from ismstream.kafka.records.connect_json import MOST_DIGITS
from ismstream.kafka.records.values import Reasons, Typed, as_json, counted, decimal_text, each, json_column, spelled
from ismstream.model.columns import JSON, ColumnType, from_text, values_hidden

UNKNOWN = ColumnType("any")  # of a field that has only been null
_TEXT, _NUMBER = ColumnType("text", dialect=JSON), ColumnType("decimal", dialect=JSON)
_INTEGER, _BOOLEAN = ColumnType("integer", 64), ColumnType("boolean")
_BY_CLASS = {bool: _BOOLEAN, int: _INTEGER, Decimal: _NUMBER, str: _TEXT}
_WORDS = {
    bool: "true or false",
    int: "a number",
    Decimal: "a number",
    str: "a string",
    dict: "an object",
    list: "an array",
}
# Milliseconds of the years 1973 to 2100, which as microseconds are the first weeks of 1970.
_LIKE_MILLISECONDS = range(10**11, 42 * 10**11)


def _text_of(value: Any) -> str:
    if isinstance(value, Decimal) and abs(value.adjusted()) > MOST_DIGITS:
        raise ValueError("it has too many digits")
    return value if isinstance(value, str) else f"{value:f}" if isinstance(value, Decimal) else as_json(value).decode()


def inferred(values: list[Any], known: ColumnType, reasons: Reasons) -> Typed:
    """The first value decides the type, and later ones only widen a whole number to a decimal."""
    classes = set(map(type, values)) - {NoneType}
    if known == UNKNOWN and classes:
        known = _BY_CLASS.get(type(next(value for value in values if value is not None)), ColumnType("json"))
    if known.kind == "json":
        return json_column(values)
    if known.kind == "text":
        return _TEXT, pa.array(values, pa.string()) if classes <= {str} else each(values, _text_of, reasons)
    allowed = (bool,) if known.kind == "boolean" else (int, Decimal)
    for row, value in enumerate(values) if classes.difference(allowed) else ():
        if value is not None and type(value) not in allowed:
            values[row], reasons[row] = None, f"it is {_WORDS[type(value)]}, and earlier ones were {_WORDS[allowed[0]]}"
    if known.kind != "decimal" and Decimal not in classes:
        try:
            return known, pa.array(values, known.arrow)
        except OverflowError:
            pass
    return _NUMBER, each(values, _text_of, reasons)


def declared(values: list[Any], type_: ColumnType, reasons: Reasons) -> Typed:
    """Dates and times are ISO texts, and bytes are Base64."""
    if type_.kind == "json":
        return json_column(values)
    if type_.kind == "binary":
        return type_, each(values, _bytes_of, reasons, pa.binary())
    texts = each(values, _text_of, reasons)
    with values_hidden():  # The column may be a private one.
        array = converted(texts, _TEXT, type_, reasons)
    return type_, from_text(array, type_) if array.type == pa.string() else array.cast(type_.arrow)


def _bytes_of(value: Any) -> bytes:
    try:
        return binascii.a2b_base64(value, strict_mode=True)
    except (ValueError, TypeError):
        raise ValueError("it is not Base64") from None


def of_debezium(values: list[Any], type_: ColumnType, reasons: Reasons, *, connector: str, as_strings: bool) -> Typed:
    """`type_` is that of the column in the source's database, which says a number's scale and a time's unit."""
    kind, plain = type_.kind, replace(type_, dialect="", native="", labels=())
    if kind == "decimal":
        return spelled(plain, each(values, lambda value: _decimal(value, type_.scale, as_strings), reasons))
    if kind == "binary":
        return declared(values, ColumnType("binary"), reasons)
    if kind == "array":
        return json_column(values)
    if kind not in ("date", "time", "timestamp", "timestamptz", "interval") or int not in set(map(type, values)):
        kept = kind in ("json", "uuid", "date", "time", "timestamp", "timestamptz", "interval", "float", "integer")
        texts = each(values, _text_of, reasons)
        is_parsed = kind in ("float", "integer", "boolean")
        return (plain, from_text(texts, plain)) if is_parsed else spelled(ColumnType(kind) if kept else _TEXT, texts)
    precision = type_.scale if type_.scale is not None else 0 if connector == "mysql" else 6
    is_fine = precision > 3 or kind == "interval" or (kind == "time" and connector == "mysql")
    digits = 0 if kind == "date" else 9 if precision > 6 else 6 if is_fine else 3

    def number(value: Any) -> int:
        if type(value) is not int or abs(value) >= 2**63:
            raise ValueError("it is no whole number, as the others are")
        if digits == 6 and kind.startswith("timestamp") and value in _LIKE_MILLISECONDS:
            raise ValueError("it looks like milliseconds. If so, write timestamp(3) for it in source.columns")
        return value

    return counted(
        "timestamp" if kind == "timestamptz" else kind, digits, each(values, number, reasons, pa.int64()), reasons
    )


def _decimal(value: Any, scale: int | None, as_strings: bool) -> str:
    if isinstance(value, dict) and isinstance(value.get("scale"), int):
        return decimal_text(_bytes_of(value.get("value")), value["scale"])
    if not isinstance(value, str) or as_strings or re.fullmatch(r"-?\d+\.\d+", value):
        return _text_of(value)
    if scale is None:
        raise ValueError("its scale is not known. Give its type in source.columns, as in decimal(12, 2)")
    try:
        return decimal_text(_bytes_of(value), scale)
    except ValueError:
        raise ValueError("it is no decimal in Base64. If they are strings, set source.decimals: string") from None
