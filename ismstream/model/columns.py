"""Column types, and the forms in which their values travel in Arrow.

Every field carries its source type as metadata. Values travel in their native Arrow type where that
holds all of them exactly, and otherwise as the database's own text. A SQLite column whose values are
of several storage classes travels as `MIXED`.
"""

import json
import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from decimal import Decimal, InvalidOperation
from functools import cached_property, lru_cache
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.model.dialects import traits_of
from ismstream.model.errors import BadRow, Misconfigured

Kind = Literal[
    "boolean", "integer", "decimal", "float", "text", "binary", "date", "time", "timestamp",
    "timestamptz", "interval", "uuid", "json", "array", "enum", "other", "any",
]  # fmt: skip
Operation = Literal["insert", "update", "delete", "upsert", "insert_ignore", "update_ignore"]

# One byte for the storage class, then the value. No other column uses this Arrow type.
MIXED = pa.large_binary()
# The columns that a batch job adds to its rows: each record's number, and why it cannot be read.
RECORD, PROBLEM = "#record", "#problem"
# In a file of several kinds of record: each one's kind. Its other columns are named KIND.FIELD.
KIND = "#kind"
# The columns that a block of changes adds: each change's place in the source's order, its table, and what it does.
SERIAL, TABLE, OPERATION = "#serial", "#table", "#operation"
FILE, JSON = "file", "json"  # the dialects of values that come from a file, and from JSON without a schema
_TYPE_KEY = b"ismstream.type"
_FIRST_DAY, _LAST_DAY = -719162, 2932896  # 0001-01-01 and 9999-12-31, in days from 1970
_DAY = 86_400_000_000
_HIDES_VALUES = ContextVar("hides values", default=False)


@dataclass(frozen=True)
class ColumnType:
    kind: Kind
    size: int | None = None  # bits of a number, digits of a decimal, characters of text, bytes of binary
    scale: int | None = None  # digits after the point, of a decimal or of seconds
    unsigned: bool = False
    dialect: str = ""
    native: str = ""  # the type as that dialect declares it
    labels: tuple[str, ...] = ()  # of an enum, or of an array of enums
    element: Kind | None = None  # of an array
    encoding: str = ""  # of text that is stored in a code page

    def __str__(self) -> str:
        return self.native or self.kind

    @property
    def is_loose(self) -> bool:
        """Whether the declared type is only a hint, so that the column may hold any value."""
        return traits_of(self.dialect).has_loose_types

    @cached_property
    def arrow(self) -> pa.DataType:
        """The native Arrow type."""
        match self.kind:
            case "boolean":
                return pa.bool_()
            case "integer":
                return pa.uint64() if self.unsigned and self.size == 64 else pa.int64()
            case "float":
                return pa.float32() if self.size == 32 else pa.float64()
            case "decimal" if self.size and self.scale is not None and 0 <= self.scale <= self.size <= 38:
                return pa.decimal128(self.size, self.scale)
            case "binary":
                return pa.binary()
            case "date":
                return pa.date32()
            case "timestamp" | "timestamptz":
                return pa.timestamp("us", "UTC" if self.kind == "timestamptz" else None)
        return pa.string()


@lru_cache(maxsize=4096)
def _field(name: str, type_: ColumnType, arrow: pa.DataType) -> pa.Field:
    stored = {key: value for key, value in asdict(type_).items() if value not in (None, "")}
    return pa.field(name, arrow, metadata={_TYPE_KEY: json.dumps(stored)})


@lru_cache(maxsize=4096)
def _from_json(text: bytes) -> ColumnType:
    stored = json.loads(text)
    return ColumnType(**{**stored, "labels": tuple(stored.get("labels", ()))})


def type_of(field: pa.Field) -> ColumnType:
    return _from_json(field.metadata[_TYPE_KEY])


def make_table(columns: Iterable[tuple[str, ColumnType, pa.Array]]) -> pa.Table:
    fields, arrays = [], []
    for name, type_, array in columns:
        fields.append(_field(name, type_, array.type))
        arrays.append(array)
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields))


def columns_of(rows: pa.Table) -> list[tuple[str, ColumnType, pa.Array]]:
    return [
        (field.name, type_of(field), column.chunk(0) if column.num_chunks == 1 else column.combine_chunks())
        for field, column in zip(rows.schema, rows.columns, strict=True)
    ]


def numbered(rows: pa.Table, after: int) -> pa.Table:
    numbers = pa.arange(after + 1, after + 1 + rows.num_rows)
    return rows.append_column(_field(RECORD, ColumnType("integer", 64), numbers.type), numbers)


def from_text(text: pa.Array, type_: ColumnType) -> pa.Array:
    """Parse a database's text into the native type, or keep it where that cannot hold every value."""
    if type_.arrow == text.type:
        return text
    try:
        parsed = text.cast(type_.arrow)
    except pa.ArrowInvalid:
        return text
    return parsed if within_calendar(parsed) else text


def within_calendar(array: pa.Array) -> bool:
    """Whether dates lie in the years 1 to 9999, which are all that ISO text and Python can spell."""
    if array.type == pa.date32():
        numbers, day = array.view(pa.int32()), 1
    elif pa.types.is_timestamp(array.type):
        numbers, day = array.view(pa.int64()), _DAY
    else:
        return True
    low, high = extremes(numbers)
    return low is None or (low // day >= _FIRST_DAY and high // day <= _LAST_DAY)


def extremes(array: pa.Array) -> tuple[Any, Any]:
    found = pc.min_max(array)
    return found["min"].as_py(), found["max"].as_py()


def positions_of(mask: pa.Array) -> list[int]:
    """Where it is true."""
    return list(pc.indices_nonzero(mask.fill_null(False)).to_pylist()) if mask.true_count else []


def from_values(values: Sequence[Any], type_: ColumnType) -> pa.Array:
    """Build a column from SQLite's values, each of which may be of any storage class."""
    classes = set(map(type, values)) - {type(None)}
    if not classes:
        return pa.nulls(len(values), type_.arrow)
    if len(classes) == 1:
        return pa.array(values)
    return pa.array([None if value is None else _tagged(value) for value in values], MIXED)


def _tagged(value: int | float | str | bytes) -> bytes:
    if isinstance(value, bytes):
        return b"b" + value
    return {int: b"i", float: b"f", str: b"s"}[type(value)] + str(value).encode()


def _untagged(value: bytes) -> Any:
    tag, body = value[:1], value[1:]
    return body if tag == b"b" else {b"i": int, b"f": float, b"s": str}[tag](body.decode())


def to_values(array: pa.Array) -> list[Any]:
    """Python values. A 32-bit float is the number that its database prints: 0.1, not 0.10000000149."""
    if array.type == MIXED:
        return [None if value is None else _untagged(value) for value in array.to_pylist()]
    if array.type == pa.float32():
        array = array.cast(pa.string()).cast(pa.float64())
    return list(array.to_pylist())


def tighten(rows: pa.Table) -> pa.Table:
    """Give each column the form that these rows alone call for, whichever rows were read beside them."""

    def form(type_: ColumnType, array: pa.Array) -> pa.Array:
        if type_.is_loose or type_.kind == "any":
            loose = array.type == MIXED or array.null_count == len(array)
            return from_values(to_values(array), type_) if loose else array
        return from_text(array, type_) if array.type == pa.string() != type_.arrow else array

    if all(field.type == type_of(field).arrow for field in rows.schema):
        return rows
    tight = make_table((name, type_, form(type_, array)) for name, type_, array in columns_of(rows))
    return tight.replace_schema_metadata(rows.schema.metadata)


def read_serial(value: object) -> int:
    """A serial may be any integer, or a decimal or a text that holds one."""
    if type(value) is int:
        return value
    try:
        number = Decimal(str(value))
        if number.adjusted() < 80 and number == number.to_integral_value():
            return int(number)
    except (InvalidOperation, OverflowError):
        pass
    raise BadRow(f"the serial {str(value)[:80]!r} is not a whole number", "Correct that row at the source.")


def serials_in(rows: pa.Table, column: str) -> list[int]:
    values = rows[column].combine_chunks()
    return list(values.to_pylist() if pa.types.is_integer(values.type) else map(read_serial, to_values(values)))


def row_label(column: str, serial: int, table: str | None) -> str:
    """What a message calls a row."""
    return f"{f'{table}, ' if table else ''}record {serial}" if column == RECORD else f"serial {serial}"


def for_json(value: Any) -> Any:
    """Bytes become hexadecimal, and any other value that JSON lacks becomes text."""
    if isinstance(value, bytes):
        return f"\\x{value.hex()}"
    if value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return f"{value:f}" if isinstance(value, Decimal) else str(value)


def as_dicts(rows: pa.Table) -> list[dict[str, Any]]:
    columns = [map(for_json, to_values(array)) for _, _, array in columns_of(rows)]
    return [dict(zip(rows.column_names, values, strict=True)) for values in zip(*columns, strict=True)]


@contextmanager
def values_hidden() -> Iterator[None]:
    """While rows are read whose private columns are not masked yet."""
    token = _HIDES_VALUES.set(True)
    try:
        yield
    finally:
        _HIDES_VALUES.reset(token)


def unless_hidden(text: str) -> str:
    return "(hidden)" if _HIDES_VALUES.get() else text


def shown(value: Any) -> str:
    """A value in a message."""
    text = repr(value) if isinstance(value, str | bytes) else "NULL" if value is None else str(value)
    return unless_hidden(text if len(text) <= 60 else text[:57] + "...")


def match_name(wanted: str, names: Collection[str]) -> str | None:
    """Find a name exactly, or else in another letter case if that leaves no doubt."""
    if wanted in names:
        return wanted
    alike = [name for name in names if name.casefold() == wanted.casefold()]
    if len(alike) > 1:
        raise Misconfigured(f"the name {wanted} could mean {' or '.join(alike)}", "Spell it exactly.")
    return alike[0] if alike else None


def plain_name(name: str) -> str:
    """What is left of a name however people head a column: `Paid On`, `paid_on` and `PaidOn` are the same."""
    return re.sub(r"[\s_-]+", "", name).casefold()
