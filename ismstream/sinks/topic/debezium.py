"""Changes in the envelope that Debezium's connectors write, with their default settings."""

import base64
import json
import math
import re
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import pyarrow as pa

from ismstream.files.records import Register, avro_encoder
from ismstream.model.columns import SERIAL, columns_of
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
from ismstream.sinks.topic.debezium_types import Schema, carried, carried_values, field_schema, struct_schema
from ismstream.sinks.topic.record_parts import Pair

UNAVAILABLE = "__debezium_unavailable_value"
_VERSION = version("ismstream")
_LETTERS = "rcudt"
_AVRO = {"int16": "int", "int32": "int", "int64": "long", "float": "float", "double": "double"}


def _source_schema(connector: str) -> Schema:
    return struct_schema(
        f"io.debezium.connector.{connector}.Source",
        {
            **dict.fromkeys(("version", "connector", "name"), field_schema("string", optional=False)),
            "ts_ms": field_schema("int64", optional=False),
            "snapshot": field_schema("string"),
            **dict.fromkeys(
                ("db", *["schema"] * (connector != "mysql"), "table"), field_schema("string", optional=False)
            ),
            **dict.fromkeys(("txId", "lsn", "serial"), field_schema("int64")),
        },
    )


def _rows(rows: pa.Table, rejected: dict[int, str]) -> list[dict[str, Any]]:
    columns = [carried_values(*column, rejected) for column in columns_of(rows)]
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
) -> tuple[list[list[Pair]], dict[int, str]]:
    """Each change's records, and why some cannot be written. No change may be one of a key or a schema."""
    info, names, rejected = info_of(changes), own_names(changes), dict[int, str]()
    rows, space = changes.select(names), ".".join(map(_avro_name, topic.split(".")))
    if registers[0] and (wrong := [name for name in names if _avro_name(name) != name]):
        raise Misconfigured(
            f"Avro allows only A-Z, a-z, 0-9 and _ in a name, which rules out the column {wrong[0]}",
            "Rename it in the sink's `columns`, or set the format's `schemas` for JSON.",
        )
    fields: dict[str, Schema] = {
        name: carried(type_)[0] | ({"optional": False} if name in info.key else {})
        for name, type_, _ in columns_of(rows)
    }
    connector = next(filter(None, (type_.dialect for _, type_, _ in columns_of(rows))), "postgresql")
    value = struct_schema(f"{space}.Value", fields, optional=True)
    parts = {
        "before": value,
        "after": value,
        "source": _source_schema(connector),
        "op": field_schema("string", optional=False),
        "ts_ms": field_schema("int64"),
    }
    as_value = _encoder(struct_schema(f"{space}.Envelope", parts), registers[1], with_schema=schemas)
    key_schema = struct_schema(f"{space}.Key", {name: fields[name] for name in info.key})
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
    now, records = int(time.time() * 1000), list[list[Pair]]()
    source = {"version": _VERSION, "connector": connector, "name": service, "ts_ms": now, "snapshot": "false"}
    source |= {"db": info.schema} if connector == "mysql" else {"db": info.database, "schema": info.schema}
    source["table"] = info.name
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
