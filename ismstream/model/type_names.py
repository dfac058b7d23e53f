"""The SQL names by which a topic config gives a column's type."""

import re
from dataclasses import replace

from ismstream.model.columns import ColumnType

_TYPES = {
    name: type_
    for names, type_ in {
        "text varchar string": ColumnType("text"),
        "boolean bool": ColumnType("boolean"),
        "bigint long": ColumnType("integer", 64),
        "integer int": ColumnType("integer", 32),
        "smallint": ColumnType("integer", 16),
        "decimal numeric": ColumnType("decimal"),
        "double float": ColumnType("float", 64),
        "real": ColumnType("float", 32),
        "date": ColumnType("date"),
        "time": ColumnType("time"),
        "timestamp datetime": ColumnType("timestamp"),
        "timestamptz": ColumnType("timestamptz"),
        "uuid": ColumnType("uuid"),
        "json jsonb": ColumnType("json"),
        "binary bytea blob": ColumnType("binary"),
    }.items()
    for name in names.split()
}


def read_type(text: str) -> ColumnType:
    found = re.fullmatch(r"([a-z]+)(?: *\( *(\d{1,6})(?: *, *(\d{1,4}))? *\))?", text.strip().lower())
    if found and (type_ := _TYPES.get(found[1])):
        size, scale = (None if digits is None else int(digits) for digits in found.groups()[1:])
        if size is None:
            return type_
        if type_.kind == "decimal" and (scale or 0) <= size > 0:
            return replace(type_, size=size, scale=scale or 0)
        if type_.kind == "text" and scale is None:
            return replace(type_, size=size)
        if type_.kind in ("time", "timestamp", "timestamptz") and scale is None and size <= 9:
            return replace(type_, scale=size)
    raise ValueError(
        f"'{text}' is no type. Use text, boolean, integer, bigint, \"decimal(12, 2)\", double, date, time, "
        "timestamp(3), timestamptz, uuid, json or binary"
    )
