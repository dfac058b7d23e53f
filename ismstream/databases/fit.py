"""Fits a block's columns to a table: whole columns where that is safe, else value by value."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.columns import FILE, MIXED, ColumnType, columns_of, extremes, make_table, positions_of, shown, to_values
from ismstream.databases.convert import CONVERTERS, integer_range, is_padded
from ismstream.databases.file_text import blanks_as_null, parsed
from ismstream.databases.schema import Column, Table
from ismstream.databases.session import Session
from ismstream.errors import Misconfigured

_TEXTS = ("text", "binary", "enum", "any")  # In any other type, a file's empty field is NULL.


@dataclass(frozen=True)
class Rejection:
    column: str | None
    reason: str

    def __str__(self) -> str:
        return self.reason if self.column is None else f"column {self.column}: {self.reason}"


def target_columns(names: list[str], table: Table) -> list[Column | None]:
    """The table's column for each name; None where the database computes the value itself."""
    columns: dict[str, Column | None] = {}
    for name in names:
        column = table.column(name)
        if column is None:
            raise Misconfigured(
                f"the table {table.name} has no column {name}; it has {', '.join(table.columns)}",
                "Add the column, list the sink's `columns`, or set its `new_columns` to add or ignore.",
            )
        if column.name in columns:
            raise Misconfigured(f"two columns are written to {table.name}.{column.name}", "Rename one in `columns`.")
        columns[column.name] = None if column.generated else column
    return list(columns.values())


def fit(
    rows: pa.Table, table: Table, kind: type[Session] | None, untouched: Collection[str] = ()
) -> tuple[pa.Table, dict[int, Rejection]]:
    """Return the rows in the table's names and types, and why some of them cannot be stored exactly.

    The columns named in `untouched` keep the source's types, for a function that makes the stored value.
    """
    fitted, rejected = [], dict[int, Rejection]()
    for (_, source, array), column in zip(columns_of(rows), target_columns(rows.column_names, table), strict=True):
        if column is None:
            continue
        if column.name in untouched:
            reasons: dict[int, str] = {}
            if kind and source.dialect == "sqlite" != kind.dialect:
                source, array = _as_declared(source, array, reasons)
            fitted.append((column.name, source, array))
            reasons |= _reasons(kind.refused(array, ColumnType("any")) if kind else ())
            rejected = {row: Rejection(column.name, why) for row, why in reasons.items()} | rejected
            continue
        reasons = {}
        if source.dialect == FILE and column.type.kind not in _TEXTS:
            array = blanks_as_null(array)
        if not column.nullable and array.null_count:
            reasons = dict.fromkeys(positions_of(array.is_null()), "the value is NULL, and the column is NOT NULL")
        values = array if _fits(array, source, column.type) else converted(array, source, column.type, reasons)
        if kind and ((source.dialect, source.native) != ("sqlite", column.type.native) or kind.dialect != "sqlite"):
            reasons |= _reasons(kind.refused(values, column.type))
        rejected = {row: Rejection(column.name, reason) for row, reason in reasons.items()} | rejected
        fitted.append((column.name, column.type, values))
    return make_table(fitted), rejected


def _as_declared(source: ColumnType, array: pa.Array, reasons: dict[int, str]) -> tuple[ColumnType, pa.Array]:
    """SQLite's declared type is only a hint, and another database's cast to it would change what does not fit."""
    if source.kind in ("decimal", "boolean", "binary"):
        return ColumnType(source.kind), converted(array, source, ColumnType(source.kind), reasons)
    return (ColumnType("any") if source.kind in ("date", "time", "timestamp", "timestamptz") else source), array


def _reasons(refusals: Iterable[tuple[pa.Array, str]]) -> dict[int, str]:
    return {row: f"the value {reason}" for mask, reason in refusals for row in positions_of(mask)}


def _fits(array: pa.Array, source: ColumnType, target: ColumnType) -> bool:
    """Whether every value can be written as it is."""
    if target.kind == "any":
        return True
    if source.dialect == target.dialect and source.native == target.native and source.native:
        return target.dialect == "sqlite" or not _has_offset_text(array, target)
    if array.type == MIXED or array.null_count == len(array):
        return False
    match target.kind:
        case "integer" if pa.types.is_integer(array.type):
            (low, high), (lowest, highest) = extremes(array), integer_range(target)
            return bool(lowest <= low and high <= highest)
        case "decimal" if pa.types.is_decimal(array.type) and not target.unsigned:
            if target.size is None or target.scale is None:
                return True
            largest = max(value.copy_abs() for value in extremes(array))
            return bool(array.type.scale <= target.scale and largest < 10 ** (target.size - target.scale))
        case "text" if array.type == pa.string() and not is_padded(target):
            return target.size is None or bool(pc.max(pc.utf8_length(array)).as_py() <= target.size)
        case "binary" if array.type == pa.binary():
            return target.size is None
        case "timestamp" | "timestamptz" if pa.types.is_timestamp(array.type):
            precise = target.scale is None or target.scale >= (6 if source.scale is None else source.scale)
            return precise and (source.kind == target.kind or target.dialect == "mysql")
        case "float" | "boolean" | "date":
            return bool(array.type == target.arrow and target.scale is None)
        case "uuid" | "json":
            return source.kind == target.kind and source.dialect != "sqlite"
    return False


def _has_offset_text(array: pa.Array, target: ColumnType) -> bool:
    """MySQL's TIMESTAMP travels with an offset that MySQL itself does not read."""
    return target.dialect == "mysql" and target.kind == "timestamptz" and bool(array.type == pa.string())


def converted(array: pa.Array, source: ColumnType, target: ColumnType, reasons: dict[int, str]) -> pa.Array:
    """A value that the target cannot hold becomes NULL, and its reason is added."""
    if source.dialect == FILE and array.type == pa.string() and target.kind not in _TEXTS:
        array = blanks_as_null(array)
        # SQLite keeps a date or a decimal as text, whose spelling must not depend on the other rows.
        is_native = target.kind == "integer" or target.dialect in ("", "postgresql", "mysql")
        if (
            is_native
            and (whole := parsed(array, target)) is not None
            and _fits(whole, replace(target, native=""), target)
        ):
            return whole
        if target.kind == "integer":
            grouped = pc.match_substring_regex(array, r"^\s*[-+]?[1-9]\d{0,2}\.000\s*$").fill_null(False)
            why = "may be thousands or a fraction. Write it without the point"
            reasons |= {row: f"the value {shown(array[row].as_py())} {why}" for row in positions_of(grouped)}
    convert = CONVERTERS[target.kind]
    values = to_values(array)
    for row, value in enumerate(values):
        if value is not None:
            try:
                values[row] = convert(value, source, target)
            except ValueError as error:
                values[row] = None
                reasons[row] = f"the value {shown(value)} {error}"
    if target.kind in ("integer", "float", "binary"):
        return pa.array(values, target.arrow)
    return pa.array(values, pa.int64() if target.kind == "boolean" else pa.string())
