"""Column types and values as Debezium's connectors write them, with their default settings."""

from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from typing import Any

import pyarrow as pa

from ismstream.model.columns import ColumnType, shown, to_values

Schema = dict[str, Any]  # in Kafka Connect's terms
Carried = tuple[Schema, Callable[[Any], Any] | None]
_NAMED = {"uuid": "io.debezium.data.Uuid", "json": "io.debezium.data.Json", "enum": "io.debezium.data.Enum"}
_INFINITE = {"date": 2**31 - 1, "timestamp": 9223372036825200000}


def field_schema(type_: str, name: str = "", *, optional: bool = True, **more: Any) -> Schema:
    return {"type": type_, "optional": optional, **({"name": name, "version": 1} if name else {}), **more}


def struct_schema(name: str, fields: dict[str, Schema], *, optional: bool = False) -> Schema:
    listed = [{**schema, "field": field} for field, schema in fields.items()]
    return {"type": "struct", "fields": listed, "optional": optional, "name": name}


def _unscaled(value: Decimal, scale: int) -> bytes:
    sign, digits, exponent = value.as_tuple()
    if not isinstance(exponent, int):
        raise ValueError
    number = (-1) ** sign * int(Decimal((0, digits, exponent + scale)))
    return int(number).to_bytes(number.bit_length() // 8 + 1, signed=True)


def _moment(type_: ColumnType, unit: int = 1) -> Callable[[Any], int]:
    def number(value: Any) -> int:
        if value in ("infinity", "-infinity"):
            return _INFINITE[type_.kind] * (-1 if value[0] == "-" else 1)
        return int(pa.scalar(value).cast(type_.arrow).value) // unit

    return number


def _micros(text: str) -> int:
    hours, minutes, seconds = text.lstrip("-").split(":")
    micros = (int(hours) * 3600 + int(minutes) * 60) * 10**6 + int(Decimal(seconds) * 10**6)
    return -micros if text.startswith("-") else micros


def _zoned(value: Any) -> str:
    moment = value if value in ("infinity", "-infinity") else pa.scalar(value).cast(pa.timestamp("us", "UTC")).as_py()
    return moment if isinstance(moment, str) else str(moment.isoformat().replace("+00:00", "Z"))


def _variable(value: Any) -> dict[str, Any]:
    exponent = Decimal(value).as_tuple().exponent
    scale = max(0, -exponent) if isinstance(exponent, int) else 0
    return {"scale": scale, "value": _unscaled(Decimal(value), scale)}


def _in_milliseconds(type_: ColumnType) -> bool:
    if type_.dialect == "mysql":
        return type_.native.partition("(")[0] == "datetime" and (type_.scale or 0) <= 3
    return type_.kind in ("time", "timestamp") and type_.scale is not None and type_.scale <= 3


def _of_mysql(type_: ColumnType) -> Carried | None:
    name, size = type_.native.partition("(")[0], type_.size or 0
    if name == "bit":
        bits = field_schema("bytes", "io.debezium.data.Bits", parameters={"length": str(size)})
        return (
            (bits, lambda value: value.to_bytes((size + 7) // 8, "little"))
            if size > 1
            else (field_schema("boolean"), bool)
        )
    if name == "set":
        return field_schema("string", "io.debezium.data.EnumSet", parameters={"allowed": ",".join(type_.labels)}), str
    if name == "year":
        return field_schema("int32", "io.debezium.time.Year"), None
    if type_.arrow == pa.uint64():
        return carried(replace(type_, kind="decimal", size=20, scale=0))
    return (field_schema("int16"), int) if type_.kind == "boolean" else None


def carried(type_: ColumnType) -> Carried:
    """A column's schema, and what turns a value into that. All other types go as the database's text."""
    if type_.dialect == "mysql" and (own := _of_mysql(type_)):
        return own
    match type_.kind:
        case "boolean":
            return field_schema("boolean"), bool if type_.is_loose else None
        case "integer" if type_.arrow == pa.int64():
            return field_schema(
                f"int{next(bits for bits in (16, 32, 64) if (type_.size or 64) + type_.unsigned <= bits)}"
            ), None
        case "float":
            return field_schema("float" if type_.size == 32 else "double"), float
        case "binary":
            return field_schema("bytes"), None
        case "decimal" if type_.size and (scale := type_.scale or 0) >= 0:
            sizes = {"scale": str(scale), "connect.decimal.precision": str(type_.size)}
            schema = field_schema("bytes", "org.apache.kafka.connect.data.Decimal", parameters=sizes)
            return schema, lambda value: _unscaled(Decimal(value), scale)
        case "decimal":
            parts = {"scale": field_schema("int32", optional=False), "value": field_schema("bytes", optional=False)}
            return struct_schema("io.debezium.data.VariableScaleDecimal", parts, optional=True), _variable
        case "date":
            return field_schema("int32", "io.debezium.time.Date"), _moment(type_)
        case "timestamp" if _in_milliseconds(type_):
            return field_schema("int64", "io.debezium.time.Timestamp"), _moment(type_, 1000)
        case "timestamp":
            return field_schema("int64", "io.debezium.time.MicroTimestamp"), _moment(type_)
        case "timestamptz":
            return field_schema("string", "io.debezium.time.ZonedTimestamp"), _zoned
        case "time" if _in_milliseconds(type_):
            return field_schema("int32", "io.debezium.time.Time"), lambda text: _micros(text) // 1000
        case "time":
            return field_schema("int64", "io.debezium.time.MicroTime"), _micros
    labels: Schema = {"parameters": {"allowed": ",".join(type_.labels)}} if type_.kind == "enum" else {}
    return field_schema("string", _NAMED.get(type_.kind, ""), **labels), str


def carried_values(name: str, type_: ColumnType, array: pa.Array, rejected: dict[int, str]) -> list[Any]:
    if type_.kind in _INFINITE and array.type == type_.arrow and not _in_milliseconds(type_):
        return to_values(array.view(pa.int32() if type_.kind == "date" else pa.int64()))
    convert, values = carried(type_)[1], to_values(array)
    for row, value in enumerate(values) if convert else ():
        try:
            values[row] = None if value is None or convert is None else convert(value)
        except (ValueError, ArithmeticError):
            values[row], rejected[row] = None, f"column {name}: Debezium's format cannot hold the value {shown(value)}"
    return values
