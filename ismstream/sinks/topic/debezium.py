"""Changes in the envelope that Debezium's PostgreSQL connector writes, with its default settings."""

import base64
import json
import math
import re
import time
from collections.abc import Callable
from decimal import Decimal
from importlib.metadata import version
from typing import Any

import pyarrow as pa

from ismstream.files.records import Register, avro_encoder
from ismstream.model.columns import SERIAL, ColumnType, columns_of, shown, to_values
from ismstream.model.errors import Misconfigured
from ismstream.model.table_changes import (
    COMMITTED_AT,
    DELETE,
    LSN,
    READ,
    TRANSACTION,
    TRUNCATE,
    UPDATE,
    info_of,
    old_rows,
    operations_of,
    own_names,
    unchanged_in,
)

Schema = dict[str, Any]  # in Kafka Connect's terms
Record = tuple[bytes | None, bytes | None]

UNAVAILABLE = "__debezium_unavailable_value"
_VERSION = version("ismstream")
_LETTERS = "rcudt"
_NAMED = {"uuid": "io.debezium.data.Uuid", "json": "io.debezium.data.Json", "enum": "io.debezium.data.Enum"}
_INFINITE = {"date": 2**31 - 1, "timestamp": 9223372036825200000}
_AVRO = {"int16": "int", "int32": "int", "int64": "long", "float": "float", "double": "double"}


def _field(type_: str, name: str = "", *, optional: bool = True, **more: Any) -> Schema:
    return {"type": type_, "optional": optional, **({"name": name, "version": 1} if name else {}), **more}


def _struct(name: str, fields: dict[str, Schema], *, optional: bool = False) -> Schema:
    listed = [{**schema, "field": field} for field, schema in fields.items()]
    return {"type": "struct", "fields": listed, "optional": optional, "name": name}


_SOURCE = _struct(
    "io.debezium.connector.postgresql.Source",
    {
        **dict.fromkeys(("version", "connector", "name"), _field("string", optional=False)),
        "ts_ms": _field("int64", optional=False),
        "snapshot": _field("string"),
        **dict.fromkeys(("db", "schema", "table"), _field("string", optional=False)),
        **dict.fromkeys(("txId", "lsn", "serial"), _field("int64")),
    },
)


def _unscaled(value: Decimal, scale: int) -> bytes:
    sign, digits, exponent = value.as_tuple()
    if not isinstance(exponent, int):
        raise ValueError
    number = (-1) ** sign * int(Decimal((0, digits, exponent + scale)))
    return int(number).to_bytes(number.bit_length() // 8 + 1, signed=True)


def _moment(type_: ColumnType) -> Callable[[Any], int]:
    def number(value: Any) -> int:
        if value in ("infinity", "-infinity"):
            return _INFINITE[type_.kind] * (-1 if value[0] == "-" else 1)
        return int(pa.scalar(value).cast(type_.arrow).value)

    return number


def _micros(text: str) -> int:
    hours, minutes, seconds = text.split(":")
    return (int(hours) * 3600 + int(minutes) * 60) * 10**6 + int(Decimal(seconds) * 10**6)


def _zoned(value: Any) -> str:
    moment = value if value in ("infinity", "-infinity") else pa.scalar(value).cast(pa.timestamp("us", "UTC")).as_py()
    return moment if isinstance(moment, str) else str(moment.isoformat().replace("+00:00", "Z"))


def _variable(value: Any) -> dict[str, Any]:
    exponent = Decimal(value).as_tuple().exponent
    scale = max(0, -exponent) if isinstance(exponent, int) else 0
    return {"scale": scale, "value": _unscaled(Decimal(value), scale)}


def _carried(type_: ColumnType) -> tuple[Schema, Callable[[Any], Any] | None]:
    """A column's schema, and what turns a value into that. All other types go as the database's text."""
    match type_.kind:
        case "boolean":
            return _field("boolean"), None
        case "integer" if type_.arrow == pa.int64():
            return _field(
                f"int{next(bits for bits in (16, 32, 64) if (type_.size or 64) + type_.unsigned <= bits)}"
            ), None
        case "float":
            return _field("float" if type_.size == 32 else "double"), float
        case "binary":
            return _field("bytes"), None
        case "decimal" if type_.size and (scale := type_.scale or 0) >= 0:
            sizes = {"scale": str(scale), "connect.decimal.precision": str(type_.size)}
            schema = _field("bytes", "org.apache.kafka.connect.data.Decimal", parameters=sizes)
            return schema, lambda value: _unscaled(Decimal(value), scale)
        case "decimal":
            parts = {"scale": _field("int32", optional=False), "value": _field("bytes", optional=False)}
            return _struct("io.debezium.data.VariableScaleDecimal", parts, optional=True), _variable
        case "date":
            return _field("int32", "io.debezium.time.Date"), _moment(type_)
        case "timestamp":
            return _field("int64", "io.debezium.time.MicroTimestamp"), _moment(type_)
        case "timestamptz":
            return _field("string", "io.debezium.time.ZonedTimestamp"), _zoned
        case "time":
            return _field("int64", "io.debezium.time.MicroTime"), _micros
    labels: Schema = {"parameters": {"allowed": ",".join(type_.labels)}} if type_.kind == "enum" else {}
    return _field("string", _NAMED.get(type_.kind, ""), **labels), str


def _values(name: str, type_: ColumnType, array: pa.Array, rejected: dict[int, str]) -> list[Any]:
    if type_.kind in _INFINITE and array.type == type_.arrow:
        return to_values(array.view(pa.int32() if type_.kind == "date" else pa.int64()))
    convert, values = _carried(type_)[1], to_values(array)
    for row, value in enumerate(values) if convert else ():
        try:
            values[row] = None if value is None or convert is None else convert(value)
        except (ValueError, ArithmeticError):
            values[row], rejected[row] = None, f"column {name}: Debezium's format cannot hold the value {shown(value)}"
    return values


def _rows(rows: pa.Table, rejected: dict[int, str]) -> list[dict[str, Any]]:
    columns = [_values(*column, rejected) for column in columns_of(rows)]
    return [dict(zip(rows.column_names, values, strict=True)) for values in zip(*columns, strict=True)]


def _avro_name(name: str) -> str:
    return re.sub(r"^(?=\d)|[^A-Za-z0-9_]", "_", name)


def _as_avro(schema: Schema, defined: set[str]) -> Any:
    """As Confluent's converter would, so that it gives the same Connect schema back."""
    name = schema.get("name")
    if schema["type"] != "struct":
        facts = {f"connect.{key}": schema[key] for key in ("name", "version", "parameters") if key in schema}
        facts |= {"connect.type": "int16"} if schema["type"] == "int16" else {}
        if "scale" in (sizes := schema.get("parameters", {})):
            facts |= {"logicalType": "decimal", "scale": int(sizes["scale"])}
            facts |= {"precision": max(facts["scale"], int(sizes["connect.decimal.precision"]))}
        plain = _AVRO.get(schema["type"], schema["type"])
        type_: Any = {"type": plain, **facts} if facts else plain
    elif name in defined:
        type_ = name
    else:
        defined.add(str(name))
        fields = [
            {"name": one["field"], "type": _as_avro(one, defined), **({"default": None} if one["optional"] else {})}
            for one in schema["fields"]
        ]
        type_ = {"type": "record", "name": name, "fields": fields, "connect.name": name}
    return ["null", type_] if schema["optional"] else type_


def _for_json(value: Any) -> Any:
    return base64.b64encode(value).decode()


def _encoder(schema: Schema, register: Register | None, *, with_schema: bool) -> Callable[[Any], bytes]:
    if register:
        return avro_encoder(_as_avro(schema, set()), register)
    encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_for_json).encode
    head, tail = (f'{{"schema":{encode(schema)},"payload":', "}") if with_schema else ("", "")
    return lambda payload: f"{head}{encode(payload)}{tail}".encode()


def debezium_records(
    service: str, topic: str, changes: pa.Table, registers: tuple[Register | None, Register | None], *, schemas: bool
) -> tuple[list[list[Record]], dict[int, str]]:
    """Each change's records, and why some cannot be written. No change may be one of a key or a schema."""
    info, names, rejected = info_of(changes), own_names(changes), dict[int, str]()
    rows, space = changes.select(names), ".".join(map(_avro_name, topic.split(".")))
    if registers[0] and (wrong := [name for name in names if _avro_name(name) != name]):
        raise Misconfigured(
            f"Avro allows only A-Z, a-z, 0-9 and _ in a name, which rules out the column {wrong[0]}",
            "Rename it in the sink's `columns`, or set the format's `schemas` for JSON.",
        )
    fields: dict[str, Schema] = {
        name: _carried(type_)[0] | ({"optional": False} if name in info.key else {})
        for name, type_, _ in columns_of(rows)
    }
    value = _struct(f"{space}.Value", fields, optional=True)
    parts = {
        "before": value,
        "after": value,
        "source": _SOURCE,
        "op": _field("string", optional=False),
        "ts_ms": _field("int64"),
    }
    as_value = _encoder(_struct(f"{space}.Envelope", parts), registers[1], with_schema=schemas)
    key_schema = _struct(f"{space}.Key", {name: fields[name] for name in info.key})
    as_key = _encoder(key_schema, registers[0], with_schema=schemas) if info.key else None
    operations, after = operations_of(changes).tolist(), _rows(rows, rejected)
    before = _rows(old_rows(changes, names), rejected) if info.is_full and UPDATE in operations else None
    for name, mask in unchanged_in(changes).items():
        mark = {"string": UNAVAILABLE, "bytes": UNAVAILABLE.encode()}.get(fields[name]["type"])
        for row in mask.nonzero()[0].tolist():
            after[row][name] = mark
    for name in (name for name in names if fields[name]["type"] in ("float", "double") and not registers[0]):
        for image in (image for image in (*after, *(before or ())) if image[name] and not math.isfinite(image[name])):
            image[name] = json.dumps(image[name])  # JSON has no such numbers.
    now, records = int(time.time() * 1000), list[list[Record]]()
    source = {"version": _VERSION, "connector": "postgresql", "name": service, "ts_ms": now, "snapshot": "false"}
    source |= {"db": info.database, "schema": info.schema, "table": info.name}
    about = [changes[name].to_pylist() for name in (TRANSACTION, LSN, SERIAL)]
    times = changes[COMMITTED_AT].cast(pa.int64()).to_pylist()
    for row, (operation, image, xid, lsn, serial, at) in enumerate(zip(operations, after, *about, times, strict=True)):
        if row in rejected:
            records.append([])
            continue
        own = {"ts_ms": now if at is None else at // 1000, "txId": xid, "lsn": lsn, "serial": serial}
        envelope = {
            "before": image if operation == DELETE else before[row] if before and operation == UPDATE else None,
            "after": image if operation < DELETE else None,
            "source": source | own | ({"snapshot": "true"} if operation == READ else {}),
            "op": _LETTERS[operation],
            "ts_ms": now,
        }
        key = as_key({name: image[name] for name in info.key}) if as_key and operation != TRUNCATE else None
        records.append([(key, as_value(envelope)), *[(key, None)] * (operation == DELETE and key is not None)])
    return records, rejected
