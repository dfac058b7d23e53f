"""MySQL's stored JSON as the text that it prints."""

import base64
import json
import struct
from decimal import Decimal

from ismstream.databases.mysql.log.table_map import decimal_groups

_LARGE_ARRAY, _LITERAL, _DOUBLE, _STRING = 3, 4, 11, 12
_INTEGERS = {5: "<h", 6: "<H", 7: "<i", 8: "<I", 9: "<q", 10: "<Q"}
_TIMESTAMP, _DATE, _TIME, _DATETIME, _DECIMAL, _TEXT = 7, 10, 11, 12, 246, 253
_quoted = json.JSONEncoder(ensure_ascii=False).encode


def json_text(stored: bytes) -> str:
    return _value(stored, stored[0], 1) if stored else "null"


def _value(data: bytes, kind: int, at: int) -> str:
    if kind <= _LARGE_ARRAY:
        return _container(data, kind, at)
    if kind == _LITERAL:
        return ("null", "true", "false")[data[at]]
    if kind in _INTEGERS:
        return str(struct.unpack_from(_INTEGERS[kind], data, at)[0])
    if kind == _DOUBLE:
        return _double(struct.unpack_from("<d", data, at)[0])
    return _quoted(_sized(data, at).decode()) if kind == _STRING else _opaque(data[at], _sized(data, at + 1))


def _sized(data: bytes, at: int) -> bytes:
    size = shift = 0
    while True:
        size, shift, at = size | (data[at] & 127) << shift, shift + 7, at + 1
        if data[at - 1] < 128:
            return data[at : at + size]


def _container(data: bytes, kind: int, start: int) -> str:
    """A count and a size, an entry for each key, and one for each value. A small value stands in its entry."""
    (code, width, last_inlined), has_keys = ("I", 4, 8) if kind & 1 else ("H", 2, 6), kind < 2
    [count] = struct.unpack_from(f"<{code}", data, start)
    entries = start + 2 * width + has_keys * count * (width + 2)
    values = []
    for at in range(entries, entries + count * (1 + width), 1 + width):
        is_inlined = _LITERAL <= data[at] <= last_inlined
        place = at + 1 if is_inlined else start + int.from_bytes(data[at + 1 : at + 1 + width], "little")
        values.append(_value(data, data[at], place))
    if not has_keys:
        return f"[{', '.join(values)}]"
    spans = struct.iter_unpack(f"<{code}H", data[start + 2 * width : entries])
    keys = (_quoted(data[start + at : start + at + size].decode()) for at, size in spans)
    return "{" + ", ".join(map("{}: {}".format, keys, values)) + "}"


def _double(number: float) -> str:
    exact = Decimal(repr(number)).normalize()
    point, digits = exact.adjusted() + 1, len(exact.as_tuple().digits)
    if point < -14 or (point > 15 and digits <= point):
        return f"{exact:e}".replace("e+", "e")
    return f"{exact:f}" if digits > point else f"{exact:f}.0"


def _opaque(type_: int, value: bytes) -> str:
    if type_ == _DECIMAL:
        return _decimal(value[0], value[1], value[2:])
    if type_ in (_TIMESTAMP, _DATE, _TIME, _DATETIME):
        signed = int.from_bytes(value, "little", signed=True)
        whole, micros = divmod(abs(signed), 1 << 24)
        rest = f":{whole >> 6 & 63:02}:{whole & 63:02}.{micros:06}"
        if type_ == _TIME:
            return f'"{"-" * (signed < 0)}{whole >> 12:02}{rest}"'
        day = f"{(whole >> 22) // 13:04}-{(whole >> 22) % 13:02}-{whole >> 17 & 31:02}"
        return f'"{day}"' if type_ == _DATE else f'"{day} {whole >> 12 & 31:02}{rest}"'
    if type_ == _TEXT:
        return _quoted(value.decode())
    return _quoted(f"base64:type{type_}:{base64.encodebytes(value).decode().rstrip()}")


def _decimal(size: int, scale: int, value: bytes) -> str:
    is_negative = value[0] < 128
    plain, digits = bytes(byte ^ 255 * is_negative for byte in (value[0] ^ 128, *value[1:])), ""
    for count, width in decimal_groups(size, scale):
        digits, plain = digits + f"{int.from_bytes(plain[:width]):0{count}}", plain[width:]
    whole, fraction = digits[: size - scale].lstrip("0") or "0", digits[size - scale :]
    return "-" * is_negative + whole + "." * bool(scale) + fraction
