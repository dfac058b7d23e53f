"""The first rows that a job would read now, for `check` and `preview`. No task and no parameter handler runs."""

from contextlib import closing, suppress
from typing import NamedTuple

import pyarrow as pa

from ismstream.config.project import Project
from ismstream.databases.pool import Databases
from ismstream.files.names import fill_name
from ismstream.jobs.block_splitter import BlockSplitter
from ismstream.jobs.file_transfer import FileTransfer
from ismstream.jobs.known_names import KnownNames, known_names
from ismstream.jobs.parameters import built_in, check_given, given, moment_of, needed, period_of
from ismstream.jobs.rows import FileRows, QueryRows, source_table
from ismstream.model.clock import wall_clock
from ismstream.model.errors import Misconfigured, Unavailable
from ismstream.model.handlers import Period
from ismstream.state.jobs import Request


class NothingToRead(Misconfigured):
    """Only a request or a later delivery can say what the source holds."""


class FirstRows(NamedTuple):
    source: str | None
    rows: pa.Table


def period_now(project: Project, name: str, request: Request) -> Period:
    service = project.batch(name)
    parameters = {
        **given(service, request, "main"),
        **built_in(name, service, "preview", wall_clock(), None, request.date),
    }
    return period_of(parameters | {"SRC_TABLE_NAME": source_table(project, period_of(parameters, 0))}, 0)


def first_rows(project: Project, period: Period, request: Request, databases: Databases, count: int) -> FirstRows:
    service, parameters = project.batch(period.service), period.parameters
    source, name = service.source, parameters["SRC_TABLE_NAME"]
    try:
        check_given(needed(service, request, project.settings, "main"), parameters, "main")
    except Misconfigured as error:
        raise NothingToRead(error.cause, error.remedy) from None
    with closing(FileTransfer(project.settings, project.folder)) as transfer:
        if source.reads_files:
            if not (request.source_file or source.file):
                raise NothingToRead("each request names the file")
            pattern = request.source_file or fill_name(str(source.file), parameters, moment_of(parameters))
            files, path = transfer.find(source.system, pattern)
            files = [file for file in files if not (source.marker and file.name.endswith(source.marker))]
            if not files:
                raise NothingToRead(f"no file matches {path} in {source.system}")
            names = KnownNames()
            with suppress(Unavailable):  # The sink's own findings say so.
                names = known_names(project, period, databases)
            name, tables = files[0].name, FileRows(project, period, transfer, names, files[0]).tables()
        else:
            tables = QueryRows(project, period.service, parameters).tables(limit=count)
        with closing(tables):
            splitter = BlockSplitter(lambda: next(tables, None), service)
            rows = splitter.take(count)
    if rows is None and splitter.empty is None:
        raise NothingToRead(f"{name} is empty")
    return FirstRows(None if name is None else str(name), splitter.empty if rows is None else rows)
