"""Decodes and converts a lane's next block while the one before it commits."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from ismstream.model.block import Block
from ismstream.model.errors import IsmError
from ismstream.model.routed import Routed
from ismstream.model.routed_changes import read_routed
from ismstream.sinks.target import Target

_WORTH_A_THREAD = 2000  # rows


class ReadAhead:
    """Holds at most one block. What fails here is done again, and reported, in the block's turn."""

    def __init__(self, service: str) -> None:
        self._thread = ThreadPoolExecutor(1, f"{service} read-ahead")
        self._next: tuple[Block, Future[Routed]] | None = None

    def begin(self, block: Block | None, targets: Sequence[Target]) -> None:
        if block is not None and block.row_count >= _WORTH_A_THREAD:
            self._next = (block, self._thread.submit(_converted, block, targets))

    def take(self, block: Block | None) -> Routed | None:
        ahead, self._next = self._next, None
        return ahead[1].result() if ahead and not ahead[1].exception() and ahead[0] is block else None

    def close(self) -> None:
        self._thread.shutdown()


def _converted(block: Block, targets: Sequence[Target]) -> Routed:
    routed = read_routed(block.body)
    for target in targets:
        with suppress(IsmError):
            target.convert_ahead(routed)
    return routed
