"""Sorts keys or values by how they are written, and decodes those of each kind together."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property, lru_cache
from itertools import repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import msgspec
import numpy as np

from ismstream.config.project import Registry
from ismstream.kafka.records.avro import AvroReader
from ismstream.kafka.records.connect_json import ERRORS, ConnectJsonReader, why_not_json
from ismstream.kafka.records.fields import ANY, Field, Stored, Unreadable, of_connect
from ismstream.kafka.records.values import as_json
from ismstream.model.errors import Misconfigured
from ismstream.model.table_changes import Numbers

if TYPE_CHECKING:
    from ismstream.kafka.registry import Schemas

_SINGLE_OBJECT, _SCHEMA, _PAYLOAD = b"\xc3\x01", b'{"schema":{', b'},"payload":'
_BOM = b"\xef\xbb\xbf"
_WITHOUT_SCHEMA = Field("", ANY)
_read_json = msgspec.json.Decoder(float_hook=Decimal).decode
Reader = AvroReader | ConnectJsonReader | None  # None for JSON without a schema


@dataclass(frozen=True)
class Piece:
    """Records that have one schema. JSON without one is a list of Python's values."""

    places: Numbers
    field: Field
    values: Stored

    @property
    def has_schema(self) -> bool:
        return self.field is not _WITHOUT_SCHEMA


@dataclass
class Decoded:
    pieces: list[Piece] = field(default_factory=list)
    problems: dict[int, str] = field(default_factory=dict)  # by place. Such a record may be in a piece all the same.


def _head_of(record: bytes) -> bytes:
    """What a record begins with that names its schema, or is it."""
    if record.startswith(_SCHEMA) and record.endswith(b"}") and (end := record.find(_PAYLOAD)) > 0:
        return record[: end + len(_PAYLOAD)]
    length = 5 if record[:1] == b"\0" else 10 if record.startswith(_SINGLE_OBJECT) else 0
    return record[:length] if len(record) >= length else b""


class Decoder:
    """One thread uses it. It raises Unavailable while the registry does not answer."""

    def __init__(self, registry: Registry | None, schema_files: Sequence[Path]) -> None:
        self._registry = registry
        self._reader = lru_cache(maxsize=1000)(self._reader_for)
        self._by_fingerprint = {reader.fingerprint: reader for reader in map(_from_file, schema_files)}

    @cached_property
    def _schemas(self) -> "Schemas":
        if self._registry is None:
            raise Unreadable("it names a schema in a registry, and ismstream.yaml has no schema_registry")
        from ismstream.kafka.registry import Schemas  # Slow to load, and most projects have no registry.

        return Schemas(self._registry)

    def _reader_for(self, head: bytes) -> Reader:
        if head.startswith(_SINGLE_OBJECT):
            if head[2:] not in self._by_fingerprint:
                raise Unreadable(
                    f"no file in source.avro_schemas has its schema, whose fingerprint is {head[2:].hex()}"
                )
            return self._by_fingerprint[head[2:]]
        if head.startswith(_SCHEMA):
            return ConnectJsonReader(of_connect(_read_json(head[len(_SCHEMA) - 1 : 1 - len(_PAYLOAD)])))
        if not head:
            return None
        if (found := self._schemas.find(number := int.from_bytes(head[1:]))) is None:
            raise Unreadable(f"the registry has no schema {number}")
        if found[0] not in ("AVRO", "JSON"):
            raise Unreadable(f"its schema is of the type {found[0]}, and only Avro and JSON are read")
        return AvroReader(list(map(_read_json, found[1]))) if found[0] == "AVRO" else None

    def decode(self, records: Sequence[bytes | None]) -> Decoded:
        decoded, whole = Decoded(), cast(Sequence[bytes], records)
        is_framed = records and None not in records and (head := _head_of(whole[0])) and not head.startswith(_SCHEMA)
        if is_framed and all(map(bytes.startswith, whole, repeat(head))):  # as most are, which spares the loop below
            self._add(decoded, head, np.arange(len(records)), whole)
            return decoded
        groups: dict[bytes, list[int]] = defaultdict(list)
        head, group = b"", groups[b""]
        for place, record in enumerate(records):
            if record is not None:
                if not (head and record.startswith(head) and (head[0] != 123 or record[-1] == 125)):  # { and }
                    group = groups[head := _head_of(record)]
                group.append(place)
        for head, places in groups.items():
            if places:
                own: Any = records if len(places) == len(records) else [records[place] for place in places]
                self._add(decoded, head, np.array(places, np.int64), own)
        return decoded

    def _add(self, decoded: Decoded, head: bytes, places: Numbers, records: Sequence[bytes]) -> None:
        try:
            reader = self._reader(head)
        except ERRORS:  # What looked like the end of the schema was within it.
            reader, head = None, b""
        except Unreadable as error:
            decoded.problems |= dict.fromkeys(places.tolist(), str(error))
            return
        if reader is None:
            self._add_json(decoded, places, [record[len(head) :] for record in records] if head else records)
            return
        if isinstance(reader, AvroReader):
            values, problems = reader.read(records, len(head))
        else:
            values, problems = reader.read([record[len(head) : -1] for record in records])
        decoded.problems |= {int(places[row]): why for row, why in problems.items()}
        decoded.pieces.append(Piece(places, reader.field, values))

    def _add_json(self, decoded: Decoded, places: Numbers, records: Sequence[bytes]) -> None:
        try:
            values = list(map(_read_json, records))
        except ERRORS:
            values = []
            for place, record in zip(places.tolist(), records, strict=True):
                try:
                    values.append(_read_json(record.removeprefix(_BOM)))
                except ERRORS as error:
                    values.append(None)
                    decoded.problems[place] = why_not_json(error)
        # Connect's wrapping, spaced or ordered in another way.
        by_schema: dict[bytes, list[int]] = defaultdict(list)
        for row in [row for row, value in enumerate(values) if type(value) is dict and "payload" in value]:
            if values[row].keys() == {"schema", "payload"} and _is_schema(schema := values[row]["schema"]):
                by_schema[as_json(schema)].append(row)
                values[row] = values[row]["payload"]
        by_schema.pop(b"null", None)
        is_plain = np.ones(len(values), np.bool_)
        for schema, rows in by_schema.items():
            head, is_plain[rows] = _SCHEMA[:-1] + schema + _PAYLOAD[1:], False
            self._add(decoded, head, places[rows], [head + as_json(values[row]) + b"}" for row in rows])
        if is_plain.any():
            plain = [values[row] for row in np.flatnonzero(is_plain).tolist()] if by_schema else values
            decoded.pieces.append(Piece(places[is_plain], _WITHOUT_SCHEMA, plain))


def _is_schema(value: Any) -> bool:
    return value is None or (isinstance(value, dict) and "type" in value)


def _from_file(file: Path) -> AvroReader:
    try:
        return AvroReader([json.loads(file.read_bytes())])
    except (OSError, ValueError, RecursionError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        raise Misconfigured(f"{file.name} in source.avro_schemas cannot be read: {why}", "Give a .avsc file.") from None
