"""A real Kafka Connect worker with Debezium's connectors and Apicurio's Avro converter, all from Maven Central."""

import shutil
import subprocess
import tarfile
import tempfile
import zipfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import httpx
from filelock import FileLock
from platformdirs import user_cache_path

from ismstream.supervisor.broker import free_port
from ismstream.supervisor.jars import KAFKA_VERSION, download
from tests.servers import program, unless_quick, until

DEBEZIUM, APICURIO = "3.6.0.Final", "2.3.1.Final"
JSON = "org.apache.kafka.connect.json.JsonConverter"
_AVRO = "io.apicurio.registry.utils.converter.AvroConverter"
_POM = """<project><modelVersion>4.0.0</modelVersion><groupId>b</groupId><artifactId>b</artifactId><version>1</version>
<dependencies>{}</dependencies></project>"""
_CONNECTORS = [f"debezium-connector-{kind}" for kind in ("postgres", "mysql", "jdbc")]


@cache
def _home():
    home = user_cache_path("ismstream-test-servers", ensure_exists=True) / f"connect-{KAFKA_VERSION}-{DEBEZIUM}"
    with FileLock(home.with_name("connect.lock")):
        if not (home / "whole").exists():
            shutil.rmtree(home, ignore_errors=True)
            _install(home)
            (home / "whole").touch()
    return home


def _from_maven(folder, *wanted, without=()):
    folder.mkdir(parents=True)
    names = "<groupId>{}</groupId><artifactId>{}</artifactId>"
    exclusions = "".join(f"<exclusion>{names.format(*one)}</exclusion>" for one in without)
    entry = f"<dependency>{names}<version>{{}}</version><exclusions>{exclusions}</exclusions></dependency>"
    (folder / "pom.xml").write_text(_POM.format("".join(entry.format(*one) for one in wanted)))
    command = [program("mvn"), "-q", "-B", "dependency:copy-dependencies", "-DoutputDirectory=."]
    subprocess.run([*command, "-DincludeScope=runtime"], cwd=folder, check=True)


def _install(home):
    _from_maven(
        home / "lib", ("org.apache.kafka", "connect-runtime", KAFKA_VERSION), ("org.slf4j", "slf4j-simple", "1.7.36")
    )
    # The first needs a library that Maven Central lacks, and the worker has the others.
    without = [
        ("io.apicurio", "apicurio-registry-serdes-jsonschema-serde"),
        ("org.apache.kafka", "*"),
        ("org.slf4j", "*"),
    ]
    _from_maven(home / "plugins/avro", ("io.apicurio", "apicurio-registry-utils-converter", APICURIO), without=without)
    # Without this entry, Connect would find the converter only by a slow search of all classes.
    with zipfile.ZipFile(home / "plugins/avro/services.jar", "w") as jar:
        jar.writestr("META-INF/services/org.apache.kafka.connect.storage.Converter", _AVRO)
    archives = [f"io/debezium/{name}/{DEBEZIUM}/{name}-{DEBEZIUM}-plugin.tar.gz" for name in _CONNECTORS]
    assert (failure := download(archives, home, "Fetching Debezium")) is None, failure
    for file in (home / Path(path).name for path in archives):
        with tarfile.open(file) as archive:
            archive.extractall(home / "plugins", filter="data")
        file.unlink()


def worker_settings(kafka, port):
    return {
        "bootstrap.servers": kafka.address,
        "listeners": f"http://127.0.0.1:{port}",
        "plugin.path": _home() / "plugins",
        "plugin.discovery": "service_load",
        "offset.storage.file.filename": "offsets",
        "key.converter": JSON,
        "value.converter": JSON,
    }


def connect_command(folder, files, *options):
    """The first of the files has the worker's settings, and each other one a connector's."""
    for file, settings in files.items():
        (folder / f"{file}.properties").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    java = [program("java"), "-Xmx2g", "-XX:+UseParallelGC", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", *options]
    command = [*java, "-cp", f"{_home()}/lib/*", "org.apache.kafka.connect.cli.ConnectStandalone"]
    return command + [f"{file}.properties" for file in files]


def as_avro(registry):
    """A connector's settings for keys and values in Confluent's wire format."""
    own = {"url": registry.url.replace("ccompat/v6", "registry/v2"), "auto-register": "true", "find-latest": "false"}
    own |= {"as-confluent": "true", "use-id": "contentId", "headers.enabled": "false"}
    own = {f".apicurio.registry.{key}": value for key, value in own.items()} | {"": _AVRO}
    return {f"{part}.converter{key}": value for part in ("key", "value") for key, value in own.items()}


def debezium_source(database, prefix, **settings):
    """Underscores in the settings' names stand for dots."""
    server = database.server
    own = {"database.hostname": "127.0.0.1", "database.port": server.port, "database.user": server.user}
    if database.dialect == "postgresql":
        own |= {"connector.class": "io.debezium.connector.postgresql.PostgresConnector", "plugin.name": "pgoutput"}
        own |= {"database.dbname": database.name, "slot.name": prefix, "publication.name": prefix}
    else:
        own |= {"connector.class": "io.debezium.connector.mysql.MySqlConnector", "database.server.id": free_port()}
        own |= {"database.include.list": database.name, "include.schema.changes": "false"}
        own |= {"schema.history.internal": "io.debezium.relational.history.MemorySchemaHistory"}
    own |= {"topic.creation.default.replication.factor": 1, "topic.creation.default.partitions": 2}
    return (
        own
        | {"topic.prefix": prefix, "poll.interval.ms": 50}
        | {key.replace("_", "."): one for key, one in settings.items()}
    )


class Connect:
    def __init__(self, kafka):
        unless_quick()
        self._folder, port = Path(tempfile.mkdtemp(prefix="ismstream-test-")), free_port()
        self.url = f"http://127.0.0.1:{port}"
        settings = worker_settings(kafka, port) | {"offset.flush.interval.ms": 1000}
        self._command = connect_command(self._folder, {"worker": settings}, "-XX:TieredStopAtLevel=1")

    def __enter__(self):
        with (self._folder / "log").open("wb") as log:
            self._process = subprocess.Popen(self._command, cwd=self._folder, stdout=log, stderr=log)

        def answers():
            assert self._process.poll() is None, (self._folder / "log").read_text()[-3000:]
            with suppress(httpx.HTTPError):
                return self.call("GET", "/health")

        until(answers, 180, "Kafka Connect")
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._folder)

    def call(self, method, path, content=None):
        answer = httpx.request(method, self.url + path, json=content, trust_env=False, timeout=90)
        if answer.status_code == 400:
            raise ValueError(answer.text)
        return answer.raise_for_status().content and answer.json()

    def add(self, name, config):
        self.call("PUT", f"/connectors/{name}/config", {key: str(value) for key, value in config.items()})

    def check(self, *names):
        """Returns True, so that a wait can end at a connector's failure."""
        for name in names:
            for task in self.call("GET", f"/connectors/{name}/status")["tasks"]:
                assert task["state"] != "FAILED", task["trace"][-6000:]
        return True

    def stop(self, name):
        self.call("PUT", f"/connectors/{name}/stop")
        until(lambda: not self.call("GET", f"/connectors/{name}/status")["tasks"], what=f"{name} to stop")

    def clear(self):
        for name in self.call("GET", "/connectors"):
            self.call("DELETE", f"/connectors/{name}")
