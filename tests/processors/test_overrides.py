"""Each place at which we work against Faust's defaults."""

import asyncio
import ssl
from unittest.mock import AsyncMock, MagicMock, Mock

from aiokafka import TopicPartition
from aiokafka.consumer.subscription_state import SubscriptionState
from aiokafka.errors import NodeNotReadyError
from faust.transport.drivers.aiokafka import credentials_to_aiokafka_auth
from faust.types import TP

from ismstream.kafka.cluster import Cluster
from ismstream.processors.overrides import Fetcher, credentials, make_app

PARTITION = TP("topic", 0)


def with_app(look):
    async def go():
        return look(make_app(Cluster("p", {"bootstrap.servers": "127.0.0.1:1, SSL://127.0.0.1:2"}), "me"))

    return asyncio.run(go())


def test_a_full_buffer_does_not_pause_the_partition():
    def look(app):
        app.consumer._active_partitions = {PARTITION}
        app.consumer.on_buffer_full(PARTITION)
        return app.consumer._active_partitions

    assert with_app(look) == {PARTITION}


def test_a_partition_is_read_again_although_its_messages_name_it_in_aiokafka_s_way():
    def look(app):
        app.consumer._active_partitions = {PARTITION}
        app.consumer.stop_reading(TopicPartition(*PARTITION))
        stopped = set(app.consumer._get_active_partitions())
        app.consumer.read_again(TopicPartition(*PARTITION))
        return stopped, app.consumer._get_active_partitions()

    assert with_app(look) == (set(), {PARTITION})


def test_a_group_that_was_given_no_partitions_looks_for_its_topics_within_seconds():
    assert with_app(lambda app: app.conf.consumer_metadata_max_age_ms) == 10_000


def test_a_consumer_closes_cleanly_while_it_waits_after_a_failed_fetch():
    async def go():
        client = MagicMock(send=AsyncMock(side_effect=NodeNotReadyError), _loop=asyncio.get_running_loop())
        fetcher = Fetcher(client, SubscriptionState(), retry_backoff_ms=60_000)
        await asyncio.sleep(0)  # Its own loop now waits for partitions.
        fetch = asyncio.create_task(fetcher._proc_fetch_request(Mock(), 1, MagicMock()))
        fetcher._pending_tasks.add(fetch)
        await asyncio.sleep(0)
        await fetcher.close()
        return fetch.result()

    assert asyncio.run(go()) is False


def test_offsets_may_jump_and_go_back():
    def look(app):
        consumer = app.consumer
        consumer._read_offset[PARTITION] = consumer._committed_offset[PARTITION] = 500
        committable = []
        for offset in (3, 900):
            consumer._acked[PARTITION].append(offset)
            committable.append(consumer._filter_committable_offsets([PARTITION]))
        return consumer._read_offset[PARTITION], committable

    assert with_app(look) == (None, [{PARTITION: 4}, {PARTITION: 901}])


def test_a_fetch_for_idle_partitions_does_not_hold_a_busy_one_up():
    async def waits():
        fetcher = Fetcher(Mock(_metadata_max_age_ms=1), SubscriptionState(), fetch_max_wait_ms=1500)
        found = []
        for held, partitions in (({PARTITION: object()}, 200), ({}, 1), ({}, 100), ({}, 1000)):
            fetcher._records = held
            fetcher._get_actions_per_node(Mock(tps=MagicMock(**{"__len__.return_value": partitions})))
            found.append(fetcher._fetch_max_wait_ms)
        await fetcher.close()
        return found

    from aiokafka.consumer.consumer import Fetcher  # The one that Faust's consumer gets.

    assert asyncio.run(waits()) == [50, 1500, 3000, 6000]


def test_the_environment_does_not_redirect_faust(monkeypatch):
    monkeypatch.setenv("BROKER_URL", "kafka://127.0.0.1:3")
    assert with_app(lambda app: [url.port for url in app.conf.broker]) == [1, 2]


def test_a_password_travels_inside_tls_when_that_is_asked_for():
    given = {"sasl.mechanism": "SCRAM-SHA-512", "sasl.username": "u", "sasl.password": "p"}
    auth = credentials_to_aiokafka_auth(credentials({"security.protocol": "SASL_SSL", **given}))
    assert (auth["security_protocol"], auth["sasl_mechanism"]) == ("SASL_SSL", "SCRAM-SHA-512")
    assert (auth["ssl_context"].verify_mode, auth["ssl_context"].check_hostname) == (ssl.CERT_REQUIRED, True)
    assert credentials({}) is None


def test_faust_makes_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with_app(lambda app: app._create_directories())
    assert list(tmp_path.iterdir()) == []
