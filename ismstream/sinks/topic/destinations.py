"""The topics that a sink writes: it makes those that are missing, and knows which records each would refuse."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase

from ismstream.config.sink import Sink
from ismstream.config.topic_names import as_glob, columns_in
from ismstream.kafka.topics import Topics, message_limit_in
from ismstream.kafka.transactions import Record
from ismstream.model.errors import Misconfigured

_RECORD_OVERHEAD = 200
_TRUSTED_SECONDS = 5.0  # after which a topic is asked again before a record is refused


@dataclass(frozen=True)
class _Rules:
    """A record that the broker refuses would fail its whole transaction, again and again."""

    size: int
    partitions: int
    needs_key: bool
    earliest: float  # milliseconds before and after now
    latest: float
    asked_at: float

    def refusal(self, record: Record) -> str | None:
        size = len(record.key or b"") + len(record.value or b"")
        if (
            size := size + sum(len(name) + len(value or b"") for name, value in record.headers)
        ) + _RECORD_OVERHEAD > self.size:
            return f"the record has {size:,} bytes, and max.message.bytes is {self.size:,}"
        if record.partition >= self.partitions:
            return f"there is no partition {record.partition}; the last is {self.partitions - 1}"
        if self.needs_key and record.key is None:
            return "the record has no key, which a compacted topic needs"
        if record.time and not -self.earliest <= record.time - time.time() * 1000 <= self.latest:
            return "its time is further from now than message.timestamp.before.max.ms or after.max.ms allows"
        return None


class Destinations:
    def __init__(self, topics: Topics, name: str, replication: int | None) -> None:
        self._topics = topics
        self._name = name  # of the sink
        self._replication = replication
        self._rules: dict[str, _Rules] = {}

    def collisions(self, topics: Collection[str]) -> dict[str, str]:
        """Why some cannot be made: Kafka takes . and _ for the same."""
        new, found = [topic for topic in topics if topic not in self._rules], {}
        existing = set(self._topics.all_names()) if new else set()
        taken = {name.replace(".", "_"): name for name in existing}
        for topic in (topic for topic in new if topic not in existing):
            if (other := taken.setdefault(topic.replace(".", "_"), topic)) != topic:
                found[topic] = f"Kafka cannot have a topic {topic} beside {other}"
        return found

    def admit(self, config: Sink, topics: Collection[str]) -> None:
        """Makes the topics, unless the values of columns would then have named too many."""
        if not (new := [topic for topic in topics if topic not in self._rules]):
            return
        if columns_in(pattern := str(config.topic)):
            glob, existing = as_glob(pattern), self._topics.all_names()
            # A pattern of nothing but placeholders would fit every topic of the cluster.
            fitting = {one for one in (existing if glob.strip("*") else self._rules) if fnmatchcase(one, glob)}
            if len(fitting | {*new}) > config.max_topics and (missing := sorted({*new} - {*existing})):
                raise Misconfigured(
                    f"with {missing[-1]}, the sink {self._name} would have more than {config.max_topics} topics",
                    "Raise its max_topics, or correct its `topic` or `where`.",
                )
        for topic in new:
            self._topics.create(topic, -1, self._replication, {})
            self._rules[topic] = self._ask(topic)

    def _ask(self, topic: str) -> _Rules:
        settings, found = self._topics.settings(topic), self._topics.describe([topic])
        is_stamped = settings.get("message.timestamp.type") == "LogAppendTime"
        spans = (settings.get(f"message.timestamp.{side}.max.ms") for side in ("before", "after"))
        earliest, latest = (float("inf" if is_stamped or span is None else span) for span in spans)
        partitions, is_compacted = (
            len(found[topic].partitions) if found else 1,
            "compact" in settings.get("cleanup.policy", ""),
        )
        return _Rules(message_limit_in(settings), partitions, is_compacted, earliest, latest, time.monotonic())

    def refusal(self, record: Record) -> str | None:
        rules = self._rules[record.topic]
        if (why := rules.refusal(record)) and time.monotonic() > rules.asked_at + _TRUSTED_SECONDS:
            self._rules[record.topic] = self._ask(record.topic)
            return self._rules[record.topic].refusal(record)
        return why
