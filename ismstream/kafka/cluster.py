"""A project's names on a cluster, and clients with the settings that the guarantees need."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient

from ismstream.config.kafka import uses_tokens
from ismstream.config.project import Settings
from ismstream.kafka.tokens import tokens_for
from ismstream.model.errors import IsmError, Misconfigured, Unavailable
from ismstream.model.hashing import short_hash

MAX_MESSAGE = 101 * 2**20  # above any topic's limit
SESSION_SECONDS = 10
REQUEST_SECONDS = 10
IDLE_SECONDS = 180  # after which a connection is closed, before Event Hubs or a firewall cuts it in silence
_log = logging.getLogger("librdkafka")
_REFUSALS = {
    KafkaError.TOPIC_AUTHORIZATION_FAILED: "Have an administrator provide what `ismstream ddl --kafka` prints.",
    KafkaError.GROUP_AUTHORIZATION_FAILED: "Have an administrator provide what `ismstream ddl --kafka` prints.",
    KafkaError.CLUSTER_AUTHORIZATION_FAILED: "Grant the project's user that operation.",
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED: "Grant the project's user the transactional ids with its prefix.",
    KafkaError.MSG_SIZE_TOO_LARGE: "Set max.message.bytes in the service's topic.config to what the topic allows.",
    KafkaError.INVALID_REPLICATION_FACTOR: "Lower topic.replication.",
    KafkaError.INVALID_CONFIG: "Correct topic.config.",
    KafkaError.POLICY_VIOLATION: "Change the service's topic settings to what the cluster allows.",
    KafkaError._AUTHENTICATION: "Check the sasl properties in ismstream.yaml.",
    KafkaError._INVALID_ARG: "Check the kafka properties in ismstream.yaml.",
}


def translate(error: KafkaError | KafkaException, about: str = "") -> IsmError:
    cause = error.args[0] if isinstance(error, KafkaException) else error
    text = f"Kafka: {about}{': ' * bool(about)}{cause.str()}"
    return Misconfigured(text, _REFUSALS[cause.code()]) if cause.code() in _REFUSALS else Unavailable(text)


@dataclass(frozen=True)
class Cluster:
    """The connection properties of a Kafka cluster, and the names of a project's topics and groups on it."""

    prefix: str
    properties: dict[str, str] = field(repr=False)

    @property
    def address(self) -> str:
        return self.properties["bootstrap.servers"]

    def source_topic(self, service: str) -> str:
        return f"{self.prefix}.{service}.source"

    def routed_topic(self, service: str) -> str:
        return f"{self.prefix}.{service}.routed"

    def checkpoint_topic(self, service: str, destination: str) -> str:
        """Holds a topic sink's checkpoint. It is that sink's transactional id too."""
        return f"{self.prefix}.{service}.{short_hash(destination)[:8]}.checkpoint"

    @property
    def processor_group(self) -> str:
        return f"{self.prefix}.processor"

    def source_group(self, service: str) -> str:
        """Shows how far a service has delivered the topics that it reads."""
        return f"{self.prefix}.{service}.source"

    def sink_group(self, service: str, sinks: Sequence[str] | None) -> str:
        """The group of a service's sinks, or of those named if they advance alone."""
        return ".".join([self.prefix, service, "sink", *(sinks or ())])

    def _client(self, make: Callable[[Any], Any], tunable: dict[str, Any], fixed: dict[str, Any]) -> Any:
        common = {"client.id": self.prefix, "reconnect.backoff.max.ms": 1000, "socket.keepalive.enable": True}
        common |= {"connections.max.idle.ms": IDLE_SECONDS * 1000}
        ours = {"message.max.bytes": MAX_MESSAGE, "allow.auto.create.topics": False, "logger": _log}
        given: dict[str, Any] = dict(self.properties)
        if uses_tokens(given):
            tokens = tokens_for(self.properties)
            tokens.get()  # librdkafka would hide why there is none.
            given = {key: value for key, value in given.items() if not key.startswith(("sasl.", "https."))}
            given |= {"sasl.mechanism": "OAUTHBEARER", "oauth_cb": lambda _: (*tokens.get(), "", tokens.extensions)}
        try:
            return make({**common, **tunable, **given, **ours, **fixed})
        except KafkaException as error:
            raise translate(error) from error

    def admin(self, on_error: Callable[[KafkaError], None] = lambda _: None) -> AdminClient:
        client: AdminClient = self._client(AdminClient, {}, {"error_cb": on_error})
        return client

    def producer(self) -> Producer:
        # Not transactional: Faust would read an aborted transaction's messages anyway.
        client: Producer = self._client(
            Producer,
            {"linger.ms": 0, "message.timeout.ms": 30_000},
            {"enable.idempotence": True, "acks": "all"},
        )
        return client

    def transactional_producer(self, identity: str, batch_size: int, seconds: int) -> Producer:
        fixed = {
            "transactional.id": identity,
            "transaction.timeout.ms": seconds * 2000,
            "message.timeout.ms": seconds * 1000,
            "enable.idempotence": True,
            "acks": "all",
            "batch.size": batch_size,
            "delivery.report.only.error": True,
        }
        # The Java client's partitioner, so that a key lands where other programs expect it.
        client: Producer = self._client(Producer, {"partitioner": "murmur2_random", "compression.type": "lz4"}, fixed)
        return client

    def consumer(self, group: str, instance: str | None = None, *, is_quiet: bool = False) -> Consumer:
        """With an `instance`, a restarted worker takes its place back without waiting for a timeout.

        One that `is_quiet` expects few messages, and asks the broker less often. A message still ends its wait at once.
        """
        tunable = {
            "session.timeout.ms": SESSION_SECONDS * 1000,
            "heartbeat.interval.ms": 3000 if is_quiet else 1000,
            "fetch.wait.max.ms": 3000 if is_quiet else 500,
            "auto.commit.interval.ms": 1000,
            "queued.max.messages.kbytes": 8192,
            "fetch.queue.backoff.ms": 10,
            "fetch.error.backoff.ms": 100,
            "fetch.max.bytes": MAX_MESSAGE,
            "receive.message.max.bytes": MAX_MESSAGE + 2**20,
            "topic.metadata.refresh.interval.ms": 30_000,
        }
        fixed = {
            "group.id": group,
            "enable.auto.offset.store": False,
            "auto.offset.reset": "earliest",
            "enable.partition.eof": True,
            "isolation.level": "read_committed",
        }
        client: Consumer = self._client(
            Consumer, tunable, fixed | ({"group.instance.id": instance} if instance else {})
        )
        return client

    def source_consumer(self, group: str) -> Consumer:
        """For other programs' topics. It never moves to another offset by itself."""
        tunable = {
            "fetch.wait.max.ms": 500,
            "queued.max.messages.kbytes": 16384,
            "max.partition.fetch.bytes": 2**21,
            "fetch.queue.backoff.ms": 10,
            "fetch.max.bytes": MAX_MESSAGE,
            "receive.message.max.bytes": MAX_MESSAGE + 2**20,
        }
        fixed = {
            "group.id": group,
            "enable.auto.commit": False,
            "auto.offset.reset": "error",
            "enable.partition.eof": True,
            "isolation.level": "read_committed",
            "check.crcs": True,
        }
        client: Consumer = self._client(Consumer, tunable, fixed)
        return client


def source_cluster(settings: Settings, system: str, own: Cluster | None) -> Cluster:
    """The one that a source names, or else the project's."""
    if given := other.kafka if (other := settings.cluster(system)) else settings.kafka:
        return Cluster(settings.prefix, {key: value.get_secret_value() for key, value in given.items()})
    if own is None:
        raise Unavailable("its topics are on the local broker, which is not running", "Start `ismstream broker`.")
    return own
