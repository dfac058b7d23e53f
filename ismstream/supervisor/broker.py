"""`kafka: local`: one real Apache Kafka node in KRaft mode, on loopback."""

import base64
import logging
import os
import random
import shutil
import socket
import subprocess
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from ismstream.kafka.cluster import MAX_MESSAGE
from ismstream.model.errors import Misconfigured, WrongCall
from ismstream.model.parent_death import dying_with_parent
from ismstream.supervisor.jars import KAFKA_VERSION, kafka_jars
from ismstream.supervisor.java import java

log = logging.getLogger("ismstream")
_START_SECONDS = 120
# Small and quick to start. A broker moves bytes, and gains little from the optimizing compiler.
_JVM = (
    "-Xmx512m",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-Xshare:auto",
    "-XX:-UsePerfData",
    "-Dlog4j2.level=WARN",
)
_SETTINGS = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.listener.names": "CONTROLLER",
    "log.dirs": "data",
    "auto.create.topics.enable": "false",
    "group.initial.rebalance.delay.ms": 0,
    "offsets.topic.num.partitions": 1,
    "offsets.topic.replication.factor": 1,
    "transaction.state.log.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "socket.request.max.bytes": MAX_MESSAGE + 2**20,
    "log.segment.bytes": 2**27,
    "log.retention.bytes": 2**30,
    "log.cleaner.dedupe.buffer.size": 2**22,
    # After a kill the node must wait this long for its own earlier registration to lapse.
    "broker.session.timeout.ms": 3000,
    "broker.heartbeat.interval.ms": 300,
}


def free_port() -> int:
    """Below the range of outgoing connections, so that none takes the port while its server restarts."""
    while True:
        port = random.SystemRandom().randrange(20000, 32000)
        if reserve(port):
            return port


def reserve(port: int) -> bool:
    """Keep every process from choosing this port again in the minute that its server may take to listen.

    A closed connection holds the port in TIME_WAIT, which only a socket with SO_REUSEADDR may bind, as servers do.
    """
    with socket.socket() as listener:
        try:
            listener.bind(("127.0.0.1", port))
        except OSError:
            return False
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.listen()
        with socket.create_connection(("127.0.0.1", port)):
            listener.accept()[0].close()
    return True


def _is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


class Broker:
    """The Java process of a project's own Kafka. A lock file lets only one process run it."""

    def __init__(self, folder: Path, port: int | None = None, settings: Mapping[str, object] | None = None) -> None:
        self.folder = folder
        self.port = port or free_port()
        self.process: subprocess.Popen[bytes] | None = None
        self.cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")  # for a new folder
        self._settings = settings or {}
        folder.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(folder / "lock")

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"

    def claim(self) -> str | None:
        """Take the folder, or return the address of the broker that has it."""
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            return (self.folder / "address").read_text()
        (self.folder / "address").write_text(self.address)
        self._end_orphan()
        if not _is_free(self.port):
            raise WrongCall(f"port {self.port} is in use", "Choose another.")
        return None

    def _end_orphan(self) -> None:
        """Outside Linux a broker outlives a killed `run`, and holds the data."""
        with suppress(OSError, ValueError, psutil.Error):
            orphan = psutil.Process(int((self.folder / "pid").read_text()))
            if "kafka.Kafka" in orphan.cmdline() and Path(orphan.cwd()) == self.folder.resolve():
                orphan.kill()
                orphan.wait(10)

    def _run(self, *arguments: str) -> subprocess.Popen[bytes]:
        class_path = os.pathsep.join(map(str, kafka_jars()))
        with (self.folder / "broker.log").open("ab") as output:
            return subprocess.Popen(
                dying_with_parent(java(), *_JVM, *arguments),
                cwd=self.folder,
                env={**os.environ, "CLASSPATH": class_path},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def start(self) -> None:
        """Returns at once; `wait` returns when it listens."""
        controller = f"127.0.0.1:{free_port()}"
        settings = {
            **_SETTINGS,
            "controller.quorum.voters": f"1@{controller}",
            "listeners": f"PLAINTEXT://{self.address},CONTROLLER://{controller}",
            **self._settings,
        }
        (self.folder / "server.properties").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        with suppress(FileNotFoundError):
            (self.folder / "broker.log").replace(self.folder / "broker.log.1")
        # The mark is made last, so that a formatting that was cut short is done again.
        if not (formatted := self.folder / "data" / "formatted").exists():
            shutil.rmtree(self.folder / "data", ignore_errors=True)
            if self._run(
                "kafka.tools.StorageTool", "format", f"--cluster-id={self.cluster_id}", "-c", "server.properties"
            ).wait():
                raise self._failure()
            formatted.touch()
        self.process = self._run("kafka.Kafka", "server.properties")
        (self.folder / "pid").write_text(str(self.process.pid))
        log.info("started Apache Kafka %s on %s (process %d)", KAFKA_VERSION, self.address, self.process.pid)

    def is_listening(self) -> bool:
        """Raises if the broker has died."""
        if self.process is None or self.process.poll() is not None:
            raise self._failure()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def wait(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not self.is_listening():
            if time.monotonic() > deadline:
                raise self._failure()
            time.sleep(0.05)

    def keep_alive(self) -> None:
        if self.process is not None and self.process.poll() is not None:
            log.warning("Kafka has ended with status %d; restarting it", self.process.returncode)
            self.start()

    def _failure(self) -> Misconfigured:
        file = self.folder / "broker.log"
        lines = [line for line in file.read_text(errors="replace").splitlines() if line.strip() and line[0] != "\t"]
        return Misconfigured(
            f"the local Kafka did not start: {lines[-1][:300] if lines else 'it printed nothing'}",
            f"See {file}. If its data is damaged, delete {self.folder}: lost blocks are read from the source again.",
        )

    def stop(self) -> None:
        if self.process is not None:
            self.process.terminate()
            try:
                self.process.wait(20)
            except subprocess.TimeoutExpired:
                self.process.kill()
                self.process.wait()
            self.process = None
        self._lock.release()
