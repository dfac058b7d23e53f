"""Finds or creates each table's mirror, follows the source's DDL in it, and makes a `Load` of its changes."""

from dataclasses import replace
from typing import cast

import numpy as np
import pyarrow as pa

from ismstream.config.log import LogSink, TableKeys, table_place
from ismstream.config.project import Project
from ismstream.config.sink import Operations
from ismstream.databases.pool import Database
from ismstream.model.change_rows import as_rows, with_plain_keys
from ismstream.model.columns import type_of
from ismstream.model.errors import Misconfigured
from ismstream.model.routed_changes import RoutedChanges
from ismstream.model.table_changes import (
    DELETE,
    SCHEMA,
    TRUNCATE,
    UPDATE,
    TableInfo,
    info_of,
    operations_of,
    own_names,
)
from ismstream.sinks.delivery import Delivery
from ismstream.sinks.table.load import Load
from ismstream.sinks.table.mirror.alterations import follow_alterations, new_labels
from ismstream.sinks.table.mirror.cascades import Cascade, CascadeTables
from ismstream.sinks.table.mirror.matching import matched_columns
from ismstream.sinks.table.mirror.ordering import Member, in_source_order
from ismstream.sinks.table.mirror.writing import ChangeWriter
from ismstream.sinks.table.sink import TableSink


class MirrorSink:
    """One sink of a `TableTarget`, with a `TableSink` for each of the source's tables."""

    def __init__(self, project: Project, service: str, name: str, database: Database) -> None:
        config = project.services[service].sinks[name]
        assert isinstance(config, LogSink)
        self.name = name
        self.config = config
        self.database = database
        self._project = project
        self._service = service
        self._tables: dict[tuple[str, tuple[str, ...], bool], tuple[TableSink, TableKeys]] = {}
        self._cascaded = CascadeTables(database, lambda info: (config.for_table(info), self.table_name(info)))

    def place(self, info: TableInfo) -> tuple[str | None, str]:
        return table_place(self.config.for_table(info), info, has_schemas=self.database.system.traits.has_schemas)

    def table_name(self, info: TableInfo) -> str:
        parts = (part for part in self.place(info) if part)
        return ".".join('"' + part.replace('"', '""') + '"' if set(part) & set('."`') else part for part in parts)

    def sink_of(self, info: TableInfo) -> tuple[TableSink, TableKeys]:
        """With the keys as the user gave them. The sink's own config has the table's name and key filled in."""
        if (known := (info.label, info.key, info.is_full)) not in self._tables:
            config = self.config.for_table(info)
            if config.is_mirror and not (info.key or info.is_full):
                raise Misconfigured(
                    f"the columns of the sink {self.name} leave out the key of {info.label}",
                    f"List it, or give the key that they have under sinks.{self.name}.tables.{info.label}.key.",
                )
            name, key = self.table_name(info), info.key if config.is_mirror else ()
            own = config.model_copy(
                update={"table": name, "key": key, "operation": Operations(name="upsert" if key else "insert")}
            )
            self._tables[known] = TableSink(self._project, self._service, self.name, self.database, own), config
        return self._tables[known]

    def rows_of(self, changes: pa.Table) -> pa.Table:
        """What has the columns of the target's table."""
        is_mirror = self.sink_of(info_of(changes))[1].is_mirror
        return changes.select(own_names(changes)) if is_mirror else as_rows(with_plain_keys(changes))

    def render(self, delivery: Delivery) -> list[Load]:
        routed = cast(RoutedChanges, delivery.routed)
        found = ((changes, self._load(delivery, routed, changes)) for changes in routed.changes(self.name))
        loads = [(changes, load) for changes, load in found if load is not None and load.positions]
        cascades = [(changes, Cascade(self._cascaded, changes)) for changes in routed.cascades(self.name)]
        if not (reach := {name for _, cascade in cascades for name in cascade.reach}):
            return [load for _, load in loads]
        apart, members = [], []
        for changes, load in loads:
            if ((info := info_of(changes)).schema, info.name) in reach:
                # Without a key, a delete matches only a row that is up to date.
                is_free = (operations_of(changes)[np.asarray(load.rows["change"])] == DELETE) & bool(info.key)
                members.append(Member(load, False, is_free))
            else:
                apart.append(load)
        members += [Member(self._cascading(routed, *one), True, one[1].can_wait) for one in cascades]
        return [*apart, in_source_order(members)]

    def _cascading(self, routed: RoutedChanges, changes: pa.Table, cascade: Cascade) -> Load:
        return Load(
            self.name,
            info_of(changes).label,
            pa.table({"change": np.arange(changes.num_rows)}),
            (),
            routed.positions_of(changes).tolist(),
            lambda session, some, _: cascade.write(session, np.asarray(some["change"])),
            ties=cascade.ties,
            as_replica=cascade.as_replica,
        )

    def _load(self, delivery: Delivery, routed: RoutedChanges, changes: pa.Table) -> Load | None:
        info, operations = info_of(changes), operations_of(changes)
        if not own_names(changes) and not (operations == TRUNCATE).any():  # A handler that has seen no row.
            return None
        (sink, config), rows = self.sink_of(info), self.rows_of(changes)
        if info.former or info.retyped or sink.table is None or new_labels(sink.table, config, rows):
            self._alter(sink, config, info, rows)
        destination = sink.prepare(str(sink.config.table), rows) if rows.num_columns else sink.existing()
        place = destination.table.name
        if not config.is_mirror:
            positions = routed.positions_of(with_plain_keys(changes)).tolist()
            fitted, rejected = sink.fitted(destination, rows, ["insert"] * rows.num_rows)
            delivery.reject(self.name, place, rejected, positions)
            return sink.load(destination, fitted, ["insert"] * rows.num_rows, positions)
        ties = sink.ties if info.is_polled else sink.replica_ties  # What a poll has not read, the target's own must do.
        is_tied, is_replica = ties != "none", sink.ties != "none" and sink.may_be_replica and not info.is_polled
        has_old_rows = np.isin(operations, (UPDATE, DELETE)).any()
        writer = ChangeWriter(
            changes,
            replace(destination, reacts=destination.reacts and is_tied, ignore_duplicates=False),
            lambda some: sink.fitted(destination, some, ()),
            self.database.writer,
            info.key or (matched_columns(self.name, config, rows.column_names) if has_old_rows else ()),
        )
        every, places = routed.positions_of(changes), np.flatnonzero(operations != SCHEMA)
        delivery.reject(self.name, place, writer.rejected, every.tolist() if writer.rejected else ())
        only_adds = not (operations[places] >= UPDATE).any()
        return Load(
            self.name,
            place,
            pa.table({"change": places}),
            ["upsert"] * len(places),
            every[places].tolist(),
            lambda session, some, _: writer.write(session, np.asarray(some["change"]), is_tied=is_tied),
            # Under foreign keys an update can cascade, as a trigger would.
            ties="none" if not is_tied else ties if only_adds else "code",
            confirm=lambda session: sink.confirm(session, destination),
            as_replica=is_replica,
            table=(destination.table.schema, destination.table.bare_name),
        )

    def _alter(self, sink: TableSink, config: TableKeys, info: TableInfo, rows: pa.Table) -> None:
        """Before the block's transaction, in which MySQL can alter nothing. It may be repeated."""
        sink.forget()
        self._cascaded.forget()
        with self.database.session() as session:
            if any(type_of(field).labels for field in rows.schema):  # An operator may just have added one.
                session.server.catalog.clear()
            table, (schema, _) = session.find_table(str(sink.config.table)), self.place(info)
            if table is None and schema and config.create:
                session.create_schema(schema)
            if table is not None:
                follow_alterations(self._service, session, table, config, info, rows)
