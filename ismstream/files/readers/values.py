"""The texts of a field as values of that field's type."""

from collections.abc import Mapping, Sequence
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.config.fields import MAX_DIGITS, FileField
from ismstream.config.format import SourceFormat
from ismstream.databases.values.file_text import blanks_as_null, empty_as_null, with_separators
from ismstream.databases.values.fit import converted
from ismstream.model.columns import FILE, PROBLEM, ColumnType, from_text, make_table, positions_of, shown, unless_hidden
from ismstream.model.date_formats import convert_dates
from ismstream.model.dates import Pattern

TEXT = ColumnType("text", dialect=FILE)
_TYPES = {"integer": ColumnType("integer", 64), "decimal": ColumnType("decimal"), "date": ColumnType("date")}


def text_type(layout: SourceFormat) -> ColumnType:
    return with_separators(TEXT, layout.decimal_separator, layout.thousands_separator)


def typed(
    field: FileField, texts: pa.Array, text: ColumnType, zone: ZoneInfo, reasons: dict[int, str]
) -> tuple[ColumnType, pa.Array]:
    """A value that is not of the type becomes NULL, and its reason is added."""
    if field.is_coded:
        texts = _without_wrong_codes(field, texts, reasons)
    elif field.null_text:
        texts = pc.if_else(pc.equal(texts, field.null_text), None, texts)
    if field.format:
        texts = empty_as_null(texts, "date") if Pattern(field.format).has_date else blanks_as_null(texts)
        type_, array, refused = convert_dates("format", Pattern(field.format), zone, TEXT, texts)
        reasons.update(refused)
        return type_, array
    if field.type == "text":
        return text, texts
    if field.is_coded:
        is_small = not field.scale and field.digits <= 18
        type_ = ColumnType("integer", 64) if is_small else ColumnType("decimal", field.digits, field.scale or 0)
        numbers = texts.cast(type_.arrow)
        if field.null_text:
            numbers = pc.if_else(pc.equal(numbers, pa.array([field.null_text]).cast(type_.arrow)[0]), None, numbers)
        return type_, numbers
    type_ = _TYPES[field.type]
    if field.type == "decimal" and field.scale is not None:
        type_ = ColumnType("decimal", MAX_DIGITS, field.scale, native=f"a field of scale {field.scale}")
    if not field.point:
        texts = _with_point(blanks_as_null(texts), field.scale or 0, reasons)
    array = converted(texts, text if field.point else TEXT, type_, reasons)
    return type_, from_text(array, type_) if array.type == pa.string() else array


def _without_wrong_codes(field: FileField, texts: pa.Array, reasons: dict[int, str]) -> pa.Array:
    wrong = pc.starts_with(texts, "\\x")
    for row in positions_of(wrong):
        data, what = bytes.fromhex(texts[row].as_py()[2:]), "date" if field.format else "number"
        reasons[row] = (
            f"the bytes {unless_hidden(data.hex(' '))} are no {'' if field.signed else 'unsigned '}{field.type} {what}"
        )
    return pc.if_else(wrong, None, texts) if wrong.true_count else texts


def _with_point(texts: pa.Array, scale: int, reasons: dict[int, str]) -> pa.Array:
    digits = pc.match_substring_regex(texts, r"^\s*[+-]?\d+\s*$")
    for row in positions_of(pc.invert(digits)):
        reasons[row] = f"the value {shown(texts[row].as_py())} is not a number with an implied point"
    padded = pc.replace_substring_regex(pc.if_else(digits, texts, None), r"^\s*([+-]?)(\d+)\s*$", rf"\1{'0' * scale}\2")
    return pc.utf8_replace_slice(padded, -scale, -scale, ".") if scale else padded


def table_of(
    columns: Mapping[str, pa.Array], fields: Sequence[FileField], layout: SourceFormat, zone: ZoneInfo
) -> pa.Table:
    """Where any field has a type, a further column says why a record cannot be delivered."""
    by_name, made = {str(field.name).casefold(): field for field in fields if field.is_column}, []
    problems: dict[int, str] = {}
    for name, texts in columns.items():
        field, reasons = by_name.get(name.casefold(), FileField(name=name)), dict[int, str]()
        made.append((str(field.name), *typed(field, texts, text_type(layout), zone, reasons)))
        problems = {row: f"field {field.name}: {why}" for row, why in reasons.items()} | problems
    if any(field.format or field.type != "text" for field in by_name.values()):
        rows = len(made[0][2])
        found = pa.array(map(problems.get, range(rows)), pa.string()) if problems else pa.nulls(rows, pa.string())
        made.append((PROBLEM, TEXT, found))
    return make_table(made)
