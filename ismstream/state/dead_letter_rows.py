"""The source row in a dead letter."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence

import pyarrow as pa

from ismstream.model.block import digest, pack, unpack
from ismstream.model.columns import tighten
from ismstream.state.records import DeadLetter


def pack_row(rows: pa.Table, position: int) -> bytes:
    return pack([tighten(rows.take([position]))])


def row_of(letter: DeadLetter) -> pa.Table:
    return unpack(letter.row)[0]


def locate(letters: Iterable[DeadLetter], rows: pa.Table, serials: Sequence[int]) -> dict[int, DeadLetter]:
    """The position of each letter's row among these. Rows of one serial are told apart by their values."""
    found: dict[int, DeadLetter] = {}
    for letter in letters:
        tied = range(bisect_left(serials, letter.serial), bisect_right(serials, letter.serial))
        free = [position for position in tied if position not in found]
        if len(tied) > 1:
            row = row_of(letter)
            common = [name for name in rows.column_names if name in row.column_names]
            wanted = digest(row.select(common))
            free = [at for at in free if digest(tighten(rows.select(common)[at : at + 1])) == wanted]
        if free:
            found[free[0]] = letter
    return found
