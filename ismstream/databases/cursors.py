"""Reads a driver's cursor in pieces of bounded size."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any


def stream(cursor: Iterable[Any], width: int, budget: int) -> Iterator[tuple[list[Sequence[Any]], bool]]:
    """A cursor's values by column, `budget` bytes at a time, and whether more may follow."""
    rows, weight = [], 0
    for row in cursor:
        rows.append(row)
        weight += sum([len(value) for value in row if type(value) in (str, bytes)]) + 4 * width
        if weight > budget:
            yield list(zip(*rows, strict=True)), True
            rows, weight = [], 0
    yield list(zip(*rows, strict=True)) if rows else [()] * width, False
