"""The producer of a deferred service, which takes turns between the source's new rows and a backfill."""

import logging
import pkgutil
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from ismstream.backfill.reader import PartReader
from ismstream.model.errors import Diverged, IsmError, Superseded, Unavailable
from ismstream.producers.loop import ProducerLoop
from ismstream.producers.recorder import Poll
from ismstream.producers.source import Source
from ismstream.producers.worker import ServiceProducer
from ismstream.state.backfills import Backfill
from ismstream.state.ledger import BlockNotes
from ismstream.state.records import Advance, Task

log = logging.getLogger("ismstream")
_WAIT_SECONDS = 0.05  # between two looks at whether the sinks have the last block
_RETRY_SECONDS = 15
_READERS = {"serial": "serial:SerialPart", "timestamp": "changes:TimestampPart", "log": "changes:LogPart"}


class BackfillingProducer(ServiceProducer):
    _backfill: Backfill | None = None
    _reader: PartReader | None = None
    _backfill_due = 0.0
    _turn: tuple[float, int] | None = None  # when the backfill's turn began, and how many rows it had then
    _has_had_turn = False

    def drop_after_error(self) -> None:
        self._drop_reader()
        self._backfill = self._turn = None
        super().drop_after_error()

    def _drop_reader(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None:
            reader.close()

    @property
    def _holds(self) -> bool:
        return self._reader is not None and self._reader.holds

    def _rest_left(self, task: Task) -> float:
        if not task.due.backfill:
            return super()._rest_left(task)
        own = self._backfill_due - time.monotonic()
        return own if self._holds else min(own, super()._rest_left(task))

    def _read(self, loop: ProducerLoop, task: Task) -> None:
        if task.due.backfill and self._turn is None:  # It may have been cancelled, and another begun.
            latest = self.state.backfills.latest(task.id).get(task.id)
            if latest != self._backfill:
                self._drop_reader()
            self._backfill = latest if latest and latest.state == "running" else None
        elif not task.due.backfill:
            self._drop_reader()
            self._backfill = self._turn = None
        is_due = time.monotonic() >= self._backfill_due and not (self._has_had_turn and super()._rest_left(task) <= 0)
        if self._backfill is None or not (is_due or self._holds):
            self._has_had_turn = False
            super()._read(loop, task)
        elif self._backfill.part == len(self._backfill.plan.parts):
            self._conclude(loop, task, self._backfill)
        else:
            self._go_on(loop, task, self._backfill)

    def _go_on(self, loop: ProducerLoop, task: Task, backfill: Backfill) -> None:
        try:
            outcome = loop.produce(task, None, partial(self._record, loop, backfill))
        except Unavailable:  # Its table may be locked while new rows can be read.
            self._backfill_due = time.monotonic() + _RETRY_SECONDS
            raise
        except Superseded:
            raise
        except IsmError as error:  # The service goes on, unless its own next read meets the same.
            self._end(task, backfill, str(error))
            self.drop_after_error()
            return
        self._reported = None
        if outcome.held and not outcome.entry:
            loop.flush()
            self.stop.wait(_WAIT_SECONDS)

    def _record(self, loop: ProducerLoop, backfill: Backfill, generation: int, notes: BlockNotes) -> Poll:
        recorder, plan, started = loop.recorder, backfill.plan, time.monotonic()
        reader = self._reader = self._reader or _part_reader(recorder.source, backfill)
        if change := self._why_outdated(reader.part.sinks, backfill):
            raise Diverged(change)
        limit = min(recorder.source.limit, plan.rate or recorder.source.limit)
        step = reader.step(recorder.position, backfill.cursor, limit)
        if not step.fetch.is_replay:  # The log's own changes, on the way to a snapshot.
            return recorder.record(step.fetch, generation, notes)
        about = {"id": backfill.id, **(step.about or {})}
        block = step.fetch.block and replace(step.fetch.block, sinks=reader.part.sinks, backfill=about)
        advance = Advance(backfill.id, backfill.part + (step.cursor is None), step.cursor, backfill.rows + step.rows)
        outcome = recorder.record(replace(step.fetch, block=block), generation, replace(notes, advance=advance))
        last_block = outcome.entry.number if outcome.entry else backfill.last_block
        self._backfill = replace(backfill, **vars(advance), last_block=last_block)
        began, before = self._turn = self._turn or (started, backfill.rows)
        earned = began + ((advance.rows - before) / plan.rate if plan.rate else 0)
        is_read = advance.part == len(plan.parts)
        if step.cursor is None:
            self._drop_reader()
        if self._holds or is_read or max(time.monotonic(), earned) >= began + reader.turn_seconds:
            self._turn, self._has_had_turn, self._backfill_due = None, True, 0.0 if is_read else earned
            self._due = 0.0 if reader.turn_seconds else self._due  # Only a poll lets go of the snapshot.
        return outcome

    def _why_outdated(self, sinks: Iterable[str], backfill: Backfill) -> str | None:
        """Why one of these sinks is no longer the one that the backfill was planned for."""
        for sink in sinks:
            if sink not in self.service.sinks:
                if sink in self.state.tasks.get(self.task.service).sinks:
                    raise Superseded(f"its backfill waits for the topic config with the sink {sink}")
                return f"the sink {sink} has been removed or renamed meanwhile"
            if backfill.plan.destinations[sink] != self.service.destinations[sink]:
                return f"the sink {sink} has been given another destination meanwhile"
            if (at := self.current.sinks.get(sink)) and (at.joined_after or 0) >= backfill.first_block:
                return f"the sink {sink} has been removed and added again meanwhile"
        return None

    def _conclude(self, loop: ProducerLoop, task: Task, backfill: Backfill) -> None:
        loop.flush()
        self._has_had_turn, self._backfill_due = True, time.monotonic() + _WAIT_SECONDS
        plan, ledger = backfill.plan, self.state.ledger
        sinks = {*plan.completes, *(sink for part in plan.parts for sink in part.sinks)}
        if change := self._why_outdated(sorted(sinks), backfill):
            self._end(task, backfill, change)
            return
        # An earlier backfill's blocks count as given, and may still be under way.
        last = max(backfill.last_block, backfill.first_block - 1)
        if min(task.applied(sinks), default=last) < last:
            return
        own = {one.number: one for one in ledger.entries(task.id, backfill.first_block, last) if one.backfill}
        covering = (one for one in ledger.entries(task.id, 1, last, behind=True) if one.backfill)
        blocks = {*own, *(one.number for one in covering if not (one.backfill or {}).get("overwrites"))}
        letters = (one for one in self.state.letters.pending(task) if one.block in blocks and sinks & {*one.sinks})
        error = next((f"its block {number} was given up" for number, one in own.items() if one.void), None)
        if refused := sum(1 for _ in letters):
            error = f"rows that a sink has refused are kept as dead letters: {refused:,}. Replay or discard them"
        self._end(task, backfill, error)

    def _end(self, task: Task, backfill: Backfill, error: str | None) -> None:
        self._backfill = self._turn = None
        if self.state.backfills.end(task.id, backfill, "failed" if error else "succeeded", error):
            outcome = f"has failed: {error}" if error else f"is done, rows read: {backfill.rows:,}"
            log.log(
                logging.ERROR if error else logging.INFO, "%s: the %s %s", task.service, backfill.plan.kind, outcome
            )


def _part_reader(source: Source, backfill: Backfill) -> PartReader:
    """Imported when needed, so that a producer loads only its own kind of source."""
    kind: type[PartReader] = pkgutil.resolve_name(f"{__package__}.{_READERS[source.context.service.source.follow]}")
    return kind(source, backfill)
