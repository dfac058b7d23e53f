"""One sink's mapping. Its steps are `handler`, `where`, `columns`, `date_formats` and `validate`."""

from collections.abc import Collection
from functools import cache
from pathlib import Path
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.config.sink import Sink
from ismstream.model.columns import (
    OPERATION,
    RECORD,
    TABLE,
    ColumnType,
    columns_of,
    make_table,
    match_name,
    positions_of,
    shown,
    to_values,
)
from ismstream.model.date_formats import convert_dates
from ismstream.model.dates import Pattern
from ismstream.model.errors import Misconfigured
from ismstream.model.expressions import Evaluator, Expression
from ismstream.model.record_parts import OUT, READ_PARTS
from ismstream.model.routed import Route
from ismstream.model.row_parameters import as_columns
from ismstream.model.table_changes import ABOUT
from ismstream.processors.handler import MappingHandler

_OUR_COLUMNS = (RECORD, TABLE, *ABOUT, *READ_PARTS)  # written only where `columns` lists them
Columns = dict[str, tuple[ColumnType, pa.Array]]


class Mapping:
    """Computes which rows and columns of a block one sink gets. It keeps nothing between blocks."""

    def __init__(
        self,
        name: str,
        sink: Sink,
        evaluator: Evaluator,
        zone: str | None,
        folder: Path,
        parameters: Collection[str] = (),
    ) -> None:
        """`parameters` are those of a job that the rows bring along."""
        self._parameter_columns = [f"#{name}#" for name in parameters]
        self._setting = f"sinks.{name}"
        self._sink = sink
        self._evaluator = evaluator
        self._parse = cache(lambda setting, text: evaluator.parse(setting, as_columns(text, parameters)))
        self._zone = ZoneInfo(zone or "UTC")
        self._handler = MappingHandler(sink.handler, folder) if sink.handler else None

    def route(self, rows: pa.Table, serial: str) -> Route:
        """Raises BadRow where a handler or an expression fails on some row, which it does not name."""
        rows, origins = self._handler(rows, serial) if self._handler else (rows, None)
        if not rows.num_columns:
            return Route(None, {}, rows)
        route, sink = self._select(rows), self._sink
        if OPERATION in rows.column_names and not (sink.tells_operations or OPERATION in route.columns.values()):
            self._check_only_inserts(rows[OPERATION] if route.picked is None else rows[OPERATION].take(route.picked))
        if not (self._handler or sink.date_formats or sink.conditions or sink.operation.column):
            return route
        columns = {name: (type_, array) for name, type_, array in columns_of(route.apply(rows))}
        reasons: dict[int, str] = {}
        operations = self._operations(rows, route.picked, reasons) if sink.operation.column else None
        converted = self._convert_dates(columns, reasons)
        self._validate(columns, operations, reasons)
        shared = {
            name: None if self._handler or name in converted else origin for name, origin in route.columns.items()
        }
        computed = make_table((name, *columns[name]) for name, origin in shared.items() if origin is None)
        picked = route.picked
        if origins is not None:
            picked = origins if picked is None else origins.take(picked)
        if not reasons:
            return Route(picked, shared, computed, operations)
        picked = pa.arange(0, rows.num_rows) if picked is None else picked
        rejected = {picked[row].as_py(): reason for row, reason in sorted(reasons.items(), reverse=True)}
        good = pc.invert(pc.is_in(picked, pa.array(list(rejected), pa.int64())))
        return Route(
            picked.filter(good),
            shared,
            computed.filter(good) if computed.num_columns else computed,
            None if operations is None else operations.filter(good),
            rejected,
        )

    def _check_only_inserts(self, operations: pa.Array) -> None:
        if other := sorted(set(pc.unique(operations).to_pylist()) - {"insert"}):
            cause, remedy = self._sink.refusal_of(other[0])
            raise Misconfigured(f"{self._setting} {cause}", remedy)

    def _select(self, rows: pa.Table) -> Route:
        """A column that is only copied or renamed does not pass through DuckDB."""
        sink, names = self._sink, rows.column_names
        marker = sink.operation.column and match_name(sink.operation.column, names)
        columns: dict[str, str | None] = {}
        outputs: dict[str, Expression] = {}
        for name in sink.omit if sink.has_fixed_columns else ():  # A misspelt one would be copied.
            self._find(name, names, "omit")
        ours = {marker, *_OUR_COLUMNS, *self._parameter_columns}
        for target, text in sink.written(name for name in names if name not in ours).items():
            columns[target] = match_name(text, names)
            if columns[target] is None:
                setting = target.removeprefix(OUT) if target.startswith(OUT) else f"columns.{target}"
                expression = self._parse(f"{self._setting}.{setting}", text)
                columns[target] = match_name(expression.names[0], names) if expression.is_column else None
                outputs |= {} if columns[target] else {target: expression}
        where = self._parse(f"{self._setting}.where", sink.where) if sink.where else None
        if where is None and not outputs:
            return Route(None, columns, pa.table({}))
        positions, computed = self._evaluate(rows, where, outputs, "source")
        return Route(positions if len(positions) < rows.num_rows else None, columns, computed)

    def _evaluate(
        self, rows: pa.Table, where: Expression | None, outputs: dict[str, Expression], owner: str
    ) -> tuple[pa.Array, pa.Table]:
        try:
            return self._evaluator.run(rows, where, outputs)
        except Misconfigured as error:
            if "Referenced column" in error.cause:
                error.of_columns = True
                error.remedy = f"The {owner}'s columns are {', '.join(rows.column_names)}; text takes single quotes."
            raise

    def _find(self, name: str, names: Collection[str], setting: str) -> str:
        if found := match_name(name, names):
            return found
        cause = f"{self._setting}.{setting}: there is no column {name}"
        raise Misconfigured(cause, f"Use one of {', '.join(names)}.", of_columns=True)

    def _operations(self, rows: pa.Table, picked: pa.Array | None, reasons: dict[int, str]) -> pa.Array:
        name = self._find(str(self._sink.operation.column), rows.column_names, "operation.column")
        array, meanings = rows[name].combine_chunks(), self._sink.operation.meanings
        coded = (array if picked is None else array.take(picked)).dictionary_encode(null_encoding="encode")
        values = to_values(coded.dictionary)
        known = [None if value is None else meanings.get(str(value).strip().upper()) for value in values]
        operations = pa.array(known, pa.string()).take(coded.indices)
        for row in positions_of(operations.is_null()):
            value = values[coded.indices[row].as_py()]
            reasons[row] = f"column {name}: the operation {shown(value)} is none of {', '.join(meanings)}"
        return operations

    def _convert_dates(self, columns: Columns, reasons: dict[int, str]) -> set[str]:
        converted = set()
        for given, pattern in self._sink.date_formats.items():
            name, setting = self._find(given, columns, "date_formats"), f"{self._setting}.date_formats.{given}"
            type_, array, failed = convert_dates(setting, Pattern(pattern), self._zone, *columns[name])
            columns[name] = (type_, array)
            reasons |= {row: f"column {name}: {why}" for row, why in failed.items() if row not in reasons}
            converted.add(name)
        return converted

    def _validate(self, columns: Columns, operations: pa.Array | None, reasons: dict[int, str]) -> None:
        """As in a CHECK constraint, a condition that is NULL passes. A deletion is not checked."""
        if not self._sink.conditions or self._sink.operation.name == "delete":
            return
        texts = {self._find(name, columns, "validate"): text for name, text in self._sink.conditions.items()}
        conditions = {name: self._parse(f"{self._setting}.validate.{name}", text) for name, text in texts.items()}
        rows = make_table((name, *column) for name, column in columns.items())
        for name, type_, holds in columns_of(self._evaluate(rows, None, conditions, "sink")[1]):
            if type_.kind != "boolean":
                raise Misconfigured(f"{conditions[name].setting} is not a condition", f"Write one like {name} > 0.")
            for row in positions_of(pc.invert(holds)):
                if operations is None or operations[row].as_py() != "delete":
                    [value] = to_values(columns[name][1][row : row + 1])
                    reasons.setdefault(row, f"column {name}: the value {shown(value)} fails `{texts[name]}`")
