"""Runs a task of any kind outside a block's commit, and keeps the connections that it needs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from functools import cached_property

from confluent_kafka import Producer

from ismstream.config.project import Project
from ismstream.config.task import PostTask
from ismstream.databases.pool import Databases
from ismstream.files.charset import Charset
from ismstream.files.connection import StoreConnection
from ismstream.files.names import fill_name, locate, temp_path
from ismstream.files.stores.store import Store
from ismstream.kafka.cluster import Cluster
from ismstream.kafka.topics import Topics
from ismstream.model.dates import Pattern
from ismstream.model.errors import Misconfigured
from ismstream.model.handlers import load_handler
from ismstream.model.hashing import short_hash
from ismstream.model.parameters import Parameters, fill
from ismstream.tasks.calls import call_http, call_kafka, message_of
from ismstream.tasks.command import run_here, run_there
from ismstream.tasks.sql import run_sql


class TaskRunner:
    def __init__(self, project: Project, service: str, databases: Databases, cluster: Cluster) -> None:
        self._project = project
        self._replication = project.services[service].topic.replication
        self._databases = databases
        self._cluster = cluster
        self._connections: dict[str, StoreConnection] = {}
        self._topics: set[str] = set()

    @cached_property
    def _producer(self) -> Producer:
        return self._cluster.producer()

    def _use(self, name: str, servers: Sequence[str]) -> AbstractContextManager[Store]:
        """Of a system with fallbacks, the server that has the block's file."""
        if name not in self._connections:
            self._connections[name] = StoreConnection(name, self._project.settings.store(name), self._project.folder)
        own = [address.key for address in self._connections[name].system.addresses]
        return self._connections[name].use(next((server for server in servers if server in own), None))

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()

    def run(
        self, task: PostTask, parameters: Parameters, moment: Callable[[Pattern], datetime], servers: Sequence[str]
    ) -> None:
        """`moment` gives what a date pattern in a file's name shows, and `servers` have the block's files."""
        folder, system = self._project.folder, str(task.system)
        if task.is_sql:
            with self._databases.get(system, self._project.settings.database(system)).session() as session:
                run_sql(task, parameters, session)
        elif task.command:
            arguments = [fill(argument, parameters) for argument in task.command]
            if task.system:
                with self._use(system, servers) as store:
                    run_there(arguments, task.timeout, system, store)
            else:
                run_here(arguments, task.timeout, folder)
        elif task.url:
            call_http(task, parameters, message_of(task, parameters, folder))
        elif task.topic:
            if task.topic not in self._topics:
                Topics(self._cluster).create(task.topic, -1, self._replication, {})
                self._topics.add(task.topic)
            call_kafka(task.topic, parameters, message_of(task, parameters, folder), self._producer)
        elif task.file:
            self._write(task, fill_name(task.file, parameters, moment), parameters, servers)
        else:
            load_handler(str(task.handler), folder)(dict(parameters))

    def _write(self, task: PostTask, name: str, parameters: Parameters, servers: Sequence[str]) -> None:
        charset = Charset(task.encoding)
        try:
            data = charset.mark + charset.encode(fill(task.content, parameters))
        except ValueError as error:
            raise Misconfigured(f"its content {error}", "Change its encoding.") from None
        with self._use(str(task.system), servers) as store:
            path = locate(store, name)
            if not store.system.rename:
                store.put(path, data)
                return
            # The same name on every attempt, so that the last one takes away what a crash has left.
            temp = temp_path(store, path, short_hash(parameters["IDEMPOTENCY_KEY"]))
            store.put(temp, data)
            store.ensure_directory(path.rpartition("/")[0])
            store.rename(temp, path)
