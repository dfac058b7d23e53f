"""The names by which the sinks ask for a file's columns. They tell a header from a title, and match `Paid On`."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa

from ismstream.config.batch import BatchSink
from ismstream.config.project import Project
from ismstream.databases.pool import Databases
from ismstream.model.columns import columns_of, make_table, plain_name
from ismstream.model.errors import Misconfigured
from ismstream.model.handlers import Period, table_namer
from ismstream.model.parameters import used_in
from ismstream.model.row_parameters import as_columns


@dataclass(frozen=True)
class KnownNames:
    wanted: tuple[str, ...] = ()
    spelled: tuple[str, ...] = ()  # texts of `columns`, each of which is a name only if a column has exactly that
    may_rename: bool = False

    def renamed(self, rows: pa.Table) -> pa.Table:
        """A column that no sink knows gets the wanted name that differs only in case, spaces, _ and -."""
        known, present = (
            {name.casefold() for name in self.wanted + self.spelled},
            set(map(str.casefold, rows.column_names)),
        )
        lacking = {name.casefold(): name for name in self.wanted if name.casefold() not in present}
        unknown = [name for name in rows.column_names if name.casefold() not in known and not name.startswith("#")]
        offers, claims = Counter(map(plain_name, lacking)), Counter(map(plain_name, unknown))
        by_plain = {plain: name for name in lacking.values() if offers[plain := plain_name(name)] == claims[plain] == 1}
        if not (by_plain and self.may_rename):
            return rows
        names = {name: by_plain.get(plain_name(name), name) for name in unknown}
        return make_table((names.get(name, name), type_, array) for name, type_, array in columns_of(rows))


def known_names(project: Project, period: Period, databases: Databases) -> KnownNames:
    """Raises Unavailable. Any other fault of a sink is left for that sink to report."""
    service, wanted = project.batch(period.service), list[str]()
    if service.source.kinds or (service.source.format and service.source.format.type == "fixed"):
        return KnownNames()
    for sink in service.sinks.values():
        with suppress(Misconfigured):
            wanted += _in_expressions(sink, service.row_parameters)
        with suppress(Misconfigured):
            wanted += _copied(project, period, databases, sink) if sink.copies_others else []
    spelled = tuple(text for sink in service.sinks.values() for text in (sink.columns or {}).values())
    # A handler is written for the file's own names.
    return KnownNames(tuple(wanted), spelled, not any(sink.handler for sink in service.sinks.values()))


def _in_expressions(sink: BatchSink, parameters: set[str]) -> Iterator[str]:
    yield from filter(None, [sink.operation.column])
    if texts := [text for some in sink.expressions.values() for text in some]:
        from ismstream.model.expressions import Evaluator  # Slow to load.

        evaluator = Evaluator(None)
        for text in texts:
            with suppress(Misconfigured):
                yield from evaluator.parse("", as_columns(text, parameters)).names


def _copied(project: Project, period: Period, databases: Databases, sink: BatchSink) -> list[str]:
    names = [*sink.key, *sink.omit, *sink.date_formats, *sink.conditions, *sorted(used_in(sink.statement or ""))]
    names += [str(field.name) for field in sink.format.groups["fields"] if field.is_column]
    if sink.writes_table and (name := table_namer(sink.table, sink.table_handler, project.folder)(period)):
        database = databases.get(str(sink.system), project.settings.database(sink.system))
        if not database.is_missing:
            with database.session() as session:
                names += table.columns if (table := session.find_table(name)) else ()
    return names
