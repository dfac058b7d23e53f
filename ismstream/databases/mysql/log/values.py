"""A column of row images as the values that a SELECT gives."""

import zlib
from collections.abc import Callable, Sequence
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ismstream.databases.log.damage import unless_damaged
from ismstream.databases.mysql.log.binary_json import json_text
from ismstream.databases.mysql.log.charsets import Charsets
from ismstream.databases.mysql.log.images import Cells
from ismstream.databases.mysql.log.table_map import BINARY, INTEGERS, decimal_groups
from ismstream.model.columns import ColumnType, from_text
from ismstream.model.table_changes import Numbers

_Piece = str | tuple[Numbers, int]  # a fixed text, or numbers with their count of digits


@unless_damaged("a value")
def values_of(cells: Cells, type_: ColumnType, charsets: Charsets) -> pa.Array:
    column = cells.column
    if column.type in (*INTEGERS, "year", "bit"):
        numbers = _integers(cells)
        array = pa.array(numbers.view(np.uint64) if type_.arrow == pa.uint64() else numbers, mask=cells.nulls)
        return from_text(array.cast(pa.string()), type_) if type_.kind == "boolean" else array
    if column.type in ("float", "double"):
        bits = cells.little()
        floats = bits.astype(np.uint32).view(np.float32) if column.width == 4 else bits.view(np.float64)
        return pa.array(floats, mask=cells.nulls)
    if column.type in ("enum", "set"):
        return _labels(cells, charsets.decode(pa.array(column.labels, pa.binary()), column.collation).to_pylist())
    if column.type == "timestamp":
        return _instants(cells)
    if column.width:
        text = _decimals(cells) if column.type == "decimal" else _moments(cells)
        if column.type == "decimal" and type_.arrow == pa.string():
            text = pc.replace_substring_regex(text, r"^(-?)0*(\d)", r"\1\2")
        return from_text(text, type_)
    return _strings(cells, type_, charsets)


def _integers(cells: Cells) -> Numbers:
    column = cells.column
    if column.type == "bit":
        return cells.big(column.width)
    numbers, spare = cells.little(), 64 - 8 * column.width
    if column.type == "year":
        return np.where(numbers, numbers + 1900, 0)
    return numbers if column.unsigned else numbers << spare >> spare


def _labels(cells: Cells, labels: Sequence[str]) -> pa.Array:
    numbers, places = np.unique(np.where(cells.is_null, 0, cells.little()), return_inverse=True)
    if cells.column.type == "enum":
        texts = [labels[number - 1] if number else "" for number in numbers.tolist()]
    else:
        texts = [",".join(one for bit, one in enumerate(labels) if number >> bit & 1) for number in numbers.tolist()]
    return pa.array(texts, pa.string()).take(pa.array(places, mask=cells.nulls))


def _spelled(cells: Cells, pieces: Sequence[_Piece], signs: Numbers | None = None) -> pa.Array:
    """Texts of one length. With `signs`, each begins with a minus or a zero."""
    count = len(cells.starts)
    letters = [np.where(signs, ord("-"), ord("0")).astype(np.uint8)] if signs is not None else []
    for piece in pieces:
        if isinstance(piece, str):
            letters += [np.full(count, ord(letter), np.uint8) for letter in piece]
            continue
        rest, digits = piece[0].astype(np.uint32), []
        for _ in range(piece[1]):
            rest, before = rest // np.uint32(10), rest
            digits.append((before - rest * np.uint32(10)).astype(np.uint8) + np.uint8(ord("0")))
        letters += digits[::-1]
    bounds = np.arange(count + 1, dtype=np.int32) * len(letters)
    buffers = [pa.array(~cells.is_null).buffers()[1], pa.py_buffer(bounds), pa.py_buffer(np.column_stack(letters))]
    return pa.Array.from_buffers(pa.string(), count, buffers)


def _decimals(cells: Cells) -> pa.Array:
    """The first bit is set in a positive one, and a negative one has all bits flipped."""
    column, pieces, at, count = cells.column, list[_Piece](["0"]), 0, 0
    is_negative = 1 - (cells.big(1) >> 7)
    for digits, width in decimal_groups(column.size, column.scale):
        numbers = cells.big(width, at) ^ (0 if at else 1 << 8 * width - 1) ^ is_negative * (2 ** (8 * width) - 1)
        pieces += ["." * (count == column.size - column.scale), (numbers, digits)]
        at, count = at + width, count + digits
    return _spelled(cells, pieces, is_negative)


def _moments(cells: Cells) -> pa.Array:
    """As text, which also holds zero dates and times beyond a day."""
    column = cells.column
    if column.type == "date":
        days = cells.little()
        return _spelled(cells, [(days >> 9, 4), "-", (days >> 5 & 15, 2), "-", (days & 31, 2)])
    bits = 8 * ((column.scale + 1) // 2)
    if column.type == "time":
        signed = cells.big(column.width) - (1 << 8 * column.width - 1)
        whole, fraction = np.abs(signed) >> bits, np.abs(signed) & (1 << bits) - 1
    else:
        whole, fraction = cells.big(5) - (1 << 39), cells.big(bits // 8, 5)
    rest: list[_Piece] = [":", (whole >> 6 & 63, 2), ":", (whole & 63, 2), "." * bool(bits)]
    rest.append((fraction // 10 ** (column.scale % 2), column.scale))
    if column.type == "time":
        text = _spelled(cells, [(whole >> 12, 3), *rest], (signed < 0).astype(np.int64))
        return pc.replace_substring_regex(text, r"^(-?)0*(\d\d+:)", r"\1\2")
    years, months = np.divmod(whole >> 22, 13)
    return _spelled(
        cells, [(years, 4), "-", (months, 2), "-", (whole >> 17 & 31, 2), " ", (whole >> 12 & 31, 2), *rest]
    )


def _instants(cells: Cells) -> pa.Array:
    scale, width = cells.column.scale, (cells.column.scale + 1) // 2
    micros = cells.big(4) * 10**6 + cells.big(width, 4) * 100 ** (3 - width)
    if not (is_zero := (micros == 0) & ~cells.is_null).any():
        return pa.array(micros, pa.timestamp("us", "UTC"), mask=cells.nulls)
    text = pa.array(micros, pa.timestamp("us"), mask=cells.nulls).cast(pa.string())
    zoned = pc.binary_join_element_wise(pc.utf8_slice_codeunits(text, 0, 19 + bool(scale) + scale), "+00", "")
    return pc.if_else(is_zero, "0000-00-00 00:00:00", zoned)


def _each(array: pa.Array, convert: Callable[[bytes], object], type_: pa.DataType) -> pa.Array:
    return pa.array([None if value is None else convert(value) for value in array.to_pylist()], type_)


def _inflated(value: bytes) -> bytes:
    """MariaDB's COMPRESSED columns have a first byte that says whether and how the rest is."""
    if not value or not value[0]:
        return value[1:]
    return zlib.decompress(value[1 + (value[0] & 7) :], -15 if value[0] & 8 else 15)


def _strings(cells: Cells, type_: ColumnType, charsets: Charsets) -> pa.Array:
    column, array = cells.column, cells.binary()
    if column.is_compressed:
        array = _each(array, _inflated, pa.binary())
    if column.type == "json":
        return _each(array, json_text, pa.string())
    if column.collation != BINARY:
        return charsets.decode(array, column.collation)
    if column.type == "char":  # The log leaves out the zeros at the end.
        array = pc.binary_slice(pc.binary_join_element_wise(array, bytes(column.size), b""), 0, column.size)
    if type_.kind == "uuid":
        return _each(array, lambda value: str(UUID(bytes=value)), pa.string())
    return array if type_.kind == "binary" else charsets.spelled_by_server(array, f"cast(x'{{}}' as {type_.native})")
