"""The peers. Each starts against a locked source, and its clock runs from the moment the lock is released."""

import os
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

from benchmarks.bench import NAMES, Stopwatch
from ismstream.kafka.topics import Topics
from ismstream.supervisor.broker import free_port
from tests.connect import connect_command, worker_settings
from tests.servers import program, until

DLT = ("dlt[postgres,parquet,sqlalchemy]==1.31.0", "connectorx==0.4.6", "adbc-driver-postgresql==1.13.0", "pymysql")
_CACHE = user_cache_path("ismstream") / "peers"
_WAITING = "select 1 from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'"


@contextmanager
def _started(source, command, folder, settle=0, **options):
    """Gives the process, and what stops its clock."""
    lock, launched = source.begin("lock table orders"), time.monotonic()
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, **options)
    try:
        until(lambda: process.poll() is not None or source.run(_WAITING), 180)
        start_up = time.monotonic() - launched
        time.sleep(settle)
        lock.execute("commit")
        stopwatch = Stopwatch(process.pid)
        yield process, lambda: stopwatch.stop(start_up)
    except BaseException:
        print((folder / "log").read_text()[-4000:])
        raise
    finally:
        process.kill()
        process.wait()
        lock.connection.close()


def _to_the_end(source, command, **options):
    with tempfile.TemporaryDirectory() as folder, _started(source, command, Path(folder), **options) as (process, stop):
        assert process.wait() == 0
        return stop()


def pipe(_, source, target):
    script = '"$0" -Xqc "copy orders to stdout" "$1" | "$0" -Xqc "copy copy from stdin" "$2"'
    return _to_the_end(source, ["sh", "-c", script, program("psql"), source.url, target.url])


def staged_upsert(source, target):
    settings = ", ".join(f"{name} = excluded.{name}" for name in NAMES[1:])
    steps = (
        "create temp table staged (like copy)",
        "copy staged from stdin",
        f"insert into copy select * from staged on conflict (seq) do update set {settings}",
    )
    script = '"$0" -Xqc "copy orders to stdout" "$1" | "$0" -Xq -v ON_ERROR_STOP=1 -c "$3" -c "$4" -c "$5" "$2"'
    return _to_the_end(source, ["sh", "-c", script, program("psql"), source.url, target.url, *steps])


@cache
def _dlt_python():
    python = _CACHE / "dlt/bin/python"
    subprocess.run([sys.executable, "-m", "venv", _CACHE / "dlt"], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *DLT], check=True)
    return python


def dlt(_, source, target, file_format):
    """Parquet is loaded through ADBC, and CSV through COPY."""
    command = [
        _dlt_python(),
        "-P",
        Path(__file__).with_name("dlt_pipeline.py"),
        source.url,
        target.url.replace("@", ":x@") if target.dialect == "postgresql" else target.url,
        file_format,
    ]
    with tempfile.TemporaryDirectory() as data:
        settings = {
            "DLT_DATA_DIR": data,
            "RUNTIME__DLTHUB_TELEMETRY": "false",
            "DATA_WRITER__DISABLE_COMPRESSION": "true",
        }
        return _to_the_end(source, command, env=os.environ | settings)


def connect_files(bench, source, target, name, batch):
    driver = {"postgresql": "postgresql://{}?reWriteBatchedInserts=true", "mysql": "mariadb://{}?useBulkStmts=true"}
    return {
        "worker": {
            **worker_settings(bench.kafka, free_port()),
            "producer.batch.size": 2**19,
            "producer.linger.ms": 50,
            "producer.compression.type": "lz4",
            "consumer.max.poll.records": batch,
            "consumer.max.partition.fetch.bytes": 2**23,
        },
        "sink": {
            "name": f"{name}-sink",
            "connector.class": "io.debezium.connector.jdbc.JdbcSinkConnector",
            "topics": f"{name}.public.orders",
            "connection.url": "jdbc:" + driver[target.dialect].format(f"127.0.0.1:{target.server.port}/{target.name}"),
            "connection.username": target.server.user,
            "connection.password": "" if target.dialect == "mysql" else "x",
            "collection.name.format": "copy",
            "insert.mode": "insert",
            "batch.size": batch,
            "use.time.zone": "UTC",
            "dialect.postgres.unnest.insert.enabled": "true",
        },
        "source": {
            "name": f"{name}-source",
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "database.hostname": "127.0.0.1",
            "database.port": source.server.port,
            "database.user": source.server.user,
            "database.dbname": source.name,
            "topic.prefix": name,
            "table.include.list": "public.orders",
            "plugin.name": "pgoutput",
            "snapshot.mode": "initial_only",
            "snapshot.fetch.size": batch,
            "max.batch.size": batch,
            "max.queue.size": 4 * batch,
            "poll.interval.ms": 20,
            # Without Debezium's envelope, a record is what a polling JDBC source would send.
            "transforms": "row",
            "transforms.row.type": "io.debezium.transforms.ExtractNewRecordState",
        },
    }


def connect(bench, source, target, batch=10_000):
    name, [last], topics = (
        f"c{uuid.uuid4().hex[:8]}",
        source.column("select max(seq) from orders"),
        Topics(bench.kafka.cluster),
    )
    topics.create(f"{name}.public.orders", 1, 1, {})
    with tempfile.TemporaryDirectory() as folder:
        command = connect_command(Path(folder), connect_files(bench, source, target, name, batch))
        with _started(source, command, Path(folder), settle=8) as (process, stop), closing(target.connect()) as link:
            cursor, found = link.cursor(), None
            while found != (last,):
                assert process.poll() is None and "unrecoverable" not in Path(folder, "log").read_text()
                time.sleep(0.05)
                cursor.execute("select max(seq) from copy")
                found = cursor.fetchone()
            result = stop()
    topics.delete([f"{name}.public.orders"], [f"connect-{name}-sink"])
    return result
