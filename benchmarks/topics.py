"""A topic of orders into PostgreSQL, beside Debezium's JDBC sink in Kafka Connect. Debezium fills the topic too."""

import os
import tempfile
import time
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from benchmarks.bench import FINGERPRINT, NAMES, Stopwatch, compare, peak
from benchmarks.peers.followers import kafka_connect
from benchmarks.peers.others import connect_files
from ismstream.kafka.topics import Topics
from tests.connect import as_avro
from tests.log.follower import drop_slots
from tests.registry import Registry
from tests.rig import Rig
from tests.servers import until

MILLION = 1_000_000


def _last(target, wanted):
    """Waits for a serial, and returns when the first row was seen."""
    first_at = None
    with closing(target.connect()) as connection:
        while (found := connection.execute("select max(seq) from copy").fetchone()[0]) != wanted:
            first_at = first_at or (found and time.monotonic())
            time.sleep(0.05)
    return first_at


@contextmanager
def _filled(bench, source, rows, form, registry):
    """Gives the topic, and the files for a Connect that reads it."""
    name, topics = f"{source.name}{form}", Topics(bench.kafka.cluster)
    files = partial(connect_files, bench, source, name=name, batch=10_000)
    converters = as_avro(registry) if form == "avro" else {}
    topics.create(topic := f"{name}.public.orders", 1, 1, {"retention.bytes": "-1"})
    own = files(source)
    with kafka_connect({"worker": own["worker"], "source": own["source"] | converters}):
        until(lambda: time.sleep(1) or topics.bounds(topic, 0)[1] == rows, 1800)
    drop_slots(source)

    def for_sink(target):
        own = files(target)
        return {"worker": own["worker"], "sink": own["sink"] | converters | {"name": target.name}}

    yield topic, for_sink
    topics.delete([topic], ["none"])


def _checked(bench, source, target):
    columns = ", ".join(NAMES)
    assert target.run(FINGERPRINT.format(columns, "copy")) == source.run(FINGERPRINT.format(columns, "orders"))
    bench.drop(target)


def _connect(bench, source, rows, for_sink):
    """Its clock starts when its first batch has been committed."""
    with kafka_connect(for_sink(target := bench.target())):
        first_at = _last(target, rows)
        seconds = time.monotonic() - first_at
    _checked(bench, source, target)
    return seconds


def _ours(bench, source, rows, topic, form, registry):
    """Its clock starts at `task resume`, before a consumer is made."""
    with tempfile.TemporaryDirectory(prefix="ismstream-benchmark-") as folder:
        rig, target = Rig(Path(folder), bench.kafka), bench.target()
        rig.environment, rig.forks = dict(os.environ), False
        rig.configure(schema_registry=registry.url)
        rig.systems(target=target)
        rig.topic_service(topic, source={"format": form}, sinks={"copy": {"table": "copy"}})
        rig.cli("task", "pause", "orders")
        run = rig.start()
        try:
            roles = {role: run.child(role) for role in ("producer", "processor", "sink")}
            time.sleep(5)
            before = {role: sum(one.cpu_times()[:2]) for role, one in roles.items()}
            rig.operate(lambda operator: operator.resume())
            stopwatch = Stopwatch(run.process.pid)
            _last(target, rows)
            result = stopwatch.stop()
            result.role_seconds = {role: sum(one.cpu_times()[:2]) - before[role] for role, one in roles.items()}
            result.megabytes = {role: peak(one.pid) for role, one in roles.items()}
        finally:
            run.kill()
    _checked(bench, source, target)
    return result


def topic_backlog(bench):
    """A million orders in a topic, as JSON with schemas and as Avro, beside Connect's JDBC sink"""
    source, registry = bench.orders(MILLION, server=bench.logical), bench.enter_context(Registry())
    for form in ("json", "avro"):
        with _filled(bench, source, MILLION, form, registry) as (topic, for_sink):
            ours, theirs = compare(
                MILLION,
                3,
                ismstream=partial(_ours, bench, source, MILLION, topic, form, registry),
                connect=partial(_connect, bench, source, MILLION, for_sink),
            )
        print(f"  {form}: {ours / theirs:.2f} times Connect", flush=True)


def topic_memory(bench):
    """Peak memory for a topic of one million and of four million orders"""
    registry, totals = bench.enter_context(Registry()), {"json": [], "avro": []}
    for rows in (MILLION, 4 * MILLION):
        source = bench.orders(rows, server=bench.logical)
        for form, own in totals.items():
            with _filled(bench, source, rows, form, registry) as (topic, _):
                sizes = _ours(bench, source, rows, topic, form, registry).megabytes
            own.append(sum(sizes.values()))
            print(
                f"  {form}, {rows:,} rows, MB:",
                ", ".join(f"{role} {size:.0f}" for role, size in sizes.items()),
                flush=True,
            )
        bench.drop(source)
    print("  " + "; ".join(f"{form}: {large / small:.2f} times the memory" for form, (small, large) in totals.items()))
