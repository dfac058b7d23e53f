"""A sink that writes to a table: finds, creates or widens the table, and fits each block's rows to it."""

import logging
import random
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import pyarrow as pa

from ismstream.config.project import Project
from ismstream.config.sink import Sink
from ismstream.databases.pool import Database
from ismstream.databases.schema import Table
from ismstream.databases.session import Session, Ties
from ismstream.databases.values.fit import Rejection, fit, target_columns
from ismstream.databases.writer import Destination
from ismstream.model import sqltext
from ismstream.model.columns import Operation, positions_of, type_of
from ismstream.model.errors import Misconfigured, Unavailable
from ismstream.model.handlers import Period, table_namer
from ismstream.model.parameters import used_in
from ismstream.model.routed import Routed
from ismstream.sinks.delivery import Delivery
from ismstream.sinks.table.load import Load

log = logging.getLogger("ismstream")
_TABLE_SECONDS = 10  # for which a table's definition is trusted


class TableSink:
    """One sink of a `TableTarget`. It converts rows outside the transaction, into a `Load` that writes them."""

    def __init__(
        self, project: Project, service: str, name: str, database: Database, config: Sink | None = None
    ) -> None:
        """`config` stands in for the sink's own, for one table of a mirror."""
        self.name = name
        self.config = config or project.services[service].sinks[name]
        self._is_mirror = config is not None
        self.database = database
        self._service = service
        self._namer = table_namer(self.config.table, self.config.table_handler, project.folder)
        self._ignores_all = project.settings.ignore_duplicates
        self._known: tuple[float, list[str], Destination] | None = None
        self._has_company = sum(sink.writes_table for sink in project.services[service].sinks.values()) > 1
        self.ties: Ties = "none"
        self.replica_ties: Ties = "none"
        self.may_be_replica = False
        self._ignored: list[str] = []

    @property
    def fixed_name(self) -> str | None:
        """The table's name, if it is the same in every period."""
        name = self.config.table
        return None if name is None or "{" in name or used_in(name) else name

    @property
    def duplicates_ignored_by(self) -> list[Operation]:
        keyless: list[Operation] = (
            [] if self.config.key or "insert_ignore" not in self.config.operation.possible else ["insert_ignore"]
        )
        return ["insert", "insert_ignore"] if self._ignores_all else keyless

    def table_name(self, period: Period, source_table: str | None) -> str:
        return str(self._namer(period)).replace("#TABLE_NAME#", source_table or "")

    def find_table(self, session: Session, name: str) -> Table | None:
        """None if it is still to be created."""
        table = session.find_table(name)
        if table is None and not self.config.create:
            return session.table(name, f"Create it, or set `create: true` on the sink {self.name}.")
        if table is None and (obstacle := session.cannot_create(name)):
            raise Misconfigured(f"the table {name} cannot be created in {self.database.name}: {obstacle}")
        if table is not None and table.unsafe:
            raise Misconfigured(f"the table {name} cannot take a block whole or not at all: {table.unsafe}")
        return table

    def destination(self, session: Session, table: Table) -> Destination:
        """Raises Misconfigured if the table cannot take the sink's operations."""
        config = self.config

        def own(name: str, setting: str) -> str:
            if column := table.column(name):
                return column.name
            raise Misconfigured(f"the table {table.name} has no column {name}", f"Correct sinks.{self.name}.{setting}.")

        functions = {
            own(name, "functions"): "(" + sqltext.bind(text, session.dialect, {"VALUE": None})[0] + ")"
            for name, text in config.functions.items()
        }
        found = Destination(table, tuple(own(name, "key") for name in config.key), functions, self._ignores_all)
        if config.operation.possible == {"insert"} and not self._ignores_all:
            return found
        found = replace(found, indexes=session.indexes(table), reacts=session.reacts(table))
        needy = sorted(config.operation.possible & {"upsert", "insert_ignore"})
        if needy and config.key and not (found.key_is_unique or table.is_view):
            raise Misconfigured(
                f"{needy[0]} needs a unique constraint on exactly ({', '.join(found.key)}), and the table "
                f"{table.name} has none",
                f"Run: create unique index {session.quote(f'{table.bare_name[:50]}_key')} on {table.sql} "
                f"({session.names(found.key)});",
            )
        return found

    def new_columns(self, rows: pa.Table, table: Table) -> list[str]:
        return [name for name in rows.column_names if table.column(name) is None]

    @property
    def table(self) -> Table | None:
        """As it was at the last block."""
        return self._known[2].table if self._known else None

    def forget(self) -> None:
        """The table has been altered."""
        self._known = None

    def existing(self) -> Destination:
        with self.database.session() as session:
            return self.destination(session, session.table(str(self.config.table)))

    def prepare(self, name: str, rows: pa.Table) -> Destination:
        if self._known is not None:
            expires, names, known = self._known
            if (known.table.name, names) == (name, rows.column_names) and time.monotonic() < expires:
                return known
        key = self.config.key_among(rows.column_names)
        with self.database.session() as session:
            table = self.find_table(session, name)
            if table is None:
                table = session.create_table(name, [(field.name, type_of(field)) for field in rows.schema], key)
                log.info("%s: created the table %s in %s", self._service, name, self.database.name)
            new = self.new_columns(rows, table)
            if new and self.config.new_columns == "add":
                for column in new:
                    session.add_column(table, column, type_of(rows.field(column)))
                    log.info("%s: added the column %s to %s in %s", self._service, column, name, self.database.name)
                table = session.table(name)
            elif new and new != self._ignored and self.config.new_columns == "ignore":
                log.warning("%s: %s has no %s, which is ignored", self._service, name, ", ".join(new))
                self._ignored = new
            destination = self.destination(session, table)
            self.ties = session.ties(table) if self._has_company or self._is_mirror else "none"
            if self._is_mirror:
                self.replica_ties = self.ties if self.ties == "none" else session.replica_ties(table)
                self.may_be_replica = self.ties != "none" and not session.cannot_be_replica()
        # A mirror's tables expire one by one, or a block would wait for the catalog of all.
        self._known = (
            time.monotonic() + _TABLE_SECONDS * (1 + self._is_mirror * random.random()),
            rows.column_names,
            destination,
        )
        return destination

    def fitted(
        self, destination: Destination, rows: pa.Table, operations: Sequence[Operation]
    ) -> tuple[pa.Table, dict[int, Rejection]]:
        """The rows in the table's names and types, and why some of them cannot be written."""
        table, kind = destination.table, self.database.kind
        if self.config.new_columns == "ignore":
            rows = rows.drop_columns(self.new_columns(rows, table))
        if not any(target_columns(rows.column_names, table)):
            cause = f"none of the columns of the sink {self.name} can be written to {table.name}"
            raise Misconfigured(cause, of_columns=True)
        fitted, rejected = fit(rows, table, kind, destination.functions, self.database.session)
        if computed := [name for name in destination.key if name not in fitted.column_names]:
            raise Misconfigured(f"{table.name}.{computed[0]} is computed by the database, so it cannot be in `key`")
        if rejected and "delete" in operations:  # A deletion needs its key and nothing else.
            of_key = fit(rows.select(self.config.key_among(rows.column_names)), table, kind, (), self.database.session)[
                1
            ]
            rejected = {row: why for row, why in rejected.items() if operations[row] != "delete"} | of_key
        for name in destination.key if self.config.operation.possible != {"insert"} else ():
            for row in positions_of(fitted[name].is_null().combine_chunks()) if fitted[name].null_count else ():
                rejected.setdefault(row, Rejection(name, "the key is NULL, which matches no row"))
        return fitted, rejected

    def convert_ahead(self, routed: Routed) -> None:
        """Fits the rows to the table of the last block, which `render` uses if it finds the same one."""
        known, rows = self._known, routed.rows(self.name)
        if known and rows.num_rows and known[1] == rows.column_names:
            operations = routed.operations(self.name, self.config.operation.name)
            routed.converted[self.name] = (known[2], self.fitted(known[2], rows, operations))

    def render(self, delivery: Delivery, rows: pa.Table) -> Load:
        assert delivery.block is not None
        destination = self.prepare(self.table_name(delivery.period, delivery.block.table), rows)
        operations = delivery.routed.operations(self.name, self.config.operation.name)
        made_for, ready = delivery.routed.converted.get(self.name, (None, None))
        fitted, rejected = ready if ready and made_for is destination else self.fitted(destination, rows, operations)
        delivery.reject(self.name, destination.table.name, rejected)
        return self.load(destination, fitted, operations, delivery.routed.positions(self.name))

    def confirm(self, session: Session, destination: Destination) -> None:
        """Once rows are written, and so the table locked. A column narrowed before that has rounded in silence."""
        if session.definition(destination.table) != destination.table.definition:
            self._known = None
            raise Unavailable(f"a column of {destination.table.name} has just changed its type, or a rule has")

    def load(
        self, destination: Destination, fitted: pa.Table, operations: Sequence[Operation], positions: Sequence[int]
    ) -> Load:
        def write(session: Session, some: pa.Table, theirs: Sequence[Operation]) -> None:
            self.database.writer(session, destination, some).write(theirs)

        def repeats(session: Session, row: pa.Table) -> bool:
            # A trigger may have hit a duplicate in another table, which is no reason to drop this row.
            given = set(row.column_names)
            unique = [index.columns for index in destination.indexes if index.restricts and given >= set(index.columns)]
            writers = (self.database.writer(session, replace(destination, key=key), row) for key in unique)
            return not destination.reacts or any(writer.exist(writer.cells()) for writer in writers)

        return Load(
            self.name,
            destination.table.name,
            fitted,
            operations,
            positions,
            write,
            self.duplicates_ignored_by,
            repeats,
            "code" if self.ties == "keys" and _may_cascade(destination, fitted, operations) else self.ties,
            partial(self.confirm, destination=destination),
            table=(destination.table.schema, destination.table.bare_name),
        )


def _may_cascade(destination: Destination, rows: pa.Table, operations: Sequence[Operation]) -> bool:
    """Whether an update can change a column that a foreign key may refer to."""
    unique = {name for index in destination.indexes if index.restricts for name in index.columns}
    changed = {*rows.column_names, *destination.functions} - {*destination.key}
    return bool(unique & changed) and not {*operations} <= {"insert", "insert_ignore"}
