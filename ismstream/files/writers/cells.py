"""A column as the text of one field, by that field's type."""

from decimal import MAX_PREC, Context, Decimal, localcontext
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.config.fields import FileField
from ismstream.databases.values.convert import converter
from ismstream.databases.values.file_text import blanks_as_null, empty_as_null, with_point
from ismstream.databases.values.text import as_text
from ismstream.model.columns import FILE, MIXED, ColumnType, columns_of, for_json, match_name, shown, to_values
from ismstream.model.date_formats import format_dates
from ismstream.model.dates import Pattern
from ismstream.model.errors import Misconfigured

NUMBER = FileField(type="decimal")


def plain(array: pa.Array) -> pa.Array:
    if array.type in (MIXED, pa.binary()):
        values = map(for_json, to_values(array))
        return pa.array([None if value is None else str(value) for value in values], pa.string())
    return array.cast(pa.string()) if array.type == pa.bool_() else as_text(array)


def cells(field: FileField, type_: ColumnType, array: pa.Array, zone: ZoneInfo, reasons: dict[int, str]) -> pa.Array:
    """A value that the field cannot hold becomes NULL, and its reason is added."""
    if type_.dialect == FILE and (field.format or field.type != "text"):
        array = empty_as_null(array, "date") if field.type == "date" else blanks_as_null(array)
        array = with_point(array, type_, reasons) if field.is_number else array
    if field.format or field.type == "date":
        if field.format is None:
            return _exactly(array, type_, ColumnType("date", native="a date field"), reasons)
        _, texts, refused = format_dates(Pattern(field.format), zone, type_, array)
        reasons.update(refused)
        return texts
    if field.type == "text":
        return plain(array)
    scale = 0 if field.type == "integer" else (field.scale or 0) if field.is_coded else field.scale
    own = 0 if pa.types.is_integer(array.type) else array.type.scale if pa.types.is_decimal(array.type) else None
    if own is None or (scale is not None and scale < own):
        wanted = "an integer field" if field.type == "integer" else f"a field of scale {scale}"
        texts = _exactly(array, type_, ColumnType("decimal", scale=scale, native=wanted), reasons)
    else:
        texts = as_text(array)
        if scale is not None and scale > own:
            texts = pc.binary_join_element_wise(texts, "." * (not own) + "0" * (scale - own), "")
    if field.point and not field.is_coded:
        return texts
    digits = pc.replace_substring(texts, ".", "")
    return pc.replace_substring_regex(digits, r"^(-?)0+(\d)", r"\1\2")


def respelled(numbers: pa.Array, decimal: str, thousands: str | None) -> pa.Array:
    """From the plain spelling."""
    numbers = pc.replace_substring(numbers, ".", "\0")
    while thousands and pc.match_substring_regex(numbers, r"^-?\d{4}").true_count:
        numbers = pc.replace_substring_regex(numbers, r"^(-?\d+)(\d{3})", rf"\1{thousands}\2")
    return pc.replace_substring(numbers, "\0", decimal)


def _exactly(array: pa.Array, source: ColumnType, target: ColumnType, reasons: dict[int, str]) -> pa.Array:
    if array.type == pa.date32() == target.arrow:
        return as_text(array)
    values, convert = to_values(array), converter(source, target)
    for row, value in enumerate(values):
        try:
            values[row] = None if value is None else convert(value)
        except ValueError as error:
            values[row], reasons[row] = None, f"the value {shown(value)} {error}"
    return pa.array(values, pa.string())


def column_named(rows: pa.Table, name: str) -> tuple[ColumnType, pa.Array]:
    if (found := match_name(name, rows.column_names)) is None:
        raise Misconfigured(
            f"the format has a field {name}, and the sink has no such column",
            f"Its columns are {', '.join(rows.column_names)}.",
            of_columns=True,
        )
    return columns_of(rows.select([found]))[0][1:]


def added(*numbers: Decimal) -> Decimal:
    with localcontext(Context(prec=MAX_PREC)):
        return sum(numbers, Decimal())


def total(type_: ColumnType, array: pa.Array, zone: ZoneInfo) -> Decimal:
    if pa.types.is_integer(array.type) or pa.types.is_decimal128(array.type):
        return Decimal(pc.sum(array.cast(pa.decimal256(50, getattr(array.type, "scale", 0))), min_count=0).as_py())
    return added(*map(Decimal, cells(NUMBER, type_, array, zone, {}).drop_null().to_pylist()))
