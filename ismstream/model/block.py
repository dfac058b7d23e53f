"""The block: one fetch, and its form as a Kafka message."""

import base64
import hashlib
import io
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from importlib import resources
from typing import Any, cast

import fastavro
import pyarrow as pa
import pyarrow.compute as pc
from fastavro.schema import fingerprint, to_parsing_canonical_form
from fastavro.validation import ValidationError

from ismstream.model.changes import in_order
from ismstream.model.columns import columns_of
from ismstream.model.errors import Misconfigured

_AVSC = json.loads(resources.files("ismstream").joinpath("block.avsc").read_text())
_SCHEMA = fastavro.parse_schema(_AVSC)
# Format 2 names the tables of a block of changes. Its body has a stream for each.
_TABLES = {"name": "tables", "type": {"type": "array", "items": "string"}}
_SCHEMA_2 = fastavro.parse_schema({**_AVSC, "namespace": "ismstream.format2", "fields": [*_AVSC["fields"], _TABLES]})
_MARKER = b"\xc3\x01"  # Avro's single-object encoding: this marker, the schema's fingerprint, the record
FORMAT_1, FORMAT_2 = (
    _MARKER + bytes.fromhex(fingerprint(to_parsing_canonical_form(schema), "CRC-64-AVRO"))
    for schema in (_SCHEMA, _SCHEMA_2)
)
_SCHEMAS = {FORMAT_1: _SCHEMA, FORMAT_2: _SCHEMA_2}
_IPC = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
ENVELOPE_SIZE = 4096  # more than a message needs beside its body


class NotABlock(ValueError):
    """A message that ismstream did not write."""


@dataclass(frozen=True)
class Block:
    """The rows of one fetch as a Kafka message: the unit of transport, order and commit. See `block.avsc`."""

    service: str
    task: str
    number: int
    generation: int
    period: int
    date: date
    table: str | None
    serial_column: str
    first_serial: int | None
    last_serial: int | None
    row_count: int
    digest: str
    fetched_at: float
    sent_at: float
    end_reached: bool
    body: bytes
    replay_for: Sequence[str] = ()
    routing: str = ""
    part: int = 1
    parts: int = 1
    tables: Sequence[str] = ()  # of a block of changes

    def rows(self) -> pa.Table:
        """The rows of a block on the source topic, in serial order."""
        return in_order(self.tables, unpack(self.body)) if self.tables else unpack(self.body)[0]

    def by_table(self) -> dict[str, pa.Table]:
        """The changes of a block on the source topic, for each table that it names."""
        return dict(zip(self.tables, unpack(self.body), strict=False))

    def encode(self) -> bytes:
        record = {**vars(self), "replay_for": list(self.replay_for), "tables": list(self.tables)}
        for name in ("first_serial", "last_serial"):
            record[name] = None if record[name] is None else str(record[name])
        # Format 1 wherever it will do, so that programs which read the topics need no change.
        message, head = io.BytesIO(), FORMAT_2 if self.tables else FORMAT_1
        message.write(head)
        fastavro.schemaless_writer(message, _SCHEMAS[head], record)
        return message.getvalue()

    @classmethod
    def decode(cls, message: bytes | None) -> "Block":
        if not message or not message.startswith(_MARKER):
            raise NotABlock("it is not an Avro single-object record")
        if (schema := _SCHEMAS.get(message[: len(FORMAT_1)])) is None:
            raise Misconfigured(
                "a message on the topic is in a format that this version does not know",
                "Upgrade ismstream on this host.",
            )
        reader = io.BytesIO(message)
        reader.seek(len(FORMAT_1))
        try:
            record = cast(dict[str, Any], fastavro.schemaless_reader(reader, schema))
            fastavro.validate(record, schema)  # The reader takes an int of any size.
            for name in ("first_serial", "last_serial"):
                record[name] = None if record[name] is None else int(record[name])
        except (EOFError, ValueError, IndexError, OverflowError, ValidationError) as error:
            raise NotABlock("it is damaged") from error
        return cls(**{**record, "replay_for": tuple(record["replay_for"]), "tables": tuple(record.get("tables", ()))})

    def headers(self) -> list[tuple[str, bytes]]:
        """What kcat and Kafka UIs can show without decoding the message."""
        shown = {
            "service": self.service,
            "block": self.number,
            "first_serial": self.first_serial,
            "last_serial": self.last_serial,
        }
        return [(name, str(value).encode()) for name, value in shown.items() if value is not None]

    def split(self, message_limit: int) -> list["Block"]:
        room = message_limit - ENVELOPE_SIZE
        starts = range(0, max(len(self.body), 1), room)
        return [
            replace(self, body=self.body[start : start + room], part=part, parts=len(starts))
            for part, start in enumerate(starts, 1)
        ]

    @staticmethod
    def join(parts: Sequence["Block"]) -> "Block":
        return replace(parts[0], body=b"".join(part.body for part in parts), part=1, parts=1)


class Parts:
    """Joins the parts of blocks from one partition. A writer that was killed or retried leaves unfinished runs."""

    def __init__(self) -> None:
        self._run: list[Block] = []

    def add(self, part: Block) -> Block | None:
        """The whole block, if this is its last part."""
        run = self._run
        if part.part == 1:
            run[:] = [part]
        elif run and part.part == len(run) + 1 and _identity(part) == _identity(run[0]):
            run.append(part)
        if not run or len(run) < run[0].parts:
            return None
        self._run = []
        return Block.join(run)


def _identity(part: Block) -> tuple[object, ...]:
    return (part.task, part.number, part.generation, part.routing, part.parts, part.sent_at)


def pack(tables: Iterable[pa.Table]) -> bytes:
    body = pa.BufferOutputStream()
    for table in tables:
        with pa.ipc.new_stream(body, table.schema, options=_IPC) as stream:
            stream.write_table(table)
    return cast(bytes, body.getvalue().to_pybytes())


def unpack(body: bytes) -> list[pa.Table]:
    reader, tables = pa.BufferReader(body), []
    while reader.tell() < len(body):
        tables.append(pa.ipc.open_stream(reader, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all())
    return tables


def digest(rows: pa.Table, *, ties: bool = False) -> str:
    """A hash of the values alone. With `ties`, rows of one serial may come in any order."""
    if not rows.num_rows:
        return ""
    if ties:
        rows = rows.take(pc.sort_indices(rows, [(pc.field(at), "ascending") for at in range(rows.num_columns)]))
    hashed = hashlib.sha256()
    for _, _, array in columns_of(rows):
        if array.null_count:
            hashed.update(_bytes_of(array.is_null()))
            array = array.drop_null()
        if len(array) and len(array.buffers()) == 3:
            hashed.update(_bytes_of(pc.binary_length(array)))
        hashed.update(_bytes_of(array))
    return hashed.hexdigest()[:32]


def _bytes_of(array: pa.Array) -> Any:
    """The bytes of an array without NULLs, leaving out whatever its buffers hold beyond a slice."""
    if not len(array):
        return b""
    if array.type == pa.bool_():
        array = array.cast(pa.uint8())
    _, *buffers = array.buffers()
    if len(buffers) == 1:
        width = array.type.byte_width
        return buffers[0][array.offset * width : (array.offset + len(array)) * width]
    offsets = memoryview(buffers[0]).cast("B")
    starts = offsets.cast("q") if array.type == pa.large_binary() else offsets.cast("i")
    return buffers[1][starts[array.offset] : starts[array.offset + len(array)]] if buffers[1] else b""


def pack_as_text(rows: pa.Table) -> str:
    """A few rows, for a place in JSON."""
    return base64.b64encode(pack([rows])).decode()


def unpack_text(text: str) -> pa.Table:
    return unpack(base64.b64decode(text))[0]
