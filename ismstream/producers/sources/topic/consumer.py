"""Reads committed records from given offsets. It joins no group, since the task's position says where to read."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition

from ismstream.kafka.cluster import REQUEST_SECONDS, Cluster, translate
from ismstream.kafka.topics import Partition
from ismstream.model.errors import Misconfigured, Unavailable
from ismstream.model.table_changes import Numbers

_AT_ONCE = 5000
_LULL_SECONDS = 0.02  # for which a block waits for a partition that is known to have more


class OutOfRange(Exception):
    """A partition does not have the offset that was asked for."""


@dataclass(frozen=True)
class Records:
    """Of one topic, in the order of each partition."""

    topic: str
    messages: Sequence[Message]

    def __len__(self) -> int:
        return len(self.messages)

    def only(self, places: Sequence[int] | Numbers) -> "Records":
        return Records(self.topic, [self.messages[place] for place in places])

    @cached_property
    def values(self) -> list[bytes | None]:
        return list(map(Message.value, self.messages))

    @cached_property
    def keys(self) -> list[bytes | None]:
        return list(map(Message.key, self.messages))

    @cached_property
    def partitions(self) -> Numbers:
        return np.fromiter(map(Message.partition, self.messages), np.int64, len(self))

    @cached_property
    def offsets(self) -> Numbers:
        return np.fromiter(map(Message.offset, self.messages), np.int64, len(self))

    @property
    def last_places(self) -> dict[int, int]:
        """Of each partition, the place of its last record."""
        partitions, from_end = np.unique(self.partitions[::-1], return_index=True)
        return dict(zip(partitions.tolist(), (len(self) - 1 - from_end).tolist(), strict=True))

    def origin(self, place: int) -> str:
        return f"the record at partition {self.partitions[place]}, offset {self.offsets[place]} of {self.topic}"


class RecordConsumer:
    """One thread uses it."""

    def __init__(self, cluster: Cluster, group: str) -> None:
        self._consumer = cluster.source_consumer(group)
        self.ends: dict[Partition, int] = {}  # those whose last record has been read, each with the offset after it
        self._assigned: set[Partition] = set()

    @property
    def is_at_end(self) -> bool:
        return len(self.ends) == len(self._assigned)

    def assign(self, offsets: Mapping[Partition, int]) -> None:
        self._consumer.assign([TopicPartition(*partition, offset) for partition, offset in offsets.items()])
        self.ends, self._assigned = {}, set(offsets)

    def read(self, count: int, budget: int, patience: float) -> list[Records]:
        """About so many records or bytes. It waits for the first, and then only while a partition has more."""
        found: list[Message] = []
        size, deadline = 0, time.monotonic() + patience
        while len(found) < count and size < budget:
            if not (some := self._take(min(_AT_ONCE, count - len(found)), 0)):
                wait = deadline - time.monotonic() if not found else _LULL_SECONDS * (not self.is_at_end)
                if wait <= 0 or not (some := self._take(1, wait)):
                    break
            found += (records := self._without_events(some))
            size += sum(map(len, records))
            if not found and self.is_at_end:
                break
        if len(topics := set(map(Message.topic, found))) == 1:
            return [Records(str(topics.pop()), found)]
        by_topic = defaultdict(list)
        for message in found:
            by_topic[str(message.topic())].append(message)
        return [Records(*one) for one in by_topic.items()]

    def _take(self, count: int, seconds: float) -> list[Message]:
        try:
            return self._consumer.consume(count, seconds)
        except KafkaException as error:
            raise translate(error) from error

    def _without_events(self, messages: list[Message]) -> list[Message]:
        if not any(map(Message.error, messages)):
            for topic, number in set(zip(map(Message.topic, messages), map(Message.partition, messages), strict=True)):
                self.ends.pop((str(topic), number or 0), None)
            return messages
        records = []
        for message in messages:
            partition = (str(message.topic()), message.partition() or 0)
            if (error := message.error()) is None:
                records.append(message)
                self.ends.pop(partition, None)
            elif error.code() == KafkaError._PARTITION_EOF:
                self.ends[partition] = message.offset() or 0
            elif error.code() == KafkaError._AUTO_OFFSET_RESET:
                raise OutOfRange
            elif error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
                raise Misconfigured(f"Kafka: {partition[0]} may not be read", "`ismstream ddl` prints the ACLs.")
            else:
                raise translate(error, partition[0])
        return records

    def between(
        self, topic: str, bounds: Mapping[int, Sequence[int]], keys: set[bytes | None] | None = None
    ) -> Records:
        """Each partition's records from one offset up to another, or of these only those with some keys."""
        self.assign({(topic, partition): low for partition, (low, _) in bounds.items()})
        found, unread, heard_at = list[Message](), set(bounds), time.monotonic()
        while unread := {partition for partition in unread if (topic, partition) not in self.ends}:
            for records in self.read(_AT_ONCE, 2**23, 0.5):
                heard_at = time.monotonic()
                for message, partition, offset in zip(
                    records.messages, records.partitions, records.offsets, strict=True
                ):
                    if offset < bounds[partition][1] and (keys is None or message.key() in keys):
                        found.append(message)
                    if offset + 1 >= bounds[partition][1] and partition in unread:
                        unread.discard(partition)
                        self._consumer.pause([TopicPartition(topic, int(partition))])
            if time.monotonic() > heard_at + REQUEST_SECONDS:
                raise Unavailable(f"Kafka does not answer a read of {topic}")
        return Records(topic, found)

    def commit(self, offsets: Mapping[Partition, int]) -> None:
        try:
            asked = [TopicPartition(*partition, offset) for partition, offset in offsets.items()]
            self._consumer.commit(offsets=asked, asynchronous=False)
        except KafkaException as error:
            raise translate(error) from error

    def close(self) -> None:
        with suppress(KafkaException):
            self._consumer.close()
