"""A file's text as a column of another type, where that needs no call for each value."""

from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.model.columns import ColumnType, within_calendar

_EXACT_DIGITS = {32: 6, 64: 15}  # A float prints every number of so many digits as it was read.
_DIGITS = b"0123456789"


def blanks_as_null(texts: pa.Array) -> pa.Array:
    blank = pc.or_(pc.equal(texts, ""), pc.ascii_is_space(texts))
    return pc.if_else(blank, None, texts) if blank.true_count else texts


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
