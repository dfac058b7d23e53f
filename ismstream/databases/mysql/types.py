"""MySQL's and MariaDB's column types, to and from ours."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pymysql.constants import FIELD_TYPE, FLAG
from pymysql.converters import escape_string

from ismstream.model.columns import ColumnType, Kind

_BITS = {"tinyint": 8, "smallint": 16, "mediumint": 24, "int": 32, "bigint": 64}
_WITH_SECONDS: dict[str, Kind] = {"time": "time", "datetime": "timestamp", "timestamp": "timestamptz"}
_PLAIN: dict[str, Kind] = {"date": "date", "uuid": "uuid", "json": "json"}
_GEOMETRY = re.compile(r"geom|point|linestring|polygon")
_LABEL_ESCAPES = {"''": "'", "\\\\": "\\", "\\n": "\n", "\\r": "\r", "\\0": "\0"}
_NAMES = {
    FIELD_TYPE.TINY: "tinyint", FIELD_TYPE.SHORT: "smallint", FIELD_TYPE.INT24: "mediumint",
    FIELD_TYPE.LONG: "int", FIELD_TYPE.LONGLONG: "bigint", FIELD_TYPE.FLOAT: "float",
    FIELD_TYPE.DOUBLE: "double", FIELD_TYPE.DATE: "date", FIELD_TYPE.YEAR: "year", FIELD_TYPE.JSON: "json",
    FIELD_TYPE.GEOMETRY: "geometry", FIELD_TYPE.NULL: "longtext",
}  # fmt: skip
_TIMES = {FIELD_TYPE.TIME: "time", FIELD_TYPE.DATETIME: "datetime", FIELD_TYPE.TIMESTAMP: "timestamp"}
_BINARY_CHARSET = 63
_ROW_LIMIT = 60_000  # of the 65,535 bytes that all VARCHAR columns of a row share
_KEY_LIMIT = 3000  # of the 3,072 bytes of an index entry


def from_declaration(native: str) -> ColumnType:
    """Read a type as information_schema spells it, such as `decimal(12,2) unsigned`."""
    name = re.split(r"\W", native)[0]
    base = ColumnType("other", unsigned=native.endswith(("unsigned", "zerofill")), dialect="mysql", native=native)
    if name in ("enum", "set"):
        labels = re.findall(r"'((?:[^']|'')*)'", native)
        plain = (re.sub(r"''|\\[\\nr0]", lambda found: _LABEL_ESCAPES[found[0]], label) for label in labels)
        return replace(base, kind="enum" if name == "enum" else "other", labels=tuple(plain))
    numbers = re.match(r"\w+(?:\((\d+)(?:,(\d+))?\))?", native)
    size, scale = (None if n is None else int(n) for n in (numbers.groups() if numbers else (None, None)))
    if native == "tinyint(1)":
        return replace(base, kind="boolean")
    if name in _BITS:
        return replace(base, kind="integer", size=_BITS[name])
    if name in ("bit", "year"):
        return replace(base, kind="integer", size=size if name == "bit" else 12, unsigned=True)
    if name == "decimal":
        return replace(base, kind="decimal", size=size, scale=scale or 0)
    if name in ("float", "double"):
        return replace(base, kind="float", size=32 if name == "float" else 64, scale=scale)
    if name in _WITH_SECONDS:
        return replace(base, kind=_WITH_SECONDS[name], scale=size or 0)
    if name.endswith(("char", "text")):
        return replace(base, kind="text", size=size)
    if name.endswith(("binary", "blob")) or _GEOMETRY.search(name):
        return replace(base, kind="binary", size=size)
    return replace(base, kind=_PLAIN.get(name, "other"))


def from_field(field: Any) -> ColumnType:
    """The type of a result column that no table declares."""
    sign = " unsigned" if field.flags & FLAG.UNSIGNED else ""
    if field.type_code in (FIELD_TYPE.NEWDECIMAL, FIELD_TYPE.DECIMAL):
        digits = min(65, field.length - bool(field.scale) - (not sign))
        return from_declaration(f"decimal({max(digits, field.scale, 1)},{field.scale})")
    if field.type_code in _TIMES:
        return from_declaration(f"{_TIMES[field.type_code]}({min(field.scale, 6)})")
    if field.type_code == FIELD_TYPE.BIT:
        return from_declaration(f"bit({field.length})")
    if field.type_code in _NAMES:
        name = _NAMES[field.type_code]
        return from_declaration(name + sign if name in _BITS else name)
    return from_declaration("longblob" if field.charsetnr == _BINARY_CHARSET else "longtext")


def declarations(types: Sequence[ColumnType], in_key: Sequence[bool], *, mariadb: bool) -> list[str]:
    room, declared = _ROW_LIMIT, []
    key_room = _KEY_LIMIT // max(1, sum(in_key))
    for type_, keyed in zip(types, in_key, strict=True):
        sql = _declaration(type_, mariadb)
        width = 4 if type_.kind != "binary" else 1
        if keyed and sql in ("json", "longtext", "longblob", "text", "blob"):
            sql = f"{'varchar' if width == 4 else 'varbinary'}({key_room // width})"
        if sql.startswith("var") and type_.size and not keyed:
            if type_.size * width > room:
                sql = "longtext" if width == 4 else "longblob"
            else:
                room -= type_.size * width
        declared.append(sql if keyed else f"{sql} null")
    return declared


def _declaration(type_: ColumnType, mariadb: bool) -> str:
    if type_.kind == "enum" and type_.labels and not any(label.endswith(" ") for label in type_.labels):
        return "enum(" + ", ".join(f"'{escape_string(label)}'" for label in type_.labels) + ")"
    if type_.dialect == "mysql" and re.fullmatch(r"\w+(\([\d,]+\))?[a-z ]*|set\(('[^'\\]*',?)*\)", type_.native):
        # TEXT limits count bytes, and the source's character set may take fewer than utf8mb4.
        return "longtext" if type_.native.endswith("text") else type_.native
    size, scale = type_.size, type_.scale or 0
    match type_.kind:
        case "integer":
            name = next(name for name, bits in _BITS.items() if bits >= (size or 64))
            return f"{name} unsigned" if type_.unsigned else name
        case "decimal" if size is None:
            return "decimal(65, 30)"
        case "decimal" if size and max(size - min(scale, 0), scale) <= 65 and scale <= (38 if mariadb else 30):
            return f"decimal({max(size - min(scale, 0), scale):d}, {max(scale, 0):d})"
        case "float":
            return "float" if size == 32 else "double"
        case "text" if size:
            return f"varchar({size:d})"
        case "binary":
            return "longblob"
        case "time":
            return "time(6)"
        case "timestamp" | "timestamptz":
            return "datetime(6)"  # TIMESTAMP ends in 2038, so zoned values are kept as UTC.
        case "uuid":
            return "char(36)"  # MariaDB's UUID type refuses some 128-bit values that PostgreSQL holds.
        case "json" | "array":
            return "json"
        case "boolean" | "date":
            return type_.kind
    return "longtext"
