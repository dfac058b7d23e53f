"""Python values to and from a PEP 249 driver, and the values that its server would change."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.databases.schema import Column
from ismstream.databases.values.convert import plain_text
from ismstream.databases.values.text import as_text
from ismstream.model.columns import ColumnType, from_text, from_values, to_values
from ismstream.model.errors import Misconfigured

Refusals = Iterator[tuple[pa.Array, str]]
MOMENTS = ("date", "time", "timestamp", "timestamptz")
_KNOWN = (str, int, float, Decimal, date, time, UUID)
_BYTES = (bytes, bytearray, memoryview)
_FRACTION = re.compile(r"(:\d\d:\d\d)(?:(\.\d*[1-9])0*|\.0+)?(?: (?=[+-]))?")


def short_moment(text: str) -> str:
    """Without the final zeros of its fraction, which a column with fewer digits would refuse."""
    return _FRACTION.sub(r"\1\2", text.strip())


def from_driver(values: Sequence[Any], column: Column) -> pa.Array:
    kind = column.type.kind
    allowed = _BYTES if kind == "binary" else _KNOWN + _BYTES if kind == "any" else _KNOWN
    if odd := [value for value in values if value is not None and not isinstance(value, allowed)]:
        raise Misconfigured(
            f"the driver gives the column {column.name} as a {type(odd[0]).__name__}, which may not be exact",
            "Use a `query` that casts it to text, or leaves it out.",
        )
    if kind == "binary":
        return pa.array([None if value is None else bytes(value) for value in values], pa.binary())
    if kind == "any":
        return from_values([None if value is None else _storable(value) for value in values], column.type)
    spell: Callable[[Any], str] = (lambda value: short_moment(str(value))) if kind in MOMENTS else plain_text
    return from_text(pa.array([None if value is None else spell(value) for value in values], pa.string()), column.type)


def _storable(value: Any) -> int | float | str | bytes:
    if isinstance(value, _BYTES):
        return bytes(value)
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return int(value)
    return value if isinstance(value, float) else plain_text(value)


def to_driver(type_: ColumnType, array: pa.Array, *, moments_as_text: bool) -> list[Any]:
    if type_.kind in MOMENTS and (moments_as_text or array.type == pa.string()):
        convert: Callable[[Any], Any] = short_moment if moments_as_text else _PARSERS[type_.kind]
        array = as_text(array)
    elif array.type == pa.float32():
        return list(array.cast(pa.float64()).to_pylist())
    elif type_.kind == "decimal" or (type_.kind == "boolean" and array.type != pa.string()):
        convert = bool if type_.kind == "boolean" else Decimal
    else:
        return to_values(array)
    return [None if value is None else convert(value) for value in to_values(array)]


def _parser(kind: type[date] | type[time]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not re.search(r"\.\d{7}|^24:", text):  # Python would cut the one and wrap the other.
            with suppress(ValueError):
                return kind.fromisoformat(text)
        return text

    return parse


_PARSERS = {"date": _parser(date), "time": _parser(time), "timestamp": _parser(datetime)}
_PARSERS["timestamptz"] = _PARSERS["timestamp"]


def where(array: pa.Array, test: Callable[[Any], object]) -> pa.Array:
    return pa.array([value is not None and bool(test(value)) for value in to_values(array)], pa.bool_())


def not_finite(array: pa.Array, product: str) -> Refusals:
    if pa.types.is_floating(array.type):
        yield pc.invert(pc.is_finite(array)), f"is not a finite number, which {product} cannot store"


def too_many_digits(array: pa.Array, target: ColumnType, digits: int) -> Refusals:
    """For a decimal type with a floating point, which rounds."""

    def count(value: object) -> int:
        return len("".join(map(str, Decimal(str(value)).as_tuple().digits)).strip("0"))

    yield where(array, lambda value: count(value) > digits), f"would be rounded by {target}"


def not_encodable(array: pa.Array, target: ColumnType) -> Refusals:
    """A server puts a question mark for a character that its code page lacks."""
    if target.encoding and array.type == pa.string():
        lost = where(array, lambda text: text.encode(target.encoding, "replace").decode(target.encoding) != text)
        yield lost, f"has a character that the column's code page, {target.encoding}, lacks"
