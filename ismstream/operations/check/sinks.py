"""What `ismstream check` tries for each sink."""

from collections.abc import Iterator
from typing import Literal

import pyarrow as pa

from ismstream.config.project import Project
from ismstream.databases.session import Session
from ismstream.databases.values.fit import target_columns
from ismstream.files.records import fit_records
from ismstream.model.columns import type_of
from ismstream.model.dates import fill_date
from ismstream.model.handlers import Period
from ismstream.processors.routing import Router
from ismstream.sinks.commit.startup import check_owner
from ismstream.sinks.table.sink import TableSink
from ismstream.sinks.table.target import TableTarget
from ismstream.state.records import Task

Level = Literal["ok", "warning", "error"]
Notes = Iterator[tuple[Level, str]]


class SinkCheck:
    def __init__(
        self,
        project: Project,
        name: str,
        task: Task | None,
        period: Period | None,
        table: str | None,
        rows: pa.Table | None,
    ) -> None:
        """`rows` has the source's columns. It and `period` are None where the source could not be read."""
        self._project = project
        self._name = name
        self._service = project.services[name]
        self._task = task
        self._period = period
        self._table = table
        self._rows = rows

    def mapped(self, sink: str) -> pa.Table | None:
        router, config = Router(self._service, self._project.folder), self._service.sinks[sink]
        if self._rows is None or config.handler:  # A handler need not cope with a table without rows.
            return None
        rows = router.route_rows(sink, self._rows, self._service.source.serial).apply(self._rows)
        config.key_among(rows.column_names)
        return rows

    def topic(self, sink: str) -> Notes:
        config, rows = self._service.sinks[sink], self.mapped(sink)
        if rows is not None:
            fit_records(rows, avro=config.format.type == "avro")
        registry = "with" if self._project.settings.schema_registry else "without"
        yield "ok", f"the topic {config.topic}: {config.format.type}, {registry} a schema registry"

    def table(self, target: TableTarget, sink: str) -> Notes:
        config, rows, period = self._service.sinks[sink], self.mapped(sink), self._period
        member = target.members[sink]
        if config.create and target.database.is_missing:
            yield "ok", f"{target.name}: the file and the table will be created"
            return
        if checkpoint := target.checkpoints().get(sink):
            check_owner(self._task, self._name, target, sink, checkpoint)
        if period is None:
            yield "ok", f"{target.name} answers"
            return
        with target.database.session() as session:
            if config.errors and self._rows is not None:
                target.error_tables[sink].find(session, fill_date(config.errors.table, period.date), self._rows)
            if isinstance(member, TableSink):
                yield from _table(session, member, member.table_name(period, self._table), rows)
                return
        if rows is not None:
            member.statement(period, self._table, rows.column_names)
        yield "ok", f"{target.name} answers; the statement is not tried"


def _table(session: Session, sink: TableSink, name: str, rows: pa.Table | None) -> Notes:
    table, config = sink.find_table(session, name), sink.config
    if table is None:
        yield "ok", f"{sink.database.name}: {name} will be created"
        return
    destination = sink.destination(session, table)
    keys = [index.columns[0] for index in destination.indexes]
    if config.operation.possible - {"insert", "insert_ignore"} and not (
        table.is_view or set(keys) & set(destination.key)
    ):
        yield "warning", f"{name} has no index on ({', '.join(destination.key)}), so every change scans the table"
    if table.row_security:
        yield "warning", f"{name} has row-level security, so a row that it hides is neither updated nor deleted"
    if rows is not None:
        new = sink.new_columns(rows, table)
        if new and config.new_columns != "stop":
            yield "ok", f"{name} has no {', '.join(new)}: {'to be added' if config.new_columns == 'add' else 'ignored'}"
            rows = rows.drop_columns(new)
        columns = target_columns(rows.column_names, table)
        inserts = config.operation.possible & {"insert", "insert_ignore", "upsert"}
        for column in table.columns.values() if inserts else ():
            filled = column in columns or column.name in destination.functions
            if not (filled or column.nullable or column.has_default or column.generated):
                yield (
                    "error",
                    f"{name}.{column.name} is NOT NULL without a default, and nothing fills it. Add it to `columns`.",
                )
        for field, target in zip(rows.schema, columns, strict=True):
            if target and target.sequence and inserts:
                sequence = target.sequence.replace("'", "''")
                yield (
                    "warning",
                    f"{name}.{target.name} is copied, which leaves its sequence behind. Before anything else inserts "
                    f"there, run: select setval('{sequence}', max({session.quote(target.name)})) from {table.sql};",
                )
            if target and {type_of(field).kind, target.type.kind} == {"timestamp", "timestamptz"}:
                yield (
                    "warning",
                    f"only one side of {target.name} has a time zone; the other's wall time is taken as UTC",
                )
    yield "ok", f"{sink.database.name}: {name}"
