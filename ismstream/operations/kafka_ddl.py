"""`ismstream ddl --kafka`: the topics and ACLs that an administrator must provide, as commands of Kafka's own tools."""

import re
import shlex
from collections.abc import Iterator

from ismstream.config.log import LogSink
from ismstream.config.project import Project
from ismstream.config.service import Service
from ismstream.config.topic import TopicSource
from ismstream.config.topic_names import as_glob, fill_topic
from ismstream.kafka.cluster import Cluster, source_cluster
from ismstream.sinks.topic.target import CHECKPOINT_SETTINGS
from ismstream.supervisor.clusters import configured_cluster


class _Commands:
    """For one cluster."""

    def __init__(self, cluster: Cluster) -> None:
        self._server = ["--bootstrap-server", cluster.address]

    def topic(self, name: str, partitions: int | None, replication: int | None, settings: dict[str, str]) -> str:
        words = ["kafka-topics.sh", *self._server, "--create", "--if-not-exists", "--topic", name]
        words += ["--partitions", str(partitions)] if partitions else []
        words += ["--replication-factor", str(replication)] if replication else []
        return shlex.join(
            [*words, *(word for key, value in settings.items() for word in ("--config", f"{key}={value}"))]
        )

    def acl(self, kind: str, pattern: str, *operations: str) -> str:
        """A pattern is granted as far as its first wildcard."""
        fixed = re.match(
            r"(?:[\w-]|\\?\.(?![*+]))*" if pattern.startswith("^") else r"[^*?]*", pattern.removeprefix("^")
        )
        name = fixed[0].replace("\\", "") if fixed and "|" not in pattern else ""
        words = [f"--{kind}", name or "*", *["--resource-pattern-type", "prefixed"] * (name not in ("", pattern))]
        words += [word for operation in operations for word in ("--operation", operation)]
        return f'{shlex.join(["kafka-acls.sh", *self._server, "--add", *words])} --allow-principal "User:$KAFKA_USER"'


def kafka_ddl(project: Project) -> Iterator[str]:
    """Nothing is asked of the cluster. A local broker needs none of it."""
    lines: list[str] = []
    if project.settings.kafka is not None and project.needs_kafka:
        own = _Commands(cluster := configured_cluster(project))
        for name, service in project.services.items():
            lines += _of_service(own, cluster, name, service)
        lines.append(own.acl("topic", f"{cluster.prefix}.*", "Read", "Write", "Describe", "DescribeConfigs"))
        lines.append(own.acl("group", f"{cluster.prefix}.*", "Read"))
    for service in project.services.values():
        if isinstance(source := service.source, TopicSource) and (source.system or project.settings.kafka):
            other = _Commands(cluster := source_cluster(project.settings, source.system, None))
            lines += [other.acl("topic", pattern, "Read", "Describe") for pattern in source.topic]
            lines.append(other.acl("group", source.group or f"{cluster.prefix}.*", "Read"))
            lines.append(other.acl("group", f"{cluster.prefix}.*", "Read"))
    if lines:
        yield "# Kafka. Set KAFKA_USER to the project's principal, and add --command-config as the cluster needs."
    yield from dict.fromkeys(lines)


def _of_service(own: _Commands, cluster: Cluster, name: str, service: Service) -> Iterator[str]:
    replication = service.topic.replication
    for topic in () if service.is_direct else (cluster.source_topic(name), cluster.routed_topic(name)):
        yield own.topic(topic, service.partitions, replication, service.topic.config)
    written = [task.topic for task in (*getattr(service, "pre_tasks", ()), *service.post_tasks) if task.topic]
    for sink in (sink for sink in service.sinks.values() if sink.topic):
        yield own.topic(cluster.checkpoint_topic(name, str(sink.topic)), 1, replication, CHECKPOINT_SETTINGS[-1])
        yield own.acl("transactional-id", f"{cluster.prefix}.*", "Write")
        written += [str(one.topic) for one in (sink.variants if isinstance(sink, LogSink) else [sink])]
    for topic in (as_glob(fill_topic(one, {"SERVICE_ID": name})) for one in written):
        yield (
            f"# and each topic {topic} that {name} will write"
            if "*" in topic
            else own.topic(topic, None, replication, {})
        )
        yield own.acl("topic", topic, "Write", "Describe", "DescribeConfigs")
