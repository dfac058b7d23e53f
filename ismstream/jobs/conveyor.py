"""A batch service's way into Kafka: it records and publishes blocks, sends them again, and replays dead letters."""

import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import date

from confluent_kafka import Producer

from ismstream.model.block import Block
from ismstream.model.errors import Diverged, Superseded
from ismstream.model.faults import Point, reach
from ismstream.producers.publisher import Publisher, make_block
from ismstream.producers.replay import one_block, rows_of_letters
from ismstream.producers.resender import Resender
from ismstream.producers.row_set import RowSet
from ismstream.producers.sources.serial.reader import BLOCK_BUDGET
from ismstream.state.records import DeadLetter, Entry, Position, Task
from ismstream.worker.metrics import count_block
from ismstream.worker.threads import Worker


class Conveyor:
    """For one thread."""

    def __init__(self, worker: Worker, producer: Producer, owner: str) -> None:
        self._worker = worker
        self._state = worker.state
        self._owner = owner
        self._publisher = Publisher(worker, producer)
        self._resender = Resender(worker, self._publisher, owner)
        self._task = task = worker.state.tasks.get(worker.task.service)
        self.last_block, self._published = task.last_block, task.published
        self.budget = min(BLOCK_BUDGET, worker.service.message_limit // 5)
        if task.published < task.last_block:
            self._state.ledger.request_resend(task.id, task.published + 1, task.generation)

    def close(self) -> None:
        self._resender.close()

    def applied(self, *, fresh: bool = False) -> int:
        """The last block that every sink has. A resend that is due is seen through first."""
        task = self._worker.current
        if fresh or task.resend_next is not None:
            while (task := self._state.tasks.get(task.service)).resend_next is not None:
                self._resender.step(task, self.last_block, self._from_source)
            self._task = task
        return min(task.applied(self._worker.service.sinks))

    def _from_source(self, task: Task, entry: Entry) -> Block | None:
        if entry.replay_for:
            letters = list(self._state.letters.replayed_by(task.id, entry.number))
            return make_block(task, entry, rows_of_letters(letters), task.generation)
        if entry.number > self._state.job_blocks.rewind(task.id, entry.period):
            raise Superseded("it is lost from Kafka, so its job reads it again", block=entry.number)
        time.sleep(0.5)  # The sinks' reports lag a little.
        if min(self._state.tasks.get(task.service).applied(self._worker.service.sinks)) < entry.number:
            remedy = f"Give it up with `ismstream task skip {task.service} {entry.number}`, and run a new job."
            raise Diverged("a sink lacks it, and Kafka no longer has it", remedy, block=entry.number)
        return None

    def record(
        self, job: int, day: date, source: str | None, row_set: RowSet, replayed: Sequence[DeadLetter] = ()
    ) -> Entry:
        first, last = (row_set.serials[0], row_set.serials[-1]) if row_set else (None, None)
        entry = Entry(
            *(self.last_block + 1, self._task.generation, job, day, source, (first or 1) - 1, last or 0),
            *(first, last, len(row_set), row_set.digest(), time.time()),
        )
        if replayed:
            entry = replace(entry, late=sorted(set(row_set.serials)), replay_for=replayed[0].sinks)
        published = max(self._published, self._publisher.acknowledged)
        reach(Point.BEFORE_LEDGER)
        self._state.ledger.append(
            self._task.id, self._owner, entry, Position(job, day, entry.upto), replayed=replayed, published=published
        )
        reach(Point.AFTER_LEDGER)
        self.last_block, self._published = entry.number, published
        return entry

    def publish(self, entry: Entry, row_set: RowSet) -> None:
        started = time.monotonic()
        self._publisher.send(make_block(self._task, entry, row_set, entry.generation))
        count_block(self._task.service, entry.row_count, started)
        reach(Point.AFTER_PUBLISH)

    def flush(self) -> None:
        self._publisher.wait()
        if self._publisher.acknowledged > self._published:
            self._state.ledger.mark_published(self._task.id, self._owner, self._publisher.acknowledged)
            self._published = self._publisher.acknowledged

    def replay(self) -> None:
        """Send the next block of the dead letters that are wanted."""
        wanted = self._state.letters.wanted(self._task.id)
        if letters := one_block(wanted, self._worker.service.source.fetch_count, self.budget):
            first, row_set = letters[0], rows_of_letters(letters)
            self.publish(self.record(first.period, first.date, first.table, row_set, letters), row_set)
            self.flush()
        else:
            self._state.letters.end_replay(self._task.id)
