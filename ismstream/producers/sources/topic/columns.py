"""Gathers the fields of records with several schemas, or with none, into the columns of one block."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ismstream.databases.values.text import as_text
from ismstream.files.readers.reader import MAX_COLUMNS
from ismstream.kafka.records.decoder import Piece
from ismstream.kafka.records.fields import Field, Stored, Struct, Unreadable
from ismstream.kafka.records.plain_json import UNKNOWN
from ismstream.kafka.records.values import Reasons, Typed, typed
from ismstream.model.columns import ColumnType, match_name
from ismstream.model.table_changes import Mask, Numbers, joined

Untyped = Callable[[str, list[Any], Reasons], Typed]  # makes a column of a field's values from JSON without a schema
_TEXT = ColumnType("text")
_UNUSABLE_NAME = "a field's name is empty, begins with #, or holds NUL"


def member(piece: Piece, name: str) -> Piece | None:
    """One field of each record, which may again have fields."""
    if isinstance(values := piece.values, Struct):
        field = next((one for one in piece.field.fields if one.name == name), None)
        return Piece(piece.places, field, values.values[name]) if field else None
    if piece.has_schema:
        return None
    return Piece(piece.places, piece.field, [one.get(name) if type(one) is dict else None for one in values])


def is_there(values: Stored) -> Mask:
    if isinstance(values, pa.Array):
        return np.asarray(values.is_valid())
    return values.is_there if isinstance(values, Struct) else np.array([one is not None for one in values], np.bool_)


def has_fields(piece: Piece) -> Mask:
    if isinstance(piece.values, Struct) or piece.has_schema:
        return is_there(piece.values) & isinstance(piece.values, Struct)
    return np.array([type(one) is dict for one in piece.values], np.bool_)


def _is_usable(name: str) -> bool:
    return bool(name) and not name.startswith("#") and "\0" not in name


def _common(pieces: Sequence[Typed]) -> tuple[ColumnType, list[pa.Array]]:
    """The type that holds the values of all, where a field has changed its type within a block."""
    types = list(dict.fromkeys(type_ for type_, array in pieces if array.null_count < len(array)))
    type_, arrays = (types or [pieces[-1][0]])[-1], [array for _, array in pieces]
    if len(types) < 2:
        return type_, arrays
    kinds = {one.kind for one in types}
    if kinds == {"integer"} or kinds == {"float"}:
        type_ = ColumnType(type_.kind, 64)
    elif len(kinds) == 1:
        type_ = next((one for one in types if one.native), ColumnType(type_.kind))
    else:
        type_ = ColumnType("decimal") if kinds == {"integer", "decimal"} else _TEXT
    is_text = type_.arrow == pa.string() or type_.kind == "float"
    return type_, [as_text(array) if is_text else array for array in arrays]


class RecordColumns:
    """For `count` records. A record that lacks a field has NULL there."""

    def __init__(self, count: int, problems: Reasons, omits: Callable[[str], bool]) -> None:
        self.schemas: list[set[str]] = []  # the fields of each that was met
        self.has_all = False  # Some record has shown all columns that there are now.
        self._count = count
        self._problems = problems
        self._omits = omits
        self.names: set[str] = set()  # of all fields that were met, omitted ones too
        self._parts: dict[str, list[tuple[Numbers, Typed]]] = {}

    def _skips(self, name: str) -> bool:
        self.names.add(name)
        return self._omits(name)

    def add(self, piece: Piece, wanted: Mask, untyped: Untyped, only: Collection[str] = ()) -> None:
        """The fields of the wanted records of a piece, or `only` these."""
        if not len(rows := np.flatnonzero(wanted)):
            return
        try:
            for name, (type_, array), reasons in self._columns(piece, rows, untyped):
                if only and not match_name(name, only):
                    continue
                for row, why in reasons.items():
                    self._problems.setdefault(int(piece.places[rows[row]]), f"field {name}: {why}")
                self.put(name, piece.places[rows], (type_, array))
        except Unreadable as error:
            self._problems.update(dict.fromkeys(piece.places[rows].tolist(), str(error)))

    def _columns(self, piece: Piece, rows: Numbers, untyped: Untyped) -> Iterator[tuple[str, Typed, Reasons]]:
        reasons: Reasons
        if isinstance(piece.values, Struct):
            self.has_all, index = True, dict[int, int]()
            self.schemas.append({field.name for field in piece.field.fields})
            for field in (field for field in piece.field.fields if not self._skips(field.name)):
                type_, array = _typed(field, piece.values.values[field.name], reasons := {})
                index = index or ({row: at for at, row in enumerate(rows.tolist())} if reasons else {})
                own = array if len(rows) == len(array) else array.take(pa.array(rows))
                yield field.name, (type_, own), {index[row]: why for row, why in reasons.items() if row in index}
            return
        objects: Any = piece.values if len(rows) == len(piece.places) else [piece.values[row] for row in rows.tolist()]
        objects = self._usable(objects, piece.places[rows])
        for name in dict.fromkeys(chain.from_iterable(objects)):
            if not self._skips(name):
                yield name, untyped(name, [one.get(name) for one in objects], reasons := {}), reasons

    def _usable(self, objects: list[dict[str, Any]], places: Numbers) -> list[dict[str, Any]]:
        if len(names := set().union(*objects)) <= MAX_COLUMNS and all(map(_is_usable, names)):
            return objects
        known, kept = set[str](), []
        for place, one in zip(places.tolist(), objects, strict=True):
            if not all(map(_is_usable, one)):
                self._problems[place] = _UNUSABLE_NAME
            elif len(known) + len(one.keys() - known) > MAX_COLUMNS:
                self._problems[place] = f"with its fields there would be more than {MAX_COLUMNS:,} columns"
            known.update(own := {} if place in self._problems else one)
            kept.append(own)
        return kept

    def put(self, name: str, places: Numbers, column: Typed) -> None:
        """It replaces what these records had."""
        self._parts.setdefault(name, []).append((places, column))

    def types(self) -> dict[str, ColumnType]:
        return {name: _common([column for _, column in parts])[0] for name, parts in self._parts.items()}

    def columns(self, known: Mapping[str, ColumnType]) -> dict[str, Typed]:
        """In the order of the known ones, which are there even if no record has them."""
        found = {name: (type_, pa.nulls(self._count, type_.arrow)) for name, type_ in known.items()}
        for name, parts in self._parts.items():
            type_, arrays = _common([column for _, column in parts])
            if len(parts) > 1 or len(parts[0][0]) < self._count:
                places, index = np.concatenate([places for places, _ in parts]), np.full(self._count, -1)
                index[places] = np.arange(len(places))
                arrays = [joined(arrays).take(pa.array(index, mask=index < 0))]
            if type_ != UNKNOWN or name not in found:
                found[name] = (type_, arrays[0].cast(type_.arrow) if type_.kind == "float" else arrays[0])
        return found


def _typed(field: Field, values: Stored, reasons: Reasons) -> Typed:
    if not _is_usable(field.name):
        raise Unreadable(_UNUSABLE_NAME)
    return typed(field, values, reasons)


def either(mask: Mask, first: Typed, second: Typed) -> Typed:
    type_, arrays = _common([first, second])
    both = joined(arrays)
    return type_, pc.if_else(mask, both[: len(mask)], both[len(mask) :])
