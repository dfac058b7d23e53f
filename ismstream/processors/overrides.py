"""Every place at which we reach into Faust or work against its defaults."""

import asyncio
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import aiokafka.consumer.consumer
import faust
from aiokafka.abc import AbstractTokenProvider
from aiokafka.consumer import fetcher
from aiokafka.errors import KafkaConnectionError
from faust.auth import OAuthCredentials
from faust.transport.drivers import aiokafka as driver
from faust.types import TP, TransportT

from ismstream.config.kafka import sasl_mechanism, uses_tokens
from ismstream.kafka.cluster import IDLE_SECONDS, MAX_MESSAGE, SESSION_SECONDS, Cluster
from ismstream.kafka.tokens import Tokens, tokens_for
from ismstream.model.errors import Unavailable

_BUSY_WAIT_MS, _IDLE_WAIT_MS, _LONGEST_WAIT_MS = 50, 1500, 6000
_WAIT_MS_PER_PARTITION = 30


class _Forgetful(dict[TP, int | None]):
    def __getitem__(self, _: TP) -> None:
        return None


class Consumer(driver.Consumer):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        # Faust drops a message below the highest offset that it knows, and commits nothing after a jump.
        # Offsets do both when a topic is made again or its messages expire; the sinks drop the repeats.
        self._read_offset, self._committed_offset = _Forgetful(), _Forgetful()

    def on_buffer_full(self, tp: TP) -> None:
        """Faust would pause the partition, which costs a second each time. The agent empties its buffer at once."""

    def on_buffer_drop(self, tp: TP) -> None:
        """Faust would undo `stop_reading`."""

    def stop_reading(self, tp: TP) -> None:
        """Unlike `pause_partitions`, this drops no message that is already fetched."""
        super().on_buffer_full(TP(*tp))

    def read_again(self, tp: TP) -> None:
        super().on_buffer_drop(TP(*tp))  # A message has aiokafka's kind of pair, on which Faust would crash.

    async def verify_all_partitions_active(self) -> None:
        """It only logs, and takes a turn of the loop for each partition."""


class Fetcher(fetcher.Fetcher):  # type: ignore[misc]
    def _get_actions_per_node(self, assignment: Any) -> Any:
        # A fetch returns with the first message. One that finds none costs by the partition.
        idle = min(max(_IDLE_WAIT_MS, _WAIT_MS_PER_PARTITION * len(assignment.tps)), _LONGEST_WAIT_MS)
        # A fetch leaves out a partition whose messages are still held, and that one's next fetch waits behind it.
        self._fetch_max_wait_ms = _BUSY_WAIT_MS if self._records else idle
        return super()._get_actions_per_node(assignment)

    async def _proc_fetch_request(self, *arguments: Any) -> Any:
        try:
            return await super()._proc_fetch_request(*arguments)
        except asyncio.CancelledError:  # It escapes from the wait after a failed fetch, and would break `close` off.
            return False


aiokafka.consumer.consumer.Fetcher = Fetcher


class Transport(driver.Transport):
    Consumer = Consumer


class App(faust.App):
    def _new_transport(self) -> TransportT:
        return Transport(self.conf.broker_consumer, self, loop=self.loop)

    def _create_directories(self) -> None:
        """They are for tables, of which we have none, and the project's folder may be read-only."""


class _TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens

    async def token(self) -> str:
        try:
            return (await asyncio.to_thread(self._tokens.get))[0]
        except Unavailable as error:  # aiokafka connects again only after an error of its own.
            raise KafkaConnectionError(error.cause) from None

    def extensions(self) -> dict[str, str]:
        return self._tokens.extensions


def credentials(properties: Mapping[str, str]) -> Any:
    """librdkafka's security properties as Faust takes them."""
    protocol = properties.get("security.protocol", "plaintext").lower()
    context = None
    if protocol.endswith("ssl"):
        authority = properties.get("ssl.ca.location", "probe")
        place = {} if authority == "probe" else {"capath" if Path(authority).is_dir() else "cafile": authority}
        context = ssl.create_default_context(cadata=properties.get("ssl.ca.pem"), **place)  # type: ignore[arg-type]
        verifies = properties.get("enable.ssl.certificate.verification", "true").lower() != "false"
        context.check_hostname = verifies and properties.get("ssl.endpoint.identification.algorithm") != "none"
        context.verify_mode = ssl.CERT_REQUIRED if verifies else ssl.CERT_NONE
        if certificate := properties.get("ssl.certificate.location"):
            context.load_cert_chain(certificate, properties.get("ssl.key.location"), properties.get("ssl.key.password"))
    if uses_tokens(properties):
        return OAuthCredentials(oauth_cb=_TokenProvider(tokens_for(properties)), ssl_context=context)
    if protocol.startswith("sasl"):
        # Only here does the context count: beside SASL credentials it is ignored, and the password travels in clear.
        return faust.SASLCredentials(
            username=properties["sasl.username"],
            password=properties["sasl.password"],
            mechanism=sasl_mechanism(properties),
            ssl_context=context,
        )
    return faust.SSLCredentials(context) if context else None


def make_app(cluster: Cluster, identity: str | None) -> App:
    servers = [server.strip().rpartition("://")[2] for server in cluster.address.split(",")]
    return App(
        cluster.processor_group,
        broker=[f"kafka://{server}" for server in servers],
        broker_credentials=credentials(cluster.properties),
        broker_client_id=cluster.properties.get("client.id", cluster.prefix),
        env_prefix="ISMSTREAM_FAUST_",  # Else variables such as BROKER_URL would win over these arguments.
        key_serializer="raw",
        value_serializer="raw",
        web_enabled=False,
        topic_allow_declare=False,
        topic_disable_leader=True,
        table_standby_replicas=0,
        stream_recovery_delay=0,
        # Both count messages, and a message is a whole block.
        stream_buffer_maxsize=2,
        broker_max_poll_records=4,
        consumer_max_fetch_size=4 * 2**20,
        producer_max_request_size=MAX_MESSAGE,
        producer_request_timeout=30,
        producer_connections_max_idle_ms=IDLE_SECONDS * 1000,
        consumer_connections_max_idle_ms=IDLE_SECONDS * 1000,
        # A broker that has just come back may list no topics. The group then has no partitions until the next look.
        consumer_metadata_max_age_ms=SESSION_SECONDS * 1000,
        consumer_group_instance_id=identity,
        broker_commit_interval=1,
        broker_heartbeat_interval=1,
        broker_session_timeout=SESSION_SECONDS,
        broker_rebalance_timeout=SESSION_SECONDS * 2,
        broker_request_timeout=SESSION_SECONDS * 3,
    )
