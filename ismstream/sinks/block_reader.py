"""A lane's Kafka consumer. A block's offset is committed only after the block is applied or skipped."""

import logging
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from ismstream.kafka.cluster import translate
from ismstream.model.block import Block, NotABlock, Parts
from ismstream.model.errors import Misconfigured, Unavailable

log = logging.getLogger("ismstream")
_PAUSE_BYTES = 16 * 2**20
_NO_OFFSETS = "Failed to fetch committed offsets"


class ConsumerLost(Misconfigured):
    """Kafka has shut the consumer out for good, as when another has joined under its name."""


@dataclass
class _Partition:
    blocks: deque[tuple[Block, int]] = field(default_factory=deque)  # each with the offset after it
    parts: Parts = field(default_factory=Parts)
    position: int = -1
    size: int = 0
    paused: bool = False


class BlockReader:
    """Joins the parts of blocks from a routed topic, and keeps them until `done`. It belongs to the lane's thread."""

    def __init__(self, consumer: Consumer, topic: str, partitions: int, *, merged: bool) -> None:
        """With `merged`, the member that is given partition 0 reads all of them, and the others stand by."""
        self._consumer = consumer
        self._topic = topic
        self._count = partitions
        self._merged = merged
        self._partitions: dict[int, _Partition] = {}
        self.rebalances = 0  # counts the changes
        consumer.subscribe([topic], on_assign=self._assigned, on_revoke=self._revoked, on_lost=self._revoked)

    @property
    def partitions(self) -> list[int]:
        return list(self._partitions)

    def partition_of(self, block: int) -> int:
        return block % self._count

    def _assigned(self, consumer: Consumer, given: list[TopicPartition]) -> None:
        numbers = [entry.partition for entry in given if entry.partition < self._count]
        if self._merged:
            numbers = list(range(self._count)) if 0 in numbers else []
        chosen = [TopicPartition(self._topic, number) for number in numbers]
        consumer.assign(chosen)
        consumer.resume(chosen)
        self._partitions = {number: _Partition() for number in numbers}
        self.rebalances += 1

    def _revoked(self, _consumer: Consumer, _given: list[TopicPartition]) -> None:
        self._partitions = {}
        self.rebalances += 1

    def poll(self, seconds: float) -> bool:
        """Take in a message, if one comes. Must be called during every long wait, or the group cannot rebalance."""
        try:
            message = self._consumer.poll(seconds)
        except KafkaException as error:
            raise translate(error, self._topic) from error
        if message is None:
            return False
        partition, failure = self._partitions.get(message.partition() or 0), message.error()
        if failure is not None and failure.code() != KafkaError._PARTITION_EOF:
            translated = translate(failure, self._topic)
            if isinstance(translated, Misconfigured):
                raise translated
            if failure.fatal() or failure.code() == KafkaError._FATAL:
                raise ConsumerLost(translated.cause, "Give each project on the cluster its own prefix.")
            if self._partitions and _NO_OFFSETS in failure.str():  # librdkafka would never ask for them again.
                self._assigned(self._consumer, [TopicPartition(self._topic, number) for number in self._partitions])
            if failure.code() != KafkaError._MAX_POLL_EXCEEDED:
                raise Unavailable(translated.cause)
        elif partition is not None:
            partition.position = int(message.offset() or 0) + (failure is None)
            if failure is None:
                self._receive(int(message.partition() or 0), partition, message)
        return True

    def _receive(self, number: int, partition: _Partition, message: Message) -> None:
        try:
            part = Block.decode(message.value())
        except NotABlock as error:
            log.warning("a message on %s is passed over, because %s", self._topic, error)
            return
        if block := partition.parts.add(part):
            partition.blocks.append((block, partition.position))
            partition.size += len(block.body)
            if partition.size > _PAUSE_BYTES and len(partition.blocks) > 1 and not partition.paused:
                self._consumer.pause([TopicPartition(self._topic, number)])
                partition.paused = True

    def peek(self, number: int, after: int = 0) -> Block | None:
        partition = self._partitions.get(number)
        return partition.blocks[after][0] if partition and len(partition.blocks) > after else None

    def done(self, number: int) -> None:
        """Let the offset pass a partition's first block."""
        partition = self._partitions[number]
        block, offset = partition.blocks.popleft()
        partition.size -= len(block.body)
        with suppress(KafkaException):  # In a rebalance; the next owner then drops the block as a repeat.
            self._consumer.store_offsets(offsets=[TopicPartition(self._topic, number, offset)])
        if partition.paused and partition.size < _PAUSE_BYTES // 2:
            self._consumer.resume([TopicPartition(self._topic, number)])
            partition.paused = False

    def position(self, number: int) -> int:
        return self._partitions[number].position

    def close(self) -> None:
        with suppress(KafkaException):
            self._consumer.close()
