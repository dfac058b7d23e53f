"""Columns as PostgreSQL's binary arrays, which the server reads several times faster than array literals."""

import struct

import psycopg
import pyarrow as pa
import pyarrow.compute as pc
from psycopg.adapt import Dumper

from ismstream.databases.values.text import joined

_YEAR_2000 = 946_684_800_000_000  # from which PostgreSQL counts microseconds
_NULL = struct.pack(">i", -1)


class AsItIs(Dumper):
    """Has no type of its own, so the statement's cast decides how the bytes are read."""

    format = psycopg.pq.Format.BINARY

    def dump(self, obj: bytes) -> bytes:
        return obj


def _big_endian(numbers: pa.Array) -> pa.Array:
    return pc.binary_reverse(numbers.view(pa.binary(numbers.type.byte_width)).cast(pa.binary()))


def elements(array: pa.Array) -> pa.Array:
    """Text, 64-bit integers or timestamps, each after its length."""
    if pa.types.is_timestamp(array.type):
        array = pc.subtract(array.view(pa.int64()), _YEAR_2000)
    data = array.cast(pa.binary()) if array.type == pa.string() else _big_endian(array)
    return pc.binary_join_element_wise(_big_endian(pc.binary_length(data)), data, b"").fill_null(_NULL)


def packed(type_: str, elements: pa.Array) -> bytes:
    dimensions, may_have_nulls, first_index = 1, 1, 1
    oid = psycopg.adapters.types[type_].oid
    return struct.pack(">5i", dimensions, may_have_nulls, oid, len(elements), first_index) + bytes(
        joined(elements, "").as_buffer()
    )
