"""Compares one sink's tables with the mapped source: digests first, and rows only where those differ."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from itertools import count, takewhile
from pathlib import Path
from threading import Event, Lock
from typing import cast

import pyarrow as pa

from ismstream.config.project import Project
from ismstream.databases.session import Session
from ismstream.model.allowance import Allowance
from ismstream.model.columns import SERIAL, Operation, columns_of, make_table, positions_of
from ismstream.model.errors import NoSuchTable, WrongCall
from ismstream.model.handlers import Period
from ismstream.model.routed import Routed
from ismstream.model.table_changes import TEXT
from ismstream.operations.verify.columns import (
    ComparedTable,
    choose_columns,
    choose_key,
    choose_repair_key,
)
from ismstream.operations.verify.comparison import Comparison, Difference, Outcome
from ismstream.operations.verify.coverage import Uncovered, count_rows
from ismstream.operations.verify.delivered import Delivered, Span
from ismstream.operations.verify.digests import RANGES, Digests
from ismstream.operations.verify.ranges import equal_ranges
from ismstream.operations.verify.sharing import shares_table
from ismstream.operations.verify.verdict import Verdict
from ismstream.processors.routing import Router
from ismstream.producers.row_set import RowSet
from ismstream.producers.source import BLOCK_BUDGET
from ismstream.producers.sources.serial.reader import SerialReader
from ismstream.sinks.kinds import check_owner
from ismstream.sinks.table.sink import TableSink
from ismstream.sinks.table.target import TableTarget
from ismstream.state.store import State

Progress = Callable[[str, float | None], None]  # what is being done, and how much of it is
Repair = Callable[[TableSink, ComparedTable, Outcome, int], None]  # with the serial up to which it was compared
_ADDS_ROWS = {"insert", "insert_ignore", "upsert"}
_FIRST_ROWS = 100  # by which the columns are learnt
_ALL = set(range(RANGES))


class TableVerifier:
    """Each pass reads the target in one snapshot, and the source up to the checkpoint in that snapshot.

    The first pass keeps only digests. Another follows if some differ, and stores the rows of those ranges too.
    """

    def __init__(self, project: Project, state: State, source: SerialReader, target: TableTarget, sink: str) -> None:
        self._project = project
        self._state = state
        self._source = source
        self._target = target
        self._sink = cast(TableSink, target.members[sink])
        self._router = Router(project.services[source.name], project.folder)
        self._listed: dict[str, set[int]] = {}  # by table, the ranges whose rows are stored
        self._storing = Lock()

    def run(self, limit: int, progress: Progress, repair: Repair | None = None) -> tuple[Verdict, int]:
        """Returns the block up to which it has compared too."""
        self._limit, self._progress, self._repair = limit, progress, repair
        for number in count(1):
            self._verdict, self._passed = Verdict(self._sink.name), Counter[str]()  # rows not for the sink, by reason
            with tempfile.TemporaryDirectory(prefix="ismstream-verify-") as folder, ExitStack() as stack:
                block, differing = self._pass(Path(folder), stack)
            if not differing:
                break
            # A running service may have changed other ranges since the first pass, and would do so again.
            self._listed |= {name: ranges if number == 1 else _ALL for name, ranges in differing.items()}
        return self._verdict, block

    def _pass(self, folder: Path, stack: ExitStack) -> tuple[int, dict[str, set[int]]]:
        sink, service, verdict = self._sink, self._source.name, self._verdict
        with ExitStack() as reading:
            catalog, session = (reading.enter_context(sink.database.session()) for _ in range(2))
            reading.enter_context(session.snapshot())
            checkpoint = self._target.checkpoints_in(session).get(sink.name)
            task = self._state.tasks.get(service)
            if checkpoint is None or sink.name not in task.sinks:
                verdict.unseen.append("its target has no checkpoint, so nothing has been applied to it")
                return 0, {}
            check_owner(task, service, self._target, sink.name, checkpoint)
            delivered = Delivered(self._source, self._state, task, sink.name, checkpoint)
            tables = dict(self._tables(delivered, catalog, folder, stack))
            for table in tables.values():
                self._ask_servers(table, session)
            actual, expected = ({name: self._digests(name, one) for name, one in tables.items()} for _ in range(2))
            given_up = Event()

            def read_target() -> None:
                with reading.pop_all():  # The snapshot ends as soon as the target is read.
                    for name, table in tables.items():
                        self._read_target(table, actual[name], session, given_up)
                    if self._target.checkpoints_in(session).get(sink.name) != checkpoint:
                        raise WrongCall(
                            f"{sink.database.name} gives no snapshot, and took a block while it was read",
                            f"Stop the sinks of {service}, and verify again.",
                        )

            with ThreadPoolExecutor(1) as thread:
                target = thread.submit(read_target)
                try:
                    for name, table in tables.items():
                        self._read_source(table, expected[name], delivered)
                    target.result()
                finally:
                    given_up.set()
        differing = {name: ranges for name in tables if (ranges := expected[name].differing(actual[name]))}
        if not differing:
            verdict.serial = checkpoint.serial
            verdict.rows = sum(one.counts.total() for one in expected.values()) + sum(
                one.equal.rows for one in tables.values()
            )
            self._conclude(list(tables.values()), delivered)
        return checkpoint.block, differing

    def _tables(
        self, delivered: Delivered, catalog: Session, folder: Path, stack: ExitStack
    ) -> Iterator[tuple[str, ComparedTable]]:
        sink, spans = self._sink, defaultdict[str, list[Span]](list)
        for span in delivered.spans:
            spans[sink.table_name(Period(self._source.name, span.view.date, span.view.period), span.view.table)].append(
                span
            )
        for number, (name, own) in enumerate(spans.items()):
            found = catalog.table(name) if sink.fixed_name else catalog.find_table(name)
            if found is None:
                self._verdict.unseen.append(f"the table {name} is gone")
                # Only an earlier period's table is dropped by choice.
                rows = sum(count_rows(self._source, one.view, one.after, one.upto) for one in own if not one.entry)
                is_last = own[-1].view.period == max(span.view.period for span in delivered.spans)
                self._verdict.uncovered.append(Uncovered(rows, f"whose table {name} is gone", is_last))
                continue
            comparison = stack.enter_context(closing(Comparison(found, folder / str(number))))
            table = ComparedTable(comparison, sink.destination(catalog, found), own)
            self._learn_columns(table, delivered)
            choose_key(table, sink, self._verdict)
            if self._repair:
                choose_repair_key(table, sink, catalog, is_shared=self._shares_table(table))
            yield name, table

    def _learn_columns(self, table: ComparedTable, delivered: Delivered) -> None:
        """From the first source table. What the earlier rows have in a column that only a later one has is unknown."""
        sink, verdict, is_first = self._sink, self._verdict, True
        for source in dict.fromkeys(span.view.table for span in table.spans):
            for _, row_set in delivered.batches([one for one in table.spans if one.view.table == source], _FIRST_ROWS):
                if not (routed := self._routed(row_set)).routes[sink.name].columns:
                    continue
                rows = self._rows(table, routed)
                if is_first:
                    choose_columns(table, sink, verdict, rows, routed.routes[sink.name], row_set.column)
                for column in filter(None, map(table.destination.table.column, rows.column_names)):
                    if column.name not in (*table.columns, *verdict.columns_left_out):
                        verdict.unseen.append(
                            f"the column {column.name} is not compared: earlier source tables lack it"
                        )
                        verdict.columns_left_out.append(column.name)
                is_first = False
                break

    def _digests(self, name: str, table: ComparedTable) -> Digests:
        """Updates and deletions make a table that no digest of the changes describes."""
        is_plain = self._sink.config.operation.possible <= _ADDS_ROWS and table.columns and not table.equal.bounds
        is_plain = is_plain and not any(span.given_up for span in table.spans)
        listed = self._listed.get(name, set()) if is_plain else _ALL
        return Digests(table.destination.table, table.columns, table.key, listed)

    def _ask_servers(self, table: ComparedTable, session: Session) -> None:
        config, serial = self._sink.config, table.serial_column
        origins = {name: origin for name, origin in table.origins.items() if origin}
        only_copies = origins == table.origins and not (config.where or config.conditions or config.operation.column)
        # Rows of different ranges must not replace each other.
        is_apart = config.operation.possible <= _ADDS_ROWS and (not table.fold or table.key == [serial])
        only_copies = only_copies and not self._source.config.mask
        if serial and only_copies and is_apart and self._sink.database.system.traits.makes_digests:
            self._progress(f"{self._sink.name}: the servers compare ranges of serials", None)
            relation = session.describe_table(table.destination.table)
            with suppress(NoSuchTable):
                table.equal = equal_ranges(self._source, table.spans, session, relation, origins, serial)

    def _read_target(self, table: ComparedTable, digests: Digests, session: Session, given_up: Event) -> None:
        relation = session.describe_table(table.destination.table)
        where = table.equal.condition(session.quote(table.serial_column or ""))
        with closing(session.chunks(relation, where, (), None, BLOCK_BUDGET)) as chunks, closing(digests):
            for rows, _ in takewhile(lambda _: not given_up.is_set(), chunks):
                listed = digests.add(rows)
                with self._storing:
                    table.comparison.has(rows := rows if listed is None else rows.filter(listed))
                    if table.repair_key:
                        table.comparison.keys["actual"].add(rows.select(table.repair_key))
        with self._storing:
            table.comparison.close()

    def _read_source(self, table: ComparedTable, digests: Digests, delivered: Delivered) -> None:
        spans = [part for span in table.spans for part in table.equal.others(span)]
        total, done = sum(span.upto - span.after for span in spans), 0
        what = "the rows that differ in " * bool(self._listed) + table.destination.table.name
        doing = f"{self._sink.name}: comparing {what}"
        with closing(digests):
            for part in spans:
                for span, row_set in delivered.batches([part]):
                    self._progress(
                        doing, (done + row_set.serials[-1] - span.after) / max(1, total) if row_set else None
                    )
                    if row_set := table.equal.without(row_set) if span.entry else row_set:
                        self._expect(table, digests, span, row_set)
                done += part.upto - part.after
        with self._storing:
            table.comparison.close()

    def _routed(self, row_set: RowSet) -> Routed:
        source, sink = row_set.table(), self._sink.name
        return Routed(source, {sink: self._router.route_rows(sink, source, row_set.column, Allowance())})

    def _rows(self, table: ComparedTable, routed: Routed) -> pa.Table:
        """A column that the source has gained since the last block is not the target's fault."""
        rows = routed.rows(self._sink.name)
        new = self._sink.new_columns(rows, table.destination.table)
        self._verdict.unseen += [f"the table has no column {name}" for name in new if not table.columns]
        self._verdict.columns_left_out += [name for name in new if name not in self._verdict.columns_left_out]
        return rows.drop_columns(new)

    def _expect(self, table: ComparedTable, digests: Digests, span: Span, row_set: RowSet) -> None:
        sink, routed = self._sink, self._routed(row_set)
        positions, operations = routed.positions(sink.name), routed.operations(sink.name, sink.config.operation.name)
        self._passed["that the sink's `where` or handler does not take"] += routed.unmatched()
        self._passed["that were skipped"] += (len(row_set) - routed.unmatched()) * span.given_up
        fitted, rejected = sink.fitted(table.destination, self._rows(table, routed), operations)
        refused = {**{positions[row]: str(why) for row, why in rejected.items()}, **routed.routes[sink.name].rejected}
        for position, reason in () if span.given_up else sorted(refused.items()):
            self._verdict.missing += 1
            table.refused += 1
            if self._verdict.missing <= self._limit:
                name, detail = table.destination.table.name, f"it cannot be written as it is now: {reason}"
                self._verdict.differences.append(Difference("missing", name, row_set.serials[position], {}, detail))

        def keep(kept: list[int]) -> tuple[pa.Table, list[Operation], list[int]]:
            return (
                fitted.take(pa.array(kept, pa.int64())),
                [operations[row] for row in kept],
                [positions[row] for row in kept],
            )

        if refused:
            fitted, operations, positions = keep(
                [row for row, position in enumerate(positions) if position not in refused]
            )
        if (listed := digests.add(fitted)) is not None:
            fitted, operations, positions = keep(positions_of(listed))
        if "insert" in sink.duplicates_ignored_by:
            operations = ["insert_ignore" if operation == "insert" else operation for operation in operations]
        with self._storing:
            table.comparison.expects(
                fitted, (row_set.serials[at] for at in positions), operations, unsure=span.given_up
            )
            if table.repair_key and positions:
                serials = (SERIAL, TEXT, pa.array([str(row_set.serials[at]) for at in positions]))
                keys = make_table([*columns_of(fitted.select(table.repair_key)), serials])
                table.comparison.keys["expected"].add(keys.replace_schema_metadata({"period": str(span.view.period)}))

    def _shares_table(self, table: ComparedTable) -> bool:
        return shares_table(self._project, self._state, self._sink.config, table.destination.table)

    def _conclude(self, tables: list[ComparedTable], delivered: Delivered) -> None:
        verdict = self._verdict
        if any(map(self._shares_table, tables)):
            delivered.unseen.append("another sink writes to the same table")
        if not self._sink.config.operation.possible & _ADDS_ROWS:
            delivered.unseen.append("the sink inserts nothing")
        for table in (table for table in tables if not table.comparison.is_empty):
            self._compare(table, delivered)
        if any(span.given_up for span in delivered.spans):
            verdict.unseen.append("the rows of blocks that were given up are not compared")
        verdict.compared, verdict.dead_letters = True, delivered.left_out
        self._passed["kept as dead letters"] = delivered.left_out
        verdict.uncovered += [Uncovered(rows, reason, False) for reason, rows in self._passed.items()]
        verdict.unseen = list(dict.fromkeys([*delivered.unseen, *verdict.unseen]))

    def _compare(self, subject: ComparedTable, delivered: Delivered) -> None:
        verdict, destination, key, fold = self._verdict, subject.destination, subject.key, subject.fold
        columns = subject.columns or list(destination.table.columns)
        traceable = "false" if delivered.unseen else None
        spans = [span for span in delivered.spans if span.entry is None]
        if traceable and key == [subject.serial_column] and {span.view.period for span in spans} == {1}:
            low, high = spans[0].after + 1, spans[-1].upto
            in_range = f"try_cast(first_key as double) between {low:d} and {high:d}"
            traceable = traceable if self._shares_table(subject) or fold else in_range
        outcome = subject.comparison.compare(columns, key, fold=fold, traceable=traceable, limit=self._limit)
        if self._repair and outcome.counts:
            self._repair(self._sink, subject, outcome, verdict.serial or 0)
        subject.comparison.close()
        verdict.rows += outcome.rows
        verdict.missing += outcome.counts.get("missing", 0)
        verdict.extra += outcome.counts.get("extra", 0)
        verdict.changed += outcome.counts.get("changed", 0)
        verdict.differences += outcome.differences
        if outcome.untraced:
            verdict.unseen.append(f"rows in {destination.table.name} that may be from elsewhere: {outcome.untraced:,}")
