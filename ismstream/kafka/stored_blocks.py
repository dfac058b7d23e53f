"""Reads the blocks that a partition holds, from an offset to its end, without joining a consumer group."""

from collections.abc import Iterator
from contextlib import suppress

from confluent_kafka import KafkaError, Message, TopicPartition

from ismstream.kafka.cluster import REQUEST_SECONDS, Cluster, translate
from ismstream.model.block import Block, NotABlock, Parts
from ismstream.model.errors import Unavailable


class StoredBlocks:
    def __init__(self, cluster: Cluster, topic: str, group: str) -> None:
        self.topic = topic
        self._consumer = cluster.consumer(group)
        self._next: tuple[int, int] | None = None

    def parts(self, partition: int, offset: int) -> Iterator[tuple[int, Block]]:
        """Each part with its offset. Other programs' messages are passed over."""
        while message := self._read(partition, offset):
            offset = int(message.offset() or 0) + 1
            with suppress(NotABlock):
                yield offset - 1, Block.decode(message.value())

    def whole(self, partition: int, offset: int) -> Iterator[Block]:
        """The blocks whose parts are all there."""
        parts = Parts()
        return (block for _, part in self.parts(partition, offset) if (block := parts.add(part)))

    def _read(self, partition: int, offset: int) -> Message | None:
        if self._next != (partition, offset):  # Assigning drops what has been fetched ahead.
            self._consumer.assign([TopicPartition(self.topic, partition, offset)])
        self._next = None
        message = self._consumer.poll(REQUEST_SECONDS)
        if message is None:
            raise Unavailable(f"Kafka does not answer a read of {self.topic}")
        if (error := message.error()) is not None:
            if error.code() == KafkaError._PARTITION_EOF:
                return None
            raise translate(error, self.topic)
        self._next = (partition, int(message.offset() or 0) + 1)
        return message

    def close(self) -> None:
        self._consumer.close()
