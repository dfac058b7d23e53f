"""Avro containers and Parquet, which bring their own types."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import IO, Any, cast

import fastavro
import pyarrow as pa
import pyarrow.compute as pc

from ismstream.files.readers.reader import Damaged, FileReader, check_names
from ismstream.files.readers.seekable import seekable_copy
from ismstream.model.arrow_types import json_texts, typed_array
from ismstream.model.columns import ColumnType, from_values, make_table
from ismstream.model.errors import IsmError

_ROWS, _BYTES = 2000, 4 * 2**20
_LARGEST_BLOCK = 256 * 2**20
_PLAIN = {
    "boolean": pa.bool_(), "int": pa.int64(), "long": pa.int64(), "float": pa.float32(), "double": pa.float64(),
    "bytes": pa.binary(), "fixed": pa.binary(), "string": pa.string(), "enum": pa.string(), "date": pa.date32(),
    **{f"time-{unit}": pa.time64("us") for unit in ("millis", "micros")},
    **{f"timestamp-{unit}": pa.timestamp("us", "UTC") for unit in ("millis", "micros")},
    **{f"local-timestamp-{unit}": pa.timestamp("us") for unit in ("millis", "micros")},
}  # fmt: skip
_MIXABLE = ("int", "long", "float", "double", "string", "bytes")


@contextmanager
def parsing(kind: str) -> Iterator[None]:
    """A library's parser meets damage with errors of any type."""
    try:
        yield
    except IsmError:
        raise
    except Exception as error:
        cause = f"from here on it cannot be read as {kind}: {str(error)[:200] or type(error).__name__}"
        raise Damaged(cause, "Have it sent again, or correct the source's format.") from None


class _Bounded:
    """A damaged length must not be taken at its word."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def read(self, count: int) -> bytes:
        if not 0 <= count <= _LARGEST_BLOCK:
            raise ValueError(f"a block has {count:,} bytes, and the limit is {_LARGEST_BLOCK:,}")
        return self._file.read(count)


def _column(schema: Any, values: list[Any]) -> tuple[ColumnType, pa.Array]:
    options = [one for one in (schema if isinstance(schema, list) else [schema]) if one != "null"]
    if len(options) != 1:
        is_mixed = all(one in _MIXABLE for one in options)
        return (ColumnType("any"), from_values(values, ColumnType("any"))) if is_mixed else json_texts(values)
    about = options[0] if isinstance(options[0], dict) else {"type": options[0]}
    if about.get("logicalType") == "uuid":
        return ColumnType("uuid"), pa.array([value and str(value) for value in values], pa.string())
    if about.get("logicalType") == "decimal":
        return typed_array(pa.array(values, pa.decimal256(about["precision"], about.get("scale", 0))))
    arrow = _PLAIN.get(about.get("logicalType", "")) or _PLAIN.get(about["type"])
    return json_texts(values) if arrow is None else typed_array(pa.array(values, arrow))


class AvroReader(FileReader):
    unzips = False

    def tables(self, file: IO[bytes]) -> Iterator[pa.Table]:
        with parsing("Avro"):
            reader = fastavro.reader(cast(IO[bytes], _Bounded(file)))
            fields, size = cast(dict[str, Any], reader.writer_schema)["fields"], 1
            check_names([field["name"] for field in fields] or [""], "the schema")
            while (records := cast(list[dict[str, Any]], list(islice(reader, size)))) or not self.count:
                rows = make_table(
                    (field["name"], *_column(field["type"], [record[field["name"]] for record in records]))
                    for field in fields
                )
                yield rows
                if not records:
                    return
                size = max(1, min(_ROWS, 4 * size, _BYTES * len(records) // max(1, rows.nbytes)))


class ParquetReader(FileReader):
    unzips = False

    def tables(self, file: IO[bytes]) -> Iterator[pa.Table]:
        import pyarrow.parquet as pq  # Slow to load.

        with seekable_copy(file) as copy, parsing("Parquet"):
            options = {"buffer_size": 2**16, "pre_buffer": False, "page_checksum_verification": True}
            parquet = pq.ParquetFile(copy, coerce_int96_timestamp_unit="us", **options)
            schema, about = parquet.schema_arrow, parquet.metadata
            check_names(schema.names or [""], "the schema")
            size = sum(about.row_group(at).total_byte_size for at in range(about.num_row_groups))
            count = max(1, min(10 * _ROWS, _BYTES * about.num_rows // max(1, size)))
            batches = parquet.iter_batches(count, use_threads=False)
            # INT96 in nanoseconds wraps around after 2262, and in microseconds it is cut. Both together are exact.
            wide = [one.name for one in parquet.schema if one.physical_type == "INT96" and one.path == one.name]
            finer = pq.ParquetFile(copy, **options).iter_batches(count, columns=wide, use_threads=False)
            for batch in batches if about.num_rows else [pa.RecordBatch.from_pylist([], schema)]:
                batch.validate(full=True)
                if wide and batch.num_rows:
                    _check_nanoseconds(batch, next(finer))
                yield make_table(map(_named, schema.names, batch.columns))


def _check_nanoseconds(batch: pa.RecordBatch, finer: pa.RecordBatch) -> None:
    for name in finer.column_names:
        if not pc.multiply(batch[name].view(pa.int64()), 1000).equals(finer[name].view(pa.int64())):
            raise Damaged(f"from here on, field {name}: a time has nanoseconds, which no column holds")


def _named(name: str, array: pa.Array) -> tuple[str, ColumnType, pa.Array]:
    try:
        return name, *typed_array(array)
    except (TypeError, ValueError) as error:
        raise Damaged(f"from here on, field {name}: {error}") from None
