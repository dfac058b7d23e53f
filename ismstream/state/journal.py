"""A file sink's checkpoint, staged block and temporary files, which the state database keeps for it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import delete, insert, select, update

from ismstream.model.errors import Superseded
from ismstream.state.database import StateDatabase
from ismstream.state.tables import file_sinks, temp_files


@dataclass
class JournalEntry:
    checkpoint: dict[str, Any]
    held: dict[str, Any] | None = None  # the one block that is prepared or decided, and not yet whole
    data: bytes | None = None  # its bytes, where the server cannot keep them under another name
    appended: dict[str, Any] | None = None  # the path and the size of the file after the last append

    @property
    def file_data(self) -> list[bytes]:
        return [] if self.data is None else [self.data]


@dataclass(frozen=True)
class TempFile:
    server: str
    path: str
    block: int


_PAGE = (file_sinks.c.checkpoint, file_sinks.c.held, file_sinks.c.data, file_sinks.c.appended)


class Journal:
    """One file sink's row in the state database. A change locks the row, so two workers cannot both make one."""

    def __init__(self, database: StateDatabase, task: str, sink: str) -> None:
        self._database = database
        self.identity = (task, sink)
        self._key = {"task": task, "sink": sink}
        self._select = select(*_PAGE).filter_by(**self._key)
        self._update = update(file_sinks).filter_by(**self._key)
        self._temps = select(temp_files.c.server, temp_files.c.path, temp_files.c.block).filter_by(**self._key)

    def checkpoints(self) -> dict[str, dict[str, Any]]:
        """Of all file sinks of the task."""
        query = select(file_sinks.c.sink, file_sinks.c.checkpoint).filter_by(task=self._key["task"])
        with self._database.reading() as connection:
            return {row.sink: row.checkpoint for row in connection.execute(query)}

    def begin(self, checkpoint: dict[str, Any]) -> None:
        with self._database.writing() as connection:
            statement = self._database.insert(file_sinks).on_conflict_do_nothing()
            connection.execute(statement, {**self._key, "checkpoint": checkpoint})

    def take_over(self, former: str) -> None:
        theirs = {**self._key, "sink": former}
        with self._database.writing() as connection:
            if connection.scalar(select(file_sinks.c.sink).filter_by(**theirs).with_for_update()):
                connection.execute(delete(file_sinks).filter_by(**self._key))
                for table in (file_sinks, temp_files):
                    connection.execute(update(table).filter_by(**theirs).values(sink=self._key["sink"]))

    def read(self) -> JournalEntry | None:
        with self._database.reading() as connection:
            row = connection.execute(self._select).first()
        return None if row is None else JournalEntry(*row)

    @contextmanager
    def changing(self, settled: Collection[str] = ()) -> Iterator[JournalEntry]:
        """The page is locked, and stored as the caller leaves it. The temporary files `settled` are forgotten."""
        with self._database.writing() as connection:
            row = connection.execute(self._select.with_for_update()).first()
            if row is None:
                raise Superseded(f"the checkpoint of the sink {self._key['sink']} is gone")
            yield (stored := JournalEntry(*row))
            connection.execute(self._update, vars(stored))
            if settled:
                connection.execute(delete(temp_files).filter_by(**self._key).where(temp_files.c.path.in_(settled)))

    def expect(self, file: TempFile) -> None:
        """Before it is written, so that no crash leaves one that nobody knows of."""
        with self._database.writing() as connection:
            connection.execute(insert(temp_files), {**self._key, **asdict(file)})

    def forget(self, file: TempFile) -> None:
        with self._database.writing() as connection:
            connection.execute(delete(temp_files).filter_by(**self._key, path=file.path))

    def temp_files(self) -> list[TempFile]:
        with self._database.reading() as connection:
            return [TempFile(*row) for row in connection.execute(self._temps)]
