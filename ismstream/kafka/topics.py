"""Creates services' topics, and looks at what they hold."""

import threading
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from confluent_kafka import (
    ConsumerGroupTopicPartitions,
    IsolationLevel,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, ConfigSource, OffsetSpec
from confluent_kafka.cimpl import NewPartitions, NewTopic

from ismstream.config.service import Service
from ismstream.kafka.cluster import REQUEST_SECONDS, Cluster, translate
from ismstream.model.errors import IsmError, Misconfigured, Unavailable

T = TypeVar("T")
Partition = tuple[str, int]
_ANSWER_SECONDS = 40  # above every request's own timeout
_DEFAULT_LIMIT = 1_048_588  # Kafka's own max.message.bytes
_MANAGED_LIMIT = 8 * 2**20  # the most that Confluent Cloud allows on most clusters


class Layout(NamedTuple):
    partitions: int
    ids: str  # which change when a topic is deleted and made again


class _Wanted(NamedTuple):
    partitions: int
    replication: int | None
    choices: Sequence[dict[str, str]]  # of settings, the best first

    @property
    def counts(self) -> tuple[int, int]:
        return self.partitions, self.replication or -1


class Topics:
    """The admin client for a project's topics and consumer groups. Any thread may call it."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._last_error: KafkaError | None = None
        self._client: AdminClient | None = cluster.admin(self._note)  # None from a timeout to the next request

    @property
    def _admin(self) -> AdminClient:
        if (client := self._client) is None:
            client = self._client = self._cluster.admin(self._note)
        return client

    def _drop_client(self) -> None:
        """Another thread lets go of it last, because a client's end waits for its own threads."""
        last, self._client = [self._client], None
        threading.Thread(target=last.clear, daemon=True).start()

    def _failure(self, future: "Future[Any]") -> KafkaError | None:
        """A client that has timed out is replaced, since it may stay without answers after the cluster is back."""
        try:
            future.result(_ANSWER_SECONDS)
            return None
        except KafkaException as error:
            failure: KafkaError = error.args[0]
        except TimeoutError:
            failure = KafkaError(KafkaError._TIMED_OUT, f"the client has given no answer in {_ANSWER_SECONDS} s")
        if failure.code() == KafkaError._TIMED_OUT:
            self._drop_client()
        return failure

    def _answer(self, future: "Future[T]", about: str = "", *harmless: int) -> T | None:
        if (failure := self._failure(future)) is None:
            return future.result()
        if failure.code() in harmless:
            return None
        raise translate(failure, about)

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
        self._answer(self._admin.describe_cluster(request_timeout=3), f"{self._cluster.address} does not answer")

    def describe(self, names: list[str]) -> dict[str, Any]:
        """The topics that exist, among these."""
        self._admin.poll(0)
        asked = self._admin.describe_topics(TopicCollection(names), request_timeout=REQUEST_SECONDS) if names else {}
        found = {name: self._answer(future, name, KafkaError.UNKNOWN_TOPIC_OR_PART) for name, future in asked.items()}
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
        wanted = {topic: services[name] for topic, name in owners.items()}
        grown = [
            NewPartitions(topic, wanted[topic].partitions)
            for topic, found in existing.items()
            if len(found.partitions) < wanted[topic].partitions
        ]
        new = {
            topic: _Wanted(service.partitions, service.topic.replication, _choices(service))
            for topic, service in wanted.items()
            if topic not in existing
        }
        refused = {owners[topic]: error for topic, error in self._create(new).items()}
        asked = [
            *(self._admin.create_partitions(grown, request_timeout=30).items() if grown else ()),
            *self._reconfigure({topic: wanted[topic].topic.config for topic in existing}),
        ]
        for topic, future in asked:
            try:
                self._answer(future, topic, KafkaError.INVALID_PARTITIONS)  # Another host may have been first.
            except Misconfigured as error:
                refused[owners[topic]] = error
        # Where the cluster keeps its own size, blocks travel in parts.
        for _, future in self._reconfigure(
            {topic: _choices(wanted[topic])[0] for topic in existing if owners[topic] not in refused}
        ):
            self._failure(future)
        return refused

    def _create(self, topics: Mapping[str, _Wanted]) -> dict[str, IsmError]:
        """Each with the first of its settings that the cluster allows. Returns why some could not be made."""
        refused: dict[str, IsmError] = {}
        turn, left = 0, list(topics)
        while left:
            new = [NewTopic(name, *topics[name].counts, config=topics[name].choices[turn]) for name in left]
            asked, left, turn = self._admin.create_topics(new, request_timeout=30), [], turn + 1
            for name, future in asked.items():
                is_last = turn == len(topics[name].choices)
                if (failure := self._failure(future)) is None or failure.code() == KafkaError.TOPIC_ALREADY_EXISTS:
                    continue
                if failure.code() in (KafkaError.POLICY_VIOLATION, KafkaError.INVALID_CONFIG) and not is_last:
                    left.append(name)
                elif isinstance(error := translate(failure, f"{name} cannot be created"), Misconfigured):
                    refused[name] = error
                else:
                    raise error
        return refused

    def create(self, topic: str, partitions: int, replication: int | None, *choices: dict[str, str]) -> None:
        """With the first of these settings that the cluster allows. A topic that exists is left as it is."""
        if not self.describe([topic]):
            for refusal in self._create({topic: _Wanted(partitions, replication, choices)}).values():
                raise refusal
            deadline = time.monotonic() + REQUEST_SECONDS
            while not self.describe([topic]) and time.monotonic() < deadline:  # Brokers learn of it a moment later.
                time.sleep(0.05)

    def settings(self, topic: str) -> dict[str, str]:
        """None are known where they may not be read."""
        found = self._configs([topic]).get(topic, {})
        return {key: str(entry.value) for key, entry in found.items() if entry.value is not None}

    def all_names(self) -> list[str]:
        try:
            return list(self._admin.list_topics(timeout=REQUEST_SECONDS).topics)
        except KafkaException as error:
            raise translate(error) from error

    def delete(self, topics: list[str], groups: list[str]) -> None:
        for topic, future in self._admin.delete_topics(topics, request_timeout=30).items() if topics else ():
            self._answer(future, topic, KafkaError.UNKNOWN_TOPIC_OR_PART)
        for future in (
            self._admin.delete_consumer_groups(groups, request_timeout=REQUEST_SECONDS).values() if groups else ()
        ):
            self._failure(future)  # A group that is left expires by itself.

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
        wanted = service.topic.config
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
                if key not in wanted and key != "max.message.bytes"
            ]
        return found

    def _configs(self, topics: list[str]) -> dict[str, dict[str, ConfigEntry]]:
        """Of those that may be read."""
        resources = [ConfigResource("topic", topic) for topic in topics]
        described = self._admin.describe_configs(resources, request_timeout=REQUEST_SECONDS) if topics else {}
        found = {
            one.name: self._answer(future, one.name, KafkaError.TOPIC_AUTHORIZATION_FAILED)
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
        return self.offsets([(topic, partition)], where, committed=False)[topic, partition]

    def offsets(
        self, partitions: Sequence[Partition], where: OffsetSpec, *, committed: bool = True
    ) -> dict[Partition, int]:
        """With `committed`, a partition ends where its first open transaction begins."""
        try:
            return self._offsets(partitions, where, committed)
        except Unavailable:  # The client keeps a former leader until it is made to ask again.
            with suppress(KafkaException):
                for topic in {topic for topic, _ in partitions}:
                    self._admin.list_topics(topic, timeout=2)
        return self._offsets(partitions, where, committed)

    def _offsets(self, partitions: Sequence[Partition], where: OffsetSpec, committed: bool) -> dict[Partition, int]:
        level = IsolationLevel.READ_COMMITTED if committed else IsolationLevel.READ_UNCOMMITTED
        wanted = {TopicPartition(*partition): where for partition in partitions}
        asked = (
            self._admin.list_offsets(wanted, isolation_level=level, request_timeout=REQUEST_SECONDS) if wanted else {}
        )
        found: dict[Partition, Any] = {
            (one.topic, one.partition): self._answer(future, one.topic) for one, future in asked.items()
        }
        return {partition: int(answer.offset) for partition, answer in found.items()}

    def bounds(self, topic: str, partition: int) -> tuple[int, int]:
        """The offset of the first message that is still there, and that of the next to be written."""
        return self.offset(topic, partition, OffsetSpec.earliest()), self.offset(topic, partition, OffsetSpec.latest())

    def committed(self, group: str, topic: str, partition: int) -> int:
        """-1 if the group has none."""
        return self.group_offsets(group, [(topic, partition)]).get((topic, partition), -1)

    def group_offsets(self, group: str, partitions: Sequence[Partition]) -> dict[Partition, int]:
        """Those that it has committed."""
        request = ConsumerGroupTopicPartitions(group, [TopicPartition(*partition) for partition in partitions])
        asked = self._admin.list_consumer_group_offsets([request], request_timeout=REQUEST_SECONDS)
        found: Any = self._answer(asked[group], group)
        for one in (one for one in found.topic_partitions if one.error):
            raise translate(one.error, group)
        return {(one.topic, one.partition): int(one.offset) for one in found.topic_partitions if one.offset >= 0}

    def has_members(self, group: str) -> bool:
        asked = self._admin.describe_consumer_groups([group], request_timeout=REQUEST_SECONDS)
        found: Any = self._answer(asked[group], group, KafkaError.GROUP_ID_NOT_FOUND)
        return bool(found and found.members)


def _choices(service: Service) -> list[dict[str, str]]:
    """A size that the topic config does not give may be lower, as on a managed cluster."""
    sizes = dict.fromkeys((service.message_limit, min(service.message_limit, _MANAGED_LIMIT)))
    return [*({"max.message.bytes": str(size), **service.topic.config} for size in sizes), service.topic.config]


def message_limit_in(settings: Mapping[str, str], unknown: int = _DEFAULT_LIMIT) -> int:
    return min(
        (int(settings[key]) for key in ("max.message.bytes", "segment.bytes") if key in settings), default=unknown
    )
