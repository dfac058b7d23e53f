"""PostgreSQL's array literals and JSON lists, taken apart so that each element can be fitted."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ismstream.model.columns import ColumnType

_BOUNDS = re.compile(r"\s*((?:\[-?\d+:-?\d+\])+=)?\s*(?=\{)")
_PIECE = r'\s*(?:([{{}}{0}])|"((?:[^"\\]|\\.)*)"|((?:[^{{}}{0}"\\]|\\.)+))\s*'
_MOST_DIMENSIONS = 6


class _Spelled(str):
    """A JSON number, as it was written."""

    __slots__ = ()


@dataclass
class Array:
    signs: list[str] = field(default_factory=lambda: [""])  # what stands before, between and after the elements
    elements: list[str | None] = field(default_factory=list)

    def add(self, element: str | None) -> None:
        self.elements.append(element)
        self.signs.append("")

    def literal(self, elements: Iterator[str | None], type_: ColumnType) -> str:
        """With the next of these elements in place of its own."""
        first, *rest = (sign.replace(",", _delimiter(type_)) for sign in self.signs)
        return first + "".join(_quoted(next(elements)) + sign for sign in rest)


def element_type(type_: ColumnType) -> ColumnType:
    return replace(type_, kind=type_.element or "text", element=None, native=type_.native.removesuffix("[]"))


def _delimiter(type_: ColumnType) -> str:
    return ";" if type_.native == "box[]" else ","


def _quoted(element: str | None) -> str:
    return "NULL" if element is None else '"' + element.replace("\\", "\\\\").replace('"', '\\"') + '"'


def parse(text: str, source: ColumnType, target: ColumnType) -> Array:
    """Raises ValueError. Whether the dimensions match is left to the server."""
    if source.kind != "json" and (start := _BOUNDS.match(text)):
        array = _from_literal(text, start, _delimiter(source if source.kind == "array" else target))
    else:
        try:
            value = json.loads(text, parse_int=_Spelled, parse_float=_Spelled, parse_constant=_Spelled)
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, list):
            raise ValueError("is not a list")
        _from_list(value, array := Array(), target.element == "json", 1)
    if any(re.search(r"[{,]\{\}", sign) for sign in array.signs):
        raise ValueError("holds an empty list, which an array cannot")
    return array


def _from_literal(text: str, start: re.Match[str], delimiter: str) -> Array:
    array, at, pieces = Array([start[1] or ""]), start.end(), re.compile(_PIECE.format(delimiter), re.DOTALL)
    while at < len(text):
        if not (piece := pieces.match(text, at)):
            raise ValueError("is not an array")
        (sign, quoted, bare), at = piece.groups(), piece.end()
        if sign:
            array.signs[-1] += sign.replace(delimiter, ",")
        elif array.elements and not array.signs[-1]:
            raise ValueError("is not an array")
        else:
            element = quoted if bare is None else re.sub(r"(?<!\\)[ \t\r\n]+$", "", bare)
            is_null = bare is not None and element.upper() == "NULL"
            array.add(None if is_null else re.sub(r"\\(.)", r"\1", element, flags=re.DOTALL))
    return array


def _from_list(values: list[Any], array: Array, of_json: bool, depth: int) -> None:
    if depth > _MOST_DIMENSIONS:
        raise ValueError(f"has more than {_MOST_DIMENSIONS} dimensions")
    array.signs[-1] += "{"
    for at, value in enumerate(values):
        array.signs[-1] += "," * bool(at)
        if isinstance(value, list) and not of_json:
            _from_list(value, array, of_json, depth + 1)
        else:
            array.add(value if value is None or (isinstance(value, str) and not of_json) else _as_json(value))
    array.signs[-1] += "}"


def _as_json(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_as_json(key)}:{_as_json(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_as_json, value)) + "]"
    return value if isinstance(value, _Spelled) else json.dumps(value, ensure_ascii=False)


def to_json(text: str, source: ColumnType) -> str:
    if not text.startswith("{"):
        raise ValueError("is an array that does not start at index 1, which JSON cannot express")

    def spell(element: str | None) -> str:
        if element is None:
            return "null"
        if source.element == "boolean":
            return json.dumps(element == "t")
        is_number = source.element in ("integer", "decimal", "float") and element[-1].isdigit()
        return element if is_number or source.element == "json" else json.dumps(element, ensure_ascii=False)

    array = parse(text, source, source)
    first, *rest = (sign.replace("{", "[").replace("}", "]") for sign in array.signs)
    return first + "".join(spell(element) + sign for element, sign in zip(array.elements, rest, strict=True))
