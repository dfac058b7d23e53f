"""Takes a record's topic, partition, time and headers off the rows, where a sink's mapping has put them."""

from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime
from typing import Any

import pyarrow as pa

from ismstream.config.topic_names import fill_topic, is_own_topic, is_topic_name
from ismstream.databases.values.convert import plain_text
from ismstream.kafka.transactions import Record
from ismstream.model.columns import shown, to_values
from ismstream.model.record_parts import OUT, OUT_HEADER, OUT_PARTITION, OUT_TIME, OUT_TOPIC
from ismstream.model.table_changes import OLD, UNCHANGED

Pair = tuple[bytes | None, bytes | None]  # a key and a value


def without_parts(rows: pa.Table) -> pa.Table:
    parts = [name for name in rows.column_names if name.removeprefix(OLD).removeprefix(UNCHANGED).startswith(OUT)]
    return rows.drop_columns(parts)


def as_bytes(column: pa.ChunkedArray) -> list[bytes | None]:
    """Bytes and texts as they are, and any other value as its text."""
    if (array := column.combine_chunks()).type in (pa.string(), pa.binary()):
        return list(array.cast(pa.binary()).to_pylist())
    texts = (one.isoformat() if isinstance(one, date) else one for one in to_values(array))
    return [one if one is None or isinstance(one, bytes) else plain_text(one).encode() for one in texts]


def _milliseconds(value: Any) -> int:
    """0 leaves the time to the client."""
    if isinstance(value, datetime):
        value = (
            (value.replace(tzinfo=value.tzinfo or UTC) - datetime(1970, 1, 1, tzinfo=UTC))
            // datetime.resolution
            // 1000
        )
    if value is not None and not (type(value) is int and 0 < value < 2**62):
        raise ValueError(f"the time {shown(value)} is no timestamp or count of milliseconds after 1970")
    return value or 0


def _partition(value: Any) -> int:
    if value is not None and not (type(value) is int and 0 <= value < 2**31):
        raise ValueError(f"the partition {shown(value)} is no whole number from 0")
    return -1 if value is None else int(value)


class RecordParts:
    """Of some rows. `rejected` says why some have none."""

    def __init__(self, rows: pa.Table, pattern: str, parameters: Mapping[str, object], prefix: str) -> None:
        self.rejected: dict[int, object] = {}
        self._count, names = rows.num_rows, rows.column_names
        for name in (name for name in names if name.startswith(UNCHANGED + OUT)):
            why = "its record needs a large value that the log has left out. REPLICA IDENTITY FULL would have given it"
            self.rejected |= {row: why for row, is_lacking in enumerate(rows[name].to_pylist()) if is_lacking}
        self._headers = {
            one.removeprefix(OUT_HEADER): as_bytes(rows[one]) for one in names if one.startswith(OUT_HEADER)
        }
        self._times, self._partitions = (
            self._checked(rows, name, read) for name, read in ((OUT_TIME, _milliseconds), (OUT_PARTITION, _partition))
        )
        self.rows_by_topic = self._topics(rows, fill_topic(pattern, parameters), prefix)

    def _checked(self, rows: pa.Table, name: str, read: Any) -> list[int]:
        found = [read(None)] * self._count
        for row, value in enumerate(to_values(rows[name].combine_chunks()) if name in rows.column_names else ()):
            try:
                found[row] = read(value)
            except ValueError as error:
                self.rejected[row] = str(error)
        return found

    def _topics(self, rows: pa.Table, pattern: str, prefix: str) -> dict[str, Sequence[int]]:
        columns = {
            one.removeprefix(OUT_TOPIC): as_bytes(rows[one]) for one in rows.column_names if one.startswith(OUT_TOPIC)
        }
        if not columns:
            return {pattern: range(self._count)}
        by_values: dict[tuple[bytes | None, ...], list[int]] = {}
        for row, values in enumerate(zip(*columns.values(), strict=True)):
            by_values.setdefault(values, []).append(row)
        found: dict[str, Sequence[int]] = {}
        for values, own in by_values.items():
            texts = {name: (value or b"").decode(errors="replace") for name, value in zip(columns, values, strict=True)}
            topic, empty = fill_topic(pattern, {}, texts), [name for name, text in texts.items() if not text]
            if empty:
                self.rejected |= dict.fromkeys(own, f"column {empty[0]}: without a value it names no topic")
            elif not is_topic_name(topic) or is_own_topic(prefix, topic) or topic.startswith("__"):
                self.rejected |= dict.fromkeys(own, f"{shown(topic)} is not a name that a topic may have here")
            else:
                found[topic] = sorted([*found.get(topic, ()), *own])
        return found

    def record(self, row: int, topic: str, pair: Pair) -> Record:
        headers = [(name, values[row]) for name, values in self._headers.items()]
        return Record(topic, *pair, self._partitions[row], self._times[row], headers)
