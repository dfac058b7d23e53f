"""Finds the records of dead letters in their topic again, so that a corrected topic config applies to them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import takewhile

from ismstream.kafka.cluster import Cluster
from ismstream.model.record_parts import OFFSET, PARTITION
from ismstream.producers.sources.topic.consumer import OutOfRange, RecordConsumer, Records
from ismstream.producers.sources.topic.rows import has_placeholder
from ismstream.state.dead_letter_rows import row_of
from ismstream.state.records import DeadLetter


def read_between(
    cluster: Cluster, topic: str, bounds: dict[int, list[int]], keys: set[bytes | None] | None = None
) -> Records | None:
    """None if they have expired."""
    with closing(RecordConsumer(cluster, f"{cluster.prefix}.reread")) as consumer:
        try:
            return consumer.between(topic, bounds, keys)
        except OutOfRange:
            return None


def records_of(
    cluster: Cluster,
    topic: str,
    letters: Sequence[DeadLetter],
    upto: Sequence[int] | None,
    truncates: Callable[[Records], bool],
) -> Records | None:
    """None if one is gone or outdated by a truncate.

    With `upto`, each partition's next offset, a key's later records take their place.
    """
    places = {(row[PARTITION][0].as_py(), row[OFFSET][0].as_py()) for row in map(row_of, letters)}
    bounds: dict[int, list[int]] = {}
    for partition, offset in sorted(places):
        bounds[partition] = [bounds.get(partition, [offset])[0], offset + 1]
    if (near := read_between(cluster, topic, bounds)) is None:
        return None
    pairs = zip(near.partitions.tolist(), near.offsets.tolist(), strict=True)
    own = near.only([at for at, pair in enumerate(pairs) if pair in places])
    if upto is None:
        return own if len(own) == len(places) else None
    keys = set(own.keys) - {None}
    later = read_between(
        cluster, topic, {partition: [low, upto[partition]] for partition, (low, _) in bounds.items()}, {*keys, None}
    )
    if later is None or len(own) < len(places):
        return None
    if truncates(later.only([at for at, key in enumerate(later.keys) if key is None])):
        return None
    by_key = defaultdict(list)
    for message in (message for message in later.messages if message.key() is not None):
        by_key[message.partition(), message.key()].append(message)
    kept = [message for message in own.messages if message.key() is None]
    for messages in by_key.values():  # The last whole row, and the changes since then that leave a value out.
        partial = len(list(takewhile(lambda message: has_placeholder(message.value()), reversed(messages))))
        kept += messages[-partial - 1 :]
    return Records(topic, sorted(kept, key=lambda message: (message.partition(), message.offset())))
