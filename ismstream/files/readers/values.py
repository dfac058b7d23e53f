"""The texts of a field as values of that field's type."""

from collections.abc import Mapping, Sequence
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.config.format import FileField
from ismstream.databases.values.file_text import blanks_as_null
from ismstream.databases.values.fit import converted
from ismstream.model.columns import FILE, PROBLEM, ColumnType, from_text, make_table, positions_of, shown
from ismstream.model.date_formats import convert_dates
from ismstream.model.dates import Pattern

TEXT = ColumnType("text", dialect=FILE)
_DIGITS = 38


def typed(field: FileField, texts: pa.Array, zone: ZoneInfo, reasons: dict[int, str]) -> tuple[ColumnType, pa.Array]:
    """A value that is not of the type becomes NULL, and its reason is added."""
    if field.format:
        type_, array, refused = convert_dates("format", Pattern(field.format), zone, TEXT, blanks_as_null(texts))
        reasons.update(refused)
        return type_, array
    if field.type == "text":
        return TEXT, texts
    type_ = ColumnType(field.type, 64 if field.type == "integer" else None)
    if field.type == "decimal" and field.scale is not None:
        type_ = ColumnType("decimal", _DIGITS, field.scale, native=f"a field of scale {field.scale}")
    if not field.point:
        texts = _with_point(blanks_as_null(texts), field.scale or 0, reasons)
    array = converted(texts, TEXT, type_, reasons)
    return type_, from_text(array, type_) if array.type == pa.string() else array


def _with_point(texts: pa.Array, scale: int, reasons: dict[int, str]) -> pa.Array:
    digits = pc.match_substring_regex(texts, r"^\s*[+-]?\d+\s*$")
    for row in positions_of(pc.invert(digits)):
        reasons[row] = f"the value {shown(texts[row].as_py())} is not a number with an implied point"
    padded = pc.replace_substring_regex(pc.if_else(digits, texts, None), r"^\s*([+-]?)(\d+)\s*$", rf"\1{'0' * scale}\2")
    return pc.utf8_replace_slice(padded, -scale, -scale, ".") if scale else padded


def table_of(columns: Mapping[str, pa.Array], fields: Sequence[FileField], zone: ZoneInfo) -> pa.Table:
    """Where any field has a type, a further column says why a record cannot be delivered."""
    by_name, made = {str(field.name).casefold(): field for field in fields if field.is_column}, []
    problems: dict[int, str] = {}
    for name, texts in columns.items():
        field, reasons = by_name.get(name.casefold(), FileField(name=name)), dict[int, str]()
        made.append((str(field.name), *typed(field, texts, zone, reasons)))
        problems = {row: f"field {field.name}: {why}" for row, why in reasons.items()} | problems
    if any(field.format or field.type != "text" for field in by_name.values()):
        rows = len(made[0][2])
        found = pa.array(map(problems.get, range(rows)), pa.string()) if problems else pa.nulls(rows, pa.string())
        made.append((PROBLEM, TEXT, found))
    return make_table(made)
