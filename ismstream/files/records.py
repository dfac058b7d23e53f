"""Rows as Avro or JSON records, for topics and files."""

import io
import json
import re
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import Any

import fastavro
import pyarrow as pa
from fastavro.schema import fingerprint, to_parsing_canonical_form

from ismstream.databases.schema import Column, Table
from ismstream.databases.values.fit import Rejection, fit
from ismstream.model.columns import ColumnType, columns_of, for_json, make_table, to_values, type_of
from ismstream.model.errors import Misconfigured

Register = Callable[[str, str], int]  # a schema and its type, to its id in the registry
_AVRO: dict[str, Any] = {
    "boolean": "boolean",
    "integer": "long",
    "binary": "bytes",
    "date": {"type": "int", "logicalType": "date"},
    "timestamp": {"type": "long", "logicalType": "local-timestamp-micros"},
    "timestamptz": {"type": "long", "logicalType": "timestamp-micros"},
    "uuid": {"type": "string", "logicalType": "uuid"},
}
_JSON = {"boolean": ["boolean"], "integer": ["integer"], "float": ["number", "string"], "any": ["number", "string"]}


def _carried(source: ColumnType, avro: bool) -> ColumnType:
    """The type in which a column's values stand in a record. It never depends on the values."""
    plain = ColumnType(source.kind, dialect="kafka")
    match source.kind:
        case "integer" if source.unsigned and source.size == 64:
            return replace(plain, kind="decimal", size=20, scale=0) if avro else replace(plain, size=64, unsigned=True)
        case "decimal" if avro and source.size and source.scale is not None and 0 <= source.scale <= source.size:
            return replace(plain, size=source.size, scale=source.scale)
        case "float":
            return replace(plain, size=source.size)
        case "array":
            return replace(plain, kind="json")
        case kind if kind in _AVRO or kind == "any":
            return plain
    return replace(plain, kind="text")


def fit_records(rows: pa.Table, *, avro: bool, any_name: bool = False) -> tuple[pa.Table, dict[int, Rejection]]:
    columns = {field.name: Column(field.name, _carried(type_of(field), avro)) for field in rows.schema}
    if wrong := [
        name for name in columns if avro and not any_name and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)
    ]:
        raise Misconfigured(
            f"Avro allows only A-Z, a-z, 0-9 and _ in a name, which rules out the column {wrong[0]}",
            "Rename it in the sink's `columns`, or choose a JSON format.",
        )
    fitted, rejected = fit(rows, Table("", "", "", "", columns), None)

    def native(type_: ColumnType, array: pa.Array) -> pa.Array:
        if type_.kind == "decimal":
            return array.cast(pa.decimal256(type_.size, type_.scale))
        return array if type_.kind == "any" else array.cast(type_.arrow)

    return make_table((name, type_, native(type_, array)) for name, type_, array in columns_of(fitted)), rejected


def _avro_types(type_: ColumnType) -> list[Any]:
    match type_.kind:
        case "any":
            return ["long", "double", "string", "bytes"]
        case "float":
            return ["float" if type_.size == 32 else "double"]
        case "decimal":
            return [{"type": "bytes", "logicalType": "decimal", "precision": type_.size, "scale": type_.scale}]
    return [_AVRO.get(type_.kind, "string")]


def _dicts(names: list[str], columns: list[list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]


def avro_schema(rows: pa.Table, name: str) -> dict[str, Any]:
    fields = [{"name": f.name, "type": ["null", *_avro_types(type_of(f))], "default": None} for f in rows.schema]
    return {"type": "record", "name": name, "namespace": "ismstream", "fields": fields}


def avro_rows(rows: pa.Table) -> list[dict[str, Any]]:
    def values(array: pa.Array) -> list[Any]:
        # As numbers, which no library can shift by the host's time zone.
        return to_values(array.view(pa.int64()) if pa.types.is_timestamp(array.type) else array)

    return _dicts(rows.column_names, [values(array) for _, _, array in columns_of(rows)])


def as_avro(rows: pa.Table, name: str, register: Register | None) -> list[bytes]:
    """In Confluent's wire format with a registry, and else in Avro's single-object encoding."""
    return list(map(avro_encoder(avro_schema(rows, name), register), avro_rows(rows)))


def avro_encoder(schema: dict[str, Any], register: Register | None) -> Callable[[Any], bytes]:
    parsed = fastavro.parse_schema(schema)
    if register:
        head = b"\0" + register(json.dumps(schema), "AVRO").to_bytes(4)
    else:
        head = b"\xc3\x01" + bytes.fromhex(fingerprint(to_parsing_canonical_form(parsed), "CRC-64-AVRO"))

    def encode(row: Any) -> bytes:
        body = io.BytesIO()
        fastavro.schemaless_writer(body, parsed, row)
        return head + body.getvalue()

    return encode


def as_json(rows: pa.Table, name: str, register: Register | None) -> list[bytes]:
    head = b""
    if register:
        properties = {f.name: {"type": ["null", *_JSON.get(type_of(f).kind, ["string"])]} for f in rows.schema}
        # Closed, because only then does a registry take a new column for a compatible change.
        schema = {"title": name, "type": "object", "properties": properties, "additionalProperties": False}
        head = b"\0" + register(json.dumps(schema), "JSON").to_bytes(4)
    columns = [
        [value.isoformat() if isinstance(value, datetime) else for_json(value) for value in to_values(array)]
        for _, _, array in columns_of(rows)
    ]
    encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
    return [head + encode(row).encode() for row in _dicts(rows.column_names, columns)]
