"""A record's schema in Kafka Connect's terms, whether it came as JSON or as Avro, and its values as they are stored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from ismstream.model.table_changes import Mask

DECIMAL = "org.apache.kafka.connect.data.Decimal"
ANY = "any"  # a union, or a record that holds itself
STORED = {
    **dict.fromkeys(("int8", "int16", "int32", "int64"), pa.int64()),
    "boolean": pa.bool_(),
    "float": pa.float32(),
    "double": pa.float64(),
    "string": pa.string(),
    "bytes": pa.binary(),
    "null": pa.null(),
}
_OF_AVRO = {"int": "int32", "long": "int64", "enum": "string", "fixed": "bytes", "record": "struct", "error": "struct"}


class Unreadable(ValueError):
    """It says why, and quotes no value."""


@dataclass(frozen=True)
class Field:
    name: str
    type: str  # one of STORED, struct, array, map or ANY
    logical: str = ""
    parameters: Mapping[str, str] = field(default_factory=dict)
    fields: tuple["Field", ...] = ()  # of a struct; an array's element; a map's key and value
    # How Avro lays it out.
    null_branch: int | None = None
    symbols: tuple[str, ...] = ()
    size: int | None = None


@dataclass(frozen=True)
class Struct:
    """Many values of a struct, field by field."""

    is_there: Mask
    values: Mapping[str, "Stored"]


Stored: TypeAlias = pa.Array | Struct | list[Any]  # A list has arrays, maps or ANY, as Python's values.
Getter = Callable[[Sequence[Any], int, str], list[Any]]  # one field, by its place and name, of structs or None


def by_name(structs: Sequence[Any], _: int, name: str) -> list[Any]:
    return [None if one is None else one.get(name) for one in structs]


def stored(own: Field, values: list[Any], get: Getter = by_name) -> Stored:
    if own.type == "struct":
        is_there = np.array([value is not None for value in values], np.bool_)
        return Struct(
            is_there, {one.name: stored(one, get(values, at, one.name), get) for at, one in enumerate(own.fields)}
        )
    if own.type in ("float", "double") and str in set(map(type, values)):  # JSON has NaN and the infinities as text.
        values = [float(value) if isinstance(value, str) else value for value in values]
    return pa.array(values, STORED[own.type]) if own.type in STORED else values


def of_connect(schema: Any, name: str = "") -> Field:
    """From the schema that Connect's JsonConverter writes."""
    try:
        inner = {"struct": "fields", "array": ("items",), "map": ("keys", "values")}.get(type_ := schema["type"], ())
        if not inner and type_ not in STORED:
            raise Unreadable(f"its schema has the type {type_!r:.40}, which Kafka Connect has not")
        parts = schema[inner] if isinstance(inner, str) else [schema[key] for key in inner]
        fields = tuple(of_connect(one, str(one.get("field", ""))) for one in parts)
        parameters = {key: str(value) for key, value in (schema.get("parameters") or {}).items()}
        return Field(name, type_, str(schema.get("name") or ""), parameters, fields)
    except (KeyError, TypeError, AttributeError):
        raise Unreadable("its schema is not one of Kafka Connect") from None


def of_avro(schema: Any, named: Mapping[str, Any], name: str = "", within: tuple[str, ...] = ()) -> Field:
    """From a schema that fastavro has parsed, with the types that it names."""
    if isinstance(schema, list):
        if len(schema) != 2 or "null" not in schema:
            return Field(name, ANY)
        return replace(of_avro(schema[1 - (at := schema.index("null"))], named, name, within), null_branch=at)
    if isinstance(schema, str):
        if schema in within:
            return Field(name, ANY)
        schema = named.get(schema, {"type": schema})
    type_, fields = schema["type"], []
    if type_ in ("record", "error"):
        fields = [of_avro(one["type"], named, one["name"], (*within, schema["name"])) for one in schema["fields"]]
    elif type_ == "array":
        fields = [of_avro(schema["items"], named, "", within)]
    elif type_ == "map":
        fields = [Field("", "string"), of_avro(schema["values"], named, "", within)]
    logical = schema.get("connect.name") or schema.get("logicalType") or (schema.get("name") if fields else "")
    parameters = {key: str(value) for key, value in (schema.get("connect.parameters") or {}).items()}
    if schema.get("logicalType") == "decimal":
        sizes = {"scale": str(schema.get("scale", 0)), "connect.decimal.precision": str(schema["precision"])}
        logical, parameters = DECIMAL, sizes | parameters
    narrow = schema.get("connect.type") if type_ == "int" and schema.get("connect.type") in ("int8", "int16") else None
    return Field(
        name,
        narrow or _OF_AVRO.get(type_, type_),
        str(logical),
        parameters,
        tuple(fields),
        symbols=tuple(schema.get("symbols", ())),
        size=schema["size"] if type_ == "fixed" else None,
    )
