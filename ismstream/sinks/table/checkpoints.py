"""The checkpoint table in a target database."""

import json
from collections.abc import Collection, Iterable

from ismstream.databases.schema import Table
from ismstream.databases.session import Session
from ismstream.model.columns import ColumnType
from ismstream.model.errors import BadRow, Misconfigured
from ismstream.model.sqltext import PARAM
from ismstream.sinks.checkpoint import FORMAT, BlockMark, Checkpoint, Checkpoints

_NAME, _NUMBER, _TEXT = ColumnType("text", 100), ColumnType("integer", 64), ColumnType("text")
KEY = ("project", "service", "job", "sink")
_VALUES = {
    "format": _NUMBER, "task": _NAME, "last_block": _NUMBER, "last_serial": _NAME, "bounds": _TEXT,
    "epoch": _NUMBER, "decided_by": _NUMBER, "ahead": _TEXT, "letters": _TEXT,
}  # fmt: skip
COLUMNS = [*((name, _NAME) for name in KEY), *_VALUES.items()]


class CheckpointTable:
    """One service's rows in it: one for each sink. `job` is always `-`."""

    def __init__(self, name: str, project: str, service: str) -> None:
        self._name = name
        self._key = (project, service, "-")
        self._table: Table | None = None

    def exists(self, session: Session) -> bool:
        self._table = self._table or session.find_table(self._name)
        if self._table and self._table.unsafe:
            raise Misconfigured(f"the table {self._name} cannot hold checkpoints: {self._table.unsafe}")
        return self._table is not None

    def _equal(self, session: Session, names: Iterable[str], separator: str = " and ") -> str:
        return separator.join(f"{session.quote(session.stored_name(name))} = {PARAM}" for name in names)

    def read(self, session: Session, lock: Collection[str] = ()) -> Checkpoints:
        """All of the service's rows, or just those of the sinks to `lock`."""
        if not self.exists(session):
            return {}
        assert self._table is not None
        names, where = [session.stored_name(name) for name in ("sink", *_VALUES)], self._equal(session, KEY[:3])
        if lock:
            where += f" and {session.quote(names[0])} in ({', '.join([PARAM] * len(lock))})"
            rows = session.locked_rows(self._table, names, where, *self._key, *lock)
        else:
            rows = session.rows(f"select {session.names(names)} from {self._table.sql} where {where}", *self._key)
        found = {}
        for name, version, task, block, serial, bounds, epoch, decided_by, ahead, letters in rows:
            if version > FORMAT:
                raise Misconfigured(f"{self._name} was written in format {version}", "Upgrade ismstream on this host.")
            found[name] = Checkpoint(
                task=task,
                block=int(block),
                serial=None if serial is None else int(serial),
                bounds=bounds or "",
                epoch=int(epoch),
                decided_by=int(decided_by),
                ahead={int(number): BlockMark(*mark) for number, mark in json.loads(ahead).items()},
                letters=tuple(json.loads(letters)),
            )
        return found

    def add(self, session: Session, sink: str, checkpoint: Checkpoint) -> None:
        if not self.exists(session):
            try:
                self._table = session.create_table(self._name, COLUMNS, KEY)
            except Misconfigured as error:
                ddl = session.table_definition(self._name, COLUMNS, KEY)
                raise Misconfigured(error.cause, f"Have an administrator run: {ddl}") from error
        assert self._table is not None
        names = session.names([session.stored_name(name) for name, _ in COLUMNS])
        marks = ", ".join([PARAM] * len(COLUMNS))
        try:
            session.execute(
                f"insert into {self._table.sql} ({names}) values ({marks})",
                *self._key,
                sink,
                *_values(checkpoint),
            )
        except BadRow:
            if sink not in self.read(session):  # Else another worker was first.
                raise

    def rename(self, session: Session, former: str, sink: str) -> None:
        found = self.read(session, [former, sink])
        if former in found:
            assert self._table is not None
            row = f"where {self._equal(session, KEY)}"
            if sink in found:
                session.execute(f"delete from {self._table.sql} {row}", *self._key, sink)
            session.execute(
                f"update {self._table.sql} set {self._equal(session, ['sink'])} {row}", sink, *self._key, former
            )

    def remove(self, session: Session, task: str) -> int:
        """Another project may have a service of this name, whose rows stay."""
        if not self.exists(session):
            return 0
        assert self._table is not None
        own = self._equal(session, [*KEY[:3], "task"])
        return session.execute(f"delete from {self._table.sql} where {own}", *self._key, task)

    def hand_over(self, session: Session, task: str, service: str) -> None:
        """Give a task's rows to the service's new name."""
        if self.exists(session):
            assert self._table is not None
            setting, own = self._equal(session, ["service"]), self._equal(session, [*KEY[:3], "task"])
            session.execute(f"update {self._table.sql} set {setting} where {own}", service, *self._key, task)

    def write(self, session: Session, checkpoints: Checkpoints) -> None:
        """Replace rows that this transaction has locked."""
        assert self._table is not None
        settings = self._equal(session, _VALUES, ", ")
        row = f"where {self._equal(session, KEY)}"
        for sink, checkpoint in checkpoints.items():
            session.execute(f"update {self._table.sql} set {settings} {row}", *_values(checkpoint), *self._key, sink)


def _values(checkpoint: Checkpoint) -> tuple[object, ...]:
    serial = None if checkpoint.serial is None else str(checkpoint.serial)
    return (
        *(FORMAT, checkpoint.task, checkpoint.block, serial, checkpoint.bounds),
        *(checkpoint.epoch, checkpoint.decided_by, json.dumps(checkpoint.ahead), json.dumps(checkpoint.letters)),
    )
