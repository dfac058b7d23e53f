"""Which of a table's columns `verify` compares, and by which of them it pairs rows."""

from dataclasses import dataclass, field

import pyarrow as pa

from ismstream.databases.session import Session
from ismstream.databases.writer import Destination
from ismstream.model.columns import match_name, type_of
from ismstream.model.expressions import Evaluator
from ismstream.model.routed import Route
from ismstream.operations.verify.comparison import Comparison
from ismstream.operations.verify.delivered import Span
from ismstream.operations.verify.ranges import EqualRanges
from ismstream.operations.verify.verdict import Verdict
from ismstream.sinks.table.sink import TableSink


@dataclass
class ComparedTable:
    """One of the sink's tables, in one pass."""

    comparison: Comparison
    destination: Destination
    spans: list[Span]
    columns: list[str] = field(default_factory=list)  # those that are compared
    serial_column: str | None = None
    origins: dict[str, str | None] = field(default_factory=dict)  # the source column that each of them copies
    key: list[str] = field(default_factory=list)  # by which rows pair
    fold: bool = False  # whether a later row replaces one with the same key
    repair_key: list[str] = field(default_factory=list)  # by which a repair finds rows, if one is wanted
    refused: int = 0  # source rows that cannot be written as they are now
    equal: EqualRanges = field(default_factory=EqualRanges)


def choose_columns(
    subject: ComparedTable, sink: TableSink, verdict: Verdict, rows: pa.Table, route: Route, serial: str
) -> None:
    table, config = subject.destination.table, sink.config
    evaluator = Evaluator(None)
    for given in rows.schema:
        column, source, expression = (
            table.column(given.name),
            type_of(given),
            (config.columns or {}).get(given.name),
        )
        assert column is not None
        why = None
        if column.generated or column.name in subject.destination.functions:
            why = "the database computes it"
        elif expression and route.columns[given.name] is None and evaluator.is_volatile(expression):
            why = "its expression gives another value each time"
        elif column.type.kind in ("interval", "array", "other") and not (
            column.type.dialect == source.dialect or sink.database.system.traits.spells_known
        ):
            why = "the database spells its values in its own way"
        if why and column.name not in subject.destination.key:
            verdict.unseen.append(f"the column {column.name} is not compared: {why}")
            verdict.columns_left_out += [column.name] * (column.name not in verdict.columns_left_out)
            continue
        subject.columns.append(column.name)
        subject.origins[column.name] = route.columns[given.name]
        if serial == (match_name(expression or given.name, [serial]) if config.handler else route.columns[given.name]):
            subject.serial_column = column.name


def choose_key(table: ComparedTable, sink: TableSink, verdict: Verdict) -> None:
    destination, columns = table.destination, table.columns or list(table.destination.table.columns)
    key, fold = list(destination.key), sink.config.operation.possible != {"insert"}
    if sink.duplicates_ignored_by:
        unique = [list(one.columns) for one in destination.indexes if one.unique and set(one.columns) <= set(columns)]
        key = key or next(iter(unique), [])
        fold = sorted(key) in map(sorted, unique) or (fold and bool(destination.key))
        if len(unique) > 1:
            verdict.unseen.append(f"a row ignored as a duplicate of anything but {', '.join(key)} counts as missing")
    table.key, table.fold = key or [name for name in [table.serial_column] if name], fold
    if not table.key and table.columns:
        verdict.unseen.append("with no key and no serial in the table, a changed row counts as missing and extra")


def choose_repair_key(table: ComparedTable, sink: TableSink, session: Session, *, is_shared: bool) -> None:
    """It stays empty where deleting by a key would take rows along that do not differ."""
    indexes = session.indexes(table.destination.table)
    is_unique = any(index.unique and sorted(index.columns) == sorted(table.key) for index in indexes)
    only_adds = sink.config.operation.possible <= {"insert", "insert_ignore"} and not table.fold
    periods = {span.view.period for span in table.spans}
    has_one_period = len(periods) == 1 and (periods == {1} or sink.fixed_name is None)
    if is_unique and set(table.key) <= set(table.columns):
        table.repair_key = table.key
    elif table.serial_column and only_adds and has_one_period and not is_shared:
        table.repair_key = [table.serial_column]
