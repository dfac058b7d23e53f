"""Reads the tables of a source of changes as they are now, for `preview` and `verify`."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import chain
from typing import cast

import pyarrow as pa

from ismstream.config.project import Project
from ismstream.config.timestamp import TimestampSource
from ismstream.databases.keyset import with_keys
from ismstream.databases.schema import Relation
from ismstream.databases.session import Session
from ismstream.model.clock import wall_clock
from ismstream.model.columns import match_name
from ismstream.model.errors import Misconfigured, WrongCall
from ismstream.model.table_changes import TableInfo, loaded, stacked
from ismstream.producers.sources.log.administration import stored, stored_or_planned
from ismstream.producers.sources.log.contract import open_log
from ismstream.producers.sources.log.position import Offset
from ismstream.producers.sources.log.selection import refusals
from ismstream.producers.sources.timestamp import scans
from ismstream.producers.sources.timestamp.deletions import Deletions
from ismstream.producers.sources.timestamp.reader import TIME, TimedRows
from ismstream.state.records import Task
from ismstream.state.store import State

_BUDGET = 4 * 2**20


class CurrentTables(ABC):
    infos: dict[str, TableInfo]  # by their labels
    refusals: dict[str, Misconfigured]  # of those that cannot be followed

    @abstractmethod
    def rows(self, label: str, limit: int | None = None) -> Generator[pa.Table]:
        """As the changes of a load, numbered from 1. There is always a first piece, which has no rows."""

    @abstractmethod
    def count(self, label: str) -> int: ...

    @abstractmethod
    def with_keys(self, label: str, keys: pa.Table) -> pa.Table:
        """As one piece of `rows`."""

    @abstractmethod
    def is_read(self, state: State, task: Task) -> bool:
        """Whether the task's blocks hold all that the source had at the first call."""


class _LogTables(CurrentTables):
    def __init__(self, project: Project, service: str, session: Session) -> None:
        self._log = open_log(project, service, lambda: session)
        known, self._end = stored_or_planned(self._log), 0
        self._tables = {known.info(table).label: table for table in self._log.tables(known)}
        self._log.check_privacy(known, list(self._tables.values()))
        self.infos = {label: known.info(table) for label, table in self._tables.items()}
        self.refusals = {label: error for label, table in self._tables.items() for error in refusals([table])}

    def rows(self, label: str, limit: int | None = None) -> Generator[pa.Table]:
        table, reader, count = self._tables[label], self._log.reader, 0
        hide = self._log.privacy.hide_changes
        yield hide(loaded(self.infos[label], reader.blank_row(table)[:0], 0, 0))
        order = reader.in_key_order(table, None).sql if limit else ""
        for partition in table.partitions:
            relation, left = reader.relation(table, partition), limit and limit - count
            with closing(reader.session.chunks(relation, order, (), left, _BUDGET)) as chunks:
                for rows, _ in chunks:
                    yield hide(loaded(self.infos[label], rows, count, 0))
                    count += rows.num_rows
            if count == limit:
                return

    def count(self, label: str) -> int:
        table, reader = self._tables[label], self._log.reader
        return sum(_count(reader.session, reader.relation(table, partition)) for partition in table.partitions)

    def with_keys(self, label: str, keys: pa.Table) -> pa.Table:
        table, reader = self._tables[label], self._log.reader
        reader.session.expect(keys)
        found = [with_keys(reader.session, reader.relation(table, partition), keys) for partition in table.partitions]
        return self._log.privacy.hide_changes(
            loaded(self.infos[label], stacked([reader.blank_row(table)[:0], *found]), 0, 0)
        )

    def is_read(self, state: State, task: Task) -> bool:
        self._end = self._end or self._log.end()[0]
        known = stored(state, task) if task.position and Offset.of(task.position.offset).lsn >= self._end else None
        return bool(known and not known.needs_snapshot)


class _TimedTable(CurrentTables):
    def __init__(self, project: Project, service: str, session: Session) -> None:
        self._source = TimedRows(project, service, session)
        self._deletions = Deletions(cast(TimestampSource, project.services[service].source))
        self._now = (session.clock() or (wall_clock(),))[0]
        self.infos, self.refusals = {self._source.info.label: self._source.info}, {}

    def rows(self, label: str, limit: int | None = None) -> Generator[pa.Table]:
        count = 0
        for rows in chain([self._source.blank()], self._source.everything(limit, _BUDGET)):
            yield (changes := self._changes(rows, count))
            count += changes.num_rows

    def _changes(self, rows: pa.Table, after: int) -> pa.Table:
        kept = rows.filter(pa.array(~self._deletions.among(rows))).drop_columns(TIME)
        return self._source.privacy.hide_changes(loaded(self._source.info, kept, after, 0))

    def count(self, label: str) -> int:
        return _count(self._source.session, self._source.relation)

    def with_keys(self, label: str, keys: pa.Table) -> pa.Table:
        with self._source.reading():
            return self._changes(with_keys(self._source.session, self._source.relation, keys), 0)

    def is_read(self, state: State, task: Task) -> bool:
        return task.position is not None and scans.Offset.of_position(task.position.offset).finished >= self._now


def _count(session: Session, relation: Relation) -> int:
    query = relation.select("count(*)")
    return int(session.value(query.sql, *query.parameters))


def current_tables(project: Project, service: str, session: Session, names: Sequence[str] = ()) -> CurrentTables:
    """All that the service follows, or those of them with these names."""
    tables = (_LogTables if project.services[service].source.is_log else _TimedTable)(project, service, session)
    labels = {name: label for label, info in tables.infos.items() for name in (label, f"{info.schema}.{info.name}")}
    found = [match_name(name, labels) for name in names]
    if None in found:
        raise WrongCall(f"{service} follows no table {names[found.index(None)]}", f"It has {', '.join(tables.infos)}.")
    chosen = {labels[name] for name in found if name}
    tables.infos = {label: info for label, info in tables.infos.items() if not names or label in chosen}
    return tables
