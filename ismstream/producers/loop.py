"""The one producer loop, which deferred services and batch jobs share."""

import logging
import time
from dataclasses import replace

from ismstream.model.block import Block
from ismstream.model.errors import Diverged
from ismstream.model.faults import Point, reach
from ismstream.producers.block_size import BlockSizer
from ismstream.producers.publisher import Publisher, make_block
from ismstream.producers.recorder import Poll, Record, Recorder
from ismstream.producers.row_set import RowSet
from ismstream.producers.source import LeaseHolder, Source
from ismstream.producers.topic_copies import TopicCopies
from ismstream.state.ledger import BlockNotes
from ismstream.state.records import Backlog, Entry, Position, Task
from ismstream.worker.metrics import count_block
from ismstream.worker.threads import TICK, Worker

log = logging.getLogger("ismstream")


class ProducerLoop:
    """Records each block in the ledger, then publishes it; and sends recorded blocks again on request.

    A block that was recorded and may not have reached Kafka is sent again by the next loop, so every block
    arrives at least once. One thread drives it, and makes a new one after any error.
    """

    def __init__(self, worker: Worker, holder: LeaseHolder, recorder: Recorder, publisher: Publisher) -> None:
        self.recorder = recorder
        self.sizer = BlockSizer(worker.service.source.fetch_count, is_fixed=not worker.service.sizes_blocks)
        self._worker = worker
        self._holder = holder
        self._ledger = holder.state.ledger
        self._publisher = publisher
        self._copies: tuple[int, TopicCopies] | None = None  # with the generation that they were listed for
        task = holder.task
        self._published, self._released = task.published, 0
        self._released_position: Position | None = None
        self.generation = task.resend.generation  # A task that shows an earlier one is out of date.
        if (acknowledged := max(task.published, publisher.acknowledged)) < task.last_block:
            self._ledger.request_resend(task.id, acknowledged + 1, task.resend.generation)
            self.generation += 1

    def produce(self, task: Task, backlog: Backlog | None = None, record: Record | None = None) -> Poll:
        """Record and publish the source's next block, or the one that `record` makes."""
        # A block sent in the middle of a resend keeps the older generation, so a sink that is still
        # behind does not take it for a new gap. The resend goes on until it has passed that block too.
        is_resending = task.resend.next is not None
        generation = task.resend.generation - is_resending
        published = max(task.published, self._published, 0 if is_resending else self._publisher.acknowledged)
        self.recorder.source.limit = self.sizer.rows
        self.recorder.source.is_awaited = self._worker.context.assignment.is_awaited
        started, record = time.monotonic(), record or self.recorder.poll
        sent: list[int] = []

        def send_first(entry: Entry, rows: RowSet | None, notes: BlockNotes) -> BlockNotes:
            self._publisher.send(make_block(task, entry, rows, generation))
            self._publisher.wait()
            sent.append(entry.number)
            return notes if is_resending else replace(notes, published=entry.number)

        self.recorder.send_first = send_first
        outcome = record(generation, BlockNotes(published, backlog))
        if (entry := outcome.entry) is not None:
            self._published = published
            self.sizer.sent(entry.number, entry.row_count)
            count_block(task.service, entry.row_count, started)
            log.debug("%s: block %d fetched, %s", task.service, entry.number, entry.serials)
            if not sent:
                self._publisher.send(make_block(task, entry, outcome.row_set, generation))
            reach(Point.AFTER_PUBLISH)
        return outcome

    def flush(self) -> None:
        """Wait until Kafka has the last block, and note that."""
        self._publisher.wait()
        if self._publisher.acknowledged > self._published:
            self._ledger.mark_published(self._holder.task.id, self._holder.owner, self._publisher.acknowledged)
            self._published = self._publisher.acknowledged

    def applied(self, task: Task) -> int:
        """The last block that every sink has."""
        self.sizer.applied(applied := min(task.applied(self._worker.service.sinks)))
        return applied

    def has_room(self, task: Task) -> bool:
        """Whether another block may be sent. A sink that is behind the others holds none up."""
        return self.recorder.last_block < max(task.applied(self._worker.service.sinks)) + self.sizer.window

    def release(self, task: Task) -> None:
        """Tell the source what every sink has committed."""
        source, applied = self.recorder.source, self.applied(task)
        if applied > self._released and type(source).release is not Source.release:
            if entry := self._ledger.get(task.id, applied):
                source.release(entry)
            self._released = applied
        if applied == self.recorder.last_block and type(source).release_all is not Source.release_all:
            # What the sinks have applied may be of a state database that has just replaced this producer's.
            if self._released_position != self.recorder.position:
                if not self.recorder.is_stored_in(self._holder.state.tasks.get(task.service)):
                    return
                self._released_position = self.recorder.position
            source.release_all(self.recorder.position)

    def resend(self, task: Task) -> None:
        """Send the next block of a resend that is under way."""
        number, last_block, resend = task.resend.next or 0, self.recorder.last_block, task.resend
        if resend.mode != "topic":
            number = max(number, self.applied(task) + 1)
        entry = self._ledger.get(task.id, number) if number <= last_block else None
        if number == resend.first:
            log.info("%s: sending again from block %d, as generation %d", task.service, number, resend.generation)
        if entry is not None and not entry.void:
            block = self._from_topic(task, entry) if resend.mode == "topic" else None
            if block := block or self._from_source(task, entry):
                self._publisher.send(block)
                self._publisher.wait()
        self._ledger.resent(task.id, self._holder.owner, resend.generation, number, last_block)
        if number >= last_block:
            self._drop_copies()

    def _from_topic(self, task: Task, entry: Entry) -> Block | None:
        generation = task.resend.generation
        if not self._copies or self._copies[0] != generation or entry.number > self._copies[1].last_block:
            self._drop_copies()
            self._publisher.wait()
            self._copies = (generation, TopicCopies(self._worker.context, task, entry))
        return self._copies[1].copy(entry, generation)

    def _from_source(self, task: Task, entry: Entry) -> Block | None:
        try:
            now, rows = self.recorder.reread(entry, accept=task.resend.mode == "accept")
        except Diverged:
            if self._is_left_to_backfill(entry):
                log.warning("%s: block %d is lost too, and a backfill must bring its rows", task.service, entry.number)
                self._ledger.give_up(task.id, self._holder.owner, entry.number)
                return None
            # Only a block that some sink still needs is worth stopping for, and their reports lag a little.
            time.sleep(2 * TICK)
            if self.applied(self._holder.state.tasks.get(task.service)) < entry.number:
                raise
            return None
        if now != entry:
            log.warning("%s: block %d is sent as the source has it now", task.service, entry.number)
            self._ledger.accept(task.id, self._holder.owner, now)
        return make_block(task, now, rows, task.resend.generation)

    def _is_left_to_backfill(self, entry: Entry) -> bool:
        """Blocks are lost by the thousand. Once an operator has given one up, its sinks need a backfill anyway."""
        service, task = self._worker.service, self._holder.state.tasks.get(self._holder.task.service)
        lacking = {name: sink for name, sink in task.sinks.items() if sink.block < entry.number}
        takers = (sink for name, sink in lacking.items() if name in (entry.replay_for or lacking))
        # A sink that was only added later lacks history too, and is owed every block since.
        given_up = self._ledger.last_void(task.id, entry.number)
        are_left = all(sink.lacks_history and given_up > (sink.joined_after or 0) for sink in takers)
        return service.backfills_changes and bool(lacking) and are_left

    def _drop_copies(self) -> None:
        if self._copies:
            self._copies[1].close()
        self._copies = None

    def close(self) -> None:
        self._drop_copies()
        self.recorder.source.close()
