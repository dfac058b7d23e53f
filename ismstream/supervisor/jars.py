"""Apache Kafka's jars: fetched once into the user's cache, and verified before every use."""

import hashlib
import http.client
import os
import shutil
import subprocess
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path
from rich.console import Console
from rich.progress import track
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_fixed

from ismstream.model.errors import Misconfigured

KAFKA_VERSION = "4.3.2"
_NETWORK_ERRORS = (OSError, http.client.HTTPException)
_POM = """<project><modelVersion>4.0.0</modelVersion>
<groupId>ismstream</groupId><artifactId>jars</artifactId><version>1</version>
<dependencies>{}</dependencies></project>"""


def _listed() -> dict[str, str]:
    lines = resources.files(__package__).joinpath("kafka-jars.sha256").read_text().splitlines()
    return {path: digest for digest, path in (line.split() for line in lines if not line.startswith("#"))}


def cache_folder() -> Path:
    return Path(os.environ.get("ISMSTREAM_CACHE") or user_cache_path("ismstream"))


def kafka_jars() -> list[Path]:
    folder = cache_folder() / f"kafka-{KAFKA_VERSION}"
    folder.mkdir(parents=True, exist_ok=True)
    digests = _listed()
    files = {path: folder / Path(path).name for path in digests}

    def missing() -> list[str]:
        return [
            path
            for path, file in files.items()
            if not file.exists() or hashlib.sha256(file.read_bytes()).hexdigest() != digests[path]
        ]

    with FileLock(folder / "lock"):
        if wanted := missing():
            title = f"Fetching Apache Kafka {KAFKA_VERSION}"
            cause = download(wanted, folder, title) or "a download does not have the expected SHA-256 sum"
            # Maven knows the mirrors and proxies in its settings.xml.
            if (wanted := missing()) and not os.environ.get("ISMSTREAM_MAVEN_URL") and shutil.which("mvn"):
                _ask_maven(wanted, folder)
            if wanted := missing():
                raise Misconfigured(
                    f"Kafka's jars cannot be had ({Path(wanted[0]).name}): {cause}",
                    "Set ISMSTREAM_MAVEN_URL to a mirror of Maven Central, use docker-compose.yml, or name an "
                    "existing cluster in ismstream.yaml: kafka: {bootstrap.servers: 'host:9092'}.",
                )
    return list(files.values())


def download(paths: list[str], folder: Path, title: str) -> str | None:
    """Fetch files from Maven Central or its mirror. Returns the cause of a failure."""
    from jgo.constants import MAVEN_CENTRAL_URL

    repository = (os.environ.get("ISMSTREAM_MAVEN_URL") or MAVEN_CENTRAL_URL).rstrip("/")

    @retry(
        retry=retry_if_exception_type(_NETWORK_ERRORS),
        stop=stop_after_attempt(3),
        wait=wait_fixed(0.5),
        reraise=True,
    )
    def fetch(path: str) -> None:
        with urllib.request.urlopen(f"{repository}/{path}", timeout=30) as answer:
            (folder / Path(path).name).write_bytes(answer.read())

    with ThreadPoolExecutor(6) as pool:
        try:
            list(track(pool.map(fetch, paths), title, len(paths), console=Console(stderr=True)))
        except (*_NETWORK_ERRORS, ValueError) as error:
            pool.shutdown(cancel_futures=True)
            return type(error).__name__ if "@" in repository else str(error)
    return None


def _ask_maven(paths: list[str], folder: Path) -> None:
    dependencies = "".join(
        f"<dependency><groupId>{'.'.join(group)}</groupId><artifactId>{artifact}</artifactId>"
        f"<version>{version}</version></dependency>"
        for *group, artifact, version, _ in (path.split("/") for path in paths)
    )
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "pom.xml").write_text(_POM.format(dependencies))
        options = ["-DexcludeTransitive", "-DoverWriteReleases", f"-DoutputDirectory={folder}"]
        subprocess.run(["mvn", "-q", "-B", "dependency:copy-dependencies", *options], cwd=scratch, capture_output=True)
