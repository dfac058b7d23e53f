"""One value into a target's type: exactly, or a ValueError that says why not.

Servers round, cut and guess in silence, depending on their mode, so nothing is left to them.
"""

import json
import math
import re
import struct
import uuid
from collections.abc import Callable
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any

from ismstream.databases.values import arrays
from ismstream.databases.values.families import converts, family, is_bit_field
from ismstream.databases.values.spelling import read_json
from ismstream.model.columns import FILE, ColumnType
from ismstream.model.date_spellings import AmbiguousDate, as_iso

_NUMBER = re.compile(r"\s*[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d{1,6})?|nan|inf|infinity)\s*", re.IGNORECASE | re.ASCII)
_TIME = re.compile(r"(-?)(\d{1,10}):([0-5]\d)(?::([0-5]\d)(?:\.(\d+))?)?")
# Python takes any character for the separator, and any fraction for one of a second.
_MOMENT = re.compile(r"\d{8}|\d{4}-\d\d-\d\d(?:(?:[Tt _]|.\d\d:\d\d:\d\d[.,]?|[T ]\d{6}[.,])[^.,]*)?")
_DOLLARS = re.compile(r"\s*([-(]?)\$?(-?)((?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d*)?)\)?\s*", re.ASCII)
# A server rounds a fraction of a month, and any that is finer than a microsecond.
_EXACT_FRACTION = re.compile(r"(?<=:\d\d)\.\d+|\.\d{1,6} *(s|sec\w*|min\w*|h\w*|d|days?|w\w*)\b", re.IGNORECASE)
_TRUTH = {"1": True, "t": True, "true": True, "0": False, "f": False, "false": False}
_LAST_SECOND = {"postgresql": 24 * 3600, "mysql": 839 * 3600 - 1}


def integer_range(type_: ColumnType) -> tuple[int, int]:
    bits = type_.size or 64
    return (0, 2**bits - 1) if type_.unsigned else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def is_padded(type_: ColumnType) -> bool:
    """CHAR(n) and BINARY(n), which fill a shorter value up."""
    return (
        re.match(r"(n?char|character|graphic|binary)\(|bpchar", type_.native) is not None and type_.dialect != "sqlite"
    )


def _number(value: Any) -> Decimal:
    if isinstance(value, int | Decimal):
        return Decimal(value)
    if isinstance(value, float) or (isinstance(value, str) and _NUMBER.fullmatch(value)):
        return Decimal(str(value))
    raise ValueError("is not a number")


def _places(number: Decimal) -> int:
    """Digits after the point, without final zeros; negative for a round number such as 1200."""
    _, digits, exponent = number.as_tuple()
    text = "".join(map(str, digits))
    return -int(exponent) - (len(text) - len(text.rstrip("0"))) if number else -1000


def _integer(value: Any, _: ColumnType, target: ColumnType) -> int:
    number = Decimal(value) if isinstance(value, float) else _number(value)
    if not number.is_finite() or _places(number) > 0:
        raise ValueError("is not a whole number")
    low, high = integer_range(target)
    if not low <= number <= high:
        raise ValueError(f"is outside the range of {target}")
    return int(number)


def _decimal(value: Any, _: ColumnType, target: ColumnType) -> str:
    number = _number(value)
    if not number.is_finite():
        if target.dialect not in ("postgresql", "sqlite") or (target.size and number.is_infinite()):
            raise ValueError(f"is not a finite number, which {target} needs")
        return str(number)
    if target.scale is not None and _places(number) > target.scale:
        raise ValueError(f"would be rounded by {target}")
    too_large = target.size and number and number.adjusted() >= target.size - (target.scale or 0)
    if too_large or (target.unsigned and number < 0):
        raise ValueError(f"is outside the range of {target}")
    if target.scale is not None and target.scale >= 0:
        return f"{number:.{target.scale}f}"
    return f"{number:f}"


def _float(value: Any, _: ColumnType, target: ColumnType) -> float:
    """A value fits if the float is that number, or is printed as that number."""
    number = _number(value)
    if not number.is_finite():
        return float(number)
    stored = float(number)
    printed = repr(stored)
    if target.size == 32 and abs(stored) < 2.0**128 - 2.0**103:
        (stored,) = struct.unpack("f", struct.pack("f", stored))
        spellings = (f"{stored:.{digits}g}" for digits in range(1, 10))
        printed = next(text for text in spellings if _reads_as(float(text), stored))
    elif target.size == 32 or math.isinf(stored):
        raise ValueError(f"is outside the range of {target}")
    rounded = target.scale is not None and _places(number) > target.scale
    if rounded or (stored != value and number not in (Decimal(stored), Decimal(printed))):
        raise ValueError(f"would be rounded by {target}")
    return stored


def _reads_as(candidate: float, stored: float) -> bool:
    return abs(candidate) < 2.0**128 - 2.0**103 and struct.pack("f", candidate) == struct.pack("f", stored)


def _boolean(value: Any, source: ColumnType, target: ColumnType) -> int:
    truth = _TRUTH.get(str(value).strip().lower())
    if truth is not None:
        return int(truth)
    if target.dialect not in ("mysql", "sqlite"):
        raise ValueError("is neither true nor false")
    return _integer(value, source, ColumnType("integer", 8 if target.dialect == "mysql" else 64, native=target.native))


def plain_text(value: Any) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise ValueError("is binary, and not UTF-8 text") from None
    return f"{value:f}" if isinstance(value, Decimal) else str(value)


def _text(value: Any, source: ColumnType, target: ColumnType) -> str:
    text = plain_text(int(value) if isinstance(value, bool) and source.dialect == "mysql" else value)
    if is_padded(target) and is_padded(source):
        text = text.rstrip(" ")
    if target.size is not None and len(text) > target.size:
        raise ValueError(f"has {len(text)} characters, too long for {target}")
    if is_padded(target) and text.endswith(" "):
        raise ValueError(f"ends in a space, which {target} does not keep")
    return text


def _binary(value: Any, source: ColumnType, target: ColumnType) -> bytes:
    if source.kind == "uuid" and target.size == 16:
        return uuid.UUID(_uuid(value, source, target)).bytes
    if source.dialect == FILE and re.fullmatch(r"\\x[0-9A-Fa-f]*", value) and len(value) % 2 == 0:
        value = bytes.fromhex(value[2:])
    data = value if isinstance(value, bytes) else plain_text(value).encode()
    if target.size is not None and len(data) > target.size:
        raise ValueError(f"has {len(data)} bytes, too long for {target}")
    if is_padded(target) and len(data) != target.size:
        raise ValueError(f"has {len(data)} bytes, and {target} would add zeros")
    return data


def _check_fraction(digits: str, target: ColumnType) -> None:
    if len(digits.rstrip("0")) > (6 if target.scale is None else target.scale):
        raise ValueError(f"has a fraction of a second that {target} would round")


def _fraction_in(text: str) -> str:
    found = re.search(r"(?::\d\d|[T ]\d{6})[.,](\d+)", text)
    return found[1] if found else ""


def _moment(value: Any, source: ColumnType, target: ColumnType) -> str:
    """A date or a timestamp. Where only one side has a zone, the other side's wall time is UTC."""
    text = plain_text(value).strip()
    _check_fraction(_fraction_in(text), target)
    try:
        text = as_iso(text) if source.dialect == FILE else text
        if not isinstance(value, date) and not _MOMENT.fullmatch(text):
            raise ValueError
        moment = datetime.fromisoformat(text)
        moment = moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
    except AmbiguousDate:
        advice = "Give the field a `format` in source.format.fields, such as dd/MM/yyyy"
        raise ValueError(f"could have its day or its month first. {advice}") from None
    except (ValueError, OverflowError):
        # Such as `infinity`, a year BC or a zero date: values that only their own kind of database has.
        if source.kind == target.kind and target.dialect in (source.dialect, "sqlite"):
            return text
        advice = ". For such a spelling, give the field a `format` in source.format.fields" * (source.dialect == FILE)
        raise ValueError(f"is not a date that {target} can hold{advice}") from None
    if target.kind == "date":
        if moment.time() != time():
            raise ValueError("has a time of day, which a date column would drop")
        return moment.date().isoformat()
    beyond = _fraction_in(text)[6:].rstrip("0")  # the digits that Python does not keep
    spelled = moment.isoformat(" ", "microseconds" if beyond else "auto") + beyond
    return spelled + ("+00:00" if target.kind == "timestamptz" and target.dialect != "mysql" else "")


def _time(value: Any, source: ColumnType, target: ColumnType) -> str:
    text = plain_text(value).strip()
    _check_fraction(_fraction_in(text), target)
    if target.kind == "interval" and (source.kind == "interval" or not _NUMBER.fullmatch(text)):
        if "." in _EXACT_FRACTION.sub("", text):
            raise ValueError(f"has a fraction that {target} may round. Write it in a smaller unit")
        return text
    found = _TIME.fullmatch(text)
    if not found:
        raise ValueError("is not a time in the form 13:45:59")
    sign, hours, minutes, seconds, fraction = found.groups("0")
    total = int(hours) * 3600 + int(minutes) * 60 + int(seconds)
    beyond_day = target.dialect == "postgresql" and (sign or (total == 24 * 3600 and int(fraction)))
    if beyond_day or total > _LAST_SECOND.get(target.dialect, total):
        raise ValueError(f"is outside the range of {target}")
    return text


def _uuid(value: Any, _: ColumnType, __: ColumnType) -> str:
    try:
        return str(uuid.UUID(bytes=value) if isinstance(value, bytes) else uuid.UUID(str(value)))
    except ValueError:
        raise ValueError("is not a UUID") from None


def _json(value: Any, source: ColumnType, target: ColumnType) -> str:
    text = plain_text(value)
    if source.kind == "array" and source.dialect == "postgresql":
        text = arrays.to_json(text, source)
    try:
        if target.native == "jsonb":
            read_json(text)
        else:
            json.loads(text, parse_int=str, parse_float=str, parse_constant=int)
    except KeyError:
        raise ValueError(f"repeats a key, of which {target} would keep only the last") from None
    except (ValueError, ArithmeticError, RecursionError):
        raise ValueError("is not JSON") from None
    return text


def _money(value: Any, source: ColumnType, target: ColumnType) -> str:
    """As a plain number, which the server then spells in its currency."""
    if isinstance(value, str) and (found := _DOLLARS.fullmatch(value)):
        value = "-" * bool(found[1] or found[2]) + found[3].replace(",", "")
    return _decimal(value, source, ColumnType("decimal", scale=target.scale, native=target.native))


def _amount(text: str, source: ColumnType) -> Decimal | str:
    """Every locale prints all the digits of a money value, and a minus or brackets if it is negative."""
    if source.scale is None:
        return text
    sign, digits = "-" * ("-" in text or "(" in text), re.sub(r"\D", "", text)
    return Decimal(f"{sign}{digits}e-{source.scale}")


def _bits(value: Any, source: ColumnType, target: ColumnType) -> str:
    if is_bit_field(source):
        value = f"{int(value):0{source.size}b}"
    text = str(int(value)) if isinstance(value, bool) else value
    if not (isinstance(text, str) and re.fullmatch("[01]*", text)):
        raise ValueError("is not a string of bits")
    if target.size and (len(text) > target.size or (len(text) < target.size and "varying" not in target.native)):
        raise ValueError(f"has {len(text)} bits, and {target} has {target.size}")
    return text


def _enum(value: Any, _: ColumnType, target: ColumnType) -> str:
    # MySQL would take another letter case, or a number as a position.
    if target.dialect == "mysql" and plain_text(value) not in target.labels:
        raise ValueError(f"is not a label of {target}")
    return plain_text(value)


def _other(value: Any, source: ColumnType, target: ColumnType) -> str:
    text = plain_text(value)
    if target.dialect != "mysql" or not target.native.startswith("set("):
        return text
    # MySQL would take another letter case, drop a repeat, or read a number as a bit mask.
    members = text.split(",") if text else []
    stored = [label for label in target.labels if label in members]
    if stored != members and not (source.native.startswith("set(") and len(stored) == len(members)):
        raise ValueError(f"does not list labels of {target}, in their order")
    return ",".join(stored)


_CONVERTERS: dict[str, Callable[[Any, ColumnType, ColumnType], Any]] = {
    "boolean": _boolean, "integer": _integer, "decimal": _decimal, "float": _float, "text": _text,
    "binary": _binary, "date": _moment, "timestamp": _moment, "timestamptz": _moment, "time": _time,
    "interval": _time, "uuid": _uuid, "json": _json, "enum": _enum, "money": _money, "bits": _bits,
    "array": _other, "other": _other,
}  # fmt: skip


def converter(source: ColumnType, target: ColumnType) -> Callable[[Any], Any]:
    given, wanted = family(source), family(target)
    convert = _CONVERTERS[wanted]

    def refuse(_: Any) -> None:
        raise ValueError(f"is of type {source}, which has no exact form in {target}. Convert it in `columns`")

    if not converts(source, target):
        return refuse
    if given == "money" and wanted in ("boolean", "integer", "decimal", "float", "money"):
        return lambda value: convert(_amount(value, source), source, target)
    if given == "bits" and is_bit_field(target):
        return lambda value: int(_bits(value, source, target), 2)
    return lambda value: convert(value, source, target)
