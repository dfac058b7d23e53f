"""Fits a block's columns to a table: whole columns where that is safe, else value by value."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.databases.schema import Column, Table
from ismstream.databases.session import Session
from ismstream.databases.values import arrays
from ismstream.databases.values.convert import converter, integer_range, is_padded, plain_text
from ismstream.databases.values.families import converts, family
from ismstream.databases.values.file_text import SEPARATOR_ADVICE, empty_as_null, has_separators, parsed, with_point
from ismstream.databases.values.text import as_text
from ismstream.model.bisect_rows import failing_rows
from ismstream.model.columns import (
    FILE,
    JSON,
    MIXED,
    ColumnType,
    columns_of,
    extremes,
    make_table,
    positions_of,
    shown,
    to_values,
)
from ismstream.model.errors import Misconfigured

_NUMBERS = ("integer", "decimal", "float", "money")
_GROUPED = re.compile(r"\s*[+-]?(\d+[,'\u2019\s]\d[\d.,'\u2019\s]*|\d{1,3}(\.\d{3})+(,\d*)?\s*)")
_TEXTS = ("text", "binary", "enum", "any")  # In any other type, a file's empty field is NULL.
_ASKED_AT_ONCE = 500
Connect = Callable[[], Session]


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
                "Add the column, list the sink's `columns`, or set `new_columns: ignore` or `new_columns: add` on it.",
                of_columns=True,
            )
        if column.name in columns:
            raise Misconfigured(f"two columns are written to {table.name}.{column.name}", "Rename one in `columns`.")
        columns[column.name] = None if column.generated else column
    return list(columns.values())


def fit(
    rows: pa.Table,
    table: Table,
    kind: type[Session] | None,
    untouched: Collection[str] = (),
    connect: Connect | None = None,
) -> tuple[pa.Table, dict[int, Rejection]]:
    """Return the rows in the table's names and types, and why some of them cannot be stored exactly.

    The columns named in `untouched` keep the source's types, for a function that makes the stored value.
    With `connect`, the server is asked what it would store, wherever only it can tell.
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
            array = empty_as_null(array, column.type.kind)
        if not column.nullable and array.null_count:
            reasons = dict.fromkeys(positions_of(array.is_null()), "the value is NULL, and the column is NOT NULL")
        values = _Fitter(kind, connect).fitted(array, source, column, reasons)
        rejected = {row: Rejection(column.name, reason) for row, reason in reasons.items()} | rejected
        fitted.append((column.name, column.type, values))
    return make_table(fitted), rejected


@dataclass(frozen=True)
class _Fitter:
    kind: type[Session] | None
    connect: Connect | None

    def fitted(self, array: pa.Array, source: ColumnType, column: Column, reasons: dict[int, str]) -> pa.Array:
        kind, target = self.kind, column.type
        is_same = _is_same(source, target) and not column.custom
        if target.kind == "array" and not is_same:
            array = self._elementwise(array, source, column, reasons)
        elif not _fits(array, source, target):
            array = converted(array, source, target, reasons)
        if kind and ((source.dialect, source.native) != ("sqlite", target.native) or kind.dialect != "sqlite"):
            reasons |= _reasons(kind.refused(array, target))
        if kind and self.connect and array.null_count < len(array) and kind.respells(column, is_same=is_same):
            with self.connect() as session:
                return _read_back(session, array, column, reasons)
        return array

    def _elementwise(self, array: pa.Array, source: ColumnType, column: Column, reasons: dict[int, str]) -> pa.Array:
        parsed_rows: dict[int, arrays.Array] = {}
        for row, value in enumerate(to_values(array)):
            try:
                if value is not None:
                    text = converter(source, column.type)(value)
                    parsed_rows[row] = arrays.parse(text, source, column.type)
            except ValueError as error:
                reasons[row] = f"the value {shown(value)} {error}"
        owners = [row for row, one in parsed_rows.items() for _ in one.elements]
        given = arrays.element_type(source) if source.kind == "array" else ColumnType("text")
        wanted, refused = replace(column, type=arrays.element_type(column.type)), dict[int, str]()
        texts = [element for one in parsed_rows.values() for element in one.elements]
        fitted = self.fitted(_elements(texts, given, wanted.type), given, wanted, refused)
        reasons |= {owners[at]: why.replace("the value", "the element", 1) for at, why in refused.items()}
        prefix = "\\x" * (fitted.type == pa.binary())
        spelled = iter([None if text is None else prefix + text for text in as_text(fitted).to_pylist()])
        literals = {row: one.literal(spelled, column.type) for row, one in parsed_rows.items()}
        return pa.array([None if row in reasons else literals.get(row) for row in range(len(array))], pa.string())


def _elements(texts: list[str | None], given: ColumnType, wanted: ColumnType) -> pa.Array:
    """In the form in which a column of their type travels."""

    def data(text: str) -> bytes:
        return bytes.fromhex(text[2:]) if re.fullmatch(r"\\x([0-9A-Fa-f]{2})*", text) else plain_text(text).encode()

    if given.kind == "boolean":
        return pc.equal(pa.array(texts, pa.string()), "t")
    if given.kind == "binary" or (wanted.kind == "binary" and not given.native):
        return pa.array([None if text is None else data(text) for text in texts], pa.binary())
    return pa.array(texts, pa.string())


def _read_back(session: Session, array: pa.Array, column: Column, reasons: dict[int, str]) -> pa.Array:
    """The values in the server's own spelling."""
    values = [None if row in reasons else value for row, value in enumerate(array.to_pylist())]
    distinct = [value for value in dict.fromkeys(values) if value is not None]
    stored: dict[str | None, str | None] = {}
    refused: dict[str | None, str] = {}
    for first in range(0, len(distinct), _ASKED_AT_ONCE):
        some = distinct[first : first + _ASKED_AT_ONCE]

        def ask(start: int, stop: int, some: list[str] = some) -> None:
            stored.update(zip(some[start:stop], session.read_back(column, some[start:stop]), strict=True))

        refused |= {some[at]: f"is refused by {error.cause}" for at, error in failing_rows(len(some), ask)}
    for row, value in enumerate(values):
        if value is not None and stored.get(value) is None:
            reasons[row] = f"the value {shown(value)} {refused.get(value, f'would be changed by {column.type}')}"
    return pa.array(map(stored.get, values), pa.string())


def _as_declared(source: ColumnType, array: pa.Array, reasons: dict[int, str]) -> tuple[ColumnType, pa.Array]:
    """SQLite's declared type is only a hint, and another database's cast to it would change what does not fit."""
    if source.kind in ("decimal", "boolean", "binary"):
        return ColumnType(source.kind), converted(array, source, ColumnType(source.kind), reasons)
    return (ColumnType("any") if source.kind in ("date", "time", "timestamp", "timestamptz") else source), array


def _reasons(refusals: Iterable[tuple[pa.Array, str]]) -> dict[int, str]:
    return {row: f"the value {reason}" for mask, reason in refusals for row in positions_of(mask)}


def _is_same(source: ColumnType, target: ColumnType) -> bool:
    """One name may stand for two sizes, where it is a domain's. Money is spelled by each server's locale."""
    if source.native.startswith("money") and source.dialect == "postgresql":
        return source.scale is None and source.native == target.native  # as older blocks have it
    named = bool(source.native) and (source.dialect, source.native) == (target.dialect, target.native)
    return named and (source.kind == "other" or (source.size, source.scale) == (target.size, target.scale))


def _fits(array: pa.Array, source: ColumnType, target: ColumnType) -> bool:
    """Whether every value can be written as it is."""
    if target.kind == "any":
        return True
    if _is_same(source, target):
        return target.dialect == "sqlite" or not _has_offset_text(array, target)
    if array.type == MIXED or array.null_count == len(array) or not converts(source, target):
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
            return source.kind == target.kind and source.dialect != "sqlite" and target.native != "jsonb"
    return False


def _has_offset_text(array: pa.Array, target: ColumnType) -> bool:
    """MySQL's TIMESTAMP travels with an offset that MySQL itself does not read."""
    return target.dialect == "mysql" and target.kind == "timestamptz" and bool(array.type == pa.string())


def _at_once(texts: pa.Array, target: ColumnType) -> pa.Array | None:
    # SQLite keeps a date or a decimal as text, whose spelling must not depend on the other rows.
    is_native = target.kind == "integer" or target.dialect in ("", "postgresql", "mysql")
    whole = parsed(texts, target) if is_native else None
    return whole if whole is not None and _fits(whole, replace(target, native=""), target) else None


def converted(array: pa.Array, source: ColumnType, target: ColumnType, reasons: dict[int, str]) -> pa.Array:
    """A value that the target cannot hold becomes NULL, and its reason is added."""
    if source.dialect == FILE and array.type == pa.string() and target.kind not in _TEXTS:
        array = empty_as_null(array, target.kind)
        if family(target) in _NUMBERS:
            array = with_point(array, source, reasons)
        if (whole := _at_once(array, target)) is not None:
            return whole
        if target.kind == "integer" and not has_separators(source):
            grouped = pc.match_substring_regex(array, r"^\s*[-+]?[1-9]\d{0,2}\.000\s*$").fill_null(False)
            why = f"may be thousands or a fraction. {SEPARATOR_ADVICE}"
            reasons |= {row: f"the value {shown(array[row].as_py())} {why}" for row in positions_of(grouped)}
    is_json = source.dialect == JSON and array.type == pa.string() and converts(source, target)
    if is_json and (whole := _at_once(array, target)) is not None:
        return whole
    convert = converter(source, target)
    values = to_values(array)
    for row, value in enumerate(values):
        if value is not None:
            try:
                values[row] = convert(value)
            except ValueError as error:
                values[row] = None
                reasons[row] = f"the value {shown(value)} {error}"
                if source.dialect == FILE and family(target) in _NUMBERS and _GROUPED.fullmatch(value):
                    reasons[row] += f". {SEPARATOR_ADVICE}" * (not has_separators(source))
    if target.kind in ("integer", "float", "binary"):
        return pa.array(values, target.arrow)
    return pa.array(values, pa.int64() if target.kind == "boolean" else pa.string())
