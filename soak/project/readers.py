"""Reads each kind of sink through the plain drivers. A row comes with its operation, if it has one."""

import json
from collections import Counter
from dataclasses import dataclass, field

import psycopg
import pymysql
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition

from soak.project.checker import DELETED

DOWN = (psycopg.OperationalError, psycopg.InterfaceError, pymysql.OperationalError, pymysql.InterfaceError)


class TopicReader:
    def __init__(self, address, topic, partitions=1):
        self._topic, self._rows, self._offsets = topic, [], dict.fromkeys(range(partitions), OFFSET_BEGINNING)
        self._settings = {"bootstrap.servers": address, "group.id": "checker", "isolation.level": "read_committed"}
        self._settings |= {"enable.partition.eof": True, "enable.auto.commit": False, "fetch.wait.max.ms": 10}

    def rows(self):
        """Every committed value, up to the end or to a transaction that is open."""
        consumer, unread = Consumer(self._settings | {"log_level": 0}), set(self._offsets)
        try:
            consumer.assign([TopicPartition(self._topic, *place) for place in self._offsets.items()])
            while unread:
                message = consumer.poll(120)
                assert message is not None, f"{self._topic} cannot be read"
                if not (error := message.error()):
                    self._offsets[message.partition()] = message.offset() + 1
                    self._rows += [json.loads(message.value())] if message.value() else []
                elif error.code() == KafkaError._PARTITION_EOF:
                    unread.discard(message.partition())
        finally:
            consumer.close()
        return self._rows


def _change(row):
    if (operation := row.get("_operation")) == "delete":
        return (row["id"], DELETED, None), operation
    return (int(row["id"]), int(row["version"]), int(row["amount"])), operation


def _lines(path):
    try:
        return [_change(json.loads(line)) for line in path.read_text().split("\n")[:-1]]
    except FileNotFoundError:
        return []


class Sink:
    def committed(self):
        """The rows of every block that it has committed, whether or not a reader sees them yet."""
        return self.read()


@dataclass
class Table(Sink):
    config: dict
    database: object
    is_ordered: bool = False  # It has the column `arrival`.
    keeps_history = False

    def read(self):
        query = f"select id, version, amount from {self.config['table']}" + " order by arrival" * self.is_ordered
        try:
            return [(row, None) for row in self.database.run(query)]
        except (psycopg.errors.UndefinedTable, pymysql.ProgrammingError):
            return []


@dataclass
class File(Sink):
    config: dict
    path: object
    keeps_history = is_ordered = True

    def read(self):
        return _lines(self.path)


class JobFile(File):
    """A job commits its blocks to a work file, and publishes that at its end. One such sink is in a directory."""

    def committed(self):
        # Read in the order in which the rows move, since the job may be publishing them.
        waiting = [row for work in self.path.parent.glob(".ismstream-job-*.tmp") for row in _lines(work)]
        published = self.read()
        return published + list((Counter(waiting) - Counter(published)).elements())

    def has_rows_of(self, work):
        published = set(self.read())
        return [row in published for row in _lines(work)]


@dataclass
class Topic(Sink):
    config: dict
    address: str
    keeps_history = is_ordered = True
    _reader: TopicReader = field(init=False)

    def __post_init__(self):
        self._reader = TopicReader(self.address, self.config["topic"])

    def read(self):
        return [_change(row) for row in self._reader.rows()]
