"""Makes a block of dead letters that an operator wants delivered."""

from collections.abc import Iterable, Sequence
from itertools import islice

import pyarrow as pa

from ismstream.model.record_parts import TOPIC
from ismstream.producers.row_set import RowSet
from ismstream.state.dead_letter_rows import row_of
from ismstream.state.records import DeadLetter

_REFUSED = ". It was refused for: "


def one_block(letters: Iterable[DeadLetter], count: int, budget: int) -> list[DeadLetter]:
    """The first letters, as far as they can share a block. They stay in serial order."""
    chosen: list[DeadLetter] = []
    shape, size = None, 0
    for letter in islice(letters, count):
        row = row_of(letter)
        own: tuple[object, ...] = (
            letter.sinks,
            letter.period,
            letter.date,
            letter.table,
            row.schema.serialize().to_pybytes(),
        )
        own += tuple(row[TOPIC].to_pylist() if TOPIC in row.column_names else ())
        size += row.nbytes
        if chosen and (own != shape or size > budget or letter.serial < chosen[-1].serial):
            break
        shape = own
        chosen.append(letter)
    return chosen


def not_replayed(letter: DeadLetter, why: str) -> str:
    """The reason of a letter that goes on waiting. The sink's own stays in it, however often that happens."""
    return f"{why}, so it cannot be replayed{_REFUSED}{letter.reason.split(_REFUSED, 1)[-1]}"


def rows_of_letters(letters: Sequence[DeadLetter]) -> RowSet:
    return RowSet.of(pa.concat_tables(map(row_of, letters)).combine_chunks(), letters[0].serial_column)
