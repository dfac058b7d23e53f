"""Prints the reference of every key, from the models: python -m ismstream.config.reference"""

import json
from collections.abc import Iterator
from datetime import date, datetime
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, cast, get_args, get_origin

from pydantic import SecretStr
from pydantic.fields import FieldInfo

from ismstream.config.batch import BatchService
from ismstream.config.custom import CustomService
from ismstream.config.descriptions import descriptions
from ismstream.config.log import LogService
from ismstream.config.project import Settings
from ismstream.config.service import Service
from ismstream.config.timestamp import TimestampService
from ismstream.config.topic import DebeziumService, TopicService
from ismstream.config.values import Section

_HEAD = """# Reference

Every key of `ismstream.yaml` and of a topic config, made from the models by `make generated`.
[Configuration](configuration.md) has examples, and how values are written."""
_PLAIN = {bool: "true or false", int: "whole number", str: "text", SecretStr: "secret", date: "date", datetime: "time"}
_BY_READER = {
    "read_duration": "duration",
    "_size": "size",
    "_share": "share",
    "_permissions": "octal",
    "_handler": "handler",
}
_UNITS: dict[str, dict[str, float]] = {
    "duration": {"d": 86400, "h": 3600, "s": 1},
    "size": {"MB": 2**20},
    "share": {"%": 0.01},
}


def _kind(annotation: Any, found: list[type[Section]], metadata: Any = ()) -> str:
    origin, inner = get_origin(annotation), get_args(annotation)
    readers = (getattr(getattr(one, "func", None), "__name__", "") for one in metadata)
    if named := next((_BY_READER[name] for name in readers if name in _BY_READER), None):
        return named
    if origin is Annotated:
        return _kind(inner[0], found, inner[1:])
    if origin in (Union, UnionType):
        return " or ".join(_kind(one, found) for one in inner if one is not NoneType)
    if origin is Literal:
        return ", ".join(f"`{value}`" for value in inner)
    if origin in (list, tuple, dict):
        return f"{'map' if origin is dict else 'list'} of {_kind(inner[origin is dict], found)}"
    if isinstance(annotation, type) and issubclass(annotation, Section):
        found += [annotation] * (annotation not in found)
        return f"[{annotation.__name__}](#{annotation.__name__.lower()})"
    return _PLAIN.get(annotation, "any")


def _default(field: FieldInfo, kind: str) -> str:
    value = field.default
    if field.is_required() or not isinstance(value, str | int | float) or value == "":
        return "required" * field.is_required()
    for unit, size in _UNITS.get(kind, {}).items():
        if float(value) >= size or unit == "s":
            return f"`{float(value) / size:g}{unit}`"
    return f"`{value if isinstance(value, str) and value.strip() else json.dumps(value)}`"


def reference() -> Iterator[str]:
    yield _HEAD
    titles: dict[type[Section], str] = {
        Settings: "ismstream.yaml.",
        Service: "A topic config.",
        BatchService: "A topic config with `kind: batch`.",
        LogService: "A topic config that [follows a log](log.md).",
        TimestampService: "A topic config that [follows a timestamp](timestamps.md).",
        TopicService: "A topic config that [reads topics](topic-source.md) of JSON or Avro.",
        DebeziumService: "A topic config that [reads Debezium's topics](topic-source.md#debeziums-envelope).",
        CustomService: "A topic config whose source comes from [another package](extending.md).",
    }
    found = list(titles)
    for section in found:  # It grows meanwhile.
        base = cast(type[Section], section.__mro__[1])
        inherited: dict[str, FieldInfo] = base.model_fields if base in found else {}
        shared = f"It is like [{base.__name__}](#{base.__name__.lower()}) in all else." * bool(inherited)
        rows = []
        for name, field in section.model_fields.items():
            if repr(inherited.get(name)) != repr(field):
                kind = _kind(field.annotation, found, field.metadata)
                key = field.alias or name
                rows.append(f"| `{key}` | {kind} | {_default(field, kind)} | {descriptions(section)[key]} |")
        yield f"\n## {section.__name__}"
        yield from (f"\n{text}" for text in [f"{titles.get(section, '')} {shared}".strip()] if text)
        yield from ["\n| Key | Value | Default | Meaning |\n|---|---|---|---|", *rows] if rows else ()


if __name__ == "__main__":
    print("\n".join(reference()))
