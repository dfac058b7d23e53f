"""`ismstream preview --input`: a file's rows as each sink would map them. It asks no source and no target."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.config.project import Project
from ismstream.config.service import Service
from ismstream.files.readers.choice import reader_for_name
from ismstream.files.readers.reader import ReadSettings
from ismstream.model.allowance import Allowance
from ismstream.model.columns import (
    PROBLEM,
    RECORD,
    SERIAL,
    ColumnType,
    as_dicts,
    columns_of,
    from_text,
    make_table,
)
from ismstream.model.errors import Misconfigured, WrongCall
from ismstream.model.routed import Routed
from ismstream.model.table_changes import NUMBER, TableInfo, loaded, own_names, serials_of, stacked
from ismstream.operations.preview import Preview, PreviewRow, listed_rows
from ismstream.processors.routing import Router
from ismstream.producers.privacy import Privacy
from ismstream.producers.row_set import RowSet

_PLACE = "its target, which is not asked"
# A database would give these types. A leading zero marks a code, which stays text.
_SPELLINGS = {
    r"-?(0|[1-9]\d{0,17})": ColumnType("integer", 64),
    r"-?(0|[1-9]\d*)(\.\d+)?": ColumnType("decimal"),
    r"\d{4}-\d\d-\d\d": ColumnType("date"),
    r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?": ColumnType("timestamp"),
    r"true|false": ColumnType("boolean"),
}


def preview_input(
    project: Project, name: str, sinks: list[str], count: int, file: Path, tables: Sequence[str]
) -> list[Preview]:
    try:
        return list(_previews(project, name, sinks, count, file, tables))
    except Misconfigured as error:
        if "VARCHAR" in error.cause:
            error.remedy = f"A column of {file.name} is text unless all its values are written as 1234.5 or 2024-01-31."
        raise


def _previews(
    project: Project, name: str, sinks: list[str], count: int, file: Path, tables: Sequence[str]
) -> Iterator[Preview]:
    service, source = project.services[name], project.services[name].source
    if service.is_direct:
        raise WrongCall(f"{name} moves files as they are, and reads no rows")
    router, table = Router(service, project.folder), next(iter(tables), source.table or file.name.partition(".")[0])
    rows = Privacy(source).hide(_read(service, file, count, project.folder), table)
    for sink in sinks:
        if source.has_changes:
            schema, _, bare = table.rpartition(".")
            info = TableInfo("", schema or "public", bare, schema in ("", "public"), (), True)
            for row, why in enumerate(rows[PROBLEM].to_pylist() if PROBLEM in rows.column_names else ()):
                if why:
                    raise WrongCall(f"record {row + 1} of {file} cannot be read: {why}")
            changes, refused = router.map_changes(sink, loaded(info, rows.select(_own(rows)), 0, 0), Allowance())
            values = zip(serials_of(changes).tolist(), as_dicts(changes.select(own_names(changes))), strict=False)
            listed = [PreviewRow(serial, "insert", row) for serial, row in values]
            listed += [PreviewRow(serial, None, None, why) for serial, why in refused.items()]
            yield Preview(sink, _PLACE, 0, len(rows), sorted(listed, key=lambda row: row.serial), file.name)
            continue
        own = RowSet.of(_with_serial(rows, service), SERIAL if source.is_topic else RECORD)
        routed = Routed(own.rows, {sink: router.route_rows(sink, own.rows, own.column, Allowance())})
        operations = routed.operations(sink, service.sinks[sink].operation.name)
        yield Preview(
            sink, _PLACE, 0, len(own), listed_rows(own, routed, sink, operations, routed.rows(sink), {}), file.name
        )


def _own(rows: pa.Table) -> list[str]:
    return [name for name in rows.column_names if name not in (RECORD, PROBLEM)]


def _with_serial(rows: pa.Table, service: Service) -> pa.Table:
    return (
        make_table([(SERIAL, NUMBER, pa.arange(1, len(rows) + 1)), *columns_of(rows)])
        if service.source.is_topic
        else rows
    )


def _read(service: Service, file: Path, count: int, folder: Path) -> pa.Table:
    """A service that reads files has its own format, and gets their text as it would from a job."""
    reads_files, pieces = getattr(service.source, "reads_files", False), list[pa.Table]()
    known = [
        service.source.serial,
        *(text for sink in service.sinks.values() for text in (sink.columns or {}).values()),
    ]
    try:
        layout = getattr(service.source, "format", None) if reads_files else None
        reader = reader_for_name(layout, file.name, ReadSettings(folder=folder, known_names=known))
        with file.open("rb") as stream:
            for rows in reader.read(iter(partial(stream.read, 2**20), b"")):
                if sum(map(len, pieces := [*pieces, rows])) >= count:
                    break
    except (OSError, ValueError) as error:
        raise WrongCall(f"--input: {file} cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if not pieces:
        raise WrongCall(f"--input: {file} has no rows")
    rows = stacked([one for one in pieces if one.column_names == pieces[0].column_names])[:count]
    return rows if reads_files else make_table(_typed(*column) for column in columns_of(rows))


def _typed(name: str, type_: ColumnType, array: pa.Array) -> tuple[str, ColumnType, pa.Array]:
    if array.type != pa.string() or name == PROBLEM:
        return name, type_, array
    given = pc.if_else(pc.equal(trimmed := pc.utf8_trim_whitespace(array), ""), None, trimmed)
    for pattern, own in _SPELLINGS.items():
        if pc.all(pc.match_substring_regex(given, f"^({pattern})$")).as_py():
            return name, own, from_text(given, own)
    return name, type_, array
