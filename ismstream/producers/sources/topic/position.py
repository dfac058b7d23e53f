"""How far each partition has been read, and what is known about the topics' records at that place."""

import zlib
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ismstream.model.columns import ColumnType
from ismstream.state.records import Position


def delete_mark(partition: int, key: bytes | None) -> int:
    """Enough to know the tombstone that follows, and too little to give a private key away."""
    return partition << 16 | zlib.crc32(key or b"") & 0xFFFF


@dataclass(frozen=True)
class TopicOffsets:
    id: str  # which changes when the topic is deleted and made again
    next: list[int]  # by partition
    deleted: list[int] = field(default_factory=list)  # for each partition whose last record was a delete, its mark
    made_after: int = 0  # Rows up to this serial were of an earlier topic of this name.

    def moved(self, offsets: dict[int, int], deleted: list[int] | None = None) -> "TopicOffsets":
        """Without `deleted`, no record has been read on the way."""
        now = [offsets.get(partition, offset) for partition, offset in enumerate(self.next)]
        kept = (
            self.deleted
            if deleted is None
            else sorted([*(one for one in self.deleted if one >> 16 not in offsets), *deleted])
        )
        return replace(self, next=now, deleted=kept)


@dataclass(frozen=True)
class Offset:
    topics: dict[str, TopicOffsets] = field(default_factory=dict)
    version: int = 0  # of the schema history; 0 while nothing is known
    has_begun: bool = False  # Topics that come later are read from their start.
    is_adopted: bool = False  # An operator has accepted that records are gone.

    @classmethod
    def of(cls, position: Position) -> "Offset":
        stored = position.offset or {}
        return cls(
            **{**stored, "topics": {name: TopicOffsets(**one) for name, one in stored.get("topics", {}).items()}}
        )

    def at(self, position: Position, serial: int | None = None) -> Position:
        return replace(position, serial=position.serial if serial is None else serial, offset=asdict(self))

    def with_topic(self, name: str, offsets: TopicOffsets) -> "Offset":
        return replace(self, topics={**self.topics, name: offsets})


@dataclass(frozen=True)
class Shape:
    """What a topic's records have been like, so that a block has all columns whichever records are in it."""

    columns: dict[str, ColumnType] = field(default_factory=dict)
    key: tuple[str, ...] = ()
    origin: tuple[str, str, str] = ("", "", "")  # the connector, database and schema that Debezium's envelope names
    private: tuple[str, ...] | None = None  # the omitted and masked fields that were met; None before any value
    has_other_key: bool = False  # Its records' key of one value is not the sinks' key column.

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "columns": [[name, asdict(type_)] for name, type_ in self.columns.items()]}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Shape":
        columns = {name: ColumnType(**{**own, "labels": tuple(own["labels"])}) for name, own in stored["columns"]}
        private = None if stored["private"] is None else tuple(stored["private"])
        return cls(columns, tuple(stored["key"]), tuple(stored["origin"]), private, stored["has_other_key"])
