"""Works out, at a snapshot, what DDL has done to the tables, and which of them must be read again."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from ismstream.databases.log.tables import LogColumn, LogTable
from ismstream.producers.sources.log.position import Known, Load

log = logging.getLogger("ismstream")


@dataclass(frozen=True)
class Alteration:
    former: dict[str, str | None] = field(default_factory=dict)  # A dropped column has no new name.
    retyped: tuple[str, ...] = ()
    converted: tuple[str, ...] = ()  # whose values may have changed without being logged
    is_in_doubt: bool = False  # The same may be true of any column.
    has_lost_rows: bool = False

    def renamed(self, name: str) -> str | None:
        return self.former.get(name, name)


def between(old: LogTable, new: LogTable, converts: Callable[[LogColumn, LogColumn], bool]) -> Alteration:
    now = {column.name: column for column in new.columns}
    added = {one.number: one.name for one in new.columns if one.name not in old.names and old.oid == new.oid}
    former = {one.name: added.get(one.number or -1) for one in old.columns if one.name not in now}
    pairs = [(one, now[name]) for one in old.columns if (name := former.get(one.name, one.name))]
    return Alteration(
        former,
        tuple(after.name for before, after in pairs if (before.type, before.modifier) != (after.type, after.modifier)),
        tuple(after.name for before, after in pairs if converts(before, after)),
    )


def differ(known: Sequence[LogTable], tables: Sequence[LogTable]) -> bool:
    """In more than their files, which TRUNCATE and VACUUM FULL replace."""

    def outline(some: Sequence[LogTable]) -> dict[int, LogTable]:
        return {
            table.oid: replace(table, parents=(), partitions=tuple(one._replace(file=0) for one in table.partitions))
            for table in some
        }

    return outline(known) != outline(tables)


@dataclass(frozen=True)
class Reconciled:
    known: Known
    emptied: list[LogTable]  # whose mirrors must lose their rows before the loads, children first
    altered: list[tuple[LogTable, Alteration]]  # or new
    keeps_progress: bool  # The load that had begun goes on.


def reconcile(
    service: str,
    known: Known,
    tables: Sequence[LogTable],
    compare: Callable[[LogTable, LogTable], Alteration],
    is_filtered: Callable[[LogTable], bool],
    *,
    has_begun: bool,
) -> Reconciled:
    """At a snapshot that the log has been played up to. `has_begun` says that the first of the loads is under way."""
    before = {known.info(table).label: table for table in known.tables}
    begun = known.loads[0] if has_begun else None
    emptied, altered, loads = [], [], list[Load]()
    for table in tables:
        old = before.pop(label := known.info(table).label, None)
        everything = [Load(table.oid, one.oid) for one in table.partitions]
        if old is None:
            emptied += [table] * (label in known.left)
            altered.append((table, Alteration()))
            loads += everything
            continue
        alteration, had = compare(old, table), {(one.oid, one.membership) for one in old.partitions}
        if alteration.former or alteration.retyped or old.names != table.names:
            altered.append((table, alteration))
        changed = set(alteration.converted)
        is_changed = bool(changed) or alteration.is_in_doubt or table.oid in known.to_read_again
        is_begun = begun is not None and begun.table == table.oid
        has_other_key = tuple(map(alteration.renamed, old.key)) != table.key and (old.is_full or is_begun)
        has_lost_rows = had - {(one.oid, one.membership) for one in table.partitions} or table.oid in known.to_replace
        has_lost_rows = has_lost_rows or alteration.has_lost_rows
        can_overwrite = table.key and not (is_begun or changed.intersection(table.key) or is_filtered(table))
        if old.oid != table.oid or has_lost_rows or has_other_key or (is_changed and not can_overwrite):
            log.warning("%s: %s has changed in a way that the log does not hold, and is loaded anew", service, label)
            emptied.append(table)
            loads += everything
            begun = None if is_begun else begun
            continue
        if is_changed:
            log.warning("%s: DDL has changed values in %s, so its rows are read again", service, label)
        waiting, followed = {load.partition: load for load in known.loads}, {oid for oid, _ in had}
        for load in everything:
            if load.partition not in followed or load.partition in waiting:
                loads.append(waiting.get(load.partition, load))
            elif is_changed:
                loads.append(load._replace(is_followed=True))
    for label in before:
        log.warning("%s: %s is no longer followed. What was delivered of it stays", service, label)
    left = sorted({*known.left, *before} - {known.info(table).label for table in tables})
    begun = begun if begun and known.by_oid[begun.table].oid not in {table.oid for table in before.values()} else None
    loads.sort(key=lambda load: load != begun)
    now = replace(known, tables=tuple(tables), loads=tuple(loads), left=tuple(left))
    now = replace(now, to_replace=(), to_read_again=(), is_altered=False)
    return Reconciled(now, emptied[::-1], altered, begun is not None and loads[:1] == [begun])
