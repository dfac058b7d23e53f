"""What `ismstream check` says about a log source."""

from collections.abc import Iterator, Sequence

from ismstream.config.log import LogService, matches
from ismstream.databases.log.tables import LogTable
from ismstream.model.findings import Notes
from ismstream.producers.sources.log.contract import Log, LogGap
from ismstream.producers.sources.log.position import Known, Offset


def check_log(log: Log, known: Known, offset: Offset) -> Notes:
    found = log.obstacles(known, is_new=not known.timeline.system)
    yield from (("error", str(error)) for error in found)
    if found:
        return
    if offset.lsn:
        try:
            log.resumed(known, offset)
        except LogGap as gap:
            raise log.diverged(known, offset, str(gap)) from None
    log.check_privacy(known, tables := log.tables(known))
    yield from (("warning", text) for text in _warnings(log.service, known, tables))
    yield from log.findings(known, tables)


def _warnings(service: LogService, known: Known, tables: Sequence[LogTable]) -> Iterator[str]:
    for pattern in service.source.tables:
        if not any(matches([pattern], table.schema, table.name, known.default_schema) for table in tables):
            yield f"no table matches {pattern} in source.tables"
    for name, sink in service.sinks.items():
        for entry in sorted(sink.tables.keys() - {sink.entry_for(known.info(table)) for table in tables}):
            yield f"sinks.{name}.tables.{entry} names no table that is followed"
