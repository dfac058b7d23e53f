"""Decodes `pgoutput` messages column by column, for all messages of a table at once."""

import struct
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ismstream.databases.log.damage import unless_damaged
from ismstream.databases.log.spans import values_between

Numbers = NDArray[np.int64]

INSERT, UPDATE, DELETE, TRUNCATE = b"IUDT"
_NEW, _TEXT, _UNCHANGED = b"Ntu"
_IS_KIND = np.isin(np.arange(256), list(b"ntu"))
PADDING = bytes(8)  # after the last message, so that a length can be read at any value


class SentColumn(NamedTuple):
    name: str
    type: int
    modifier: int


@dataclass(frozen=True)
class SentTable:
    """A Relation message: a table or a partition as it was when the changes after it were made."""

    oid: int
    columns: tuple[SentColumn, ...]
    identity: tuple[str, ...]  # the columns whose old values are logged
    is_full: bool

    @classmethod
    @unless_damaged("a table's description")
    def read(cls, message: bytes) -> "SentTable":
        _schema, _name, rest = message[5:].split(b"\0", 2)
        at, columns, identity = 3, [], []
        for _ in range(int.from_bytes(rest[1:3])):
            end = rest.index(b"\0", at + 1)
            columns.append(SentColumn(rest[at + 1 : end].decode(), *struct.unpack_from(">Ii", rest, end + 1)))
            identity += [columns[-1].name] * (rest[at] & 1)
            at = end + 9
        return cls(int.from_bytes(message[1:5]), tuple(columns), tuple(identity), rest[:1] == b"f")


class Transaction(NamedTuple):
    first: int  # the place of its first change in the batch
    lsn: int  # at which its commit record begins
    committed_at: int  # in microseconds since 2000
    xid: int


@dataclass(frozen=True)
class Decoded:
    """Changes to one table or partition in one shape, with every value as the server's text."""

    table: SentTable
    places: Numbers  # in the batch
    kinds: NDArray[np.uint8]  # INSERT, UPDATE or DELETE
    values: dict[str, pa.Array]  # of the new row, or of the deleted one
    old: dict[str, pa.Array]  # from before the update; empty if no update came with any
    unchanged: dict[str, NDArray[np.bool_]]  # large values that an update left alone, and the log left out


@dataclass(frozen=True)
class Batch:
    """Consecutive change messages."""

    data: bytearray
    starts: Numbers  # of each message
    transactions: Sequence[Transaction]
    tables: Mapping[int, SentTable]  # as they were before the first change
    redefined: Sequence[tuple[int, SentTable]]  # each with the place from which it holds

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def _bytes(self) -> NDArray[np.uint8]:
        return np.frombuffer(self.data, np.uint8)

    @property
    def _words(self) -> NDArray[np.uint32]:
        """The four-byte number that begins at each byte."""
        return np.ndarray((len(self.data) - 3,), ">u4", self.data, strides=(1,))

    @cached_property
    def _oids(self) -> NDArray[np.uint32]:
        """Each change's table. 0 for a truncation."""
        return np.where(self._bytes[self.starts] == TRUNCATE, 0, self._words[self.starts + 1])

    @cached_property
    def _ends(self) -> Numbers:
        """Each message has the same head before its start."""
        return np.append(self.starts[1:] - self.starts[0], len(self.data) - len(PADDING))

    def transactions_on(self, wanted: Collection[int]) -> list[Transaction]:
        """Those that change rows of these tables. The server may send others one time and not the next."""
        places = np.flatnonzero(np.isin(self._oids, list(wanted))) if len(self) else self.starts
        firsts = [one.first for one in self.transactions]
        return [self.transactions[at] for at in np.unique(np.searchsorted(firsts, places, "right") - 1).tolist()]

    def truncations(self) -> Iterator[tuple[int, set[int]]]:
        """The place of each, and its tables."""
        for place in np.flatnonzero(self._bytes[self.starts] == TRUNCATE).tolist():
            start = int(self.starts[place])
            with unless_damaged("a truncate"):
                oids = struct.iter_unpack(">I", self.data[start + 6 : self._ends[place]])
                if len(found := [oid for (oid,) in oids]) != self._words[start + 1]:
                    raise ValueError
            yield place, set(found)

    @unless_damaged("a change")
    def rows(self, wanted: Mapping[int, object]) -> list[Decoded]:
        """The inserts, updates and deletes of these tables, in the order of each one's first."""
        oids, found = self._oids, []
        for oid in filter(wanted.__contains__, np.unique(oids).tolist()):
            places = np.flatnonzero(oids == oid)
            shapes = [(0, self.tables.get(oid)), *(one for one in self.redefined if one[1].oid == oid)]
            cuts = np.searchsorted(places, [place for place, _ in shapes[1:]])
            for (_, table), own in zip(shapes, np.split(places, cuts), strict=True):
                found += [self._decode(table, own)] if table and len(own) else []
        return sorted(found, key=lambda decoded: int(decoded.places[0]))

    def _tuples(self, at: Numbers, count: int) -> tuple[Numbers, Numbers]:
        """For each column of the tuples at these bytes: its kind, start and end. And where each tuple ends."""
        data, words, spans = self._bytes, self._words, np.empty((count, 3, len(at)), np.int64)
        is_whole = ((words[at] >> 8 & 0xFFFF) == count).all()
        at = at + 3
        for span in spans:
            span[0] = data[at]
            has_text = span[0] == _TEXT
            span[1] = at + 1 + 4 * has_text
            span[2] = at = span[1] + words[at + 1] * has_text
        if not (is_whole and _IS_KIND[spans[:, 0]].all()):
            raise ValueError
        return spans, at

    def _decode(self, table: SentTable, places: Numbers) -> Decoded:
        starts, names = self.starts[places], [column.name for column in table.columns]
        kinds = self._bytes[starts]
        old, ends = self._tuples(starts + 5, len(names))
        new, with_old = old, np.flatnonzero((kinds == UPDATE) & (self._bytes[starts + 5] != _NEW))
        if len(with_old):
            before, ends = old[:, :, with_old], ends.copy()
            after, ends[with_old] = self._tuples(ends[with_old], len(names))
            is_in_old = (after[:, :1] == _UNCHANGED) & (before[:, :1] == _TEXT)
            new = old.copy()
            new[:, :, with_old] = np.where(is_in_old, before, after)
        if not np.array_equal(ends, self._ends[places]):  # Arrow would read beyond the buffer.
            raise ValueError
        left_out = {name: span[0] == _UNCHANGED for name, span in zip(names, new, strict=True)}
        known = table.identity if len(with_old) else ()
        return Decoded(
            table,
            places,
            kinds,
            {name: self._texts(span) for name, span in zip(names, new, strict=True)},
            {name: self._texts(span) for name, span in zip(names, old, strict=True) if name in known},
            {name: mask for name, mask in left_out.items() if mask.any()},
        )

    def _texts(self, span: Numbers) -> pa.Array:
        return values_between(pa.py_buffer(self.data), span[1], span[2], span[0] != _TEXT, pa.string())
