"""`ismstream verify`: compares the mapped source with each table target, up to the target's checkpoint."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from ismstream.config.project import Project
from ismstream.databases.pool import Databases
from ismstream.databases.writer import Destination
from ismstream.model.columns import Operation, match_name, type_of
from ismstream.model.errors import WrongCall
from ismstream.model.expressions import Evaluator
from ismstream.model.handlers import Period
from ismstream.model.routed import Route, Routed
from ismstream.operations.verify.comparison import Comparison, Difference
from ismstream.operations.verify.coverage import Uncovered, outside_blocks
from ismstream.operations.verify.delivered import Delivered, Span
from ismstream.processors.routing import Router
from ismstream.producers.row_set import RowSet
from ismstream.producers.source import BLOCK_BUDGET
from ismstream.producers.sources.serial.reader import SerialReader
from ismstream.sinks.kinds import check_owner
from ismstream.sinks.table.sink import TableSink
from ismstream.sinks.table.target import TableTarget
from ismstream.sinks.target import TargetContext
from ismstream.state.store import State


@dataclass
class Verdict:
    sink: str
    compared: bool = False
    serial: int | None = None
    rows: int = 0
    missing: int = 0
    extra: int = 0
    changed: int = 0
    dead_letters: int = 0
    differences: list[Difference] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)
    uncovered: list[Uncovered] = field(default_factory=list)
    columns_left_out: list[str] = field(default_factory=list)
    error: str | None = None  # on which the service has stopped

    @property
    def absent(self) -> int:
        return sum(some.rows for some in self.uncovered if some.absent)

    @property
    def has_failed(self) -> bool:
        return self.differs or bool(self.absent or self.error)

    @property
    def differs(self) -> bool:
        return bool(self.missing or self.extra or self.changed)


def verify(project: Project, service: str, sinks: list[str], limit: int) -> Iterator[Verdict]:
    """`limit` is the number of rows to list for each kind of difference."""
    if project.service(service).kind == "batch":
        raise WrongCall(
            f"{service} has no serial to compare by", "`ismstream batch list --json` has each job's counts."
        )
    project.service(service).source.require_serial("`verify`")
    with State(project.settings) as state, closing(Databases()) as databases:
        if service not in state.existing_tasks():
            raise WrongCall(f"{service} has never run", "Start it with `ismstream run`.")
        source = SerialReader(service, project, databases)
        for sink in sinks:
            targets = TableTarget.for_sinks(TargetContext(project, service, databases), [sink])
            member = targets[0].members[sink] if targets else None
            if isinstance(member, TableSink):
                verifier = _Verifier(project, state, source, targets[0], member, limit)
                verdict, block = verifier.run(), verifier.block
            else:
                way = "files" if (kind := project.services[service].sinks[sink].kind) == "file" else f"to a {kind}"
                verdict = Verdict(sink, unseen=[f"it writes {'by a statement' if member else way}"])
                [block] = state.tasks.get(service).applied([sink])
            task = state.tasks.get(service)
            verdict.uncovered = [
                some for some in (*verdict.uncovered, *outside_blocks(source, state, task, sink, block)) if some.rows
            ]
            verdict.error = next((problem.message for problem in task.problems.values() if problem.failed), None)
            if source.database.system.accept_row_security:
                verdict.unseen.append("accept_row_security is set, so rows that a policy hides are not counted")
            yield verdict


@dataclass
class _Subject:
    """One of the sink's tables."""

    comparison: Comparison
    destination: Destination
    columns: list[str] = field(default_factory=list)  # those that are compared
    serial_column: str | None = None


class _Verifier:
    def __init__(
        self, project: Project, state: State, source: SerialReader, target: TableTarget, sink: TableSink, limit: int
    ) -> None:
        self._project = project
        self._state = state
        self._source = source
        self._target = target
        self._sink = sink
        self._limit = limit
        self._router = Router(project.services[source.name], project.folder)
        self._subjects: dict[str, _Subject] = {}
        self._verdict = Verdict(sink.name)
        self._passed: Counter[str] = Counter()  # rows that were not for the sink, by the reason
        self.block = 0

    def _table_name(self, span: Span) -> str:
        return self._sink.table_name(Period(self._source.name, span.view.date, span.view.period), span.view.table)

    def run(self) -> Verdict:
        verdict = self._verdict
        with tempfile.TemporaryDirectory(prefix="ismstream-verify-") as folder, ExitStack() as stack:
            delivered = self._read_target(Path(folder), stack)
            if delivered is None:
                verdict.unseen.append("its target has no checkpoint, so nothing has been applied to it")
                return verdict
            last = None
            for span, row_set in delivered.batches():
                if (subject := self._subjects.get(self._table_name(span))) and row_set:
                    if last not in (None, subject):
                        last.comparison.close()
                    self._expect(last := subject, span, row_set)
            if self._shares_table():
                delivered.unseen.append("another sink writes to the same table")
            if not self._sink.config.operation.possible & {"insert", "insert_ignore", "upsert"}:
                delivered.unseen.append("the sink inserts nothing")
            for subject in self._subjects.values():
                self._compare(subject, delivered)
        if any(span.given_up for span in delivered.spans):
            verdict.unseen.append("the rows of blocks that were given up are not compared")
        verdict.compared, verdict.dead_letters = True, delivered.left_out
        self._passed["kept as dead letters"] = delivered.left_out
        verdict.uncovered = [Uncovered(rows, reason, False) for reason, rows in self._passed.items()]
        verdict.unseen = list(dict.fromkeys([*delivered.unseen, *verdict.unseen]))
        return verdict

    def _read_target(self, folder: Path, stack: ExitStack) -> Delivered | None:
        """The checkpoint and the rows come from one snapshot, so running workers make no difference."""
        sink, service = self._sink, self._source.name
        with sink.database.session() as catalog, sink.database.session() as session, session.snapshot():
            checkpoint = self._target.checkpoints_in(session).get(sink.name)
            task = self._state.tasks.get(service)
            if checkpoint is None or sink.name not in task.sinks:
                return None
            check_owner(task, service, self._target, sink.name, checkpoint)
            self._verdict.serial, self.block = checkpoint.serial, checkpoint.block
            delivered = Delivered(self._source, self._state, task, sink.name, checkpoint)
            for name in dict.fromkeys(map(self._table_name, delivered.spans)):
                table = catalog.table(name) if sink.fixed_name else catalog.find_table(name)
                if table is None:
                    self._verdict.unseen.append(f"the table {name} is gone")
                    continue
                comparison = stack.enter_context(closing(Comparison(table, folder / str(len(self._subjects)))))
                self._subjects[name] = _Subject(comparison, sink.destination(catalog, table))
                relation = session.describe_table(table)
                with closing(session.chunks(relation, "", (), None, BLOCK_BUDGET)) as chunks:
                    for rows, _ in chunks:
                        comparison.has(rows)
                comparison.close()
            if self._target.checkpoints_in(session).get(sink.name) != checkpoint:
                raise WrongCall(
                    f"{sink.database.name} gives no snapshot, and took a block while it was read",
                    f"Stop the sinks of {service}, and verify again.",
                )
        return delivered

    def _expect(self, subject: _Subject, span: Span, row_set: RowSet) -> None:
        sink, source = self._sink, row_set.table()
        route = self._router.route_rows(sink.name, source, row_set.column, len(row_set))
        routed = Routed(source, {sink.name: route})
        rows, positions = routed.rows(sink.name), routed.positions(sink.name)
        operations = routed.operations(sink.name, sink.config.operation.name)
        self._passed["that the sink's `where` or handler does not take"] += routed.unmatched()
        self._passed["that were skipped"] += (len(row_set) - routed.unmatched()) * span.given_up
        # A column that the source has gained since the last block is not the target's fault.
        new = sink.new_columns(rows, subject.destination.table)
        self._verdict.unseen += [f"the table has no column {name}" for name in new if not subject.columns]
        self._verdict.columns_left_out += [name for name in new if name not in self._verdict.columns_left_out]
        rows = rows.drop_columns(new)
        fitted, rejected = sink.fitted(subject.destination, rows, operations)
        if not subject.columns:
            self._choose_columns(subject, rows, route, row_set.column)
        refused = {**{positions[row]: str(why) for row, why in rejected.items()}, **route.rejected}
        for position, reason in () if span.given_up else sorted(refused.items()):
            self._verdict.missing += 1
            if self._verdict.missing <= self._limit:
                table, detail = subject.destination.table.name, f"it cannot be written as it is now: {reason}"
                self._verdict.differences.append(Difference("missing", table, row_set.serials[position], {}, detail))
        if refused:
            kept = [row for row, position in enumerate(positions) if position not in refused]
            fitted = fitted.take(pa.array(kept, pa.int64()))
            operations, positions = [operations[row] for row in kept], [positions[row] for row in kept]
        if "insert" in sink.duplicates_ignored_by:
            operations = [_ignoring(operation) for operation in operations]
        serials = (row_set.serials[position] for position in positions)
        subject.comparison.expects(fitted, serials, operations, unsure=span.given_up)

    def _choose_columns(self, subject: _Subject, rows: pa.Table, route: Route, serial: str) -> None:
        table, config = subject.destination.table, self._sink.config
        evaluator = Evaluator(None)
        for given in rows.schema:
            column, source, expression = (
                table.column(given.name),
                type_of(given),
                (config.columns or {}).get(given.name),
            )
            assert column is not None
            why = None
            if column.generated or column.name in subject.destination.functions:
                why = "the database computes it"
            elif expression and route.columns[given.name] is None and evaluator.is_volatile(expression):
                why = "its expression gives another value each time"
            elif column.type.kind in ("interval", "array", "other") and not (
                column.type.dialect == source.dialect or self._sink.database.system.traits.spells_known
            ):
                why = "the database spells its values in its own way"
            if why and column.name not in subject.destination.key:
                self._verdict.unseen.append(f"the column {column.name} is not compared: {why}")
                self._verdict.columns_left_out += [column.name] * (column.name not in self._verdict.columns_left_out)
                continue
            subject.columns.append(column.name)
            if serial == (
                match_name(expression or given.name, [serial]) if config.handler else route.columns[given.name]
            ):
                subject.serial_column = column.name

    def _shares_table(self) -> bool:
        own, database = self._sink.config, self._project.settings.database
        return any(
            sink is not own and sink.writes_table and database(sink.system).address == database(own.system).address
            and (sink.table or "").casefold() == (own.table or "").casefold()
            for service in self._project.services.values()
            for sink in service.sinks.values()
        )  # fmt: skip

    def _compare(self, subject: _Subject, delivered: Delivered) -> None:
        verdict, destination = self._verdict, subject.destination
        columns = subject.columns or list(destination.table.columns)
        key, fold = list(destination.key), self._sink.config.operation.possible != {"insert"}
        if self._sink.duplicates_ignored_by:
            unique = [
                list(one.columns) for one in destination.indexes if one.unique and set(one.columns) <= set(columns)
            ]
            key = key or next(iter(unique), [])
            fold = sorted(key) in map(sorted, unique) or (fold and bool(destination.key))
            if len(unique) > 1:
                verdict.unseen.append(
                    f"a row ignored as a duplicate of anything but {', '.join(key)} counts as missing"
                )
        key = key or [name for name in [subject.serial_column] if name]
        if not key and subject.columns:
            verdict.unseen.append("with no key and no serial in the table, a changed row counts as missing and extra")
        traceable = "false" if delivered.unseen else None
        spans = [span for span in delivered.spans if span.entry is None]
        if traceable and key == [subject.serial_column] and {span.view.period for span in spans} == {1}:
            low, high = spans[0].after + 1, spans[-1].upto
            in_range = f"try_cast(first_key as double) between {low:d} and {high:d}"
            traceable = traceable if self._shares_table() or fold else in_range
        outcome = subject.comparison.compare(columns, key, fold=fold, traceable=traceable, limit=self._limit)
        subject.comparison.close()
        verdict.rows += outcome.rows
        verdict.missing += outcome.counts.get("missing", 0)
        verdict.extra += outcome.counts.get("extra", 0)
        verdict.changed += outcome.counts.get("changed", 0)
        verdict.differences += outcome.differences
        if outcome.untraced:
            verdict.unseen.append(f"rows in {destination.table.name} that may be from elsewhere: {outcome.untraced:,}")


def _ignoring(operation: Operation) -> Operation:
    return "insert_ignore" if operation == "insert" else operation
