"""What `LogReader` and the commands need of one kind of database."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from ismstream.config.project import Project
from ismstream.databases.log.positions import Limits
from ismstream.databases.log.snapshot import Snapshot, TableReader
from ismstream.databases.log.tables import LogTable
from ismstream.databases.pool import Database
from ismstream.databases.session import Session
from ismstream.model.errors import Diverged, Misconfigured
from ismstream.model.findings import Notes
from ismstream.producers.privacy import Privacy
from ismstream.producers.sources.log.alterations import Alteration
from ismstream.producers.sources.log.loading import Draft
from ismstream.producers.sources.log.position import Known, Offset
from ismstream.producers.sources.log.selection import Selection, log_service


class LogGap(Exception):
    """The source has gone back. Its own further writes would hide that, so it is stored."""


@dataclass
class Catalog:
    """The tables as they were at the last look."""

    tables: list[LogTable] = field(default_factory=list)
    refusal: Misconfigured | None = None  # of a table that matches and cannot be followed
    due: float = 0.0  # the next look


class Playback(ABC):
    """Keeps the log's stream open for as long as each read goes on where the last one ended."""

    behind_since: float | None = None  # when the last transaction committed, if more are waiting

    @property
    @abstractmethod
    def lsn(self) -> int:
        """How far the stream is, which may be beyond the stored offset where only other tables were written."""

    @abstractmethod
    def play(self, draft: Draft, limits: Limits, patience: float, upto: int) -> None:
        """Put the next transactions that committed before `upto` into a draft. It may raise LogGap."""

    @abstractmethod
    def play_to(self, draft: Draft, end: Offset) -> None:
        """The same changes as an earlier `play` that ended there. Raises LogGap if they are gone."""

    def confirm(self, lsn: int) -> None:  # noqa: B027
        """The server may forget its log up to here."""

    @abstractmethod
    def close(self) -> None:
        """The next call opens the stream again."""


class Log(ABC):
    """One service's source. One thread uses it. Only `set_up`, `look` and `drop_made` may change the server."""

    reader_class: type[TableReader]
    playback: Playback

    def __init__(self, project: Project, name: str, session: Callable[[], Session]) -> None:
        self.project = project
        self.name = name
        self.session = session
        self.service = log_service(project, name)
        self.catalog = Catalog()
        self.privacy = Privacy(self.service.source)

    @property
    def reader(self) -> TableReader:
        return self.omitting(self.reader_class(self.session()))

    def omitting(self, reader: TableReader) -> TableReader:
        reader.omits = lambda table, column: self.privacy.omits(f"{table.schema}.{table.name}", column)
        return reader

    def check_privacy(self, known: Known, tables: Sequence[LogTable]) -> None:
        self.privacy.check((known.info(table), table.names) for table in tables)
        for table in tables if self.privacy else ():
            self.privacy.check_key(known.info(table))

    def selection(self, known: Known) -> Selection:
        return Selection(self.project, self.name, known)

    def diverged(self, known: Known, offset: Offset, gap: str) -> Diverged:
        return Diverged(
            f"{known.system} no longer has the changes after {self.show(offset)}, because {gap}",
            f"`ismstream backfill {self.name}` takes a new position, and makes the targets equal to the source again.",
        )

    @abstractmethod
    def show(self, offset: Offset) -> str:
        """As the database's administrator knows it."""

    @abstractmethod
    def planned(self) -> Known:
        """What a new task would begin with, before `claimed`."""

    @abstractmethod
    def tables(self, known: Known) -> list[LogTable]:
        """All that match, parents first. One that cannot be followed has its fault."""

    @abstractmethod
    def obstacles(self, known: Known, *, is_new: bool) -> list[Misconfigured]:
        """All that keeps the service from following its tables."""

    @abstractmethod
    def findings(self, known: Known, tables: Sequence[LogTable]) -> Notes:
        """For `check`, where there is no obstacle."""

    @abstractmethod
    def statements(self, known: Known) -> Iterator[str]:
        """For `ddl`, in their order."""

    @abstractmethod
    def claimed(self, known: Known) -> Known:
        """With the server's timeline, and with what `set_up` is going to make there."""

    def renewed(self, known: Known) -> Known:
        """After a gap: drops what is of no more use, so that `set_up` can run again."""
        return self.claimed(known)

    @abstractmethod
    def set_up(self, known: Known, offset: Offset, patience: float) -> tuple[Offset, list[LogTable]] | str:
        """Where a new task begins, and its tables there. Or else what it waits for."""

    @abstractmethod
    def resumed(self, known: Known, offset: Offset) -> tuple[Known, Offset]:
        """Raises Diverged or LogGap if there is a gap. After a failover the results are for the new server."""

    def has_gap(self, known: Known, offset: Offset) -> bool:
        try:
            self.resumed(known, offset) if offset.lsn else None
        except (Diverged, LogGap):
            return True
        return False

    @abstractmethod
    def end(self) -> tuple[int, int]:
        """How far the log can be read, and how far it is written."""

    @abstractmethod
    def look(self, known: Known) -> None:
        """Bring `catalog` up to date."""

    @abstractmethod
    def snapshot(self, known: Known, database: Database) -> Snapshot: ...

    @abstractmethod
    def tables_at(self, known: Known, snapshot: Snapshot) -> list[LogTable]: ...

    def offset_at(self, offset: Offset, snapshot: Snapshot) -> Offset:
        return replace(offset, lsn=snapshot.lsn, change_lsn=0)

    @abstractmethod
    def compare(self, old: LogTable, new: LogTable) -> Alteration:
        """A table as the log has left it, with the same at a snapshot."""

    @abstractmethod
    def bytes_after(self, lsn: int) -> int: ...

    @abstractmethod
    def estimates(self, known: Known) -> dict[int, int]:
        """The rows of each partition that is to be loaded, as far as the server has statistics."""

    def held(self, known: Known) -> tuple[int | None, int | None]:
        """The bytes that the server keeps for this service, and how many more it would."""
        return None, None

    def retention(self) -> int | None:
        """The seconds after which the server may purge its log, whoever still needs it."""
        return None

    @classmethod
    def drop_made(cls, known: Known, session: Session) -> Iterator[str]:
        """For `service remove`. It says what it has done."""
        yield from ()

    def close(self) -> None:
        self.playback.close()


def log_class(project: Project, system: str) -> type[Log]:
    found: type[Log] = pkgutil.resolve_name(f"{__package__}.{project.settings.database(system).traits.log}")
    return found


def open_log(project: Project, name: str, session: Callable[[], Session]) -> Log:
    return log_class(project, project.services[name].source.system)(project, name, session)
