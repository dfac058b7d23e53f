"""Three ways to follow a database's log. Each is entered with equal tables at both ends, and is then at work."""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks.peers.others import connect_files
from ismstream.kafka.topics import Topics
from tests.connect import connect_command
from tests.log.follower import drop_slots
from tests.rig import Rig
from tests.servers import until


def sender(source):
    """The server's process that sends the log."""
    streaming = (
        "select pid from pg_stat_replication join pg_replication_slots on pid = active_pid "
        "where database = current_database() and state = 'streaming'"
    )
    return psutil.Process(until(lambda: source.column(streaming), 180)[0])


@contextmanager
def project(bench, origin, target, **service):
    with tempfile.TemporaryDirectory(prefix="ismstream-benchmark-") as folder:
        rig = Rig(Path(folder), bench.kafka)
        rig.environment, rig.forks = dict(os.environ), False
        rig.systems(source=origin, target=target)
        rig.log_service(**service)
        try:
            yield rig
        finally:
            for run in rig.runs:
                run.kill()
            drop_slots(origin)


@contextmanager
def ismstream(bench, source, target, _tables=()):
    with project(bench, source, target, source={"initial_load": False}, sinks={"copy": {}}) as rig:
        run = rig.start()
        until(lambda: rig.status()["serial"], 120)
        yield {role: run.child(role) for role in ("producer", "processor", "sink")}


@contextmanager
def subscriber(_bench, source, target, _tables):
    source.run("create publication p for all tables", "select pg_create_logical_replication_slot('s', 'pgoutput')")
    options = "create_slot = false, copy_data = false"
    target.run(f"create subscription s connection '{source.url}' publication p with ({options})")
    try:
        yield {}
    finally:
        target.run("alter subscription s disable", "alter subscription s set (slot_name = none)", "drop subscription s")
        drop_slots(source)


def jdbc_sink(files, topics):
    """For tables with keys. Like a mirror, it writes only each key's last state in a batch."""
    keyed = {"insert.mode": "upsert", "primary.key.mode": "record_key", "delete.enabled": "true"}
    # Its faster way through arrays fails on a timestamp without a zone, which only the orders lack.
    keyed |= {
        "use.reduction.buffer": "true",
        "dialect.postgres.unnest.insert.enabled": topics[0].endswith(".public.orders"),
    }
    return files["sink"] | keyed | {"topics": ",".join(topics), "collection.name.format": "${source.table}"}


@contextmanager
def kafka_connect(files):
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("wb") as log:
        process = subprocess.Popen(connect_command(Path(folder), files), cwd=folder, stdout=log, stderr=log)
        try:
            yield psutil.Process(process.pid)
        except BaseException:
            print(Path(folder, "log").read_text()[-4000:])
            raise
        finally:
            process.kill()
            process.wait()


@contextmanager
def debezium(bench, source, target, tables):
    files, topics = connect_files(bench, source, target, source.name, 10_000), Topics(bench.kafka.cluster)
    names = [f"{source.name}.public.{table}" for table in tables]
    for name in names:
        topics.create(name, 1, 1, {})
    own = {key: value for key, value in files["source"].items() if not key.startswith(("transforms", "table."))}
    try:
        with kafka_connect(
            files | {"sink": jdbc_sink(files, names), "source": own | {"snapshot.mode": "no_data"}}
        ) as java:
            yield {"Connect": java}
    finally:
        drop_slots(source)
        topics.delete(names, [f"connect-{source.name}-sink"])
