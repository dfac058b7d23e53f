"""Creates services' topics, and looks at what they hold."""

import time
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from confluent_kafka import (
    ConsumerGroupTopicPartitions,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, ConfigSource, OffsetSpec
from confluent_kafka.cimpl import NewPartitions, NewTopic

from ismstream.config.service import Service
from ismstream.kafka.cluster import REQUEST_SECONDS, Cluster, translate
from ismstream.model.errors import IsmError, Misconfigured, Unavailable

T = TypeVar("T")
_DEFAULT_LIMIT = 1_048_588  # Kafka's own max.message.bytes


class Layout(NamedTuple):
    partitions: int
    ids: str  # which change when a topic is deleted and made again


def _answer(future: "Future[T]", about: str = "", *harmless: int) -> T | None:
    try:
        return future.result()
    except KafkaException as error:
        if error.args[0].code() in harmless:
            return None
        raise translate(error, about) from error


class Topics:
    """The admin client for a project's topics and consumer groups. Any thread may call it."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._last_error: KafkaError | None = None
        self._admin = cluster.admin(self._note)

    def _note(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._last_error = error

    def brokers(self, timeout: float = REQUEST_SECONDS) -> int:
        """Count the brokers, or say why none answers."""
        deadline = time.monotonic() + timeout
        while True:
            try:
                return len(self._admin.list_topics(timeout=min(timeout, 2)).brokers)
            except KafkaException as error:
                self._admin.poll(0)
                failure = translate(self._last_error or error, f"{self._cluster.address} does not answer")
                if isinstance(failure, Misconfigured) or time.monotonic() >= deadline:
                    raise failure from error

    def ping(self) -> None:
        """Unlike `brokers`, it does not ask for every topic on the cluster."""
        self._admin.poll(0)
        _answer(self._admin.describe_cluster(request_timeout=3), f"{self._cluster.address} does not answer")

    def describe(self, names: list[str]) -> dict[str, Any]:
        """The topics that exist, among these."""
        self._admin.poll(0)
        asked = self._admin.describe_topics(TopicCollection(names), request_timeout=REQUEST_SECONDS) if names else {}
        found = {name: _answer(future, name, KafkaError.UNKNOWN_TOPIC_OR_PART) for name, future in asked.items()}
        return {name: topic for name, topic in found.items() if topic is not None}

    def names(self, service: str) -> list[str]:
        return [self._cluster.source_topic(service), self._cluster.routed_topic(service)]

    def layouts(self, services: Collection[str]) -> dict[str, Layout]:
        """For each service that has both of its topics."""
        described = self.describe([topic for service in services for topic in self.names(service)])
        pairs = {service: [described.get(topic) for topic in self.names(service)] for service in services}
        return {
            service: Layout(min(len(source.partitions), len(routed.partitions)), f"{source.topic_id} {routed.topic_id}")
            for service, (source, routed) in pairs.items()
            if source and routed
        }

    def ensure(self, services: Mapping[str, Service]) -> dict[str, IsmError]:
        """Bring the topics in line with their configs. Returns why that failed, for each service where it did."""
        owners = {topic: name for name in services for topic in self.names(name)}
        existing = self.describe(list(owners))
        wanted = {topic: (services[name], _settings(services[name])) for topic, name in owners.items()}
        new = [
            NewTopic(topic, service.partitions, service.topic.replication or -1, config=settings)
            for topic, (service, settings) in wanted.items()
            if topic not in existing
        ]
        grown = [
            NewPartitions(topic, wanted[topic][0].partitions)
            for topic, found in existing.items()
            if len(found.partitions) < wanted[topic][0].partitions
        ]
        asked = [
            *(self._admin.create_topics(new, request_timeout=30).items() if new else ()),
            *(self._admin.create_partitions(grown, request_timeout=30).items() if grown else ()),
            *self._reconfigure({topic: wanted[topic][1] for topic in existing}),
        ]
        refused = {}
        for topic, future in asked:
            try:
                # Another host may have been first.
                _answer(future, topic, KafkaError.TOPIC_ALREADY_EXISTS, KafkaError.INVALID_PARTITIONS)
            except Misconfigured as error:
                refused[owners[topic]] = error
        return dict(refused)

    def create(self, topic: str, partitions: int, replication: int | None, settings: dict[str, str]) -> None:
        """A topic that exists is left as it is."""
        if not self.describe([topic]):
            new = NewTopic(topic, partitions, replication or -1, config=settings)
            _answer(self._admin.create_topics([new], request_timeout=30)[topic], topic, KafkaError.TOPIC_ALREADY_EXISTS)
            deadline = time.monotonic() + REQUEST_SECONDS
            while not self.describe([topic]) and time.monotonic() < deadline:  # Brokers learn of it a moment later.
                time.sleep(0.05)

    def message_limit(self, topic: str) -> int:
        settings = self._configs([topic]).get(topic)
        return int(str(settings["max.message.bytes"].value)) if settings else _DEFAULT_LIMIT

    def all_names(self) -> list[str]:
        try:
            return list(self._admin.list_topics(timeout=REQUEST_SECONDS).topics)
        except KafkaException as error:
            raise translate(error) from error

    def delete(self, topics: list[str], groups: list[str]) -> None:
        for topic, future in self._admin.delete_topics(topics, request_timeout=30).items() if topics else ():
            _answer(future, topic, KafkaError.UNKNOWN_TOPIC_OR_PART)
        for future in self._admin.delete_consumer_groups(groups, request_timeout=REQUEST_SECONDS).values():
            future.exception()  # A group that is left expires by itself.

    def differences(self, name: str, service: Service) -> list[str]:
        """Where the topics that exist are not as the service's file says."""
        existing, found = self.describe(self.names(name)), []
        for topic, about in existing.items():
            partitions, replicas = len(about.partitions), len(about.partitions[0].replicas)
            if partitions != service.partitions:
                outcome = "`run` adds them" if partitions < service.partitions else "Kafka cannot take any away"
                found.append(f"{topic} has {partitions} partitions, and the file says {service.partitions}; {outcome}")
            if service.topic.replication not in (None, replicas):
                found.append(
                    f"{topic} has {replicas} replicas, and the file says {service.topic.replication}; reassign them"
                )
        wanted = _settings(service)
        for topic, actual in self._configs(list(existing)).items():
            now = {key: entry.value for key, entry in actual.items()}
            found += [
                f"{topic} has {key} = {now.get(key)}, and the file says {value}; `run` sets it"
                for key, value in wanted.items()
                if now.get(key) != value
            ]
            own = (
                key for key, entry in actual.items() if ConfigSource(entry.source) == ConfigSource.DYNAMIC_TOPIC_CONFIG
            )
            found += [
                f"{topic} has {key} = {now[key]}, which the file does not set; it is kept"
                for key in own
                if key not in wanted
            ]
        return found

    def _configs(self, topics: list[str]) -> dict[str, dict[str, ConfigEntry]]:
        """Of those that may be read."""
        resources = [ConfigResource("topic", topic) for topic in topics]
        described = self._admin.describe_configs(resources, request_timeout=REQUEST_SECONDS) if topics else {}
        found = {
            one.name: _answer(future, one.name, KafkaError.TOPIC_AUTHORIZATION_FAILED)
            for one, future in described.items()
        }
        return {name: actual for name, actual in found.items() if actual is not None}

    def _reconfigure(self, wanted: dict[str, dict[str, str]]) -> list[tuple[str, "Future[Any]"]]:
        """Alter only what differs, so that topics which an administrator made need no further rights."""
        changes = []
        for topic, actual in self._configs(list(wanted)).items():
            entries = [
                ConfigEntry(key, value, incremental_operation=AlterConfigOpType.SET)
                for key, value in wanted[topic].items()
                if key not in actual or actual[key].value != value
            ]
            if entries:
                changes.append(ConfigResource("topic", topic, incremental_configs=entries))
        altered = self._admin.incremental_alter_configs(changes, request_timeout=30) if changes else {}
        return [(resource.name, future) for resource, future in altered.items()]

    def offset(self, topic: str, partition: int, where: OffsetSpec) -> int:
        try:
            return self._offset(topic, partition, where)
        except Unavailable:  # The client keeps a former leader until it is made to ask again.
            with suppress(KafkaException):
                self._admin.list_topics(topic, timeout=2)
        return self._offset(topic, partition, where)

    def _offset(self, topic: str, partition: int, where: OffsetSpec) -> int:
        asked = self._admin.list_offsets({TopicPartition(topic, partition): where}, request_timeout=REQUEST_SECONDS)
        found: Any = _answer(next(iter(asked.values())), topic)
        return int(found.offset)

    def bounds(self, topic: str, partition: int) -> tuple[int, int]:
        """The offset of the first message that is still there, and that of the next to be written."""
        return self.offset(topic, partition, OffsetSpec.earliest()), self.offset(topic, partition, OffsetSpec.latest())

    def committed(self, group: str, topic: str, partition: int) -> int:
        request = ConsumerGroupTopicPartitions(group, [TopicPartition(topic, partition)])
        asked = self._admin.list_consumer_group_offsets([request], request_timeout=REQUEST_SECONDS)
        found: Any = _answer(asked[group], group)
        return int(found.topic_partitions[0].offset)


def _settings(service: Service) -> dict[str, str]:
    return {"max.message.bytes": str(service.message_limit), **service.topic.config}
