"""The project's Kafka, for commands that are not `run`."""

from collections.abc import Iterator
from contextlib import contextmanager

from ismstream.config.project import Project
from ismstream.kafka.cluster import Cluster
from ismstream.supervisor.broker import Broker


def configured_cluster(project: Project, local_address: str = "") -> Cluster:
    given = {key: value.get_secret_value() for key, value in (project.settings.kafka or {}).items()}
    return Cluster(project.settings.prefix, given or {"bootstrap.servers": local_address})


def running_cluster(project: Project) -> Cluster | None:
    """None where the local broker is not up."""
    if project.settings.kafka is not None:
        return configured_cluster(project)
    if not (project.home / "kafka").exists():
        return None
    broker = Broker(project.home / "kafka")
    address = broker.claim()
    broker.stop()
    return configured_cluster(project, address) if address else None


@contextmanager
def reached_cluster(project: Project) -> Iterator[Cluster]:
    """A local broker that is not up is started for as long as it is needed."""
    if project.settings.kafka is not None:
        yield configured_cluster(project)
        return
    broker = Broker(project.home / "kafka")
    try:
        if not (address := broker.claim()):
            broker.start()
            broker.wait()
        yield configured_cluster(project, address or broker.address)
    finally:
        broker.stop()
