"""A sink that runs the user's own statement for each row."""

from collections.abc import Sequence
from typing import cast

import pyarrow as pa

from ismstream.config.project import Project
from ismstream.databases.pool import Database
from ismstream.databases.schema import Column, Table
from ismstream.databases.session import Session
from ismstream.databases.values.fit import Rejection, fit
from ismstream.model import sqltext
from ismstream.model.columns import ColumnType, Operation, columns_of, match_name
from ismstream.model.errors import Misconfigured
from ismstream.model.handlers import Period, load_handler, table_namer
from ismstream.sinks.delivery import Delivery
from ismstream.sinks.table.load import Load


class StatementSink:
    def __init__(self, project: Project, service: str, name: str, database: Database) -> None:
        self.name = name
        self.config = config = project.services[service].sinks[name]
        self.database = database
        self.duplicates_ignored_by: list[Operation] = ["insert"] if project.settings.ignore_duplicates else []
        self._namer = table_namer(config.table, config.table_handler, project.folder)
        self._handler = load_handler(config.statement_handler, project.folder) if config.statement_handler else None

    def statement(self, period: Period, source_table: str | None, names: list[str]) -> tuple[str, list[str]]:
        """The SQL, and the column behind each of its parameters."""
        text, dialect = self._handler(period) if self._handler else self.config.statement, self.database.kind.dialect
        try:
            sqltext.check_statement(text if isinstance(text, str) else "", dialect)
        except ValueError as error:
            raise Misconfigured(f"the handler {self.config.statement_handler} must return SQL: {error}") from None
        own = self._namer(period)
        own = own and own.replace("#TABLE_NAME#", source_table or "")
        tables = {"TABLE_NAME": own or source_table, "TGT_TABLE_NAME": own, "SRC_TABLE_NAME": source_table}
        values = {}
        for name in sorted(sqltext.placeholders(str(text), dialect)):
            values[name] = tables[name] if name in tables else match_name(name, names)
            if values[name] is None:
                raise Misconfigured(
                    f"#{name}# in the statement of the sink {self.name} stands for nothing",
                    f"Its columns are {', '.join(names)}.",
                )
        return cast(tuple[str, list[str]], sqltext.bind(str(text), dialect, values))

    def fitted(self, rows: pa.Table) -> tuple[pa.Table, dict[int, Rejection]]:
        """Where a value ends up is unknown, so only those are refused that cannot even be sent."""
        columns = {name: Column(name, ColumnType("any")) for name in rows.column_names}
        return fit(rows, Table("", "", "", "", columns), self.database.kind, columns)

    def render(self, delivery: Delivery, rows: pa.Table) -> Load:
        assert delivery.block is not None
        sql, names = self.statement(delivery.period, delivery.block.table, rows.column_names)
        used, rejected = self.fitted(rows.select(list(dict.fromkeys(names))))
        delivery.reject(self.name, self.database.name, rejected)

        def write(session: Session, some: pa.Table, operations: Sequence[Operation]) -> None:
            values = {name: session.values(type_, array) for name, type_, array in columns_of(some)}
            for row in range(len(operations)):
                session.execute_strictly(sql, *(values[name][row] for name in names))

        operations, positions = delivery.routed.operations(self.name, None), delivery.routed.positions(self.name)
        return Load(
            self.name,
            self.database.name,
            used if names else rows,
            operations,
            positions,
            write,
            self.duplicates_ignored_by,
        )
