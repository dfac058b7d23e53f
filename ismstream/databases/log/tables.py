"""The tables whose changes a log holds, as the schema history keeps them."""

from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from ismstream.model.cascades import Name, Reference


class LogColumn(NamedTuple):
    name: str
    number: int  # which a rename keeps. 0 if the log has shown a column that the catalog cannot place.
    type: Any  # in the dialect's own terms
    modifier: int
    version: str = ""  # changes with every ALTER of the column
    default: str | None = None  # that the rows from before the column have
    collation: str = ""
    nullable: bool = True
    label_ids: str = ""  # one for each label, between spaces. A rename keeps them.
    labels: tuple[str, ...] = ()


class Partition(NamedTuple):
    """What holds rows. A plain table is its own only partition."""

    oid: int
    sql: str
    file: int  # changes when the rows are rewritten
    membership: str | None  # None while its changes are not logged. It changes when they are again.
    fault: tuple[str, str] | None = None  # why it cannot be followed, and the statement or the sentence that mends that


@dataclass(frozen=True)
class LogTable:
    oid: int
    schema: str
    name: str
    sql: str
    columns: tuple[LogColumn, ...]
    last_number: int  # of any column that it has had
    key: tuple[str, ...]
    is_full: bool  # whether the log has whole old rows
    partitions: tuple[Partition, ...]
    parents: tuple[int, ...] = ()  # the tables that its foreign keys refer to
    generated: tuple[str, ...] = ()  # columns that the log leaves out
    references: tuple[Reference, ...] = ()  # its foreign keys whose actions the log leaves out

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "LogTable":
        own = {name: tuple(stored[name]) for name in ("key", "parents", "generated")}
        columns = tuple(LogColumn(*facts)._replace(labels=tuple(labels)) for *facts, labels in stored["columns"])
        partitions = tuple(Partition(*partition) for partition in stored["partitions"])
        own["references"] = tuple(map(Reference.from_json, stored["references"]))
        return cls(**{**stored, **own, "columns": columns, "partitions": partitions})

    @property
    def place(self) -> Name:
        return self.schema, self.name

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]


def parents_first(tables: list[LogTable]) -> list[LogTable]:
    by_oid = {table.oid: table for table in tables}
    graph = {table.oid: set(table.parents) & by_oid.keys() - {table.oid} for table in tables}
    while True:
        try:
            return [by_oid[oid] for oid in TopologicalSorter(graph).static_order()]
        except CycleError as error:
            parent, child = error.args[1][:2]
            graph[child].discard(parent)
