"""What the catalog says about the tables whose changes can be in the log."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import cast

from ismstream.databases.log.tables import LogColumn, LogTable, Partition, parents_first
from ismstream.databases.mysql.log.server import BinaryLog
from ismstream.databases.mysql.log.words import Words, words_of
from ismstream.model.cascades import Action, Name, Reference
from ismstream.model.errors import Misconfigured, NoSuchTable
from ismstream.model.hashing import short_hash

NUMBERED = "auto_increment"  # as a column's version
_TABLES = """
select table_schema, table_name, table_type, engine from information_schema.tables
where table_type in ('BASE TABLE', 'SYSTEM VERSIONED')
    and table_schema not in ('mysql', 'sys', 'performance_schema', 'information_schema') order by 1, 2
"""


def oid_of(log: BinaryLog, name: Name) -> int:
    """MySQL has no lasting id for a table, so its name is that."""
    return int(short_hash(*log.folded(name))[:15], 16)


def read_tables(log: BinaryLog, is_wanted: Callable[[str, str], bool]) -> list[LogTable]:
    """Each after the tables that it refers to."""
    tables = []
    for schema, name, kind, engine in log.session.rows(_TABLES):
        if is_wanted(schema, name):
            with suppress(NoSuchTable):
                tables.append(_table(log, (schema, name), kind, engine))
    by_oid = {table.oid: table for table in tables}

    def spelled(one: Reference) -> Reference:
        """A foreign key that was made before its parent has the names as they were typed."""
        if (parent := by_oid.get(oid_of(log, one.parent))) is None:
            return one
        names = {name.lower(): name for name in parent.names}
        return one._replace(
            parent=parent.place, parent_columns=tuple(names.get(name.lower(), name) for name in one.parent_columns)
        )

    return parents_first([replace(table, references=tuple(map(spelled, table.references))) for table in tables])


def column_names(log: BinaryLog, table: LogTable) -> list[str]:
    return [name for name, *_ in log.session.rows(f"show columns from {table.sql}")]


def _table(log: BinaryLog, name: Name, kind: str, engine: str) -> LogTable:
    session, oid = log.session, oid_of(log, name)
    sql = ".".join(map(session.quote, name))
    table = LogTable(oid, *name, sql, (), 0, (), True, (Partition(oid, sql, 0, ""),))

    def refused(cause: str, remedy: str) -> LogTable:
        return replace(table, partitions=(table.partitions[0]._replace(fault=(cause, remedy)),))

    try:
        session.rows(f"select * from {sql} limit 0")
        # MariaDB's information_schema shows no constraints to a user who may only read.
        [(_, definition)] = session.rows(f"show create table {sql}")
    except NoSuchTable:
        raise
    except Misconfigured:
        return refused("the system's user may not read it", f"grant select on {sql} to {log.grantee};")
    shown = session.rows(f"show full columns from {sql}")
    table = _with_constraints(log, replace(table, columns=tuple(_columns(log, shown, definition))), definition)
    if engine != "InnoDB":
        return refused(f"its engine, {engine}, has no snapshots", f"alter table {sql} engine = InnoDB;")
    if kind != "BASE TABLE":
        return refused("its log mixes its rows with their history", f"alter table {sql} drop system versioning;")
    if any("mariadb-5.3" in type_ or "5.5 binary" in type_ for _, type_, *_ in shown):
        return refused("it has times in a format that the log does not describe", f"alter table {sql} force;")
    return table


def _columns(log: BinaryLog, shown: Sequence[Sequence[str]], definition: str) -> Iterator[LogColumn]:
    for name, type_, collation, nullable, _, default, extra, *_ in shown:
        is_json = log.is_mariadb and f"CHECK (json_valid({log.session.quote(name)}))" in definition
        type_ = "json" if is_json and type_ == "longtext" else type_.partition(" /*")[0]
        has_values = default is not None or nullable == "NO" or " GENERATED" in extra
        yield LogColumn(
            name,
            0,
            type_,
            0,
            NUMBERED * (NUMBERED in extra),
            "" if has_values else None,
            collation or "",
            nullable == "YES",
        )


def _action(words: Words, event: str) -> Action:
    while words.past("ON"):
        if words.take(event):
            return "cascade" if words.take("CASCADE") else "set null" if words.take("SET NULL") else ""
    return ""


def _with_constraints(log: BinaryLog, table: LogTable, definition: str) -> LogTable:
    words, collations = Words(list(words_of(definition))), {one.name: one.collation for one in table.columns}
    while words and words.key != "(":
        words.name()
    inputs: dict[str, str] = {}  # of virtual columns
    for item in words.items():
        if not item.key and item.has("VIRTUAL"):
            virtual = item.name()
            inputs |= {word.name: virtual for word in item.rest}
        elif item.take("PRIMARY KEY"):
            key = tuple(part.name() for part in item.items())
            table = replace(table, key=key if collations.keys() >= set(key) else ())  # MariaDB's may name a period.
        elif item.take("CONSTRAINT") and (name := item.name()) and item.take("FOREIGN KEY"):
            columns, _ = tuple(part.name() for part in item.items()), item.take("REFERENCES")
            parent, theirs = log.folded(item.table(table.schema)), tuple(part.name() for part in item.items())
            actions = cast(tuple[Action, Action], tuple(_action(Words(item.rest), on) for on in ("DELETE", "UPDATE")))
            texts = list(filter(None, map(collations.get, columns)))
            ignores_case = any(collation.endswith("_ci") for collation in texts)
            pads = any("_0900_" not in collation and "nopad" not in collation for collation in texts)
            reference = Reference(
                name,
                table.place,
                columns,
                parent,
                theirs,
                *actions,
                ignores_case,
                pads,
                next(filter(None, map(inputs.get, columns)), ""),
            )
            references = (*table.references, *[reference] * (any(actions) and not log.logs_cascades))
            table = replace(table, parents=(*table.parents, oid_of(log, parent)), references=references)
    return table
