from contextlib import closing
from types import SimpleNamespace

import pytest
from confluent_kafka import KafkaError

from ismstream.model.errors import Unavailable
from ismstream.sinks.block_reader import BlockReader
from tests.model.test_block import BLOCK
from tests.servers import until


class WithoutOffsets:
    """A real consumer whose first assignment ends as it does after the broker has answered NOT_COORDINATOR."""

    def __init__(self, consumer):
        self._consumer, self._assignments, self._has_failed = consumer, 0, False

    def __getattr__(self, name):
        return getattr(self._consumer, name)

    def assign(self, partitions):
        self._assignments += 1
        self._consumer.assign(partitions)

    def subscribe(self, topics, on_assign, **others):
        self._consumer.subscribe(topics, on_assign=lambda _, given: on_assign(self, given), **others)

    def poll(self, seconds):
        message = self._consumer.poll(seconds)
        if self._assignments == 1 and not self._has_failed:
            self._has_failed = True
            text = 'Failed to fetch committed offsets for 0 partition(s) in group "g": Broker: Not coordinator'
            return SimpleNamespace(partition=lambda: None, error=lambda: KafkaError(KafkaError.NOT_COORDINATOR, text))
        return message if self._assignments > 1 else None


def test_partitions_whose_offsets_could_not_be_fetched_are_assigned_again(kafka):
    kafka.send(topic := kafka.new_topic(), BLOCK.encode())
    with closing(BlockReader(WithoutOffsets(kafka.cluster.consumer(topic)), topic, 1, merged=True)) as reader:
        with pytest.raises(Unavailable, match="Not coordinator"):
            until(lambda: reader.poll(0.1) and False)
        assert until(lambda: reader.poll(0.1) and reader.peek(0), 30) == BLOCK
