"""What `check` and `preview` say about a sink's table."""

import pyarrow as pa

from ismstream.databases.session import Session
from ismstream.databases.values.fit import target_columns
from ismstream.model.columns import type_of
from ismstream.model.findings import Notes
from ismstream.sinks.table.sink import TableSink
from ismstream.sinks.target import Previewed, Sample


def preview_table(sink: TableSink, sample: Sample) -> Previewed:
    assert sample.period is not None and sample.mapped is not None
    name, rows, database = sink.table_name(sample.period, sample.table), sample.mapped, sink.database
    if not (sink.config.create and database.is_missing):
        with database.session() as session:
            if (session.find_table(name) or not sink.config.create) and (table := sink.find_table(session, name)):
                added = sink.new_columns(rows, table) if sink.config.new_columns == "add" else []
                fitted, rejected = sink.fitted(
                    sink.destination(session, table), rows.drop_columns(added), sample.operations
                )
                for column in added:
                    fitted = fitted.append_column(rows.field(column), rows[column])
                return f"{name} in {database.name}", fitted, rejected
    return f"{name} in {database.name}, which will be created", rows, {}


def check_table(session: Session, sink: TableSink, name: str, rows: pa.Table | None) -> Notes:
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
