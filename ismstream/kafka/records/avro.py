"""Decodes many Avro records of one schema. Flat ones are read field by field, since fastavro takes 8 µs for each."""

import io
from collections.abc import Sequence
from typing import Any

import fastavro
import numpy as np
import pyarrow as pa
from fastavro.schema import fingerprint, to_parsing_canonical_form

from ismstream.databases.log.spans import values_between
from ismstream.kafka.records.fields import STORED, Field, Stored, Struct, Unreadable, of_avro, stored
from ismstream.model.table_changes import Mask, Numbers

_DAMAGED = "it is not Avro of the schema that it names"
_WIDTHS = {"float": 4, "double": 8, "boolean": 1}
_PADDING = 16  # so that a read just beyond the last record finds bytes


def _without_logical_types(schema: Any) -> Any:
    """Else fastavro makes dates and decimals, and some of those it changes or refuses."""
    if isinstance(schema, list):
        return list(map(_without_logical_types, schema))
    if isinstance(schema, dict):
        return {key: _without_logical_types(value) for key, value in schema.items() if key != "logicalType"}
    return schema


def _is_flat(field: Field) -> bool:
    return all(map(_is_flat, field.fields)) if field.type == "struct" else field.type in STORED


class AvroReader:
    def __init__(self, schemas: Sequence[Any]) -> None:
        """The last is the records' own, and the others are those that it refers to."""
        named: dict[str, Any] = {}
        plain: dict[str, Any] = {}
        try:
            for schema in schemas:
                parsed = fastavro.parse_schema(schema, named)
                self._schema = fastavro.parse_schema(_without_logical_types(schema), plain)
            self.field = of_avro(parsed, named)
            self.fingerprint = bytes.fromhex(fingerprint(to_parsing_canonical_form(parsed), "CRC-64-AVRO"))
        except Exception as error:  # fastavro raises many kinds.
            raise Unreadable(f"its schema is not Avro: {type(error).__name__}: {str(error)[:200]}") from None

    def read(self, records: Sequence[bytes], start: int) -> tuple[Stored, dict[int, str]]:
        """Each record's value begins after so many bytes. Also says which cannot be read."""
        if not _is_flat(self.field):
            return self.read_each(records, start)
        cursors = _Cursors(records, start)
        values = cursors.read(self.field, np.arange(len(records)))
        return values, dict.fromkeys(np.flatnonzero(cursors.is_bad | (cursors.at != cursors.end)).tolist(), _DAMAGED)

    def read_each(self, records: Sequence[bytes], start: int) -> tuple[Stored, dict[int, str]]:
        values, problems = list[Any](), {}
        for row, record in enumerate(records):
            (stream := io.BytesIO(record)).seek(start)
            try:
                value = fastavro.schemaless_reader(stream, self._schema)
                if stream.tell() != len(record):
                    raise EOFError
            except (EOFError, ValueError, IndexError, OverflowError, MemoryError, RecursionError):
                value, problems[row] = None, _DAMAGED
            values.append(value)
        return stored(self.field, values), problems


class _Cursors:
    """A place in each record. Each method reads on in the given rows, and gives NULL for the others."""

    def __init__(self, records: Sequence[bytes], start: int) -> None:
        lengths = np.fromiter(map(len, records), np.int64, len(records))
        self._buffer = pa.py_buffer(b"".join([*records, bytes(_PADDING)]))
        self._data = np.frombuffer(self._buffer, np.uint8)
        self.end: Numbers = np.cumsum(lengths)
        self.at: Numbers = np.minimum(self.end - lengths + start, self.end)
        self.is_bad: Mask = lengths < start

    def _advance(self, rows: Numbers, counts: Numbers | int) -> Numbers:
        """Returns where they were. No cursor leaves its record."""
        before = self.at[rows]
        is_wrong = (counts < 0) | (counts > self.end[rows] - before)
        self.is_bad[rows[is_wrong]] = True
        self.at[rows] = np.where(is_wrong, self.end[rows], before + counts)
        return before

    def _longs(self, rows: Numbers) -> Numbers:
        at = self.at[rows]
        byte = self._data[at]
        bits, lengths, open_ = (byte & 127).astype(np.uint64), np.ones(len(rows), np.int64), np.flatnonzero(byte > 127)
        for count in range(1, 10):
            if not len(open_):
                break
            byte = self._data[at[open_] + count]
            bits[open_] |= (byte & 127).astype(np.uint64) << np.uint64(7 * count)
            lengths[open_] += 1
            open_ = open_[byte > (127 if count < 9 else 1)]
        self.is_bad[rows[open_]] = True
        self._advance(rows, lengths)
        numbers: Numbers = (bits >> np.uint64(1)).view(np.int64) ^ -(bits & np.uint64(1)).view(np.int64)
        return numbers

    def _below(self, rows: Numbers, numbers: Any, limit: int) -> Any:
        is_wrong = (numbers < 0) | (numbers >= limit)
        self.is_bad[rows[is_wrong]] = True
        return np.where(is_wrong, 0, numbers)

    def _mask(self, rows: Numbers) -> Mask:
        mask = np.zeros(len(self.at), np.bool_)
        mask[rows] = True
        return mask

    def _spread(self, rows: Numbers, values: Any) -> pa.Array:
        if len(rows) == len(self.at):
            return pa.array(values)
        (whole := np.zeros(len(self.at), values.dtype))[rows] = values
        return pa.array(whole, mask=~self._mask(rows))

    def read(self, field: Field, rows: Numbers) -> Stored:
        if field.null_branch is not None:
            rows = rows[self._below(rows, self._longs(rows), 2) != field.null_branch]
        if field.type == "struct":
            return Struct(self._mask(rows), {one.name: self.read(one, rows) for one in field.fields})
        if field.type == "null":
            return pa.nulls(len(self.at))
        if field.symbols:
            return pa.array(field.symbols).take(
                self._spread(rows, self._below(rows, self._longs(rows), len(field.symbols)))
            )
        if width := _WIDTHS.get(field.type):
            data = self._data[self._advance(rows, width)[:, None] + np.arange(width)]
            values = self._below(rows, data[:, 0], 2) > 0 if width == 1 else data.view(f"<f{width}")[:, 0]
            return self._spread(rows, values)
        if field.type not in ("string", "bytes"):
            return self._spread(rows, self._longs(rows))
        lengths = self._longs(rows) if field.size is None else field.size
        starts = self.at.copy()
        self._advance(rows, lengths)
        values = values_between(self._buffer, starts, self.at, ~self._mask(rows), pa.binary())
        return self._texts(values) if field.type == "string" else values

    def _texts(self, values: pa.Array) -> pa.Array:
        try:
            return values.cast(pa.string())
        except pa.ArrowInvalid:
            texts = []
            for row, value in enumerate(values.to_pylist()):
                try:
                    texts.append(None if value is None else value.decode())
                except UnicodeDecodeError:
                    self.is_bad[row] = True
                    texts.append(None)
            return pa.array(texts, pa.string())
