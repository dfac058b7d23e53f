"""Reads the tables of a log source as they are now, for `preview` and `verify`."""

from collections.abc import Iterator, Sequence
from contextlib import closing

import pyarrow as pa

from ismstream.config.project import Project
from ismstream.databases.postgresql.log.snapshot import blank_row, relation_of
from ismstream.databases.postgresql.log.tables import LogTable
from ismstream.databases.session import Session
from ismstream.model.columns import match_name
from ismstream.model.errors import WrongCall
from ismstream.model.table_changes import loaded
from ismstream.producers.sources.log.administration import stored_or_planned
from ismstream.producers.sources.log.selection import Selection, refusals

_BUDGET = 4 * 2**20


class LogTables:
    def __init__(self, project: Project, service: str, session: Session, names: Sequence[str] = ()) -> None:
        """All that the service's patterns match, or those of them with these names."""
        self.session = session
        self.known = known = stored_or_planned(project, service, session)
        found = {known.info(table).label: table for table in Selection(project, service, known).tables(session)}
        labels = [match_name(name.removeprefix(f"{known.default_schema}."), found) for name in names]
        if None in labels:
            raise WrongCall(f"{service} follows no table {names[labels.index(None)]}", f"It has {', '.join(found)}.")
        self.tables = {label: table for label, table in found.items() if not names or label in labels}
        self.refusals = {label: error for label, table in self.tables.items() for error in refusals([table])}

    def rows(self, table: LogTable, limit: int | None = None) -> Iterator[pa.Table]:
        """As the changes of a load, numbered from 1. There is always a first piece, which has no rows."""
        info, count = self.known.info(table), 0
        yield loaded(info, blank_row(self.session, table)[:0], 0, 0)
        order = f"order by {self.session.names(table.key)}" if limit and table.key else ""
        for partition in table.partitions:
            relation, left = relation_of(self.session, table, partition), limit and limit - count
            with closing(self.session.chunks(relation, order, (), left, _BUDGET)) as chunks:
                for rows, _ in chunks:
                    yield loaded(info, rows, count, 0)
                    count += rows.num_rows
            if count == limit:
                return
