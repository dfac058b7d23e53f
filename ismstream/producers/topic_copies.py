"""Finds the copies of blocks that the source topic still holds."""

import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

from confluent_kafka import Consumer, KafkaError, Message, TopicPartition
from confluent_kafka.admin import OffsetSpec

from ismstream.kafka.cluster import REQUEST_SECONDS, translate
from ismstream.model.block import Block, NotABlock, Parts
from ismstream.model.errors import Unavailable
from ismstream.state.records import Entry, Task, content_of
from ismstream.worker.context import Context

_CLOCK_SKEW = 300


class TopicCopies:
    def __init__(self, context: Context, task: Task, first: Entry) -> None:
        self._task = task
        self._topic = context.cluster.source_topic(task.service)
        self._consumer: Consumer = context.cluster.consumer(f"{context.cluster.prefix}.{task.service}.resend")
        self._places: dict[tuple[int, int, str], list[tuple[int, int]]] = defaultdict(list)
        self._next: tuple[int, int] | None = None
        self.last_block = task.last_block
        try:
            since = OffsetSpec.for_timestamp(max(0, int((first.fetched_at - _CLOCK_SKEW) * 1000)))
            for partition in range(context.partitions[task.service]):
                if (start := context.topics.offset(self._topic, partition, since)) >= 0:
                    self._index(partition, start, first.number)
        except BaseException:
            self.close()
            raise

    def _index(self, partition: int, offset: int, first: int) -> None:
        while message := self._read(partition, offset):
            offset = int(message.offset() or 0) + 1
            with suppress(NotABlock):
                block = Block.decode(message.value())
                if block.task == self._task.id and block.number >= first and block.part == 1:
                    self._places[content_of(block)].append((partition, offset - 1))

    def _read(self, partition: int, offset: int) -> Message | None:
        if self._next != (partition, offset):
            self._consumer.assign([TopicPartition(self._topic, partition, offset)])
        self._next = None
        message = self._consumer.poll(REQUEST_SECONDS)
        if message is None:
            raise Unavailable(f"Kafka does not answer a read of {self._topic}")
        if (error := message.error()) is not None:
            if error.code() == KafkaError._PARTITION_EOF:
                return None
            raise translate(error, self._topic)
        self._next = (partition, int(message.offset() or 0) + 1)
        return message

    def copy(self, entry: Entry, generation: int) -> Block | None:
        for place in reversed(self._places.get(content_of(entry), ())):
            block = self._whole(*place)
            if block and block.task == self._task.id and content_of(block) == content_of(entry):
                return replace(block, generation=generation, sent_at=time.time(), replay_for=entry.replay_for or ())
        return None

    def _whole(self, partition: int, offset: int) -> Block | None:
        """The first block whose parts are all there, from an offset on."""
        parts = Parts()
        while message := self._read(partition, offset):
            offset = int(message.offset() or 0) + 1
            with suppress(NotABlock):
                if block := parts.add(Block.decode(message.value())):
                    return block
        return None

    def close(self) -> None:
        self._consumer.close()
