"""What the statements in the log do to the tables that are known. A snapshot then shows the rest."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ismstream.databases.log.tables import LogColumn, LogTable
from ismstream.databases.mysql.log.column_types import keeps_values
from ismstream.databases.mysql.log.snapshot import MySqlReader
from ismstream.databases.mysql.log.statements import Clause, Statement
from ismstream.databases.mysql.log.tables import NUMBERED
from ismstream.model.cascades import Name, Reference, reached
from ismstream.model.errors import Misconfigured
from ismstream.model.table_changes import SCHEMA, TRUNCATE
from ismstream.producers.sources.log.alterations import Alteration, between
from ismstream.producers.sources.log.loading import Draft

Fold = Callable[[Name], Name]


def converts(before: LogColumn, after: LogColumn) -> bool:
    charsets = [column.collation.partition("_")[0] for column in (before, after)]
    return not keeps_values(before.type, after.type) or charsets[1] not in (charsets[0], "utf8mb4")


def compare(old: LogTable, new: LogTable) -> Alteration:
    found, before = between(old, new, converts), {column.name: column for column in old.columns}
    filled = (one.name for one in new.columns if one.name not in before and one.default is not None)
    # A load goes on in the order of its key.
    sorted_anew = (
        one.name for one in new.columns if one.name in new.key and one.collation != before.get(one.name, one).collation
    )
    is_other = {one[1:-1] for one in old.references} != {one[1:-1] for one in new.references}
    return replace(found, converted=(*found.converted, *filled, *sorted_anew), has_lost_rows=is_other)


def named_in(statement: Statement, tables: Sequence[LogTable], fold: Fold) -> list[LogTable]:
    names = set(map(fold, statement.tables))
    return [one for one in tables if names & {(place := fold(one.place)), (place[0], ""), ("", "")}]


def follow_statement(
    draft: Draft, statement: Statement, tables: Sequence[LogTable], reader: MySqlReader, committed_at: int
) -> None:
    """`tables` are those that it names."""
    for table in tables:
        if statement.verb == "write" and draft.has_rows_of(table):
            raise Misconfigured(
                f"a change to {table.sql} was logged as a statement, so its rows are not in the log",
                "Have every session keep binlog_format = ROW. " + loading_anew(table),
            )
        if statement.verb == "truncate" and draft.has_rows_of(table):
            draft.add(draft.known.info(table), reader.blank_row(table), TRUNCATE, committed_at)
        elif statement.verb == "replace":
            _replace(draft, table)
        elif statement.verb == "alter" and table.oid not in draft.known.to_replace:
            _alter(draft, table, statement.clauses, reader)
    if statement.verb in ("create", "replace", "alter") and not draft.known.is_altered:
        draft.known = replace(draft.known, is_altered=True)


def _replace(draft: Draft, table: LogTable) -> None:
    """With all that its cascades reach, since those may have come under another name or by a new foreign key."""
    references = [one for other in draft.known.tables for one in other.references]
    steps = reached((step for one in references if one.parent == table.place for step in one.steps), references)
    places = {table.place, *(step.reference.table for step in steps)}
    for other in (one for one in draft.known.tables if one.place in places):
        draft.known = draft.known.marking(other, "to_replace")


def loading_anew(table: LogTable) -> str:
    return f"To load the table anew, list {table.name} under source.exclude, run the service, and take it out again."


def _has_new_values(column: LogColumn, clause: Clause) -> bool:
    fills = (clause.is_required and column.nullable) or (clause.is_numbered and column.version != NUMBERED)
    return fills or clause.is_filled or not keeps_values(column.type, clause.type)


def _alter(draft: Draft, table: LogTable, clauses: Sequence[Clause], reader: MySqlReader) -> None:
    columns, former = {one.name.lower(): one for one in table.columns}, dict[str, str | None]()
    changed = {"" for one in clauses if one.action == "convert"}  # The empty name is that of any other column.
    added, retyped = {one.name.lower() for one in clauses if one.action == "add"}, list[str]()
    referring = {name for one in table.references for name in one.columns}
    for clause in (one for one in clauses if one.action not in ("convert", "drop reference")):
        if clause.action == "set default":
            changed |= {""} if clause.name.lower() in added else set()
        elif (column := columns.get(clause.name.lower())) is None or clause.action == "add":
            changed |= {""} if clause.is_filled or (clause.action == "change" and clause.type) else set()
        elif clause.action == "drop":
            former[column.name] = None
        else:
            former |= {column.name: clause.new_name} if clause.new_name != column.name else {}
            if clause.type and _has_new_values(column, clause):
                changed.add(column.name)
            elif clause.type and column.name in referring:  # A cascade may need its room before any row shows it.
                column, retyped = column._replace(type=clause.type), [*retyped, clause.new_name]
            if clause.type:
                columns[clause.name.lower()] = column._replace(
                    nullable=not clause.is_required and column.name not in table.key
                )
    # A column that takes another's name is dropped, and comes again as a new one.
    others = (one for one in clauses if one.action == "add" or one.name.lower() != one.new_name.lower())
    reused = {one.new_name.lower() for one in others} & columns.keys()
    former = {name: None if (now or "").lower() in reused else now for name, now in former.items()}
    if changed.intersection(table.key) or any(former.get(name, name) is None for name in (*table.key, *referring)):
        _replace(draft, table)
        return
    if changed or reused:
        draft.known = draft.known.marking(table, "to_read_again")
    dropped = {one.name.lower() for one in clauses if one.action == "drop reference"}
    new = replace(
        table,
        columns=tuple(one._replace(name=name) for one in columns.values() if (name := former.get(one.name, one.name))),
        key=_renamed(table.key, former),
        references=tuple(one for one in table.references if one.name.lower() not in dropped),
    )
    tables = (new if one.oid == table.oid else one for one in draft.known.tables)
    draft.known = replace(draft.known, tables=tuple(_referring(one, table.place, former) for one in tables))
    if former or retyped:
        draft.add(replace(draft.known.info(new), former=former, retyped=tuple(retyped)), reader.blank_row(new), SCHEMA)


def _renamed(names: Sequence[str], former: dict[str, str | None]) -> tuple[str, ...]:
    return tuple(former.get(name) or name for name in names)


def _referring(table: LogTable, altered: Name, former: dict[str, str | None]) -> LogTable:
    def follow(one: Reference) -> Reference:
        columns = _renamed(one.columns, former if one.table == altered else {})
        return one._replace(
            columns=columns, parent_columns=_renamed(one.parent_columns, former if one.parent == altered else {})
        )

    return replace(table, references=tuple(map(follow, table.references)))
