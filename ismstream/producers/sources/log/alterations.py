"""Works out what DDL has done to the tables. The log shows only new column lists, and a snapshot shows the rest."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ismstream.databases.postgresql.log.pgoutput import SentTable
from ismstream.databases.postgresql.log.tables import LogColumn, LogTable
from ismstream.producers.sources.log.position import Known, Load

log = logging.getLogger("ismstream")

_TEXTS = {25, 1043}  # text and varchar, between which a value stays as it is
_NUMBERS = (21, 23, 20, 1700)  # smallint, integer, bigint and numeric


@dataclass(frozen=True)
class Alteration:
    former: dict[str, str | None] = field(default_factory=dict)  # A dropped column has no new name.
    retyped: tuple[str, ...] = ()
    converted: tuple[str, ...] = ()  # whose new type may have given their values another meaning

    def leaves_doubt(self, table: LogTable) -> bool:
        """Without a key, a delete has matched only if the column that is now gone had the right values till then."""
        return bool(self.converted) or (not table.key and None in self.former.values())

    def renamed(self, name: str) -> str | None:
        return self.former.get(name, name)


def _converts(before: LogColumn, after: LogColumn) -> bool:
    is_other_type = before.type != after.type and not {before.type, after.type} <= _TEXTS
    return is_other_type or not set(before.labels) <= set(after.labels)


def reads_as(before: int, after: int) -> bool:
    """Whether every value of one type is spelled as one of another is."""
    return after in _TEXTS or (before in _NUMBERS and after in _NUMBERS[_NUMBERS.index(before) :])


def between(old: LogTable, new: LogTable) -> Alteration:
    now = {column.name: column for column in new.columns}
    added = {one.number: one.name for one in new.columns if one.name not in old.names and old.oid == new.oid}
    former = {one.name: added.get(one.number or -1) for one in old.columns if one.name not in now}
    pairs = [(one, now[name]) for one in old.columns if (name := former.get(one.name, one.name))]
    return Alteration(
        former,
        tuple(after.name for before, after in pairs if (before.type, before.modifier) != (after.type, after.modifier)),
        tuple(after.name for before, after in pairs if _converts(before, after)),
    )


def as_sent(table: LogTable, sent: SentTable, catalog: Callable[[], Mapping[str, LogColumn]]) -> tuple[LogTable, bool]:
    """The table as the log now has it, and whether that is a guess.

    The catalog tells a rename from a drop and an add, unless it has been altered again since.
    """
    columns, types = {column.name: column for column in table.columns}, {one.name: one for one in sent.columns}
    gone = {column.number: column for column in table.columns if column.name not in types}
    now = catalog() if types.keys() - columns.keys() else {}
    renamed_again = [one.number for one in now.values() if one.number in gone and one.name not in types]
    is_guess = False
    for name in (name for name in types if name not in table.names):
        number = now[name].number if name in now else renamed_again.pop(0) if renamed_again else -1
        if number in gone:
            columns[gone[number].name] = gone[number]._replace(name=name)
        elif number > table.last_number:
            columns[name] = now[name]._replace(version="")
        else:
            columns[name] = LogColumn(name, 0, 0, 0)
        is_guess |= name not in now or not (number in gone or number > table.last_number)
    kept = (one for one in columns.values() if one.name in types)
    new = replace(table, columns=tuple(one._replace(**types[one.name]._asdict()) for one in kept))
    key = tuple(filter(None, map(between(table, new).renamed, table.key)))
    if sent.identity and not sent.is_full and set(key) != set(sent.identity):
        return replace(new, key=sent.identity), is_guess
    return replace(new, key=key if len(key) == len(table.key) else ()), is_guess


def _changed_columns(old: LogTable, new: LogTable, altered: Alteration) -> set[str]:
    """Those with values that were never logged: a new column's default, or the results of a rewrite."""
    before = {altered.renamed(column.name): column for column in old.columns}
    files = {one.oid: one.file for one in old.partitions}
    is_rewritten = any(files.get(one.oid, one.file) != one.file for one in new.partitions)

    def has_changed(column: LogColumn, earlier: LogColumn | None) -> bool:
        if earlier and earlier.number != column.number:
            return True
        if column.number > old.last_number:
            return column.default is not None or is_rewritten
        return not earlier or (is_rewritten and earlier.version != column.version)

    return {*altered.converted, *(one.name for one in new.columns if has_changed(one, before.get(one.name)))}


def _has_had_other_columns(old: LogTable, new: LogTable) -> bool:
    """Whether one has come and gone since."""
    return new.last_number - old.last_number > sum(column.number > old.last_number for column in new.columns)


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
    service: str, known: Known, tables: Sequence[LogTable], is_filtered: Callable[[LogTable], bool], *, has_begun: bool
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
        alteration, had = between(old, table), {(one.oid, one.membership) for one in old.partitions}
        if alteration != Alteration() or old.names != table.names:
            altered.append((table, alteration))
        changed = _changed_columns(old, table, alteration)
        is_in_doubt = (
            table.oid in known.to_read_again or alteration.leaves_doubt(table) or _has_had_other_columns(old, table)
        )
        is_changed = bool(changed) or is_in_doubt
        is_begun = begun is not None and begun.table == table.oid
        has_other_key = tuple(map(alteration.renamed, old.key)) != table.key and (old.is_full or is_begun)
        has_lost_rows = had - {(one.oid, one.membership) for one in table.partitions} or table.oid in known.to_replace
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
    now = replace(known, tables=tuple(tables), loads=tuple(loads), to_replace=(), to_read_again=(), left=tuple(left))
    return Reconciled(now, emptied[::-1], altered, begun is not None and loads[:1] == [begun])
