"""A real schema registry: Apicurio's, from Maven Central, through its Confluent-compatible API."""

import hashlib
import tarfile
from contextlib import suppress
from pathlib import Path

import httpx
from filelock import FileLock
from platformdirs import user_cache_path

from ismstream.supervisor.broker import free_port
from ismstream.supervisor.jars import download
from tests.servers import Process, Server, program

_ARCHIVE = "io/apicurio/apicurio-registry-app/2.3.1.Final/apicurio-registry-app-2.3.1.Final-all.tar.gz"
_SHA_256 = "be3a1b4358cf0e4a1b11a8a4dca04ea9c25f575fb70a9fc93d3f2df0f8fbbfd8"


def _jar():
    folder = user_cache_path("ismstream-test-servers", ensure_exists=True)
    with FileLock(folder / "registry.lock"):
        if not (folder / "registry").exists():
            assert (failure := download([_ARCHIVE], folder, "Fetching a schema registry")) is None, failure
            archive = folder / Path(_ARCHIVE).name
            assert hashlib.sha256(archive.read_bytes()).hexdigest() == _SHA_256
            with tarfile.open(archive) as packed:
                packed.extractall(folder / "unpacking", filter="data")
            (folder / "unpacking").rename(folder / "registry")
            archive.unlink()
    return next((folder / "registry").glob("*runner.jar"))


class Registry(Server):
    def __init__(self):
        self.port, self.host = free_port(), Process(None)
        self.url = self.url_at(self.port)
        place = ["-Dquarkus.http.host=127.0.0.1", f"-Dquarkus.http.port={self.port}"]
        self.host.command = [program("java"), "-Xmx256m", "-XX:TieredStopAtLevel=1", *place, "-jar", _jar()]

    def url_at(self, port):
        return f"http://127.0.0.1:{port}/apis/ccompat/v6"

    def call(self, method, path, **content):
        return httpx.request(method, self.url + path, json=content or None, trust_env=False).raise_for_status().json()

    def answers(self):
        with suppress(httpx.HTTPError):
            return self.call("GET", "/subjects") is not None
        return False
