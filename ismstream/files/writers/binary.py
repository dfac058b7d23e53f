"""Avro containers and Parquet."""

import hashlib
import io
import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import fastavro
import pyarrow as pa

from ismstream.files.records import avro_rows, avro_schema, fit_records
from ismstream.files.streams import Outlet, framed, frames
from ismstream.files.writers.writer import Content, Encoded, FileWriter, Pieces, Sums
from ismstream.model.block import pack, unpack
from ismstream.model.columns import ColumnType, columns_of, make_table
from ismstream.model.errors import Misconfigured
from ismstream.model.parameters import Parameters

_GROUP_PIECES, _GROUP_BYTES = 200, 32 * 2**20  # of a row group
_DIGITS = 38  # the most that Parquet's readers take as a decimal


class AvroWriter(FileWriter):
    def encode(self, rows: pa.Table) -> Encoded:
        return Encoded(*fit_records(rows, avro=True))

    def content(self, rows: pa.Table, records: pa.Table, parameters: Parameters) -> Content:
        schema, file = avro_schema(records, "Row"), io.BytesIO()
        # The same marker for the same schema, so that a later block can follow this head.
        marker = hashlib.sha256(json.dumps(schema).encode()).digest()[:16]
        codec = "deflate" if self.layout.compression == "gzip" else "null"
        fastavro.writer(file, schema, avro_rows(records), codec, sync_marker=marker)
        data = file.getvalue()
        end = data.index(marker) + len(marker)
        return Content(data[:end], data[end:])


class ParquetWriter(FileWriter):
    def encode(self, rows: pa.Table) -> Encoded:
        def carried(type_: ColumnType) -> ColumnType:
            loose = type_.kind == "any" or (type_.kind == "decimal" and (type_.size or 0) > _DIGITS)
            return replace(type_, kind="text", size=None) if loose else type_

        typed = make_table((name, carried(type_), array) for name, type_, array in columns_of(rows))
        return Encoded(*fit_records(typed, avro=True, any_name=True))

    def content(self, rows: pa.Table, records: pa.Table, parameters: Parameters) -> Content:
        import pyarrow.parquet as pq  # Slow to load.

        file = pa.BufferOutputStream()
        pq.write_table(records, file, compression=self.layout.compression or "snappy", store_schema=False)
        return Content(b"", file.getvalue().to_pybytes())

    @property
    def is_rewritten(self) -> bool:
        return True

    def piece(self, rows: pa.Table, records: pa.Table, parameters: Parameters) -> Content:
        return Content(b"", framed(pack([records])))

    def whole(self, pieces: Pieces, parameters: Parameters, sums: Sums) -> Iterator[bytes]:
        import pyarrow.parquet as pq

        file, writer, group = Outlet(), None, list[pa.Table]()
        for frame in chain(frames(pieces()), [b""]):
            group += unpack(frame)
            if writer is None:
                schema = group[0].schema if group else pa.schema([])
                writer = pq.ParquetWriter(
                    file, schema, compression=self.layout.compression or "snappy", store_schema=False
                )
            if group and group[-1].schema != schema:
                raise Misconfigured(
                    "the columns or their types change within a Parquet file", "List the sink's `columns`."
                )
            if group and (not frame or len(group) >= _GROUP_PIECES or sum(one.nbytes for one in group) > _GROUP_BYTES):
                writer.write_table(pa.concat_tables(group))
                group.clear()
            if not frame:
                writer.close()
            yield file.drained()
