"""From a field's stored values to a column: what Kafka Connect's, Debezium's and Avro's logical types mean."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from decimal import Decimal
from itertools import islice
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ismstream.kafka.records.connect_json import MOST_DIGITS, members, scale_of
from ismstream.kafka.records.fields import ANY, DECIMAL, Field, Stored, Struct, Unreadable, stored
from ismstream.model.columns import ColumnType, Kind, from_text, to_values, within_calendar

Typed = tuple[ColumnType, pa.Array]
Reasons = dict[int, str]
_CONNECT, _TIME, _DATA = "org.apache.kafka.connect.data.", "io.debezium.time.", "io.debezium.data."
VARIABLE_DECIMAL = _DATA + "VariableScaleDecimal"
# Each one's kind, and the digits of a second that it counts in.
_COUNTED: dict[str, tuple[Kind, int]] = {
    **dict.fromkeys((_CONNECT + "Date", _TIME + "Date", "date"), ("date", 0)),
    **dict.fromkeys((_CONNECT + "Time", _TIME + "Time", "time-millis"), ("time", 3)),
    **dict.fromkeys((_TIME + "MicroTime", "time-micros"), ("time", 6)),
    _TIME + "NanoTime": ("time", 9),
    **dict.fromkeys((_CONNECT + "Timestamp", _TIME + "Timestamp", "local-timestamp-millis"), ("timestamp", 3)),
    **dict.fromkeys((_TIME + "MicroTimestamp", "local-timestamp-micros"), ("timestamp", 6)),
    **dict.fromkeys((_TIME + "NanoTimestamp", "local-timestamp-nanos"), ("timestamp", 9)),
    "timestamp-millis": ("timestamptz", 3),
    "timestamp-micros": ("timestamptz", 6),
    "timestamp-nanos": ("timestamptz", 9),
    _TIME + "MicroDuration": ("interval", 6),
}
_SPELLED: dict[str, Kind] = {
    _DATA + "Json": "json", _DATA + "Uuid": "uuid", "uuid": "uuid", _TIME + "ZonedTimestamp": "timestamptz",
    _TIME + "Interval": "interval", _TIME + "IsoDate": "date", _TIME + "IsoTime": "time",
    _TIME + "IsoTimestamp": "timestamp",
}  # fmt: skip
_PLAIN = {
    "int8": ColumnType("integer", 16), "int16": ColumnType("integer", 16), "int32": ColumnType("integer", 32),
    "int64": ColumnType("integer", 64), "float": ColumnType("float", 32), "double": ColumnType("float", 64),
    "boolean": ColumnType("boolean"), "string": ColumnType("text"), "bytes": ColumnType("binary"),
    "null": ColumnType("text"),
}  # fmt: skip
# PostgreSQL's infinity as Debezium writes it. Of a date, that is what is left after an overflow.
_INFINITE = {
    9223372036825200000: "infinity", -9223372036825200000: "-infinity", -9223372036832400000: "-infinity",
}  # fmt: skip
_INFINITE_DAYS = {2**31 - 1: "infinity", 1 - 2**31: "-infinity", -2147472692: "infinity", -2147472691: "-infinity"}
_EPOCH = datetime(1970, 1, 1)
as_json = msgspec.json.Encoder(decimal_format="number", enc_hook=bytes).encode


def json_column(values: list[Any]) -> Typed:
    texts = pa.array([None if value is None else as_json(value) for value in values], pa.binary())
    return ColumnType("json"), texts.cast(pa.string())


def each(
    values: list[Any], convert: Callable[[Any], Any], reasons: Reasons, arrow: pa.DataType | None = None
) -> pa.Array:
    """`convert` raises ValueError with what is wrong."""
    for row, value in enumerate(values):
        if value is not None:
            try:
                values[row] = convert(value)
            except ValueError as error:
                values[row], reasons[row] = None, str(error)
    return pa.array(values, arrow or pa.string())


def typed(field: Field, values: Stored, reasons: Reasons) -> Typed:
    """A value that has no meaning becomes NULL, and its reason is added. A nested one becomes JSON."""
    if isinstance(values, Struct) and field.logical == VARIABLE_DECIMAL:
        if [(one.name, one.type) for one in field.fields][1:] != [("value", "bytes")]:
            raise Unreadable(f"the decimal {field.name} does not have the fields scale and value")
        parts = (_python(one, values.values[one.name], reasons) for one in field.fields)
        pairs = [pair if there else None for there, *pair in zip(values.is_there, *parts, strict=True)]
        return ColumnType("decimal"), each(pairs, lambda pair: decimal_text(pair[1], pair[0]), reasons)
    if not isinstance(values, pa.Array):
        return json_column(_python(field, values, reasons))
    if field.logical == DECIMAL and field.type == "bytes":
        return _decimals(field, values, reasons)
    if field.logical in _COUNTED and values.type == pa.int64():
        return counted(*_COUNTED[field.logical], values, reasons)
    if field.logical in _SPELLED and field.type == "string":
        return spelled(ColumnType(_SPELLED[field.logical]), values)
    if field.logical == _DATA + "Bits" and field.type == "bytes":
        return _bits(field, values, reasons)
    return _PLAIN[field.type], values.cast(_PLAIN[field.type].arrow)


def spelled(type_: ColumnType, texts: pa.Array) -> Typed:
    if type_.kind in ("date", "time", "timestamp"):  # Debezium's ISO texts end in Z even without a zone.
        texts = pc.utf8_rtrim(texts, "Z")
    parsed = from_text(texts, type_)
    is_infinite = parsed.type != type_.arrow and pc.any(pc.ends_with(texts, "infinity")).as_py()
    return replace(type_, dialect="postgresql", native=type_.kind) if is_infinite else type_, parsed


def decimal_text(unscaled: bytes | None, scale: int | None) -> str:
    if not unscaled or scale is None or max(abs(scale), len(unscaled)) > MOST_DIGITS:
        raise ValueError("it is no decimal")
    sign, digits, _ = Decimal(int.from_bytes(unscaled, signed=True)).as_tuple()
    return f"{Decimal((sign, digits, -scale)):f}"


def _decimals(field: Field, values: pa.Array, reasons: Reasons) -> Typed:
    scale, given = scale_of(field), field.parameters.get("connect.decimal.precision", "")
    type_ = ColumnType("decimal", int(given) if given.isdecimal() and len(given) < 7 else max(38, scale), scale)
    lengths = np.asarray(pc.binary_length(values).fill_null(-1))
    if pa.types.is_decimal(type_.arrow) and lengths.all() and lengths.max(initial=0) <= 16:
        _, offsets, data = values.buffers()
        starts, wide = np.frombuffer(offsets, np.int32)[values.offset :], np.zeros((len(values), 16), np.uint8)
        for length in np.unique(lengths[lengths > 0]).tolist():
            rows = np.flatnonzero(lengths == length)
            own = np.frombuffer(data, np.uint8)[starts[rows, None] + np.arange(length)[::-1]]
            wide[rows, :length], wide[rows, length:] = own, (own[:, -1:] > 127) * 255
        validity = values.is_valid().buffers()[1]
        array = pa.Array.from_buffers(type_.arrow, len(values), [validity, pa.py_buffer(wide)])
        with suppress(pa.ArrowInvalid):  # A value has more digits than its schema says.
            array.validate(full=True)
            return type_, array
    return type_, each(values.to_pylist(), lambda value: decimal_text(value, scale), reasons)


def _bits(field: Field, values: pa.Array, reasons: Reasons) -> Typed:
    """A length that is too large stands for none."""
    given = field.parameters.get("length", "")
    length = int(given) if given.isdecimal() and len(given) < 7 else 0

    def number(value: bytes) -> int:
        if (found := int.from_bytes(value, "little")).bit_length() > length > 0:
            raise ValueError(f"it has more than {length} bits")
        return found

    if 0 < length <= 64:
        type_ = ColumnType("integer", length, unsigned=True, dialect="mysql", native=f"bit({length})")
        return type_, each(values.to_pylist(), number, reasons, type_.arrow)
    return ColumnType("text"), each(values.to_pylist(), lambda value: f"{number(value):0{length}b}", reasons)


def counted(kind: Kind, digits: int, values: pa.Array, reasons: Reasons) -> Typed:
    """Days, or fractions of a second, since 1970 or since midnight."""
    type_ = ColumnType(kind, scale=None if kind in ("date", "interval") else digits)
    unit = {0: "s", 3: "ms", 6: "us", 9: "ns"}[digits]
    with suppress(pa.ArrowInvalid):  # Arrow refuses what would overflow or be rounded.
        if kind == "date" and within_calendar(days := values.cast(pa.int32()).view(pa.date32())):
            return type_, days
        if kind.startswith("timestamp"):
            moments = values.view(pa.timestamp(unit)).cast(pa.timestamp("us")).view(type_.arrow)
            if within_calendar(moments):
                return type_, moments

    def text(value: int) -> str:
        if infinite := (_INFINITE_DAYS if kind == "date" else _INFINITE if kind != "time" else {}).get(value):
            return infinite
        if kind == "interval":
            return f"{value} microseconds"
        seconds, part = divmod(abs(value) if kind == "time" else value, 10**digits)
        fraction = f".{part:0{digits}}".rstrip("0") * bool(part)
        if kind == "time":
            return f"{'-' * (value < 0)}{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{fraction}"
        try:
            moment = _EPOCH + (timedelta(days=value) if kind == "date" else timedelta(seconds=seconds))
        except OverflowError:
            raise ValueError("it is outside the years 1 to 9999") from None
        return str(moment.date()) if kind == "date" else f"{moment}{fraction}{'+00:00' * (kind == 'timestamptz')}"

    return spelled(type_, each(values.to_pylist(), text, reasons))


def _python(field: Field, values: Stored, reasons: Reasons) -> list[Any]:
    """As JSON is to have them."""
    if isinstance(values, list):
        return values if field.type == ANY else _collections(field, values, reasons)
    if isinstance(values, Struct) and field.logical != VARIABLE_DECIMAL:
        names = [one.name for one in field.fields]
        columns = [_python(one, values.values[one.name], reasons) for one in field.fields]
        rows = zip(values.is_there.tolist(), *columns, strict=True)
        return [dict(zip(names, row, strict=True)) if there else None for there, *row in rows]
    type_, array = typed(field, values, reasons)
    if type_.kind == "decimal":
        return [None if value is None else Decimal(value) for value in to_values(array)]
    if type_.kind == "float":  # JSON has no such numbers.
        return [value if value is None or np.isfinite(value) else str(Decimal(value)) for value in to_values(array)]
    return to_values(array)


def _collections(field: Field, values: list[Any], reasons: Reasons) -> list[Any]:
    is_map = field.type == "map"
    listed = [list(one.items()) if is_map and isinstance(one, dict) else one for one in values]
    owners, items = (
        [row for row, one in enumerate(listed) for _ in one or ()],
        [item for one in listed for item in one or ()],
    )
    inner: Reasons = {}
    parts = [
        _python(one, stored(one, [item[at] for item in items] if is_map else items, members), inner)
        for at, one in enumerate(field.fields)
    ]
    reasons |= {owners[at]: why for at, why in inner.items()}
    has_names = is_map and field.fields[0].type == "string" and None not in parts[0]
    rest = iter(zip(*parts, strict=True) if is_map else parts[0])
    return [None if one is None else (dict if has_names else list)(islice(rest, len(one))) for one in listed]
