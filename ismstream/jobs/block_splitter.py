"""Cuts a source's rows into blocks."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.config.batch import BatchService
from ismstream.model.columns import KIND, RECORD, tighten
from ismstream.model.errors import BadRow


class BlockSplitter:
    def __init__(self, next_table: Callable[[], pa.Table | None], service: BatchService) -> None:
        self._next_table = next_table
        self._details = pa.array([name for name, kind in service.source.kinds.items() if kind.parent], pa.string())
        self._limit = service.source.max_row_size
        self._rest: pa.Table | None = None
        self._ended = False
        self.empty: pa.Table | None = None  # the source's columns, once they are known

    def _peek(self) -> pa.Table | None:
        while not self._ended and (self._rest is None or not self._rest.num_rows):
            self._rest = self._next_table()
            self._ended = self._rest is None
            self.empty = self.empty if self._rest is None else self._rest[:0]
        return self._rest

    def take(self, count: int, budget: float = float("inf")) -> pa.Table | None:
        """Fewer rows past `budget` bytes, where the columns change, and at the end. None after that.

        More rows where the last master has further details.
        """
        pieces: list[pa.Table] = []
        while count and budget > 0 and (rest := self._peek()) is not None:
            piece = rest[:count]
            while (size := piece.nbytes) > budget and piece.num_rows > 1:
                piece = piece[: piece.num_rows // 2]
            piece = tighten(piece)
            if pieces and (size > budget or not piece.schema.equals(pieces[0].schema, check_metadata=True)):
                break
            pieces.append(piece)
            self._rest, count, budget = rest[piece.num_rows :], count - piece.num_rows, budget - size
        pieces += self._further_details() if pieces and len(self._details) else []
        return pa.concat_tables(pieces).combine_chunks() if pieces else None

    def _further_details(self) -> list[pa.Table]:
        pieces, size = [], 0
        while (rest := self._peek()) is not None and (
            end := pc.index(pc.is_in(rest[KIND], self._details), False).as_py()
        ):
            pieces.append(piece := rest if end < 0 else rest[:end])
            self._rest = rest[piece.num_rows :]
            if (size := size + piece.nbytes) > self._limit:
                raise BadRow(
                    f"record {pieces[0][RECORD][0]} is one of over {self._limit:,} bytes of details of one master, "
                    "which must share a block",
                    "Raise source.max_row_size (48MB at most).",
                )
        return pieces
