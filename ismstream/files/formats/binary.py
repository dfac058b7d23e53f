"""Avro containers and Parquet."""

import hashlib
import io
import json
from dataclasses import replace

import fastavro
import pyarrow as pa

from ismstream.columns import ColumnType, columns_of, make_table
from ismstream.files.formats.writer import Content, Encoded, FileWriter
from ismstream.parameters import Parameters
from ismstream.records import avro_rows, avro_schema, fit_records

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
