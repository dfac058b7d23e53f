"""Finds the tables that a sink could not keep right, since the log leaves out what cascades do to them."""

from collections.abc import Sequence
from dataclasses import replace

from ismstream.config.log import LogService, matches
from ismstream.config.log_cascades import cannot_apply, cannot_pass
from ismstream.databases.log.tables import LogTable
from ismstream.model.cascades import Name, Step
from ismstream.producers.sources.log.position import Known
from ismstream.producers.sources.log.selection import followable


def missed_cascades(
    service: LogService, known: Known, tables: Sequence[LogTable], followed: Sequence[LogTable]
) -> dict[Name, str]:
    """With the reason for each."""
    infos, sound = {table.place: known.info(table) for table in tables}, {table.place for table in followed}
    references, found = [one for table in tables for one in table.references], dict[Name, str]()
    for name, sink in service.sinks.items():
        steps: list[tuple[Step, str | None]] = [
            (step, None if one.parent in sound else f"{one.parent[1]} is not followed")
            for one in references
            for step in one.steps
        ]
        seen = {(step, bool(why)) for step, why in steps}
        for step, why in steps:  # It grows meanwhile.
            info = infos[step.reference.table]
            config = sink.for_table(info)
            if not why and (own := cannot_apply(config, step)):
                why = f"the sink {name} {own} of {info.label}"
            if step.sets and step.reference.feeds:
                found.setdefault(
                    step.reference.table, f"the virtual column {step.reference.feeds} is computed from them"
                )
            if why:
                found.setdefault(step.reference.table, why)
            for following in step.onward(references):
                own = cannot_pass(config, following.reference)
                later = why or (own and f"the sink {name} {own} of {info.label}, through which they pass")
                steps += [(following, later)] * ((following, bool(later)) not in seen)
                seen.add((following, bool(later)))
    return found


def with_missed_cascades(service: LogService, known: Known, tables: list[LogTable]) -> list[LogTable]:
    """As their fault, unless the user has accepted that. A table that is refused breaks further chains."""

    def judged(table: LogTable) -> LogTable:
        [partition] = table.partitions
        is_accepted = matches(service.source.accept_missed_cascades, *table.place, known.default_schema)
        if partition.fault or is_accepted or table.place not in missed:
            return table
        cause = f"the log leaves out the rows that its foreign keys delete or update, and {missed[table.place]}"
        remedy = f"To do without those changes, list {known.info(table).label} under source.accept_missed_cascades."
        return replace(table, partitions=(partition._replace(fault=(cause, remedy)),))

    while True:
        missed = missed_cascades(service, known, tables, followable(tables))
        if (now := list(map(judged, tables))) == tables:
            return tables
        tables = now
