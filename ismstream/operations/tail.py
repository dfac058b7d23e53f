"""`ismstream tail`: the blocks on a service's topics, as rows. It joins no group and stores no offset."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import cast

import pyarrow as pa
from confluent_kafka import Consumer, KafkaError, TopicPartition

from ismstream.config.log import matches
from ismstream.config.project import Project
from ismstream.kafka.cluster import REQUEST_SECONDS, Cluster, translate
from ismstream.kafka.topics import Topics
from ismstream.model.block import Block, NotABlock, Parts, unpack
from ismstream.model.errors import Unavailable, WrongCall
from ismstream.model.routed import Routed
from ismstream.model.routed_changes import RoutedChanges, read_routed
from ismstream.model.table_changes import info_of
from ismstream.supervisor.clusters import reached_cluster, running_cluster


def tail(
    project: Project, service: str, sink: str | None, count: int, follow: bool, tables: Sequence[str] = ()
) -> Generator[tuple[Block, pa.Table]]:
    """The last `count` blocks of each partition: the source's rows, or those that a sink gets.

    A block from a log comes once for each of its tables, with that as its `table`.
    """
    project.service(service).source.refuse_tables(tables)
    never_ran = WrongCall(f"{service} has no topics yet", "Start it with `ismstream run`.")
    if project.settings.kafka is None and not (project.home / "kafka").exists():
        raise never_ran
    follow = follow and running_cluster(project) is not None  # A run must not come to depend on this broker.
    with reached_cluster(project) as cluster:
        topics, topic = Topics(cluster), cluster.routed_topic(service) if sink else cluster.source_topic(service)
        topics.brokers()
        if not (found := topics.describe([topic])):
            raise never_ran
        bounds = {partition.id: topics.bounds(topic, partition.id) for partition in found[topic].partitions}
        for block in _blocks(cluster, topic, bounds, count, follow):
            if block.body and project.service(service).source.has_changes:
                for changes in (
                    cast(RoutedChanges, read_routed(block.body)).changes(sink) if sink else unpack(block.body)
                ):
                    info = info_of(changes)
                    if changes.num_rows and (not tables or matches(tables, info.schema, info.name, info.schema)):
                        yield replace(block, table=info.label), changes
            elif block.body:
                yield block, Routed.read(block.body).rows(sink) if sink else block.rows()


def _start(consumer: Consumer, topic: str, partition: int, low: int, high: int, count: int) -> int:
    """The offset of the first part of the last `count` blocks."""
    for _ in range(count):
        if (high := high - 1) <= low:
            return low
        consumer.assign([TopicPartition(topic, partition, high)])
        if (message := consumer.poll(REQUEST_SECONDS)) and not message.error():
            with suppress(NotABlock):
                high -= Block.decode(message.value()).part - 1
    return max(low, high)


def _blocks(
    cluster: Cluster, topic: str, bounds: dict[int, tuple[int, int]], count: int, follow: bool
) -> Iterator[Block]:
    unread = {partition for partition, (low, high) in bounds.items() if low < high}
    parts: dict[int | None, Parts] = defaultdict(Parts)
    with closing(cluster.consumer(f"{cluster.prefix}.tail")) as consumer:
        starts = {number: _start(consumer, topic, number, *own, count) for number, own in bounds.items()}
        consumer.assign([TopicPartition(topic, number, start) for number, start in starts.items()])
        while unread or follow:
            message = consumer.poll(REQUEST_SECONDS if unread else 0.5)
            if message is None:
                if unread:
                    raise Unavailable(f"Kafka does not answer a read of {topic}")
            elif (error := message.error()) is not None:
                if error.code() != KafkaError._PARTITION_EOF:
                    raise translate(error, topic)
                unread.discard(message.partition() or 0)
            else:
                with suppress(NotABlock):
                    if block := parts[message.partition()].add(Block.decode(message.value())):
                        yield block
