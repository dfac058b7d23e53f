"""Sends recorded blocks again, under a new generation."""

import logging
from collections.abc import Callable

from ismstream.model.block import Block
from ismstream.producers.publisher import Publisher
from ismstream.producers.topic_copies import TopicCopies
from ismstream.state.records import Entry, Task
from ismstream.worker.threads import Worker

log = logging.getLogger("ismstream")


class Resender:
    def __init__(self, worker: Worker, publisher: Publisher, owner: str) -> None:
        self._worker = worker
        self._publisher = publisher
        self._owner = owner
        self._archive: tuple[int, TopicCopies] | None = None

    def close(self) -> None:
        if self._archive:
            self._archive[1].close()
        self._archive = None

    def step(self, task: Task, last_block: int, from_source: Callable[[Task, Entry], Block | None]) -> None:
        """Send the next block of a resend that is under way."""
        ledger, number = self._worker.state.ledger, task.resend_next or 0
        if task.resend_mode != "topic":
            number = max(number, min(task.applied(self._worker.service.sinks)) + 1)
        entry = ledger.get(task.id, number) if number <= last_block else None
        if number == task.resend_from:
            log.info("%s: sending again from block %d, as generation %d", task.service, number, task.generation)
        if entry is not None and not entry.void:
            block = self._from_topic(task, entry) if task.resend_mode == "topic" else None
            if block := block or from_source(task, entry):
                self._publisher.send(block)
                self._publisher.wait()
        ledger.resent(task.id, self._owner, task.generation, number, last_block)
        if number >= last_block:
            self.close()

    def _from_topic(self, task: Task, entry: Entry) -> Block | None:
        if not self._archive or self._archive[0] != task.generation or entry.number > self._archive[1].last_block:
            self.close()
            self._publisher.wait()
            self._archive = (task.generation, TopicCopies(self._worker.context, task, entry))
        return self._archive[1].copy(entry, task.generation)
