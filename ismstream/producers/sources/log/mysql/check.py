"""What `ismstream check` and `ismstream ddl` say about the log of MySQL or MariaDB."""

from collections.abc import Iterator, Sequence

from ismstream.config.log import LogService
from ismstream.databases.log.tables import LogTable
from ismstream.databases.mysql.log.server import BinaryLog
from ismstream.model.errors import Misconfigured
from ismstream.model.findings import Notes
from ismstream.producers.sources.log.mysql.missed_cascades import missed_cascades
from ismstream.producers.sources.log.position import Known

_DAY = 86_400


def hidden(log: BinaryLog, tables: Sequence[LogTable]) -> Iterator[Misconfigured]:
    for schema in sorted({table.schema for table in tables}):
        if setting := log.filter_against(schema):
            cause = f"{log.session.server.name} has {setting}, so its log lacks the changes of {schema}"
            yield Misconfigured(cause, "Correct its option file, and restart it.")


def findings(log: BinaryLog, service: LogService, known: Known, tables: Sequence[LogTable]) -> Notes:
    missed = missed_cascades(service, known, tables, tables)
    for table in tables:
        if table.place in missed:
            yield "warning", f"cascades into {table.sql} are accepted as missed: {missed[table.place]}"
        for reference in (one for one in table.references if one.ignores_case):
            cause = (
                f"the foreign key {reference.name} of {table.sql} may ignore accents, and a target's cascade does not"
            )
            yield "warning", cause
    references = [one for table in tables for one in table.references]
    middles = sorted(
        {step.reference.table[1] for one in references for step in one.steps if any(step.onward(references))}
    )
    if middles and not (service.source.initial_load and service.commit.rollback == "all"):
        lacking = "because of initial_load: false or a dead letter"
        yield "warning", f"a cascade does not get past a row of {' or '.join(middles)} that a mirror lacks, {lacking}"
    if log.has_filters:
        cause = (
            "with binlog_do_db or binlog_ignore_db, DDL and TRUNCATE are logged only if the session's own database is"
        )
        yield "warning", cause
    if not log.has_gtids:
        yield "warning", "gtid_mode is not ON, so the service cannot go on after a replica is promoted"
    if log.settings["sync_binlog"] != "1":
        lost = "so a crash of its host can lose changes from the log that the tables keep"
        yield "warning", f"sync_binlog is {log.settings['sync_binlog']}, {lost}"
    if 0 < (seconds := int(log.settings.get("binlog_expire_logs_seconds", 0))) < _DAY:
        yield "warning", f"binlog_expire_logs_seconds is {seconds}, so a longer pause of the service leaves a gap"
    kept = f"for {seconds / _DAY:.3g} days" if seconds else "until it is purged"
    by = "GTIDs" if log.has_gtids else "file and offset"
    yield "ok", f"the binary log, by {by}; tables: {len(tables)}; the server keeps it {kept}"


def statements(log: BinaryLog, known: Known, tables: Sequence[LogTable]) -> Iterator[str]:
    if log.settings["log_bin"] != "ON":
        yield "-- put log_bin into the server's option file, and restart it"
    yield from (statement for _, statement in log.corrections())
    yield log.grants()
    for schema in sorted({table.schema for table in tables} or filter(None, [known.database])):
        yield f"grant select on {log.session.quote(schema)}.* to {log.grantee};"
    faults = (partition.fault for table in tables for partition in table.partitions)
    yield from (fault[1] for fault in faults if fault and fault[1].startswith("alter"))
