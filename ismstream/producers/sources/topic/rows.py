"""Makes the rows of a block from one topic's records. `changes.py` builds on it for Debezium's envelope."""

import base64
import json
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from hashlib import md5
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ismstream.config.log import LogSink
from ismstream.config.topic import TopicSource
from ismstream.databases.values.text import as_text
from ismstream.kafka.records.decoder import Decoder
from ismstream.kafka.records.plain_json import UNKNOWN, declared
from ismstream.kafka.records.values import Reasons, Typed
from ismstream.model.columns import OPERATION, PROBLEM, SERIAL, ColumnType, make_table, match_name, positions_of
from ismstream.model.errors import Misconfigured
from ismstream.model.record_parts import HEADERS, KEY, OFFSET, PARTITION, TIME, TOPIC, UNREAD_VALUE
from ismstream.model.table_changes import NUMBER, TEXT, Columns, Mask, Numbers, TableInfo
from ismstream.producers.privacy import Privacy
from ismstream.producers.row_set import RowSet
from ismstream.producers.source import SourceContext
from ismstream.producers.sources.topic.columns import RecordColumns, has_fields, is_there
from ismstream.producers.sources.topic.consumer import Records
from ismstream.producers.sources.topic.field_types import FieldTypes
from ismstream.producers.sources.topic.keys import Keys, readable
from ismstream.producers.sources.topic.position import Shape

_UNAVAILABLE = b"__debezium_unavailable_value"
_WORD, _BASE64 = _UNAVAILABLE.decode(), base64.b64encode(_UNAVAILABLE).decode()
_UUID = str(uuid.UUID(bytes=md5(_UNAVAILABLE, usedforsecurity=False).digest(), version=3))
# What Debezium writes for a large value that the log has left out, by the column's type.
_PLACEHOLDERS = pa.array(
    [_WORD]
    + [
        json.dumps(one, separators=(",", ":"))
        for one in ([_WORD], [_BASE64], [_UUID], list(_UNAVAILABLE), {_WORD: _WORD})
    ]
)
_COMPARED = 20
_DEFAULT_SCHEMAS = ("", "public", "dbo")


def placeholders_in(array: pa.Array) -> pa.Array | None:
    """None if there is none."""
    if array.type not in (pa.string(), pa.binary()):
        return None
    found = pc.is_in(array, _PLACEHOLDERS.cast(array.type))
    return found if found.true_count else None


def has_placeholder(value: bytes | None) -> bool:
    return any(form in (value or b"") for form in (_UNAVAILABLE, _BASE64.encode(), _UUID.encode(), b"95,95,100,101,98"))


def table_of(topic: str, shape: Shape) -> TableInfo:
    """A topic's table is the last part of its name."""
    _, database, schema = shape.origin
    name = topic.rstrip(".").rpartition(".")[2]
    return TableInfo(database, schema or database, name, schema in _DEFAULT_SCHEMAS, shape.key, not shape.key)


@dataclass
class Made:
    """A block's rows, with the serials after a given one."""

    rows: RowSet | None
    shape: Shape
    count: int  # of the records, which may be only the first of those that were given
    problems: Reasons
    deleted: list[int] = field(default_factory=list)  # partitions whose last record is a delete


class RowMaker:
    """The same records, after the same shape, always give the same rows."""

    def __init__(self, context: SourceContext, config: TopicSource, decoder: Decoder) -> None:
        self._config = config
        self._decoder = decoder
        self._privacy = Privacy(config)
        self._types = FieldTypes(context, config)
        self._sinks = [
            one
            for sink in context.service.sinks.values()
            for one in (sink.variants if isinstance(sink, LogSink) else [sink])
        ]
        named = repr([(sink.mapping, sink.key, sink.errors) for sink in self._sinks]).lower()
        self._parts = [part for part in (KEY, HEADERS, TIME) if part in named]
        self.partition_counts: dict[str, int] = {}

    def _gatherer(self, records: Records, info: TableInfo, problems: Reasons) -> RecordColumns:
        return RecordColumns(len(records), problems, lambda name: self._privacy.omits(info, name))

    def make(self, records: Records, shape: Shape, after: int, deleted: Sequence[int] = ()) -> Made:
        """`deleted` are the partitions whose last record before these was a delete."""
        decoded, info = self._decoder.decode(records.values), table_of(records.topic, shape)
        problems, is_tombstone = decoded.problems, np.ones(len(records), np.bool_)
        gathered = self._gatherer(records, info, problems)
        for piece in decoded.pieces:
            is_tombstone[piece.places] = ~(is_value := is_there(piece.values))
            is_row = has_fields(piece)
            problems |= dict.fromkeys(piece.places[is_value & ~is_row].tolist(), "its value has no fields")
            gathered.add(piece, is_row & ~np.isin(piece.places, list(problems)), self._types.maker(info, shape))
        is_tombstone[list(problems)] = False
        is_kept = ~is_tombstone if self._config.tombstones == "ignore" else np.ones(len(records), np.bool_)
        is_tombstone &= is_kept
        deletes = is_tombstone.any() and any(sink.key or OPERATION in repr(sink.mapping) for sink in self._sinks)
        shape = self._with_private(shape, gathered, info)
        shape = replace(shape, has_other_key=shape.has_other_key or self._has_other_key(gathered, records))
        keys = self._keys(records) if self._config.key or deletes or KEY in self._parts else None
        if keys is not None and (self._config.key or deletes):
            needed = is_kept if self._config.key else is_tombstone
            self._add_keys(gathered, keys, needed, info, shape, problems)
        columns, shape = self._finished(gathered, shape)
        for name, (_, array) in columns.items():
            for place in positions_of(found) if (found := placeholders_in(array)) is not None else ():
                problems[place] = (
                    f"field {name}: Debezium has left the value out. Read its envelope, with format: debezium"
                )
        places = np.flatnonzero(is_kept)
        operations = pa.array(["insert", "delete"]).take(pa.array(is_tombstone[places].astype(np.int8)))
        own = [*((name, *column) for name, column in columns.items()), *self._record_parts(records, keys, info)]
        own += self._problem_columns(records, problems) if problems else []
        own = (
            own
            if len(places) == len(records)
            else [(name, type_, array.take(pa.array(places))) for name, type_, array in own]
        )
        serials = range(after + 1, after + 1 + len(places))
        rows = make_table(
            [(SERIAL, NUMBER, pa.arange(serials.start, serials.stop)), (OPERATION, TEXT, operations), *own]
        )
        return Made(RowSet(rows, SERIAL, serials) if serials else None, shape, len(records), problems)

    def _keys(self, records: Records) -> Keys:
        return Keys(self._decoder, records.keys, self._config.key_format)

    def _with_private(self, shape: Shape, gathered: RecordColumns, info: TableInfo) -> Shape:
        if not gathered.names:
            return shape
        met = {name for name in gathered.names if self._privacy.hides(info, name)}
        return replace(shape, private=tuple(sorted(met.union(shape.private or ()))))

    def check_privacy(self, shapes: Mapping[str, Shape]) -> None:
        """Once records have shown their fields."""
        further = (KEY, HEADERS, *self._types.declared)
        found = [
            (table_of(topic, one), [*one.columns, *one.private, *further])
            for topic, one in shapes.items()
            if one.private is not None
        ]
        try:
            self._privacy.check(found) if found else None
        except Misconfigured as error:
            error.remedy = "Correct the name. If only some records have the field, list it in source.columns."
            raise

    def _finished(self, gathered: RecordColumns, shape: Shape) -> tuple[dict[str, Typed], Shape]:
        """A schema says that a column is gone, and JSON without one does not."""
        known = shape.columns
        if gathered.has_all:
            known = {name: type_ for name, type_ in known.items() if name in gathered.types()}
        columns = gathered.columns(
            known | {name: one for name, one in self._types.declared.items() if name not in known}
        )
        shape = replace(shape, columns={name: type_ for name, (type_, _) in columns.items()})
        # A column that is created before its field has had a value can take any.
        return {name: (TEXT if type_ == UNKNOWN else type_, array) for name, (type_, array) in columns.items()}, shape

    @property
    def _key_column(self) -> str | None:
        """That a key of one value fills."""
        keys = {self._config.key} if self._config.key else {sink.key for sink in self._sinks if sink.key}
        if len(keys) != 1 or len(key := keys.pop()) != 1:
            return None
        names = {(sink.columns or {}).get(key[0], key[0]).strip('"') for sink in self._sinks if sink.key}
        return key[0] if self._config.key else names.pop() if len(names) == 1 else None

    def _add_keys(
        self,
        gathered: RecordColumns,
        keys: Keys,
        needed: Mask,
        info: TableInfo,
        shape: Shape,
        problems: Reasons,
    ) -> None:
        """Fills the columns of these records from their keys."""
        shape = replace(shape, columns=shape.columns | gathered.types())
        problems |= {place: why for place, why in keys.problems.items() if needed[place]}
        needed = needed & ~np.isin(np.arange(len(needed)), list(problems))
        has_all, is_struct = gathered.has_all, np.array(list(map(bool, keys.names)), np.bool_)
        for piece in keys.pieces:
            gathered.add(piece, (needed & is_struct)[piece.places], self._types.maker(info, shape))
        gathered.has_all = has_all
        places = np.flatnonzero(needed & ~is_struct)
        if not len(places) or (column := self._key_column) == KEY or (KEY in self._parts and column is None):
            return
        name = column and (match_name(column, shape.columns) or column)
        if name is None or (shape.has_other_key and not self._config.key):
            problems |= dict.fromkeys(
                places.tolist(), "it cannot be told which column its key is. Name it in source.key"
            )
            return
        problems |= {place: "it has no key" for place in places.tolist() if keys.texts[place] is None}
        type_, reasons = self._types.declared.get(name) or shape.columns.get(name, UNKNOWN), Reasons()
        values = declared([keys.texts[place] for place in places], TEXT if type_ == UNKNOWN else type_, reasons)
        problems |= {int(places[row]): f"its key, as {name}: {why}" for row, why in reasons.items()}
        gathered.put(name, places, values)

    def _has_other_key(self, gathered: RecordColumns, records: Records) -> bool:
        """Whether one of the first records has one value in the sinks' key column, and another as its own key."""
        if self._config.key or not (name := self._key_column and match_name(self._key_column, gathered.types())):
            return False
        texts = Keys(
            self._decoder, records.only(range(min(_COMPARED, len(records)))).keys, self._config.key_format
        ).texts
        type_, values = gathered.columns({})[name]
        keys = declared(list(texts), TEXT if type_ == UNKNOWN else type_, refused := Reasons())[1]
        differs = pc.not_equal(as_text(keys), as_text(values[: len(keys)]))
        return bool(differs.true_count) or any(values[place].is_valid for place in refused)

    def _record_parts(self, records: Records, keys: Keys | None, info: TableInfo) -> Columns:
        parts: Columns = [
            (PARTITION, NUMBER, pa.array(records.partitions)),
            (OFFSET, NUMBER, pa.array(records.offsets)),
        ]
        parts.append((TOPIC, TEXT, pa.repeat(records.topic, len(records))))
        if KEY in self._parts:
            keys = cast(Keys, keys)
            private = [name for names in set(keys.names) for name in names if self._privacy.hides(info, name)]
            if private and not self._privacy.hides(None, KEY):
                raise Misconfigured(f'"{KEY}" would show the private field {private[0]}', f'Mask "{KEY}" too.')
            parts.append((KEY, TEXT, keys.as_column()))
        if HEADERS in self._parts:
            listed = (dict(message.headers() or ()) for message in records.messages)
            texts = [
                json.dumps(
                    {name: readable(value) if isinstance(value, bytes) else value for name, value in one.items()},
                    ensure_ascii=False,
                )
                for one in listed
            ]
            parts.append((HEADERS, ColumnType("json"), pa.array(texts, pa.string())))
        if TIME in self._parts:
            times: Numbers = np.array([message.timestamp()[1] for message in records.messages], np.int64)
            is_none = (times < 0) | (times >= 253_402_300_800_000)  # beyond the year 9999
            type_ = ColumnType("timestamptz", scale=3)
            parts.append((TIME, type_, pa.array(np.where(is_none, 0, times) * 1000, type_.arrow, mask=is_none)))
        return parts

    def _problem_columns(self, records: Records, problems: Reasons) -> Columns:
        """The value itself stays out where it may hold a private field."""
        places = range(len(records))
        reasons = [f"{records.origin(at)} cannot be read: {problems[at]}" if at in problems else None for at in places]
        values = [records.values[at] if at in problems and not self._privacy else None for at in places]
        return [
            (PROBLEM, TEXT, pa.array(reasons, pa.string())),
            (UNREAD_VALUE, ColumnType("binary"), pa.array(values, pa.binary())),
        ]
