"""Compares each table of a log source with its mirror."""

import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path

import pyarrow as pa

from ismstream.databases.schema import Query
from ismstream.databases.session import Session
from ismstream.jobs.requests import has_producer
from ismstream.model.allowance import Allowance
from ismstream.model.columns import SERIAL
from ismstream.model.hashing import short_hash
from ismstream.model.routed import Route
from ismstream.model.table_changes import info_of, own_names, serials_of
from ismstream.operations.current_tables import CurrentTables, current_tables
from ismstream.operations.verify.columns import ComparedTable, choose_columns
from ismstream.operations.verify.comparison import Comparison, Outcome
from ismstream.operations.verify.table import Progress
from ismstream.operations.verify.verdict import TableVerdict, Verdict
from ismstream.processors.routing import Router
from ismstream.producers.sources.log.administration import source_database
from ismstream.sinks.table.mirror.sink import MirrorSink
from ismstream.sinks.target import TargetContext
from ismstream.state.store import State

_CATCH_UP_SECONDS = 60
_BUDGET = 4 * 2**20
Repair = Callable[[MirrorSink, CurrentTables, str, Outcome, Comparison | None], None]


class MirrorVerifier:
    """The source goes on meanwhile, so a difference counts only if a second pass finds it in the same source row."""

    def __init__(
        self,
        context: TargetContext,
        state: State,
        mirror: MirrorSink,
        limit: int,
        progress: Progress,
        repair: Repair | None,
    ) -> None:
        self._repair = repair
        self._context = context
        self._state = state
        self._mirror = mirror
        self._limit = limit
        self._progress = progress
        self._router = Router(context.service, context.project.folder)
        self._verdict = Verdict(mirror.name)

    def run(self, tables: Sequence[str]) -> Verdict:
        verdict, home = self._verdict, self._context.project.home
        home.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="verify-", dir=home) as folder:
            outcomes, is_level = self._pass(tables, Path(folder), "first")
            if is_level and (differing := [label for label, outcome in outcomes.items() if outcome.counts]):
                again, is_level = self._pass(differing, Path(folder), "second")
                outcomes |= again
        for label, outcome in outcomes.items():
            missing, extra, changed = (outcome.counts.get(kind, 0) for kind in ("missing", "extra", "changed"))
            verdict.tables.append(TableVerdict(label, outcome.rows, missing, extra, changed))
            verdict.differences += [replace(one, serial=None) for one in outcome.differences]
            if outcome.untraced:
                verdict.unseen.append(f"rows of {label} that changed meanwhile were not compared: {outcome.untraced:,}")
        for name in ("rows", "missing", "extra", "changed"):
            setattr(verdict, name, sum(getattr(table, name) for table in verdict.tables))
        task = self._state.tasks.get(self._context.name)
        verdict.compared, verdict.is_level = bool(outcomes), is_level
        verdict.serial = task.sinks[verdict.sink].serial if verdict.sink in task.sinks else None
        verdict.dead_letters = sum(verdict.sink in letter.sinks for letter in self._state.letters.pending(task))
        verdict.error = next((problem.message for problem in task.problems.values() if problem.failed), None)
        if verdict.differs and not is_level:
            verdict.unseen.append(
                "the source has not been delivered up to now, so a difference may be a change under way"
            )
        if verdict.dead_letters:
            verdict.unseen.append(f"changes that are kept as dead letters, and so not applied: {verdict.dead_letters}")
        verdict.unseen = list(dict.fromkeys(verdict.unseen))
        return verdict

    def _pass(self, names: Sequence[str], folder: Path, turn: str) -> tuple[dict[str, Outcome], bool]:
        """Also says whether the mirror had all that the source had."""
        project, name, outcomes = self._context.project, self._context.name, {}
        with source_database(project, name, self._context.databases).session() as source, source.snapshot():
            tables = current_tables(project, name, source, names)
            is_level = self._wait_for(tables)
            repair = self._repair if turn == "second" or not is_level else None  # No other pass follows.
            with self._mirror.database.session() as target, target.snapshot():
                for label in tables.infos:
                    if label in tables.refusals:
                        self._verdict.unfollowed.append(label)
                        self._verdict.unseen.append(str(tables.refusals[label]))
                    elif outcome := self._compare(tables, label, target, folder / short_hash(label), turn, repair):
                        outcomes[label] = outcome
        return outcomes, is_level

    def _wait_for(self, tables: CurrentTables) -> bool:
        deadline, block = time.monotonic() + _CATCH_UP_SECONDS, None
        while True:
            task = self._state.tasks.get(self._context.name)
            if block is None and tables.is_read(self._state, task):
                block = task.last_block
            if block is not None and task.applied([self._mirror.name])[0] >= block:
                return True
            if (
                time.monotonic() > deadline
                or not has_producer(task)
                or task.mode != "running"
                or task.has_failed(*task.problems)
            ):
                return False
            time.sleep(0.1)

    def _compare(
        self, tables: CurrentTables, label: str, target: Session, file: Path, turn: str, repair: Repair | None
    ) -> Outcome | None:
        verdict = self._verdict
        if not self._mirror.config.for_table(tables.infos[label]).is_mirror:
            verdict.unseen.append(f"{label} is kept as a history, which has no equal at the source")
            verdict.histories.append(label)
            return None
        keys: list[pa.Table] = []  # the source's, of the changes that were mapped last

        def map_rows(rows: pa.Table) -> pa.Table:
            changes = self._router.map_changes(verdict.sink, rows, Allowance())[0]
            if repair and changes.num_rows:
                places = serials_of(changes) - serials_of(rows)[0]
                keys[:] = [rows.select(info_of(rows).key).take(pa.array(places)).replace_schema_metadata()]
            return changes

        mapped = map(map_rows, tables.rows(label))
        first = next((changes for changes in mapped if own_names(changes)), None)
        if first is None:
            verdict.unseen.append(f"the handler gives no row of {label}")
            return None
        sink, config = self._mirror.sink_of(info_of(first))
        with self._mirror.database.session() as catalog:
            found = catalog.find_table(str(sink.config.table))
            destination = sink.destination(catalog, found) if found else None
        if found is None or destination is None:
            count = first.num_rows + sum(map(len, mapped))
            verdict.unseen.append(f"the table {sink.config.table} is not there")
            outcome = Outcome(count, {"missing": count} if count else {}, [], 0)
            if repair and count:
                repair(self._mirror, tables, label, outcome, None)
            return outcome
        absent = sink.new_columns(first.select(own_names(first)), found)
        verdict.columns_left_out += [f"{label}.{name}" for name in absent]
        names = [name for name in own_names(first) if name not in absent]
        with closing(Comparison(found, file.with_suffix(f".{turn}"))) as comparison:
            subject = ComparedTable(comparison, destination, [])
            route = Route(None, {name: None if config.columns else name for name in names}, first[:0])
            choose_columns(subject, sink, verdict, first.select(names), route, SERIAL)
            for changes in chain([first], mapped):
                fitted, refused = sink.fitted(destination, changes.select(names), ())
                rows, count = fitted.select(subject.columns), fitted.num_rows
                comparison.expects(rows, range(count), ["insert"] * count, unsure=False, refused=refused)
                if keys:
                    comparison.keys["expected"].add(keys.pop())
                self._progress(f"{verdict.sink}: {label}", None)
            relation = target.describe(Query(f"select {target.names(subject.columns)} from {found.sql}", table=found))
            for rows, _ in target.chunks(relation, "", (), None, _BUDGET):
                comparison.has(rows)
                if repair and destination.key:
                    comparison.keys["actual"].add(rows.select(destination.key))
            earlier = file.with_suffix(".first") if turn == "second" else None
            outcome = comparison.compare(
                subject.columns, destination.key, fold=False, traceable=None, limit=self._limit, earlier=earlier
            )
            if repair and outcome.counts:
                repair(self._mirror, tables, label, outcome, comparison)
            return outcome
