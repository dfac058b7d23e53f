"""What has become of a table's columns. The log shows only new column lists, and a snapshot shows the rest."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from ismstream.databases.log.tables import LogColumn, LogTable
from ismstream.databases.postgresql.log.pgoutput import SentTable
from ismstream.producers.sources.log.alterations import Alteration, between

_TEXTS = {25, 1043}  # text and varchar, between which a value stays as it is
_NUMBERS = (21, 23, 20, 1700)  # smallint, integer, bigint and numeric


def _converts(before: LogColumn, after: LogColumn) -> bool:
    is_other_type = before.type != after.type and not {before.type, after.type} <= _TEXTS
    was, now = (set(zip(one.label_ids.split(), one.labels, strict=False)) for one in (before, after))
    return is_other_type or not was <= now  # By id, since another label may have taken a renamed one's name.


def reads_as(before: int, after: int) -> bool:
    """Whether every value of one type is spelled as one of another is."""
    return after in _TEXTS or (before in _NUMBERS and after in _NUMBERS[_NUMBERS.index(before) :])


def altered_between(old: LogTable, new: LogTable) -> Alteration:
    """Without a key, a delete has matched only if a column that is now gone had the right values till then."""
    found = between(old, new, _converts)
    return replace(found, is_in_doubt=bool(found.converted) or (not new.key and None in found.former.values()))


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
    key = tuple(filter(None, map(altered_between(table, new).renamed, table.key)))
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


def compare(old: LogTable, new: LogTable) -> Alteration:
    found = altered_between(old, new)
    is_in_doubt = found.is_in_doubt or _has_had_other_columns(old, new)
    return replace(found, converted=tuple(_changed_columns(old, new, found)), is_in_doubt=is_in_doubt)
