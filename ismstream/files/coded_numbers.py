"""A mainframe's packed and zoned numbers, to and from plain text, a column at a time."""

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from ismstream.config.fields import FileField

Bytes = npt.NDArray[np.uint8]
_PLUS, _MINUS, _UNSIGNED = 0xC, 0xD, 0xF
_EBCDIC_SPACE = b"\x40"
# A zoned number that was converted to ASCII as if it were text. Some compilers write p to y for a minus.
_OVERPUNCH = {_UNSIGNED: b"0123456789", _PLUS: b"{ABCDEFGHI", _MINUS: b"}JKLMNOPQR"}
_FROM_ASCII, _TO_ASCII = np.zeros(256, np.uint8), np.zeros(256, np.uint8)
for _zone, _signs in [(_MINUS, b"pqrstuvwxy"), *_OVERPUNCH.items()]:
    _FROM_ASCII[list(_signs)] = _codes = np.arange(10) + (_zone << 4)
    _TO_ASCII[_codes] = list(_signs)


def _matrix(values: pa.Array, width: int) -> Bytes:
    fixed = values.cast(pa.binary()).cast(pa.binary(width))
    return np.frombuffer(fixed.buffers()[1], np.uint8, len(fixed) * width, fixed.offset * width).reshape(-1, width)


def _column(matrix: Bytes) -> pa.Array:
    count, width = matrix.shape
    data = pa.py_buffer(np.ascontiguousarray(matrix))
    return pa.Array.from_buffers(pa.binary(width), count, [None, data]).cast(pa.binary())


def decode(field: FileField, values: pa.Array, space: bytes) -> pa.Array:
    """Blanks and zero bytes become NULL. What is no number becomes `\\x` and its bytes."""
    data, scale = _matrix(values, field.length or 0), field.scale or 0
    if field.type == "packed":
        halves = np.empty((len(data), 2 * data.shape[1]), np.uint8)
        halves[:, 0::2], halves[:, 1::2] = data >> 4, data & 0xF
        digits, signs = halves[:, :-1], halves[:, -1]
        wrong = (digits > 9).any(axis=1)
    else:
        zoned = data if space == _EBCDIC_SPACE else _FROM_ASCII[data]
        digits, signs = zoned & 0xF, zoned[:, -1] >> 4
        wrong = (digits > 9).any(axis=1) | (zoned[:, :-1] < 0xF0).any(axis=1)
    negative = (signs == _MINUS) | (signs == 0xB)
    wrong |= (signs < 0xA) | (negative & (bool(field.format) or not field.signed))
    spelled = np.empty((len(data), 1 + field.digits + bool(scale)), np.uint8)
    whole = 1 + field.digits - scale
    spelled[:, 0], spelled[:, 1:whole] = np.where(negative, ord("-"), ord("0")), digits[:, : whole - 1] + ord("0")
    if scale:
        spelled[:, whole], spelled[:, whole + 1 :] = ord("."), digits[:, whole - 1 :] + ord("0")
    if field.format:
        wrong |= digits[:, : -len(field.format)].any(axis=1)
        spelled = spelled[:, -len(field.format) :]
    texts = _column(spelled).cast(pa.string())
    if not wrong.any():
        return texts
    others = [f"\\x{row.tobytes().hex()}" if row.tobytes().strip(space) and row.any() else None for row in data[wrong]]
    return pc.replace_with_mask(texts, pa.array(wrong), pa.array(others, pa.string()))


def encode(field: FileField, texts: pa.Array, space: bytes) -> pa.Array:
    """`texts` are whole numbers that fit the field, with any point left out."""
    negative = pc.starts_with(texts, "-").fill_null(False).to_numpy(zero_copy_only=False)
    padded = pc.ascii_lpad(pc.ascii_ltrim(texts.fill_null(""), "-"), field.digits, "0")
    digits = _matrix(padded, field.digits) & 0xF
    signs = np.where(negative, _MINUS, _PLUS if field.signed else _UNSIGNED).astype(np.uint8)
    if field.type == "packed":
        halves = np.column_stack([digits, signs])
        data = halves[:, 0::2] << 4 | halves[:, 1::2]
    else:
        data = digits | 0xF0
        data[:, -1] = signs << 4 | digits[:, -1]
        data = data if space == _EBCDIC_SPACE else _TO_ASCII[data]
    return pc.if_else(texts.is_valid(), _column(data), space * data.shape[1])
