"""Keeps each compared row's key on disk in its own type, so that a repair can name the rows that differ."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from ismstream.model.block import pack, unpack
from ismstream.model.table_changes import Numbers


class KeySpool:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._pieces: list[tuple[int, int]] = []  # the rows and the bytes of each

    def add(self, keys: pa.Table) -> None:
        if keys.num_rows:
            with self._file.open("ab") as stream:
                self._pieces.append((keys.num_rows, stream.write(pack([keys]))))

    def at(self, places: Numbers) -> Iterator[pa.Table]:
        """`places` ascend."""
        first = offset = 0
        for rows, size in self._pieces:
            low, high = np.searchsorted(places, [first, first + rows])
            if low < high:
                with self._file.open("rb") as stream:
                    stream.seek(offset)
                    yield unpack(stream.read(size))[0].take(pa.array(places[low:high] - first))
            first, offset = first + rows, offset + size
