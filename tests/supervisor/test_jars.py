"""Fetching Kafka, from a Maven repository in a folder."""

import pytest

from ismstream.model.errors import Misconfigured
from ismstream.supervisor import jars


@pytest.fixture
def repository(tmp_path, monkeypatch):
    files = {}
    for path, jar in zip(jars._listed(), jars.kafka_jars(), strict=True):
        files[jar.name] = tmp_path / "maven" / path
        files[jar.name].parent.mkdir(parents=True)
        files[jar.name].symlink_to(jar)
    monkeypatch.setenv("ISMSTREAM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("ISMSTREAM_MAVEN_URL", (tmp_path / "maven").as_uri())
    return files


def test_only_a_damaged_jar_is_fetched_again(repository):
    first, *others = jars.kafka_jars()
    whole = first.read_bytes()
    first.write_bytes(whole[:100])
    for jar in others:
        repository[jar.name].unlink()
    assert jars.kafka_jars()[0].read_bytes() == whole


@pytest.mark.parametrize(("content", "cause"), [(b"something else", "SHA-256"), (None, "No such file")])
def test_jars_that_cannot_be_had_point_to_the_other_ways(repository, content, cause):
    file = next(iter(repository.values()))
    file.unlink()
    if content:
        file.write_bytes(content)
    with pytest.raises(Misconfigured, match=f"{cause}.*docker-compose.*existing cluster"):
        jars.kafka_jars()
