"""Decodes many JSON values that share one of Kafka Connect's schemas."""

import binascii
import re
from collections.abc import Sequence
from decimal import Decimal
from operator import attrgetter
from typing import Annotated, Any, Literal

import msgspec

from ismstream.kafka.records.fields import DECIMAL, Field, Stored, Unreadable, by_name, stored

_TYPES: dict[str, Any] = {
    **dict.fromkeys(("int8", "int16", "int32", "int64"), Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]),
    **dict.fromkeys(("float", "double"), float | Literal["NaN", "Infinity", "-Infinity"]),
    "boolean": bool,
    "string": str,
    "bytes": bytes,
    "null": None,
}
ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError, ArithmeticError)
MOST_DIGITS = 20_000


def why_not_json(error: Exception) -> str:
    """msgspec says where, and what it expected. Only for a wrong word does it quote the value."""
    if isinstance(error, RecursionError):
        return "its JSON nests too deeply"
    if isinstance(error, msgspec.ValidationError):
        text = re.sub(r"(?s)^Invalid enum value .*(?= - at )|^Invalid enum value .*", "Expected a number", str(error))
        return f"a value does not fit its type: {text}"
    return f"it is not JSON: {error}" if isinstance(error, msgspec.DecodeError) else "it is not JSON in UTF-8"


class _Unscaled(bytes):
    """A decimal, which Connect writes in Base64 or with `decimal.format=NUMERIC` as a number."""

    scale = 0

    @classmethod
    def of(cls, value: Any) -> "_Unscaled":
        if isinstance(value, str):
            return cls(binascii.a2b_base64(value, strict_mode=True))
        if type(value) not in (int, Decimal) or abs(Decimal(value).adjusted()) + abs(cls.scale) > MOST_DIGITS:
            raise ValueError("Expected a decimal")
        numerator, denominator = value.as_integer_ratio()
        number, rest = divmod(numerator * 10 ** max(0, cls.scale), denominator * 10 ** max(0, -cls.scale))
        if rest:
            raise ValueError(f"Expected a decimal with the scale {cls.scale}")
        return cls(number.to_bytes(number.bit_length() // 8 + 1, signed=True))


def _as_unscaled(type_: Any, value: Any) -> Any:
    return type_.of(value)


def scale_of(field: Field) -> int:
    try:
        if abs(scale := int(field.parameters["scale"])) <= MOST_DIGITS:
            return scale
    except (KeyError, ValueError):
        pass
    raise Unreadable(f"its schema gives the decimal {field.name} no scale")


def _type_for(field: Field, *, decimals_are_bytes: bool) -> Any:
    inner = [_type_for(one, decimals_are_bytes=decimals_are_bytes) for one in field.fields]
    if field.type == "struct":
        members = [(f"f{at}", type_, None) for at, type_ in enumerate(inner)]
        names = {f"f{at}": one.name for at, one in enumerate(field.fields)}
        found: Any = msgspec.defstruct("Value", members, rename=names, gc=False)
    elif field.type == "array":
        found = list[inner[0]]  # type: ignore[valid-type]
    elif field.type == "map":  # Connect writes pairs unless the keys are strings.
        found = dict[str, inner[1]] | list[tuple[inner[0], inner[1]]]  # type: ignore[valid-type]
    elif field.logical == DECIMAL and not decimals_are_bytes:
        found = type("Decimal", (_Unscaled,), {"scale": scale_of(field)})
    else:
        found = _TYPES[field.type]
    return found and found | None


def members(structs: Sequence[Any], at: int, name: str) -> list[Any]:
    """A field of the structs that msgspec or fastavro has made."""
    get = attrgetter(f"f{at}")
    try:
        return list(map(get, structs))
    except AttributeError:
        if any(isinstance(one, dict) for one in structs):
            return by_name(structs, at, name)
        return [None if one is None else get(one) for one in structs]


class ConnectJsonReader:
    def __init__(self, field: Field) -> None:
        self.field = field
        try:
            self._quick, self._thorough = (
                msgspec.json.Decoder(
                    _type_for(field, decimals_are_bytes=are_bytes),
                    dec_hook=_as_unscaled,
                    float_hook=Decimal,
                ).decode
                for are_bytes in (True, False)
            )
        except (TypeError, ValueError) as error:
            raise Unreadable(f"its schema cannot be used: {error}") from None

    def read(self, payloads: Sequence[bytes]) -> tuple[Stored, dict[int, str]]:
        """Also says which cannot be read."""
        problems = {}
        try:
            values = list(map(self._quick, payloads))
        except ERRORS:
            values = []
            for row, payload in enumerate(payloads):
                try:
                    values.append(self._thorough(payload))
                except ERRORS as error:
                    values.append(None)
                    problems[row] = why_not_json(error)
        return stored(self.field, values, members), problems
