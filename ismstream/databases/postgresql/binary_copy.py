"""COPY's binary format, which the server reads a third faster than CSV, but only in its columns' very types."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
from pgpq import ArrowToPostgresBinaryEncoder
from psycopg.postgres import types

# A column's type: the Arrow type that it takes, and the one that is encoded as it.
_FORMS = {
    types[name].oid: forms
    for name, forms in {
        "int2": (pa.int64(), pa.int16()),
        "int4": (pa.int64(), pa.int32()),
        "int8": (pa.int64(),) * 2,
        "bool": (pa.bool_(),) * 2,
        "float4": (pa.float32(),) * 2,
        "float8": (pa.float64(),) * 2,
        "text": (pa.string(),) * 2,
        "varchar": (pa.string(),) * 2,
        "bpchar": (pa.string(),) * 2,
        "bytea": (pa.binary(),) * 2,
        "date": (pa.date32(),) * 2,
        "timestamp": (pa.timestamp("us"),) * 2,
        "timestamptz": (pa.timestamp("us", "UTC"),) * 2,
    }.items()
}
_PIECE = 2**18  # bytes
_NUMERIC = types["numeric"].oid


def _form(given: pa.DataType, oid: int) -> pa.DataType | None:
    if oid == _NUMERIC:
        return given if pa.types.is_decimal128(given) else None
    taken, encoded = _FORMS.get(oid, (None, None))
    return encoded if given == taken else None


def binary_copy(rows: pa.Table, oids: Sequence[int]) -> Iterator[bytes] | None:
    """Pieces that are encoded while the server reads the ones before. None if a column must be read from text."""
    forms = [_form(given, oid) for given, oid in zip(rows.schema.types, oids, strict=True)]
    if any(form is None for form in forms):
        return None
    rows = rows.cast(pa.schema(zip(rows.column_names, forms, strict=True)))
    encoder = ArrowToPostgresBinaryEncoder(rows.schema)

    def pieces() -> Iterator[bytes]:
        yield encoder.write_header()
        yield from map(encoder.write_batch, rows.to_batches(max(1, _PIECE * rows.num_rows // max(1, rows.nbytes))))
        yield encoder.finish()

    return pieces()
