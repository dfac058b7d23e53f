"""A database as a target: the tables of all sinks that write to it, in one transaction."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

from ismstream.databases.session import Session
from ismstream.model.dates import fill_date
from ismstream.model.errors import WrongCall, arising_at
from ismstream.model.findings import Notes
from ismstream.model.parameters import Parameters
from ismstream.model.routed import Routed
from ismstream.model.table_changes import info_of
from ismstream.sinks.bad_rows import DeadLetterNote
from ismstream.sinks.checkpoint import Checkpoint, Checkpoints
from ismstream.sinks.delivery import Delivery
from ismstream.sinks.kinds import check_owner
from ismstream.sinks.table.check import check_table, preview_table
from ismstream.sinks.table.checkpoints import CheckpointTable
from ismstream.sinks.table.error_table import ErrorTable
from ismstream.sinks.table.load import Load, stage_all
from ismstream.sinks.table.mirror.check import check_mirror
from ismstream.sinks.table.mirror.sink import MirrorSink
from ismstream.sinks.table.overwriting import overwriting
from ismstream.sinks.table.sink import TableSink
from ismstream.sinks.table.statement import StatementSink
from ismstream.sinks.target import Previewed, Sample, Target, TargetContext

Rendered = tuple[Delivery, list[Load]]
_SAVEPOINT = "ismstream_block"


class TableTarget(Target):
    """One database with the sinks that write to it. Their rows and their checkpoints share one transaction."""

    def __init__(self, context: TargetContext, system: str, sinks: Collection[str]) -> None:
        super().__init__(system, sinks)
        self._project = project = context.project
        self._service = service = context.name
        # A target from a former plan may have sinks that are gone.
        self._configs = {sink: config for sink, config in project.services[service].sinks.items() if sink in sinks}
        creates = any(config.create for config in self._configs.values())
        self.database = context.databases.get(system, project.settings.database(system), create=creates)
        self._checkpoints = CheckpointTable(self.database.system.checkpoint_table, project.settings.prefix, service)
        self._session: Session | None = None
        self._xid: str | None = None
        self._prepared = False

    @classmethod
    def for_sinks(cls, context: TargetContext, sinks: Sequence[str]) -> "list[TableTarget]":
        """Sinks of another kind are passed over. The checkpoints of post tasks count as sinks."""
        config, settings = context.service, context.project.settings
        systems = {
            name: str(sink.system) for name, sink in config.sinks.items() if sink.writes_table
        } | config.task_systems
        groups: dict[object, tuple[str, list[str]]] = {}
        for sink in (sink for sink in sinks if sink in systems):
            groups.setdefault(settings.database(systems[sink]).identity, (systems[sink], []))[1].append(sink)
        return [cls(context, system, members) for system, members in groups.values()]

    @classmethod
    def findings(cls, context: TargetContext, sink: str, sample: Sample) -> Notes:
        [target], config = cls.for_sinks(context, [sink]), context.service.sinks[sink]
        member, period = target.members[sink], sample.period
        if config.create and target.database.is_missing:
            yield "ok", f"{target.name}: the file and the table will be created"
            return
        if checkpoint := target.checkpoints().get(sink):
            check_owner(context.task, context.name, target, sink, checkpoint)
        if period is None:
            yield "ok", f"{target.name} answers"
            return
        with target.database.session() as session:
            if config.errors and sample.source is not None:
                target.error_tables[sink].find(session, fill_date(config.errors.table, period.date), sample.source)
            if isinstance(member, MirrorSink):
                is_new = not (context.task and context.task.last_block)
                if sample.mapped is not None:
                    yield from check_mirror(session, member, sample.mapped, is_new=is_new)
                return
            if isinstance(member, TableSink):
                yield from check_table(session, member, member.table_name(period, sample.table), sample.mapped)
                return
        if sample.mapped is not None:
            member.statement(period, sample.table, sample.mapped.column_names)
        yield "ok", f"{target.name} answers; the statement is not tried"

    @classmethod
    def preview(cls, context: TargetContext, sink: str, sample: Sample) -> Previewed:
        [target] = cls.for_sinks(context, [sink])
        if isinstance(member := target.members[sink], TableSink):
            return preview_table(member, sample)
        if isinstance(member, MirrorSink):
            own, rows = member.sink_of(info_of(sample.mapped))[0], member.rows_of(sample.mapped)
            return preview_table(own, replace(sample, mapped=rows))
        return f"a statement in {target.name}", *member.fitted(sample.mapped)

    @cached_property
    def members(self) -> dict[str, TableSink | StatementSink | MirrorSink]:
        has_changes = self._project.services[self._service].source.has_changes
        return {
            sink: (MirrorSink if has_changes else StatementSink if config.has_statement else TableSink)(
                self._project, self._service, sink, self.database
            )
            for sink, config in self._configs.items()
        }

    @cached_property
    def error_tables(self) -> dict[str, ErrorTable]:
        mapped = [sink for sink, config in self._configs.items() if config.errors]
        return {sink: ErrorTable(self._project, self._service, sink, self.database) for sink in mapped}

    def check(self) -> None:
        for member in self.members.values():
            if isinstance(member, TableSink) and member.fixed_name and member.config.key:
                with self.database.session() as session:
                    if table := member.find_table(session, member.fixed_name):
                        member.destination(session, table)

    @property
    def single_writer(self) -> bool:
        return self.database.kind.single_writer

    def cannot_prepare(self) -> str | None:
        if not self.database.kind.has_two_phase:
            return f"{self.name} is {self.database.system.dialect}, which cannot prepare a transaction"
        with self.database.session() as session:
            return session.cannot_prepare()

    def checkpoints(self) -> Checkpoints:
        with self.database.session() as session:
            return self.checkpoints_in(session)

    def checkpoints_in(self, session: Session) -> Checkpoints:
        return self._checkpoints.read(session)

    def join(self, sink: str, checkpoint: Checkpoint) -> None:
        with self.database.session() as session:
            self._checkpoints.add(session, sink, checkpoint)

    def rewind(self, sink: str, emptied: str) -> None:
        """Take a sink's checkpoint back to the start, provided that its table has no rows."""
        with self.database.session() as session:
            table = session.find_table(emptied)
            session.begin()
            checkpoint = self._checkpoints.read(session, [sink]).get(sink)
            if table and (any_row := session.describe_table(table).select("1", limit=1)) and session.rows(any_row.sql):
                raise WrongCall(f"{emptied} in {self.name} has rows, which a refill would repeat", "Empty it first.")
            if checkpoint:
                self._checkpoints.write(session, {sink: Checkpoint(checkpoint.task, epoch=checkpoint.epoch + 1)})
            session.commit()

    def hand_over(self, renamed: Self, task: str) -> None:
        with self.database.session() as session:
            self._checkpoints.hand_over(session, task, renamed._service)

    def convert_ahead(self, routed: Routed) -> None:
        for member in self.members.values():
            if isinstance(member, TableSink):
                member.convert_ahead(routed)

    def render(self, delivery: Delivery) -> Rendered:
        loads: list[Load] = []
        for sink in (sink for sink in self.sinks if delivery.block and sink in delivery.sinks):
            with arising_at([sink]):
                if isinstance(member := self.members.get(sink), MirrorSink):
                    loads += member.render(delivery)
                elif isinstance(member, TableSink) and (delivery.entry.backfill or {}).get("overwrites"):
                    loads += overwriting(member, delivery) if sink in (delivery.entry.replay_for or ()) else []
                elif member and (rows := delivery.routed.rows(sink)).num_columns:
                    load = member.render(delivery, rows)
                    loads += [load] if rows.num_rows else []
                if sink in self.error_tables and delivery.routed.routes:
                    self.error_tables[sink].prepare(delivery)
        return delivery, loads

    def begin(self, xid: str | None) -> None:
        self._session, self._xid, self._prepared = self.database.session(), xid, False
        self._session.begin(xid)

    @property
    def transaction(self) -> Session:
        assert self._session is not None
        return self._session

    def lock_checkpoints(self, sinks: Collection[str]) -> Checkpoints:
        return self._checkpoints.read(self.transaction, sinks)

    def store_checkpoints(self, checkpoints: Checkpoints, forget: str | None = None) -> None:
        if forget is None:
            self._checkpoints.write(self.transaction, checkpoints)
        else:
            self._checkpoints.rename(self.transaction, forget, *checkpoints)

    def stage(self, rendered: Rendered, *, find_bad_rows: bool = True) -> None:
        delivery, loads = rendered
        if delivery.bad_rows.lenient or any(load.ignores_duplicates for load in loads):
            self.transaction.check_at_once()
        if delivery.bad_rows.lenient:
            self.transaction.savepoint(_SAVEPOINT)
        stage_all(loads, self.transaction, delivery.bad_rows, find_bad_rows=find_bad_rows)

    def restage(self, rendered: Rendered) -> bool:
        delivery, loads = rendered
        if not any(load.is_stale(delivery.bad_rows) for load in loads):
            return False
        self.transaction.rollback_to(_SAVEPOINT)
        stage_all(loads, self.transaction, delivery.bad_rows, find_bad_rows=True)
        return True

    def outputs(self, rendered: Rendered) -> dict[str, Parameters]:
        delivery, _ = rendered
        return {
            sink: {"TGT_TABLE_NAME": member.table_name(delivery.period, delivery.entry.table)}
            for sink, member in self.members.items()
            if sink in delivery.sinks and isinstance(member, TableSink)
        }

    def note(self, rendered: Rendered, letter_note: DeadLetterNote) -> Checkpoints:
        delivery, _ = rendered
        tables = [table for sink, table in self.error_tables.items() if sink in delivery.sinks]
        for table in {table.name: table for table in tables}.values():  # Sinks may share one.
            table.write(self.transaction, delivery, letter_note)
        return super().note(rendered, letter_note)

    def prepare(self) -> None:
        self.transaction.prepare(str(self._xid))
        self._prepared = True

    def commit(self) -> None:
        try:
            self.transaction.settle(str(self._xid), commit=True) if self._prepared else self.transaction.commit()
        finally:
            self.release()

    def abort(self) -> None:
        try:
            if self._session is not None and self._prepared:
                self._session.settle(str(self._xid), commit=False)
        finally:
            self.release()

    def release(self) -> None:
        if self._session is not None:
            self._session.close()
        self._session = None

    def in_doubt(self) -> list[str]:
        with self.database.session() as session:
            return session.prepared()

    def recover(self, xid: str, *, commit: bool) -> None:
        with self.database.session() as session:
            session.settle(xid, commit=commit)
