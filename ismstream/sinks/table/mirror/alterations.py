"""Renames, drops and retypes a mirror's columns as the source has done. New columns are added as for any sink."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from ismstream.config.log import TableKeys
from ismstream.databases.schema import Table
from ismstream.databases.session import Session
from ismstream.model.columns import ColumnType, type_of
from ismstream.model.errors import BadRow, Misconfigured
from ismstream.model.table_changes import TableInfo

log = logging.getLogger("ismstream")


class _Alteration(NamedTuple):
    cause: str
    statement: str
    otherwise: str | None = None  # if the values that are there do not allow it


def follow_alterations(
    service: str, session: Session, table: Table, config: TableKeys, info: TableInfo, rows: pa.Table
) -> None:
    """Raises Misconfigured with the statement, unless the sink may alter its tables. It may be repeated."""
    for cause, statement, otherwise in _alterations(session, table, config, info, rows):
        if config.new_columns != "add":
            raise Misconfigured(cause, f"In {session.server.name}, run: {statement}; or set new_columns: add.")
        try:
            try:
                session.execute(statement)
            except BadRow:
                if otherwise is None:
                    raise
                session.execute(otherwise)
        except (BadRow, Misconfigured) as error:
            raise Misconfigured(f"{cause}, and {error.cause}", f"Do what this would: {statement};") from None
        session.server.catalog.clear()
        log.info("%s: %s, and so in %s", service, cause, session.server.name)


def _alterations(
    session: Session, table: Table, config: TableKeys, info: TableInfo, rows: pa.Table
) -> Iterator[_Alteration]:
    alter, own = f"alter table {table.sql}", set(rows.column_names)
    for old, new in info.former.items():
        if (column := table.column(old)) is None or column.name in own:
            continue
        name = session.quote(column.name)
        if new and table.column(new) in (None, column):
            cause = f"{info.label}.{old} has been renamed at the source"
            yield _Alteration(cause, f"{alter} rename column {name} to {session.quote(new)}")
        elif config.is_mirror and new and config.new_columns == "ignore" and (kept := table.column(new)):
            raise Misconfigured(
                f"{info.label}.{old} has been renamed at the source, and the mirror has kept an earlier {new}",
                f"In {session.server.name}, run: {alter} drop column {session.quote(kept.name)}; "
                f"{alter} rename column {name} to {session.quote(new)};",
            )
        elif config.is_mirror and (new or config.new_columns != "ignore"):  # A history keeps its old values.
            yield _Alteration(f"{info.label}.{old} is gone at the source", f"{alter} drop column {name}")
    for name, labels in new_labels(table, config, rows).items():
        if name not in info.retyped and (statement := session.adding_labels(table, name, labels)):
            yield _Alteration(f"{info.label}.{name} has the new label {labels[0]} at the source", statement)
    for name in filter(own.__contains__, info.retyped):
        was = next((old for old, new in info.former.items() if new == name and table.column(old)), name)
        column, type_ = table.column(was), type_of(rows.field(name))
        if column and not _holds(column.type, type_) and not column.generated:
            now = column.name if was == name else name
            # After a change to another kind of type the rows are read again, so a new column will be filled.
            is_refilled = config.is_mirror and name not in info.key and column.type.kind != type_.kind
            otherwise = f"{alter} drop column {session.quote(now)}" if is_refilled else None
            if statement := session.retyping(replace(table, columns={now: column}), now, type_) or otherwise:
                yield _Alteration(f"{info.label}.{name} has become {type_} at the source", statement, otherwise)


def new_labels(table: Table, config: TableKeys, rows: pa.Table) -> dict[str, list[str]]:
    """By column, the labels that the mirror's enums lack. Unless it may be altered, only those that are in use."""
    found = {}
    for field in (field for field in rows.schema if type_of(field).labels):
        if (column := table.column(field.name)) and column.type.labels:
            labels = [label for label in type_of(field).labels if label not in column.type.labels]
            used = rows[field.name].unique().to_pylist() if labels and config.new_columns != "add" else labels
            found[column.name] = [label for label in labels if label in used]
    return {name: labels for name, labels in found.items() if labels}


def _holds(target: ColumnType, source: ColumnType) -> bool:
    """Whether a column needs no change for a source's new type. Each value is still checked."""
    if (target.kind, target.size) == ("text", None) and target.dialect != source.dialect:
        return source.kind in ("text", "other", "interval", "enum", "array", "json", "uuid")
    if {target.kind, source.kind} == {"timestamp", "timestamptz"} and target.dialect != source.dialect:
        return (target.scale or 0) >= (source.scale or 0)
    if target.kind != source.kind or target.kind in ("other", "array", "enum"):
        return (target.dialect, target.native) == (source.dialect, source.native)
    if target.size is None:
        return target.scale is None or target.scale >= (source.scale or 0)
    scale, wanted = target.scale or 0, source.scale or 0
    return source.size is not None and scale >= wanted and target.size - scale >= source.size - wanted
