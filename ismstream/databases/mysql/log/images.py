"""Finds each column's bytes in all row images of a table at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ismstream.databases.log.spans import values_between
from ismstream.databases.mysql.log.table_map import SentColumn
from ismstream.model.errors import Misconfigured
from ismstream.model.table_changes import Mask, Numbers

_PADDING = bytes(64)  # so that a value's bytes can be read where it is NULL


class Data:
    def __init__(self, data: bytes) -> None:
        self.buffer = pa.py_buffer(data)
        self.bytes = np.frombuffer(data, np.uint8)
        self._words: dict[str, NDArray[np.uint64]] = {
            order: np.ndarray((len(data) - 7,), f"{order}u8", data, strides=(1,)) for order in "<>"
        }

    def _word(self, order: str, at: Numbers) -> NDArray[np.uint64]:
        """In the machine's byte order. numpy computes in place on a large temporary array, which keeps its own."""
        return self._words[order][at].astype(np.uint64, copy=False)

    def little(self, at: Numbers, width: int) -> Numbers:
        """Without a sign, unless it has eight bytes."""
        return (self._word("<", at) & np.uint64(2 ** (8 * width) - 1)).view(np.int64)

    def big(self, at: Numbers, width: int) -> Numbers:
        return (self._word(">", at) >> np.uint64(64 - 8 * width)).view(np.int64)


@dataclass(frozen=True)
class Cells:
    """One column of all images."""

    data: Data
    column: SentColumn
    starts: Numbers
    ends: Numbers
    is_null: Mask

    @property
    def nulls(self) -> Mask | None:
        return self.is_null if self.is_null.any() else None

    def little(self) -> Numbers:
        return self.data.little(self.starts, self.column.width)

    def big(self, width: int, after: int = 0) -> Numbers:
        return self.data.big(self.starts + after, width) if width else np.zeros(len(self.starts), np.int64)

    def binary(self) -> pa.Array:
        return values_between(self.data.buffer, self.starts, self.ends, self.is_null, pa.binary())


class Images:
    """Those of several events, in their order. An update has two: the row before it and after it."""

    def __init__(self, columns: Sequence[SentColumn], events: Sequence[bytes]) -> None:
        self._columns = columns
        self._data = Data(b"".join([*events, _PADDING]))
        bounds = np.cumsum([0, *map(len, events)])
        at, ends, found = bounds[:-1], bounds[1:], []
        try:
            while len(at):  # Only an image's end shows where the next begins, so each turn takes one of each event.
                found.append(at)
                for cells in self._cells(at):
                    at = cells.ends
                if (at > ends).any() or (at <= found[-1]).any():
                    raise IndexError
                at, ends = at[at < ends], ends[at < ends]
        except IndexError:
            raise Misconfigured("its rows in the log do not fit its columns there") from None
        self._starts = np.sort(np.concatenate(found))
        self.events = np.searchsorted(bounds, self._starts, "right") - 1  # that each image is of
        self.ordinals = np.arange(len(self._starts)) - np.searchsorted(self._starts, bounds[:-1])[self.events]

    def __iter__(self) -> Iterator[Cells]:
        return self._cells(self._starts)

    def _cells(self, starts: Numbers) -> Iterator[Cells]:
        data, at = self._data, starts + (len(self._columns) + 7) // 8
        for place, column in enumerate(self._columns):
            if not place % 8:
                nulls = data.bytes[starts + place // 8]
            is_null = (nulls & 1 << place % 8) > 0
            first = np.where(is_null, at, at + column.prefix) if column.prefix else at
            at = np.where(is_null, at, first + (data.little(at, column.prefix) if column.prefix else column.width))
            yield Cells(data, column, first, at, is_null)
