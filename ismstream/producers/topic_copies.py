"""Finds the copies of blocks that the source topic still holds."""

import time
from collections import defaultdict
from dataclasses import replace

from confluent_kafka.admin import OffsetSpec

from ismstream.kafka.stored_blocks import StoredBlocks
from ismstream.model.block import Block
from ismstream.state.records import Entry, Task, content_of
from ismstream.worker.context import Context

_CLOCK_SKEW = 300


class TopicCopies:
    def __init__(self, context: Context, task: Task, first: Entry) -> None:
        cluster, self._task = context.cluster, task
        topic = cluster.source_topic(task.service)
        self._stored = StoredBlocks(cluster, topic, f"{cluster.prefix}.{task.service}.resend")
        self._places: dict[tuple[int, int, str], list[tuple[int, int]]] = defaultdict(list)
        self.last_block = task.last_block
        try:
            since = OffsetSpec.for_timestamp(max(0, int((first.fetched_at - _CLOCK_SKEW) * 1000)))
            for partition in range(context.partitions[task.service]):
                if (start := context.topics.offset(topic, partition, since)) >= 0:
                    self._index(partition, start, first.number)
        except BaseException:
            self.close()
            raise

    def _index(self, partition: int, start: int, first: int) -> None:
        for offset, block in self._stored.parts(partition, start):
            if block.task == self._task.id and block.number >= first and block.part == 1:
                self._places[content_of(block)].append((partition, offset))

    def copy(self, entry: Entry, generation: int) -> Block | None:
        for place in reversed(self._places.get(content_of(entry), ())):
            block = next(self._stored.whole(*place), None)
            if block and block.task == self._task.id and content_of(block) == content_of(entry):
                return replace(block, generation=generation, sent_at=time.time(), replay_for=entry.replay_for or ())
        return None

    def close(self) -> None:
        self._stored.close()
