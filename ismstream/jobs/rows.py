"""The rows of a job's source, numbered, and read the same way on every attempt."""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property
from zoneinfo import ZoneInfo

import pyarrow as pa

from ismstream.config.project import Project
from ismstream.databases.pool import Database
from ismstream.databases.schema import Query, Relation
from ismstream.databases.session import Session, UnreadableRow
from ismstream.files import pgp
from ismstream.files.readers.choice import reader_for_name
from ismstream.files.readers.reader import ReadSettings
from ismstream.files.readers.zip_archive import ZipReader
from ismstream.jobs.file_transfer import FileTransfer, SourceFile
from ismstream.jobs.known_names import KnownNames
from ismstream.jobs.parameters import of_source
from ismstream.model import sqltext
from ismstream.model.columns import numbered
from ismstream.model.errors import BadRow, IsmError, Misconfigured
from ismstream.model.handlers import Period, table_namer
from ismstream.model.parameters import Parameters
from ismstream.model.row_parameters import constants, with_constants
from ismstream.producers.privacy import Privacy

_CHUNK = 2**20  # Fixed, so that every attempt sees the same pieces.
_COUNT_AFTER = 2.0


class FileRows:
    """One pass over a file."""

    def __init__(
        self, project: Project, period: Period, transfer: FileTransfer, names: KnownNames, file: SourceFile
    ) -> None:
        service = project.batch(period.service)
        source, parameters = service.source, {**period.parameters, **of_source(service, file.name, file.path)}
        of_header = service.row_parameters & (source.format.header_names if source.format else set())
        zone, known = ZoneInfo(source.timezone or "UTC"), (*names.wanted, *names.spelled, *source.omit, *source.mask)
        settings = ReadSettings(source.max_row_size, zone, project.folder, known, parameters, of_header)
        try:
            self.reader = reader_for_name(source.format, source.inner_name(file.name), settings)
        except ValueError as error:
            raise Misconfigured(f"{file.name} cannot be read: {error}", of_columns=True) from None
        self.name = file.name
        self._bytes = self._lines = self._rows = 0  # read so far
        self._names = names
        self._pgp = source.pgp
        self._privacy = Privacy(source)
        self._constants = constants(parameters, service.row_parameters - of_header)
        self._chunks = transfer.read(file)

    @property
    def needs_check(self) -> bool:
        """Whether only its end shows that it is whole and genuine."""
        if self._pgp or isinstance(self.reader, ZipReader):
            return True
        layout = self.reader.layout
        return bool(layout.trailer or layout.parameters or layout.has_totals_first or layout.type == "json")

    @cached_property
    def _has_lines(self) -> bool:
        is_plain = not (self._pgp or isinstance(self.reader, ZipReader) or self.reader.layout.compression)
        return is_plain and self.reader.layout.type in ("csv", "delimited", "fixed", "jsonl")  # type: ignore[union-attr]

    @property
    def is_read_first(self) -> bool:
        """Whether all its bytes are read before its rows, so that they say nothing about the progress."""
        return isinstance(self.reader, ZipReader) or self.reader.layout.type in ("parquet", "xlsx")

    def bytes_of(self, rows: int) -> int:
        """About those of its first rows. Reading is ahead of them, in a small file by all of it."""
        return self._bytes * min(rows, self._rows) // max(1, self._rows, self._lines - 1)

    def _counted(self) -> Generator[bytes]:
        for chunk in self._chunks:
            self._bytes += len(chunk)
            self._lines += chunk.count(b"\n") if self._has_lines else 0
            yield chunk

    def _hidden(self, tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
        while True:
            with self._privacy.quietly():
                if (rows := next(tables, None)) is None:
                    return
            self._privacy.check([(None, rows.column_names)])
            yield self._privacy.hide(rows, None)

    def tables(self) -> Generator[pa.Table]:
        chunks = pgp.decrypted(self._counted(), self._pgp, self.name) if self._pgp else self._counted()
        with closing(self._chunks), closing(chunks):
            for rows in self._hidden(self.reader.read(chunks)):
                self._rows += rows.num_rows
                yield with_constants(self._names.renamed(rows), self._constants)
            for _ in chunks:  # A format may end before its file does, and only that end is checked.
                pass


def source_table(project: Project, period: Period) -> str | None:
    source = project.services[period.service].source
    return table_namer(source.table, source.table_handler, project.folder)(period)


class QueryRows:
    """One pass over a table or a query, as of one moment."""

    def __init__(self, project: Project, service: str, parameters: Parameters) -> None:
        config = project.batch(service)
        system = project.settings.database(config.source.system)
        patient = system.model_copy(update={"timeout": max(system.timeout, config.timeouts.read + 5)})
        self._database = Database(config.source.system, patient, source=True)
        self._query = config.source.query
        self._privacy = Privacy(config.source)
        self._parameters = parameters
        self._constants = constants(parameters, config.row_parameters)
        self._session: Session | None = None
        self._counting: Session | None = None

    def describe(self, session: Session) -> tuple[Relation, str]:
        """And what follows it in a SELECT."""
        name = self._parameters["SRC_TABLE_NAME"]
        if self._query is None:
            table = session.table(str(name))
            key = next((index.columns for index in session.indexes(table) if index.primary), ())
            relation = self._privacy.of_table(session, table)
            key = key if all(map(relation.column, key)) else ()
            return relation, f"order by {session.names(key)}" if key else ""
        named = {"TABLE_NAME": name} if name else {}
        sql, values = sqltext.bind(self._query, session.dialect, {**self._parameters, **named}, lists=True)
        unordered, is_limited = sqltext.without_tail(self._query, session.dialect)
        is_ordered = (
            not is_limited
            and sqltext.bind(unordered, session.dialect, {})[0] != sqltext.bind(self._query, session.dialect, {})[0]
        )
        # MySQL learns the columns by adding a LIMIT of its own.
        relation = session.describe(
            Query(*sqltext.bind(unordered, session.dialect, {**self._parameters, **named}, lists=True))
        )
        self._privacy.check_query(relation, str(name or ""))
        return replace(
            relation, query=Query(session.ordered_subquery.format(query=sql) if is_ordered else sql, values)
        ), ""

    def tables(self, counted: Callable[[int], None] | None = None, limit: int | None = None) -> Generator[pa.Table]:
        """`counted` is told how many rows there are, if reading takes long and counting does not."""
        count, counter = 0, None
        try:
            with self._database.session() as session, session.snapshot():
                self._session = session
                relation, rest = self.describe(session)
                if counted:
                    counter = threading.Timer(_COUNT_AFTER, self._count, [relation, counted])
                    counter.daemon = True
                    counter.start()
                with closing(session.chunks(relation, rest, (), limit, _CHUNK)) as chunks:
                    for rows, _ in chunks:
                        hidden = self._privacy.hide(rows, str(self._parameters["SRC_TABLE_NAME"] or ""))
                        yield with_constants(numbered(hidden, count), self._constants)
                        count += rows.num_rows
        except UnreadableRow as error:
            raise BadRow(f"record {error.before + 1} cannot be read: {error.cause}", error.remedy) from None
        finally:
            self._session = None
            if counter:
                counter.cancel()
            self.interrupt()
            self._database.close()

    def _count(self, relation: Relation, counted: Callable[[int], None]) -> None:
        query = relation.select("count(*)")
        with suppress(IsmError), self._database.session() as session:
            self._counting = session
            try:
                counted(int(session.value(query.sql, *query.parameters)))
            finally:
                self._counting = None

    def interrupt(self) -> None:
        for session in filter(None, (self._session, self._counting)):
            session.interrupt()
