"""Which topics and partitions a service reads, where each begins, and whether Kafka still has what comes next."""

import logging
from dataclasses import replace
from fnmatch import fnmatchcase

from confluent_kafka.admin import OffsetSpec

from ismstream.config.project import Project
from ismstream.config.topic import TopicSource, fits
from ismstream.config.topic_names import as_glob, is_own_topic
from ismstream.kafka.cluster import Cluster
from ismstream.kafka.topics import Partition, Topics
from ismstream.model.errors import Diverged, Misconfigured
from ismstream.producers.sources.topic.position import Offset, TopicOffsets

log = logging.getLogger("ismstream")


class Subscription:
    def __init__(self, project: Project, name: str, config: TopicSource, cluster: Cluster) -> None:
        self.group = config.group or cluster.source_group(name)
        self.topics = Topics(cluster)
        self.found: dict[str, tuple[str, int]] = {}  # at the last look: each topic's id, and its count of partitions
        self._name, self._config, self._cluster = name, config, cluster
        sinks = () if config.system else project.services[name].sinks.values()
        self._written = [as_glob(sink.topic) for sink in sinks if sink.topic]

    def _is_wanted(self, topic: str) -> bool:
        """No pattern takes a topic that the service itself writes."""
        config = self._config
        is_ours = is_own_topic(self._cluster.prefix, topic) or any(fnmatchcase(topic, one) for one in self._written)
        is_left_out = is_ours or topic.startswith("__") or any(fits(pattern, topic) for pattern in config.exclude)
        return topic in config.names or (not is_left_out and any(fits(pattern, topic) for pattern in config.topic))

    def look(self) -> None:
        has_patterns = len(self._config.names) < len(self._config.topic)
        names = {*self._config.names, *(filter(self._is_wanted, self.topics.all_names()) if has_patterns else ())}
        described = self.topics.describe(sorted(names))
        self.found = {name: (str(one.topic_id), len(one.partitions)) for name, one in described.items()}

    @property
    def refusal(self) -> Misconfigured | None:
        if self.found:
            return None
        wanted = ", ".join(self._config.topic)
        return Misconfigured(f"{self._cluster.address} has no topic {wanted}", "Correct source.topic, or create it.")

    @property
    def missing(self) -> list[str]:
        return [name for name in self._config.names if name not in self.found]

    @property
    def partitions(self) -> list[Partition]:
        return [(name, number) for name, (_, count) in self.found.items() for number in range(count)]

    def next_offsets(self, offset: Offset) -> dict[Partition, int]:
        """A partition that the position does not have yet is not among them."""
        known = ((name, one) for name, one in offset.topics.items() if name in self.found)
        return {(name, number): at for name, one in known for number, at in enumerate(one.next)}

    def is_taken(self, offset: Offset) -> bool:
        """Whether the group to take over still has members, whose offsets would go on moving."""
        return not offset.topics and bool(self._config.group) and self.topics.has_members(self.group)

    def extended(self, offset: Offset, serial: int = 0) -> Offset:
        """With the topics and partitions of the last look. `serial` is that of the position, if it will be stored."""
        for name, (identity, count) in self.found.items():
            own = offset.topics.get(name)
            if own is not None and (own.id != identity or len(own.next) > count):
                self._accept(offset, f"the topic {name} was deleted and made again, so its last records may be lost")
                offset = offset.with_topic(name, TopicOffsets(identity, [0] * count, made_after=serial))
            elif own is None:
                offset = offset.with_topic(name, TopicOffsets(identity, self._starts(name, count, offset.has_begun)))
            elif len(own.next) < count:
                offset = offset.with_topic(name, replace(own, next=own.next + [0] * (count - len(own.next))))
        if offset.is_adopted:
            offset = self.within_bounds(offset)
        return replace(offset, has_begun=True, is_adopted=False)

    def _starts(self, topic: str, count: int, has_begun: bool) -> list[int]:
        partitions = [(topic, number) for number in range(count)]
        is_latest = self._config.start_after == "latest" and not has_begun
        starts = self.topics.offsets(partitions, OffsetSpec.latest() if is_latest else OffsetSpec.earliest())
        if self._config.group:
            if not (committed := self.topics.group_offsets(self.group, partitions)):
                where = "latest" if is_latest else "earliest"
                log.warning("%s: %s has no offset in %s, so it begins at the %s", self._name, self.group, topic, where)
            starts |= committed
        return [starts[partition] for partition in partitions]

    def within_bounds(self, offset: Offset) -> Offset:
        """Raises Diverged if a partition does not have its next offset, unless an operator has accepted that."""
        wanted = self.next_offsets(offset)
        lows = self.topics.offsets(list(wanted), OffsetSpec.earliest())
        highs = self.topics.offsets(list(wanted), OffsetSpec.latest(), committed=False)
        for (topic, number), at in wanted.items():
            low, high = lows[topic, number], highs[topic, number]
            if at < low:
                place = f"offsets {at} to {low - 1} of {topic}, partition {number},"
                self._accept(offset, f"the records at {place} have expired before they were read")
            elif at > high:
                self._accept(offset, f"{topic}, partition {number}, ends at offset {high}, and was read up to {at}")
            offset = offset.with_topic(topic, offset.topics[topic].moved({number: min(max(at, low), high)}))
        return offset

    def _accept(self, offset: Offset, loss: str) -> None:
        if not offset.is_adopted:
            raise Diverged(loss, f"To go on with what the topic has now, run `ismstream task adopt {self._name}`.")
        log.warning("%s: %s. An operator has accepted that", self._name, loss)

    def count_after(self, offset: Offset) -> int:
        """Offsets, of which some may have no record."""
        at, partitions = self.next_offsets(offset), self.partitions
        highs = self.topics.offsets(partitions, OffsetSpec.latest())
        at |= self.topics.offsets([one for one in partitions if one not in at], OffsetSpec.earliest())
        return sum(max(0, highs[partition] - at[partition]) for partition in partitions)
