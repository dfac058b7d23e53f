"""Makes the rows of a block from one topic's records. `changes.py` builds on it for Debezium's envelope."""

import base64
import json
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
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
from ismstream.model.expressions import Evaluator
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
    deleted: list[int] = field(default_factory=list)  # the marks of deletes that end a partition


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
        """`deleted` marks the deletes with which the partitions ended before these."""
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
        shape = replace(shape, has_other_key=shape.has_other_key or self._has_other_key(gathered, records, shape))
        keys = self._keys(records) if self._config.key or deletes or KEY in self._parts else None
        if keys is not None and (self._config.key or deletes):
            needed = is_kept if self._config.key else is_tombstone
            self._refuse_tombstones(keys, is_tombstone & (not self._config.key), shape, problems)
            self._add_keys(gathered, keys, needed, info, shape, problems)
        columns, shape = self._finished(gathered, shape, problems)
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

    def truncates(self, records: Records) -> bool:
        return False

    def _refuse_tombstones(self, keys: Keys, is_tombstone: Mask, shape: Shape, problems: Reasons) -> None:
        """Those whose key does not say which row of the sinks it means."""
        for place in np.flatnonzero(is_tombstone).tolist() if self._key_inputs else ():
            names = {name.casefold() for name in keys.names[place]}
            if (shape.has_other_key and names) or not (
                self._key_inputs <= names if names else len(self._key_inputs) < 2
            ):
                problems[place] = "its key is not the sinks' key, so it cannot be told which row to delete"

    @cached_property
    def _key_inputs(self) -> set[str]:
        """The fields that the sinks' keys are made of."""
        texts = [(sink.columns or {}).get(name, name) for sink in self._sinks if not sink.handler for name in sink.key]
        inputs = (
            [text.strip('"')] if re.fullmatch(r'\w+|"[^"]*"', text) else Evaluator(None).parse("key", text).names
            for text in texts
        )
        return {name.casefold() for names in inputs for name in names if not name.startswith("#")}

    def _keys(self, records: Records) -> Keys:
        return Keys(self._decoder, records.keys, self._config.key_format)

    def _with_private(self, shape: Shape, gathered: RecordColumns, info: TableInfo) -> Shape:
        if not gathered.names:
            return shape
        met = {name for name in gathered.names if self._privacy.hides(info, name)}
        known = {*shape.columns, *(shape.private or ())}
        for names in gathered.schemas if self._privacy else ():
            gone = sorted(name for name in known - names if self._privacy.hides(info, name))
            if gone and (new := sorted(name for name in names - known if not self._privacy.hides(info, name))):
                raise Misconfigured(
                    f"a schema lacks the private field {gone[0]}, which may have been renamed to {new[0]}",
                    "Add the new name to source.omit or source.mask, or remove the old one.",
                )
            known |= names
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

    def _finished(self, gathered: RecordColumns, shape: Shape, problems: Reasons) -> tuple[dict[str, Typed], Shape]:
        """A schema says that a column is gone, and JSON without one does not."""
        known = shape.columns
        if gathered.has_all:
            known = {name: type_ for name, type_ in known.items() if name in gathered.types()}
        columns = gathered.columns(
            known | {name: one for name, one in self._types.declared.items() if name not in known}
        )
        folded = {name.casefold()[:63]: name for name in known}  # PostgreSQL cuts a name there.
        for name in [name for name in columns if name not in known and name not in self._types.declared]:
            places = positions_of(columns[name][1].is_valid()) if problems or name.casefold()[:63] in folded else []
            if twin := folded.get(name.casefold()[:63]):
                problems |= dict.fromkeys(places, f"its field {name} would share a column with {twin}")
            if twin or (places and all(place in problems for place in places)):  # A bad record makes no column.
                del columns[name]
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
        only = () if self._config.has_changes else self._config.key
        for piece in keys.pieces:
            gathered.add(piece, (needed & is_struct)[piece.places], self._types.maker(info, shape), only)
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

    def _has_other_key(self, gathered: RecordColumns, records: Records, shape: Shape) -> bool:
        """Whether one of the first records has one value in a key column of the sinks, and another in its own key."""
        if self._config.key or not self._key_inputs:
            return False
        first = records.only(range(min(_COMPARED, len(records))))
        own, columns = Keys(self._decoder, first.keys, self._config.key_format), gathered.columns({})
        fields = RecordColumns(
            len(first), {}, lambda name: name.casefold() not in self._key_inputs or name not in columns
        )
        for piece in own.pieces:
            fields.add(piece, has_fields(piece), self._types.maker(table_of(records.topic, shape), shape))
        for field_name, (_, array) in fields.columns({}).items():
            if pc.not_equal(as_text(array), as_text(columns[field_name][1][: len(array)])).true_count:
                return True
        if not (name := self._key_column and match_name(self._key_column, columns)):
            return False
        type_, values = columns[name]
        keys = declared(list(own.texts), TEXT if type_ == UNKNOWN else type_, refused := Reasons())[1]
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
            column = self._key_column if any(keys.texts) else None  # that a key of one value fills
            private += [column] if column and column != KEY and self._privacy.hides(info, column) else []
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
