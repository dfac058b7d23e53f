"""A database as a target: the tables of all sinks that write to it, in one transaction."""

import logging
import time
from collections.abc import Collection
from dataclasses import dataclass, replace

import pyarrow as pa

from ismstream.block import Block
from ismstream.columns import type_of
from ismstream.config.project import Project
from ismstream.databases.fit import fit
from ismstream.databases.pool import Databases
from ismstream.databases.schema import Table
from ismstream.databases.session import Session
from ismstream.errors import BadRow, Misconfigured, Superseded
from ismstream.handlers import Period, table_namer
from ismstream.sinks.checkpoints import CheckpointTable
from ismstream.sinks.target import Checkpoint, Checkpoints, Parcel, Target

log = logging.getLogger("ismstream")
_TABLE_SECONDS = 10  # for which a table's definition is trusted


@dataclass(frozen=True)
class Load:
    """One sink's rows of one block, fitted to its table."""

    sink: str
    table: Table
    rows: pa.Table
    parcel: Parcel


class TableTarget(Target):
    def __init__(
        self, project: Project, service: str, system: str, sinks: Collection[str], databases: Databases
    ) -> None:
        super().__init__(system, sinks)
        self._service = service
        self._folder = project.folder
        self._configs = project.services[service].sinks
        creates = any(self._configs[sink].create for sink in sinks if sink in self._configs)
        self.database = databases.get(system, project.settings.systems[system], create=creates)
        self._checkpoints = CheckpointTable(self.database.system.checkpoint_table, project.settings.prefix, service)
        self._tables: dict[str, tuple[float, Table]] = {}
        self._session: Session | None = None
        self._xid: str | None = None
        self._prepared = False

    @property
    def single_writer(self) -> bool:
        return self.database.kind.single_writer

    def cannot_prepare(self) -> str | None:
        if not self.database.kind.has_two_phase:
            return f"{self.name} is {self.database.kind.dialect}, which cannot prepare a transaction"
        with self.database.session() as session:
            return session.cannot_prepare()

    def checkpoints(self) -> Checkpoints:
        with self.database.session() as session:
            return self._checkpoints.read(session)

    def join(self, sink: str, checkpoint: Checkpoint) -> None:
        with self.database.session() as session:
            self._checkpoints.add(session, sink, checkpoint)

    def rename(self, former: str, sink: str) -> None:
        with self.database.session() as session:
            session.begin()
            self._checkpoints.rename(session, former, sink)
            session.commit()

    def fence(self, at_least: int) -> Checkpoints:
        with self.database.session() as session:
            session.begin()
            found = self._checkpoints.read(session, self.sinks)
            epoch = max([at_least, *(checkpoint.epoch + 1 for checkpoint in found.values())])
            fenced = {sink: replace(checkpoint, epoch=epoch) for sink, checkpoint in found.items()}
            if fenced:
                self._checkpoints.write(session, fenced)
            session.commit()
        return fenced

    def table_name(self, sink: str, period: Period, source_table: str | None) -> str:
        config = self._configs[sink]
        name = str(table_namer(config.table, config.table_handler, self._folder)(period))
        return name.replace("#TABLE_NAME#", source_table or "")

    def usable_table(self, session: Session, sink: str, name: str) -> Table | None:
        """The sink's table, or None if it is still to be created."""
        table = session.find_table(name)
        if table is None and not self._configs[sink].create:
            return session.table(name, f"Create it, or set `create: true` on the sink {sink}.")
        if table is not None and table.unsafe:
            raise Misconfigured(f"the table {name} cannot take a block whole or not at all: {table.unsafe}")
        return table

    def _table(self, sink: str, block: Block, rows: pa.Table) -> Table:
        name = self.table_name(sink, Period(self._service, block.date, block.period), block.table)
        expires, table = self._tables.get(sink, (0.0, None))
        if table is None or table.name != name or expires < time.monotonic():
            with self.database.session() as session:
                table = self.usable_table(session, sink, name)
                if table is None:
                    table = session.create_table(name, [(field.name, type_of(field)) for field in rows.schema])
                    log.info("%s: created the table %s in %s", self._service, name, self.name)
            self._tables[sink] = (time.monotonic() + _TABLE_SECONDS, table)
        return table

    def render(self, parcel: Parcel) -> list[Load]:
        loads = []
        for sink in (sink for sink in self.sinks if sink in parcel.sinks):
            rows = parcel.routed.rows(sink)
            if parcel.block is None or not rows.num_columns:
                continue
            table = self._table(sink, parcel.block, rows)
            fitted, rejected = fit(rows, table, self.database.kind)
            load = Load(sink, table, fitted, parcel)
            if rejected:
                raise self._bad_row(load, min(rejected), str(rejected[min(rejected)]))
            loads += [load] if rows.num_rows else []
        return loads

    def _bad_row(self, load: Load, row: int, reason: str) -> BadRow:
        routed, block = load.parcel.routed, load.parcel.block
        assert block is not None
        serial = routed.source[block.serial_column][routed.position(load.sink, row)]
        return BadRow(
            f"serial {serial} cannot be written to {load.table.name} (sink {load.sink}): {reason}",
            "Change the table or the sink's `columns`; or correct the row at the source and run "
            f"`ismstream task resend {self._service} --accept-changes`.",
        )

    def begin(self, xid: str | None) -> None:
        self._session, self._xid, self._prepared = self.database.session(), xid, False
        self._session.begin(xid)

    @property
    def _transaction(self) -> Session:
        assert self._session is not None
        return self._session

    def claim(self, parcel: Parcel, epoch: int, *, ordered: bool = True) -> Checkpoints:
        sinks = [sink for sink in self.sinks if sink in parcel.sinks]
        found = self._checkpoints.read(self._transaction, sinks)
        for checkpoint in map(found.get, sinks):
            if checkpoint is None or checkpoint.epoch != epoch:
                raise Superseded(f"another worker has taken over the target {self.name}")
            if checkpoint.has(parcel.number) or (ordered and checkpoint.block != parcel.number - 1):
                raise Superseded(f"the target {self.name} is at block {checkpoint.block}", block=parcel.number)
        claimed = {sink: checkpoint.adding(parcel.number, parcel.mark) for sink, checkpoint in found.items()}
        self._checkpoints.write(self._transaction, claimed)
        return claimed

    def stage(self, rendered: list[Load]) -> None:
        for load in rendered:
            self._transaction.execute("savepoint ismstream")
            try:
                self._transaction.insert(load.table, load.rows)
            except BadRow as error:
                raise self._bad_row(load, *self._first_bad(load, error)) from None

    def _first_bad(self, load: Load, error: BadRow) -> tuple[int, str]:
        """Halve the rows until one is left, since a database's error seldom says which it was."""
        good, bad = 0, load.rows.num_rows
        while bad - good > 1:
            middle = (good + bad) // 2
            self._transaction.execute("rollback to savepoint ismstream")
            try:
                self._transaction.insert(load.table, load.rows[:middle])
                good = middle
            except BadRow as earlier:
                bad, error = middle, earlier
        return good, error.cause

    def prepare(self) -> None:
        self._transaction.prepare(str(self._xid))
        self._prepared = True

    def commit(self) -> None:
        try:
            self._transaction.settle(str(self._xid), commit=True) if self._prepared else self._transaction.commit()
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
