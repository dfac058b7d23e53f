"""Makes a block of changes from one topic's records in Debezium's envelope."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ismstream.kafka.records.decoder import Piece
from ismstream.kafka.records.values import Reasons, Typed
from ismstream.model.columns import positions_of
from ismstream.model.table_changes import (
    DELETE,
    FLAG,
    INSERT,
    NUMBER,
    OLD,
    READ,
    SCHEMA,
    TRUNCATE,
    UNCHANGED,
    UPDATE,
    Columns,
    Mask,
    Numbers,
    TableInfo,
    chosen,
    make_changes,
)
from ismstream.producers.row_set import ChangeSet
from ismstream.producers.sources.topic.columns import either, has_fields, is_there, member
from ismstream.producers.sources.topic.consumer import Records
from ismstream.producers.sources.topic.position import Shape, delete_mark
from ismstream.producers.sources.topic.rows import Made, RowMaker, placeholders_in, table_of

_NOTHING, _TOMBSTONE, _UNKNOWN = -1, -2, -3
_OPERATIONS = {"r": READ, "c": INSERT, "u": UPDATE, "d": DELETE, "t": TRUNCATE, "m": _NOTHING}


def _values(piece: Piece | None, *path: str) -> list[Any]:
    """Empty where the schema has no such field."""
    for name in path:
        piece = piece and member(piece, name)
    if piece is None or not isinstance(values := piece.values, pa.Array | list):
        return []
    return values if isinstance(values, list) else list(values.to_pylist())


def _text(value: object) -> str:
    return value if type(value) is str else ""


def _refuse_moves(pieces: Sequence[Piece], updates: Mask, key: Sequence[str], problems: Reasons) -> None:
    """Debezium makes a delete and an insert only of a change to its own key. The old row would stay."""
    for piece in (piece for piece in pieces if updates[piece.places].any()):
        for name in key:
            images = (_values(piece, image, name) for image in ("before", "after"))
            for place, before, after in zip(piece.places.tolist(), *images, strict=False):
                if updates[place] and before != after:
                    why = "Leave source.key out, and give the sinks that key"
                    problems[place] = f"it changes {name}, which is in source.key and is not Debezium's key. {why}"


class _Envelopes:
    """What each of some records says, but for its rows."""

    def __init__(self, pieces: Sequence[Piece], count: int, problems: Reasons) -> None:
        self.operations: Numbers = np.full(count, _TOMBSTONE)
        self.has_before, self.has_after = np.zeros(count, np.bool_), np.zeros(count, np.bool_)
        self.times: Numbers = np.full(count, -1)
        origins: dict[tuple[str, ...], int] = {}  # with the place of the first record of each
        for piece in pieces:
            words = _values(piece, "op") or [None] * len(piece.places)
            own = [_OPERATIONS.get(word, _UNKNOWN) if isinstance(word, str) else _UNKNOWN for word in words]
            self.operations[piece.places] = np.where(is_there(piece.values), own, _TOMBSTONE)
            for mask, image in ((self.has_before, member(piece, "before")), (self.has_after, member(piece, "after"))):
                mask[piece.places] = has_fields(image) if image else False
            if times := _values(source := member(piece, "source"), "ts_ms"):
                self.times[piece.places] = [at if type(at) is int and 0 <= at < 2**47 else -1 for at in times]
            said = (_values(source, name) or repeat(None) for name in ("connector", "db", "schema"))
            texts = zip(piece.places.tolist(), *(map(_text, values) for values in said), strict=False)
            for place, *origin in texts:
                if any(origin) and place < origins.get(tuple(origin), count):
                    origins[tuple(origin)] = place
        firsts = sorted(origins, key=origins.__getitem__)
        self.origin = (firsts[0][0].replace("mariadb", "mysql"), firsts[0][1], firsts[0][2]) if firsts else None
        self.other_origin = origins[firsts[1]] if firsts[1:] else None  # the first record of another table
        is_whole = (self.operations != _UNKNOWN) & (self.has_after | ~np.isin(self.operations, (READ, INSERT, UPDATE)))
        for place in np.flatnonzero(~is_whole).tolist():
            problems.setdefault(place, "it is not in Debezium's envelope. For rows as they are, write format: json")
        self.operations[list(problems)] = _NOTHING


class ChangeMaker(RowMaker):
    """A table's key is that of its records. One without is taken to have whole old rows, as Debezium's has."""

    def make(self, records: Records, shape: Shape, after: int, deleted: Sequence[int] = ()) -> Made:
        decoded, keys = self._decoder.decode(records.values), self._keys(records)
        envelopes = _Envelopes(decoded.pieces, len(records), problems := decoded.problems)
        operations, is_row = envelopes.operations, np.isin(envelopes.operations, (READ, INSERT, UPDATE, DELETE))
        own_keys = [(at, keys.names[at] or self._config.key) for at in np.flatnonzero(is_row).tolist()]
        # A block has one key and one origin. Another begins the next block.
        if other := next((at for at, names in own_keys if names != own_keys[0][1]), envelopes.other_origin):
            return self.make(records.only(range(other)), shape, after, deleted)
        key = own_keys[0][1] if own_keys else shape.key or next(filter(None, keys.names), self._config.key)
        shape = replace(shape, key=key, origin=envelopes.origin or shape.origin)
        info, last = table_of(records.topic, shape), records.last_places
        ends_deleted = [delete_mark(one, records.keys[at]) for one, at in last.items() if operations[at] == DELETE]
        is_tombstone = self._tombstones(records, operations, deleted)
        operations = np.where(is_tombstone, DELETE, operations)
        self._refuse_unclear(records, envelopes, is_tombstone, info, problems)
        if key == self._config.key:
            _refuse_moves(decoded.pieces, (operations == UPDATE) & envelopes.has_before, key, problems)

        new, old = (self._gatherer(records, info, problems) for _ in range(2))
        untyped, is_delete = self._types.maker(info, shape), operations == DELETE
        for piece in decoded.pieces:
            own = operations[piece.places]
            if image := member(piece, "after"):
                new.add(image, (own >= READ) & (own < DELETE), untyped)
            if (image := member(piece, "before")) and not key:
                new.add(image, (own == DELETE) & envelopes.has_before[piece.places], untyped)
                old.add(image, (own == UPDATE) & envelopes.has_before[piece.places], untyped)
        shape = self._with_private(shape, new, info)
        new.has_all |= bool(envelopes.has_after.any())
        if key:
            lacks_key = not set(key) <= new.types().keys()
            needed = (operations >= READ) & (operations <= DELETE) if lacks_key else is_delete
            self._add_keys(new, keys, needed, info, shape, problems)
        columns, shape = self._finished(new, shape, problems)
        for name, (_, array) in columns.items():
            for place in positions_of(found) if (found := placeholders_in(array)) is not None else ():
                if operations[place] in (READ, INSERT):
                    problems[place] = f"field {name}: Debezium has left the value out of a row whose key has changed"
        own_columns = self._with_images(columns, old.columns({}), (operations == UPDATE) & envelopes.has_before)

        is_bad = np.isin(np.arange(len(records)), list(problems))
        is_kept = (operations >= READ) | is_bad
        serials, times = after + np.cumsum(is_kept), envelopes.times
        nulls = pa.nulls(len(records), NUMBER.arrow)
        commits = [nulls, nulls, pa.array(times * 1000, pa.timestamp("us", "UTC"), mask=times < 0)]
        parts, tables = self._record_parts(records, keys, info), {}
        if (is_kept & ~is_bad).any():
            changes = make_changes(info, serials, np.maximum(operations, 0), commits, [*own_columns, *parts])
            tables[info.label] = chosen(changes, np.flatnonzero(is_kept & ~is_bad))
        if problems:
            unread = [*parts[:3], *self._problem_columns(records, problems)]
            changes = make_changes(replace(info, key=()), serials, np.full(len(records), SCHEMA), commits, unread)
            tables[f"{info.label} unread"] = chosen(changes, np.flatnonzero(is_bad))
        rows = ChangeSet.of_tables(tables, after, int(serials[-1])) if tables else None
        return Made(rows, shape, len(records), problems, ends_deleted)

    def truncates(self, records: Records) -> bool:
        decoded = self._decoder.decode(records.values)
        return bool((_Envelopes(decoded.pieces, len(records), decoded.problems).operations == TRUNCATE).any())

    def _tombstones(self, records: Records, operations: Numbers, deleted: Sequence[int]) -> Mask:
        """Those that delete. One that follows its key's delete says nothing new, unless compaction has taken that."""
        found: Mask = (operations == _TOMBSTONE) & (self._config.tombstones == "delete")
        if found.any():
            order = np.argsort(records.partitions, kind="stable")
            before = np.full(len(order), -1)
            before[order[1:]] = np.where(np.diff(records.partitions[order]) == 0, order[:-1], -1)
            for place in np.flatnonzero(found).tolist():
                if (earlier := before[place]) < 0:
                    found[place] = delete_mark(int(records.partitions[place]), records.keys[place]) not in deleted
                else:
                    found[place] = operations[earlier] != DELETE or records.keys[earlier] != records.keys[place]
        return found

    def _refuse_unclear(
        self, records: Records, envelopes: _Envelopes, is_tombstone: Mask, info: TableInfo, problems: Reasons
    ) -> None:
        operations, unclear = envelopes.operations, dict[str, Mask]()
        if self.partition_counts.get(records.topic, 1) > 1:
            unclear["a truncate has no place among the changes of the other partitions"] = operations == TRUNCATE
        if not info.key:
            has_keys = all(sink.key for sink in self._sinks if sink.writes_table)
            needs_row = (operations == DELETE) | ((operations == UPDATE) & (not has_keys))
            why = "it has neither an old row nor a key with fields. If its key is a column, name that in source.key"
            unclear[why] = is_tombstone | (needs_row & ~envelopes.has_before)
        for why, mask in unclear.items():
            problems |= dict.fromkeys(np.flatnonzero(mask).tolist(), why)

    def _with_images(self, new: dict[str, Typed], old: dict[str, Typed], has_old: Mask) -> Columns:
        """With the old rows, and with the values that an update has left alone marked as such."""
        own: Columns = []
        extra: Columns = []
        for name, (type_, array) in new.items():
            if (is_unchanged := placeholders_in(array)) is not None:
                array = pc.if_else(is_unchanged, None, array)
                extra.append((UNCHANGED + name, FLAG, is_unchanged))
            own.append((name, type_, array))
            if old:
                before = old.get(name, (type_, pa.nulls(len(array), array.type)))
                extra.append((OLD + name, *either(has_old, before, (type_, array))))
        return [*own, *extra]
