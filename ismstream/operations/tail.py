"""`ismstream tail`: the blocks on a service's topics, as rows. It joins no group and stores no offset."""

from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import closing, suppress

import pyarrow as pa
from confluent_kafka import KafkaError, TopicPartition

from ismstream.config.project import Project
from ismstream.kafka.cluster import REQUEST_SECONDS, Cluster, translate
from ismstream.kafka.topics import Topics
from ismstream.model.block import Block, NotABlock
from ismstream.model.errors import Unavailable, WrongCall
from ismstream.model.routed import Routed
from ismstream.supervisor.clusters import reached_cluster, running_cluster


def tail(
    project: Project, service: str, sink: str | None, count: int, follow: bool
) -> Generator[tuple[Block, pa.Table]]:
    """The last `count` blocks of each partition: the source's rows, or those that a sink gets."""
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
            if block.body:
                yield block, Routed.read(block.body).rows(sink) if sink else block.rows()


def _blocks(
    cluster: Cluster, topic: str, bounds: dict[int, tuple[int, int]], count: int, follow: bool
) -> Iterator[Block]:
    unread = {partition for partition, (low, high) in bounds.items() if low < high}
    parts: dict[int | None, list[Block]] = defaultdict(list)
    with closing(cluster.consumer(f"{cluster.prefix}.tail")) as consumer:
        consumer.assign(
            [TopicPartition(topic, number, max(low, high - count)) for number, (low, high) in bounds.items()]
        )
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
                    part, held = Block.decode(message.value()), parts[message.partition()]
                    held[:] = [*held, part] if part.part == len(held) + 1 else [part] if part.part == 1 else []
                    if len(held) == part.parts:
                        yield Block.join(held)
                        held.clear()
