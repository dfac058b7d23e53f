"""SQL expressions over an Arrow block, evaluated by DuckDB."""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from functools import cache, cached_property
from typing import Any

import duckdb
import pyarrow as pa

from ismstream.model.columns import (
    MIXED,
    ColumnType,
    Kind,
    columns_of,
    make_table,
    match_name,
    to_values,
    within_calendar,
)
from ismstream.model.errors import BadRow, Misconfigured

_ROW = "ismstream_row"
_ACROSS_ROWS = {"WINDOW": "a window function", "STAR": "*", "unnest": "unnest", "unlist": "unlist"}
_FROM_TEXT = {
    "date": "date",
    "timestamp": "timestamp",
    "timestamptz": "timestamptz",
    "time": "time",
    "interval": "interval",
}
_KINDS: dict[str, Kind] = {
    "boolean": "boolean", "float": "float", "double": "float", "varchar": "text", "blob": "binary", "date": "date",
    "timestamp": "timestamp", "timestamp with time zone": "timestamptz", "decimal": "decimal",
}  # fmt: skip
_AS_TEXT: dict[str, Kind] = {
    "uuid": "uuid",
    "time": "time",
    "interval": "interval",
    "null": "any",
    "enum": "text",
}
_WIDENED = {
    **dict.fromkeys(("tinyint", "smallint", "integer", "bigint", "utinyint", "usmallint", "uinteger"), "bigint"),
    **dict.fromkeys(("ubigint", "hugeint", "uhugeint"), "decimal(38, 0)"),
    **dict.fromkeys(("timestamp_s", "timestamp_ms"), "timestamp"),
}
_ROW_ERRORS = (duckdb.ConversionException, duckdb.OutOfRangeException, duckdb.InvalidInputException)
CLOCK_WORDS = frozenset({"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"})


@cache
def _database(zone: str) -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(
        config={
            "threads": 1,
            "enable_external_access": False,
            "autoinstall_known_extensions": False,
            "python_enable_replacements": False,
        }
    )
    connection.execute("set global TimeZone = ?", [zone])
    connection.execute("set lock_configuration = true")
    return connection


def _quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _first_lines(error: Exception) -> str:
    return " ".join(str(error).partition("\n\nLINE")[0].split("\n")[0].split())


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        yield tree
    for child in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from _nodes(child)


def _selected(statement: dict[str, Any]) -> list[dict[str, Any]]:
    selected: list[dict[str, Any]] = statement["statements"][0]["node"]["select_list"]
    return selected


def _names(tree: dict[str, Any]) -> tuple[str, ...]:
    return tuple(node["column_names"][0] for node in _nodes(tree) if node.get("class") == "COLUMN_REF")


@dataclass(frozen=True)
class Expression:
    setting: str  # where it stands in the topic config
    sql: str
    names: tuple[str, ...]  # the columns that it may use
    is_column: bool


class Evaluator:
    """A DuckDB connection without access to files or the network. One thread at a time uses it."""

    def __init__(self, zone: str | None) -> None:
        self._connection = _database(zone or "UTC").cursor()
        self._forms: dict[tuple[object, ...], list[tuple[str, Kind]]] = {}

    def interrupt(self) -> None:
        self._connection.interrupt()

    def _statement(self, setting: str, text: str) -> dict[str, Any]:
        try:
            duckdb.SQLExpression(text)  # Refuses all but a single expression.
            [(tree,)] = self._connection.execute("select json_serialize_sql(?)", [f"select ({text}\n)"]).fetchall()
        except duckdb.Error as error:
            raise Misconfigured(f"{setting}: {_first_lines(error)}", "Write one SQL expression.") from None
        parsed: dict[str, Any] = json.loads(tree)
        if parsed["error"]:
            raise Misconfigured(f"{setting}: {parsed['error_message']}", "Write one SQL expression.")
        return parsed

    def parse(self, setting: str, text: str) -> Expression:
        nodes = list(_nodes(_selected(self._statement(setting, text))))
        for node in nodes:
            if what := _ACROSS_ROWS.get(node.get("class", "")) or _ACROSS_ROWS.get(node.get("function_name", "")):
                raise Misconfigured(f"{setting} uses {what}", "An expression makes one value from one row.")
        return Expression(
            setting,
            f"({text}\n)",
            _names(nodes[0]),
            nodes[0]["class"] == "COLUMN_REF" and len(nodes[0]["column_names"]) == 1,
        )

    def may_hold(self, condition: str, unknown: Collection[str]) -> str:
        """A condition without the `unknown` columns, which fails only where this one fails for any values of theirs."""
        statement, [null] = self._statement("where", condition), _selected(self._statement("", "try(null::boolean)"))

        def known(node: dict[str, Any]) -> dict[str, Any]:
            if node["class"] == "CONJUNCTION" or node["type"] == "OPERATOR_NOT":
                return {**node, "children": list(map(known, node["children"]))}
            # A part may fail on rows that the others kept from it, and `try` takes only what is certain.
            is_certain = not any(
                one.get("class") == "SUBQUERY" or one.get("function_name") == "error" for one in _nodes(node)
            )
            is_known = is_certain and not any(match_name(name, unknown) for name in _names(node))
            return {**null, "children": [node]} if is_known and not self._is_volatile(node) else null

        _selected(statement)[0] = known(_selected(statement)[0])
        [(sql,)] = self._connection.execute("select json_deserialize_sql(?)", [json.dumps(statement)]).fetchall()
        return f"({sql.removeprefix('SELECT ')}) is not false"

    def is_volatile(self, text: str) -> bool:
        """Whether it can give another value for the same row, as now() and random() do."""
        return self._is_volatile(*_selected(self._statement("", text)))

    @cached_property
    def _volatile_functions(self) -> set[str]:
        # DuckDB also marks what only depends on the time zone, such as `+`, and here that is fixed.
        query = (
            "select function_name from duckdb_functions() where stability <> 'CONSISTENT' and function_name <> 'error' "
            "and (stability = 'VOLATILE' or len(parameter_types) = 0) "
            "union select function_name from duckdb_functions() "
            "where regexp_matches(macro_definition, 'current_(time|date)|now\\(|random\\(|uuid\\(', 'i')"
        )
        return {name for (name,) in self._connection.execute(query).fetchall()}

    def _is_volatile(self, tree: dict[str, Any]) -> bool:
        calls = [(node["function_name"], len(node["arguments"])) for node in _nodes(tree) if "function_name" in node]
        reads_clock = ("age", 1) in calls or any(name.lower() in CLOCK_WORDS for name in _names(tree))
        return reads_clock or any(name in self._volatile_functions for name, _ in calls)

    def run(
        self, rows: pa.Table, where: Expression | None, outputs: Mapping[str, Expression]
    ) -> tuple[pa.Array, pa.Table]:
        """Return the positions of the rows that match, and their computed columns.

        Raises BadRow for an error that depends on the values, and Misconfigured for any other.
        """
        expressions = [*([where] if where else []), *outputs.values()]
        used = {match_name(name, rows.column_names) for expression in expressions for name in expression.names}
        inputs = [(name, type_, array) for name, type_, array in columns_of(rows) if name in used]
        if len({name.casefold() for name, _, _ in inputs}) < len(inputs):
            raise Misconfigured("the expressions use columns whose names differ only by case", "Rename one in a query.")
        arrays = {name: _for_duckdb(name, type_, array) for name, type_, array in inputs}
        casts = [_parsed(name, type_, arrays[name]) for name, type_, _ in inputs]
        # Its precision was taken from this block's values, so it says nothing about the next block's.
        unbounded = {name for name, type_, _ in inputs if type_.kind == "decimal" and type_.arrow == pa.string()}
        try:
            table = pa.table({**arrays, _ROW: pa.arange(0, rows.num_rows)})
            chosen = self._connection.from_arrow(table)
            if casts != list(map(_quote, arrays)):
                chosen = chosen.project(", ".join([*map("{} as {}".format, casts, map(_quote, arrays)), _ROW]))
            chosen = self._bound(chosen, where, "filter") if where else chosen
            # Each step binds the whole plan again, at a cost that a small block notices.
            if (shape := (*outputs.values(), *casts, *table.schema.types)) not in self._forms:
                types = [self._bound(chosen, expression, "project").types[0] for expression in outputs.values()]
                self._forms[shape] = list(map(_output, (expression.sql for expression in outputs.values()), types))
            forms = self._forms[shape]
            result = chosen.project(", ".join([_ROW, *(f"{sql} as c{at}" for at, (sql, _) in enumerate(forms))]))
            positions, *computed = (column.combine_chunks() for column in result.to_arrow_table().columns)
        except _ROW_ERRORS as error:
            raise BadRow(_first_lines(error)) from None
        except duckdb.Error as error:
            raise Misconfigured(_first_lines(error), "An expression makes one value from one row.") from None
        columns = []
        for (name, expression), (_, kind), array in zip(outputs.items(), forms, computed, strict=True):
            if not within_calendar(array):
                raise BadRow(f"{expression.setting} gives a date outside the years 1 to 9999")
            sized = not any(match_name(used, unbounded) for used in expression.names)
            columns.append((name, _result_type(kind, array.type, sized), array))
        return positions, make_table(columns)

    def _bound(self, relation: Any, expression: Expression, method: str) -> Any:
        try:
            return getattr(relation, method)(expression.sql)
        except (duckdb.BinderException, duckdb.CatalogException, duckdb.PermissionException) as error:
            raise Misconfigured(f"{expression.setting}: {_first_lines(error)}", "Correct the expression.") from None


def _for_duckdb(name: str, type_: ColumnType, array: pa.Array) -> pa.Array:
    if type_.kind == "any" and array.null_count == len(array):
        return pa.nulls(len(array))
    if type_.kind == "decimal" and not pa.types.is_decimal(array.type):
        return _decimals(name, array)
    if array.type != MIXED:
        return array
    values = to_values(array)
    if all(
        value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) <= 2**53)
        for value in values
    ):
        return pa.array(values, pa.float64())
    if any(isinstance(value, bytes) for value in values):
        raise BadRow(f"the column {name} mixes binary values with others, so no expression can use it")
    return pa.array([None if value is None else str(value) for value in values])


def _decimals(name: str, array: pa.Array) -> pa.Array:
    """The narrowest decimal type that holds this block's values exactly."""
    texts = [None if value is None else str(value) for value in to_values(array)]
    try:
        numbers = [None if text is None else Decimal(_without_zeros(text)) for text in texts]
        exact = pa.array(numbers) if array.null_count < len(array) else pa.array(numbers, pa.decimal128(1))
        if pa.types.is_decimal128(exact.type):
            return exact.cast(pa.decimal128(38, max(0, exact.type.scale)))
    except (InvalidOperation, pa.ArrowException, TypeError):
        pass
    raise BadRow(f"the column {name} holds a value that is no decimal of up to 38 digits, as an expression needs")


def _without_zeros(text: str) -> str:
    return text.rstrip("0") if "." in text and "e" not in text.lower() else text


def _parsed(name: str, type_: ColumnType, array: pa.Array) -> str:
    """Dates and times that travel as text are still dates and times in an expression."""
    cast = _FROM_TEXT.get(type_.kind) if array.type == pa.string() else None
    if type_.kind == "boolean" and type_.is_loose:
        cast = "boolean"
    return f"cast({_quote(name)} as {cast})" if cast else _quote(name)


def _output(sql: str, type_: Any) -> tuple[str, Kind]:
    """The SQL that gives a result in one of the forms in which values travel, and its kind."""
    if str(type_) == "JSON" or type_.id in ("list", "array", "struct", "map"):
        return f"cast(to_json({sql}) as varchar)", "json"
    if widened := _WIDENED.get(type_.id):
        return f"cast({sql} as {widened})", "integer" if widened == "bigint" else _KINDS[widened.partition("(")[0]]
    if type_.id in _KINDS:
        return sql, _KINDS[type_.id]
    return f"cast({sql} as varchar)", _AS_TEXT.get(type_.id.strip('"'), "other")


def _result_type(kind: Kind, arrow: pa.DataType, sized: bool) -> ColumnType:
    if kind == "decimal" and sized:
        return ColumnType(kind, arrow.precision, arrow.scale)
    return ColumnType(kind, arrow.bit_width if kind in ("integer", "float") else None)
