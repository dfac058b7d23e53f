"""A file's text as a column of another type, where that needs no call for each value."""

import re
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.model.columns import FILE, ColumnType, positions_of, shown, within_calendar

_EXACT_DIGITS = {32: 6, 64: 15}  # A float prints every number of so many digits as it was read.
_DIGITS = b"0123456789"
_SPELLED = "text with numbers like "
_GROUPS = {" ": "[ \u00a0\u202f]", "'": "['\u2019]"}
_ASCII = {0x2212: "-"} | {ord(sign) + 0xFEE0: sign for sign in "0123456789+-.,()"}  # the true minus, and full widths
_NEGATIVE = re.compile(r"\s*(?:\(([\d.,][^()]*)\)|([\d.,][^-]*)-)\s*")
SEPARATOR_ADVICE = "Set source.format.decimal_separator and thousands_separator as the file has them"


def blanks_as_null(texts: pa.Array) -> pa.Array:
    blank = pc.or_(pc.equal(texts, ""), pc.ascii_is_space(texts))
    return pc.if_else(blank, None, texts) if blank.true_count else texts


def empty_as_null(texts: pa.Array, kind: str) -> pa.Array:
    """For a column that is not text. Older systems write zeros for no date."""
    texts = blanks_as_null(texts)
    if kind not in ("date", "timestamp", "timestamptz") or not pc.starts_with(texts, "00").true_count:
        return texts
    return pc.if_else(pc.match_substring_regex(texts, r"^00[-0/.:T ]*$"), None, texts)


def with_separators(text: ColumnType, decimal: str, thousands: str | None) -> ColumnType:
    """Only a target tells which of a file's columns are numbers, so their type says how numbers are spelled."""
    is_plain = decimal == "." and not thousands
    return text if is_plain else replace(text, native=f"{_SPELLED}1{thousands or ''}234{decimal}5")


def has_separators(text: ColumnType) -> bool:
    return text.native.startswith(_SPELLED)


def _plain(text: str) -> str:
    found = _NEGATIVE.fullmatch(text := text.translate(_ASCII))
    return f"-{found[1] or found[2]}" if found else text


def _with_plain_signs(texts: pa.Array) -> pa.Array:
    """Accountants put a negative number in brackets, and SAP puts its minus last."""
    if pc.all(pc.string_is_ascii(texts)).as_py() is not False:
        ends = pc.ascii_rtrim_whitespace(texts)
        if not (pc.ends_with(ends, "-").true_count or pc.ends_with(ends, ")").true_count):
            return texts
    return pa.array([text and _plain(text) for text in texts.to_pylist()], pa.string())


def with_point(texts: pa.Array, text: ColumnType, reasons: dict[int, str]) -> pa.Array:
    """Numbers in the plain spelling. A value that is spelled otherwise becomes NULL, and its reason is added."""
    texts = _with_plain_signs(texts) if text.dialect == FILE and texts.type == pa.string() else texts
    if not has_separators(text):
        return texts
    example = text.native.removeprefix(_SPELLED)
    thousands, decimal = example[1:-5], example[-2]
    group = _GROUPS.get(thousands, f"[{thousands}]") if thousands else ""
    whole = rf"\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+" if group else r"\d+"
    fits = pc.match_substring_regex(texts, rf"^\s*[+-]?(?:{whole})?(?:[{decimal}]\d*)?(?:[eE][+-]?\d+)?\s*$")
    for row in positions_of(pc.invert(fits)):
        reasons[row] = f"the value {shown(texts[row].as_py())} is not a number like {example}. {SEPARATOR_ADVICE}"
    texts = pc.if_else(fits, texts, None)
    return pc.replace_substring(pc.replace_substring_regex(texts, group, "") if group else texts, decimal, ".")


def parsed(texts: pa.Array, target: ColumnType) -> pa.Array | None:
    """None unless every value is in the plainest spelling, which Arrow reads as `convert.py` does."""
    shortest, longest = (length.as_py() or 0 for length in pc.min_max(pc.binary_length(texts)).values())

    def made_of(signs: bytes) -> bool:
        offsets = memoryview(texts.buffers()[1]).cast("B").cast("i")
        data = memoryview(texts.buffers()[2] or b"")[offsets[texts.offset] : offsets[texts.offset + len(texts)]]
        return not bytes(data).translate(None, _DIGITS + signs)

    with suppress(pa.ArrowInvalid):
        match target.kind:
            case "integer" if made_of(b"-"):
                return texts.cast(pa.int64())
            case "decimal" if target.arrow != pa.string() and longest + (target.scale or 0) <= 38 and made_of(b"-."):
                return texts.cast(pa.decimal128(38, target.scale)).cast(target.arrow)
            case "float" if longest <= _EXACT_DIGITS.get(target.size or 64, 0) and made_of(b"-."):
                return texts.cast(target.arrow)
            case "date" if shortest == longest == len("2024-01-31"):
                return days if within_calendar(days := texts.cast(target.arrow)) else None
            case "timestamp" | "timestamptz" if shortest >= len("2024-01-31 13:45:59") and made_of(b"-: T.+Z"):
                return _moments(texts, target)
    return None


def _moments(texts: pa.Array, target: ColumnType) -> pa.Array | None:
    unit = "us" if target.scale is None or target.scale >= 6 else "ms" if target.scale >= 3 else "s"
    for zone in (None, "UTC"):  # Arrow takes either values with an offset or values without one.
        with suppress(pa.ArrowInvalid):
            moments = texts.cast(pa.timestamp(unit, zone)).cast(pa.timestamp("us", zone)).view(target.arrow)
            return moments if within_calendar(moments) else None
    return None
