"""Real servers on loopback: containers where a Docker engine answers, else local processes."""

import json
import os
import shutil
import subprocess
import tempfile
import time
import uuid
from contextlib import closing, suppress
from functools import cache, cached_property
from pathlib import Path
from types import MappingProxyType

import psutil
import psycopg
import pymysql
import pytest
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from ismstream.kafka.cluster import Cluster
from ismstream.kafka.topics import Topics
from ismstream.supervisor.broker import Broker, free_port
from ismstream.supervisor.jars import KAFKA_VERSION

QUICK = "ISMSTREAM_TEST_QUICK"
LEFT_OUT = "needs micromamba to install "


def unless_quick():
    if os.environ.get(QUICK):
        pytest.skip("`make quick` starts no process")


def until(condition, seconds=60, what=None):
    """Wait for a true value and return it."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what or condition.__code__}"
        time.sleep(0.05)
    return value


@cache
def has_docker():
    return bool(shutil.which("docker")) and subprocess.run(["docker", "info"], capture_output=True).returncode == 0


def program(name):
    folders = [*sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True), os.environ["PATH"], "/usr/sbin"]
    found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    assert found, f"{name} is not installed; run tests/install-servers"
    return found


def from_conda_forge(name):
    """The folder with the programs that tests/install-servers has fetched."""
    unless_quick()
    home = Path("/opt") if os.geteuid() == 0 else Path.home() / ".cache"
    folder = home / "ismstream-test-servers" / name
    if not (folder / "installed").exists():
        assert not os.environ.get("CI"), f"{name} is not installed; run tests/install-servers"
        pytest.skip(f"{LEFT_OUT}{name}")
    return folder / "bin"


class Container:
    """Keeps its port across a crash, as a restarted server does."""

    def __init__(self, image, ports, command, environment):
        unless_quick()
        from testcontainers.core.container import DockerContainer

        self.container = DockerContainer(image, command=command, env=environment)
        self.container.with_bind_ports(ports[0], ("127.0.0.1", ports[1]))
        self.made = False

    def start(self):
        (self.container.get_wrapped_container() if self.made else self.container).start()
        self.made = True

    def crash(self):
        self.container.get_wrapped_container().kill()
        self.container.get_wrapped_container().wait()

    def stop(self):
        self.container.stop()


class Process:
    def __init__(self, user):
        unless_quick()
        self.folder = Path(tempfile.mkdtemp(prefix="ismstream-test-"))
        self.user = user if os.geteuid() == 0 else None  # Neither server runs as root.
        if self.user:
            shutil.chown(self.folder, self.user)
        self.command, self.process = [], None

    def run(self, *command):
        with (self.folder / "log").open("ab") as log:
            return subprocess.Popen(command, user=self.user, cwd=self.folder, stdout=log, stderr=log)

    def set_up(self, *command):
        assert self.run(*command).wait() == 0, (self.folder / "log").read_text()

    def start(self):
        self.process = self.run(*self.command)

    def crash(self):
        with suppress(psutil.NoSuchProcess):
            main = psutil.Process(self.process.pid)
            main.suspend()
            for process in (children := main.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            main.kill()
            self.process.wait()
            until(lambda: not any(map(is_alive, children)))

    def stop(self):
        self.crash()
        shutil.rmtree(self.folder)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Server:
    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.host.stop()

    def start(self):
        self.host.start()
        until(self.answers, 120, f"{type(self).__name__} to start")

    def crash(self):
        self.host.crash()

    def answers(self):
        with suppress(psycopg.OperationalError, pymysql.OperationalError):
            self.connect().close()
            return True
        return False


class Postgres(Server):
    dialect, user = "postgresql", "postgres"

    def __init__(self, programs=None, **settings):
        self.port = free_port()
        settings = {
            "max_prepared_transactions": 50,
            "max_connections": 200,
            "wal_level": "logical",
            "max_replication_slots": 40,
            **settings,
        }
        options = [f"--{name}={value}" for name, value in settings.items()]
        if has_docker() and not programs:
            self.host = Container("postgres:15", (5432, self.port), options, {"POSTGRES_HOST_AUTH_METHOD": "trust"})
            return
        self.host = Process("nobody")
        initdb, postgres = (programs / name if programs else program(name) for name in ("initdb", "postgres"))
        self.host.set_up(initdb, "-D", "data", "-U", "postgres", "-E", "UTF8", "--no-locale", "--no-sync")
        place = [f"--port={self.port}", "--listen_addresses=127.0.0.1", "--unix_socket_directories="]
        self.host.command = [postgres, "-D", "data", *place, *options]

    def connect(self, database="postgres"):
        options = {"dbname": database, "autocommit": True, "prepare_threshold": None}  # A pooler forgets statements.
        return psycopg.connect(host="127.0.0.1", port=self.port, user=self.user, **options)


class PgBouncer(Server):
    """In transaction mode before a PostgreSQL, whose connections it hands from client to client."""

    dialect, user, connect = Postgres.dialect, Postgres.user, Postgres.connect

    def __init__(self, postgres):
        self.port, self.host, self.behind = free_port(), Process("nobody"), postgres
        (self.host.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port} user={self.user}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\nserver_idle_timeout = 5\n"
        )
        self.host.command = [program("pgbouncer"), "pgbouncer.ini"]


class MariaDb(Server):
    dialect, user = "mysql", "root"
    FOLLOWED = MappingProxyType({"log_bin": "log", "binlog_format": "ROW", "binlog_row_metadata": "FULL"})

    def __init__(self, **settings):
        self.port = free_port()
        settings = {"character_set_server": "utf8mb4", "max_allowed_packet": "64M", **settings}
        options = [f"--{name}={value}" for name, value in settings.items()]
        if has_docker():
            environment = {"MARIADB_ALLOW_EMPTY_ROOT_PASSWORD": "1"}
            self.host = Container("mariadb:10.11", (3306, self.port), options, environment)
            return
        self.host = Process("mysql")
        data = ["--no-defaults", f"--datadir={self.host.folder}/data", f"--tmpdir={self.host.folder}"]
        self.host.set_up(
            program("mariadb-install-db"), *data, "--auth-root-authentication-method=normal", "--skip-test-db"
        )
        place = [f"--port={self.port}", "--bind-address=127.0.0.1", f"--socket={self.host.folder}/socket"]
        self.host.command = [program("mariadbd"), *data, *place, *options]

    def connect(self, database=None):
        # Loading the host's certificates would take most of a short statement's time.
        options = {"database": database, "autocommit": True, "ssl_disabled": True}
        return pymysql.connect(host="127.0.0.1", port=self.port, user=self.user, **options)


class MySql(MariaDb):
    FOLLOWED = MappingProxyType({"binlog_row_metadata": "FULL", "gtid_mode": "ON", "enforce_gtid_consistency": "ON"})

    def __init__(self, **settings):
        mysqld = from_conda_forge("mysql-8.4") / "mysqld"
        self.port, self.host = free_port(), Process("nobody")
        data = ["--no-defaults", f"--datadir={self.host.folder}/data", f"--tmpdir={self.host.folder}"]
        self.host.set_up(mysqld, *data, "--initialize-insecure")
        place = [f"--port={self.port}", "--bind-address=127.0.0.1", f"--socket={self.host.folder}/socket"]
        options = [f"--{name}={value}" for name, value in settings.items()]
        self.host.command = [mysqld, *data, *place, "--mysqlx=off", *options]


class LocalKafka:
    def __init__(self, port, settings):
        unless_quick()
        self.broker = Broker(Path(tempfile.mkdtemp(prefix="ismstream-test-")), port, settings)

    def start(self):
        self.broker.start()
        self.broker.wait()

    def crash(self):
        self.broker.process.kill()
        self.broker.process.wait()

    def stop(self):
        self.crash()
        shutil.rmtree(self.broker.folder)


class Kafka(Server):
    def __init__(self, running_on=None):
        self.port = running_on or free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.cluster = Cluster("tests", {"bootstrap.servers": self.address})
        if running_on:
            return
        if not has_docker():
            self.host = LocalKafka(self.port, {"broker.session.timeout.ms": 6000})
            return
        settings = {
            "NODE_ID": "1",
            "PROCESS_ROLES": "broker,controller",
            "LISTENERS": f"PLAINTEXT://:{self.port},CONTROLLER://:9093",
            "ADVERTISED_LISTENERS": f"PLAINTEXT://{self.address}",
            "CONTROLLER_LISTENER_NAMES": "CONTROLLER",
            "CONTROLLER_QUORUM_VOTERS": "1@localhost:9093",
            "OFFSETS_TOPIC_REPLICATION_FACTOR": "1",
            "TRANSACTION_STATE_LOG_REPLICATION_FACTOR": "1",
            "TRANSACTION_STATE_LOG_MIN_ISR": "1",
            "GROUP_INITIAL_REBALANCE_DELAY_MS": "0",
            "AUTO_CREATE_TOPICS_ENABLE": "false",
        }
        environment = {f"KAFKA_{name}": value for name, value in settings.items()}
        self.host = Container(f"apache/kafka:{KAFKA_VERSION}", (self.port, self.port), None, environment)

    def answers(self):
        return Topics(self.cluster).brokers(timeout=120)

    def records(self, topic):
        """Each key and value that a `read_committed` reader gets from a topic of one partition."""
        return [(message.key(), message.value()) for message in self.messages(topic)]

    def messages(self, topic, partition=0):
        settings = {"group.id": "reader", "isolation.level": "read_committed", "enable.partition.eof": True}
        with closing(Consumer({"bootstrap.servers": self.address, **settings})) as consumer:
            consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING)])
            found = []
            while not (message := consumer.poll(30)).error():
                found.append(message)
            return found

    def new_topic(self, name=None, partitions=1, **settings):
        name = name or f"t{uuid.uuid4().hex[:8]}"
        self.topics.create(name, partitions, 1, {key.replace("_", "."): str(value) for key, value in settings.items()})
        return name

    @cached_property
    def topics(self):
        return Topics(self.cluster)

    @cached_property
    def _producer(self):
        return self.cluster.producer()

    def send(self, topic, *records, **about):
        """Each is a value, or a key and a value. Any but bytes and None is written as JSON."""
        for record in records:
            pair = record if isinstance(record, tuple) else (None, record)
            key, value = (one if one is None or isinstance(one, bytes) else json.dumps(one).encode() for one in pair)
            self._producer.produce(topic, value, key, **about)
        assert self._producer.flush(30) == 0
