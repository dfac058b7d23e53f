"""Tries a whole file against each sink's mapping and its target's types, so that a damaged one leaves no rows."""

from collections.abc import Iterator

import pyarrow as pa

from ismstream.config.project import Project
from ismstream.databases.pool import Databases
from ismstream.model.allowance import Allowance
from ismstream.model.columns import RECORD, row_label
from ismstream.model.errors import BadRow, NoSuchTable
from ismstream.model.handlers import Period
from ismstream.model.routed import Routed
from ismstream.processors.routing import Router
from ismstream.sinks.kinds import target_class
from ismstream.sinks.target import Sample, TargetContext


class Trial:
    """It writes nothing, so what only a constraint or a trigger refuses passes."""

    def __init__(self, project: Project, period: Period, databases: Databases, file: str) -> None:
        self._context = TargetContext(project, period.service, databases)
        self._service = project.batch(period.service)
        self._router = Router(self._service, project.folder)
        self._period = period
        self._file = file

    def check(self, rows: pa.Table) -> None:
        """Raises for the first record that would stop the job."""
        allowance, refusals = self._service.allowance(rows.num_rows), dict[int, tuple[str, str]]()
        for sink in self._service.sinks:
            refusals = {position: (sink, why) for position, why in self._refusals(sink, rows, allowance)} | refusals
        allowance = self._service.allowance(rows.num_rows)
        for position, (sink, why) in sorted(refusals.items()):
            if allowance is None or not allowance.take(position):
                cause = (
                    f"{row_label(RECORD, rows[RECORD][position].as_py(), self._file)} is refused (sink {sink}): {why}"
                )
                raise self._service.commit.too_many(cause) if allowance else BadRow(cause)

    def _refusals(self, sink: str, rows: pa.Table, allowance: Allowance | None) -> Iterator[tuple[int, str]]:
        routed = Routed(rows, {sink: self._router.route_rows(sink, rows, RECORD, allowance, self._file)})
        yield from routed.routes[sink].rejected.items()
        if not (mapped := routed.rows(sink)).num_columns:
            return
        sample = Sample(
            self._period, self._file, rows, mapped, routed.operations(sink, self._service.sinks[sink].operation.name)
        )
        try:
            rejected = target_class(self._context, sink).preview(self._context, sink, sample)[2]
        except NoSuchTable:
            if not self._service.pre_tasks:  # Else one of them may make it.
                raise
            return
        positions = routed.positions(sink) if rejected else ()
        yield from ((positions[row], str(why)) for row, why in rejected.items())
