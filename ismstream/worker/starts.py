"""Lets only a few workers of a process open their source or their targets at a time."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_AT_ONCE = 3
_TURN_SECONDS = 0.5


class StartQueue:
    """Hundreds at once would each make a connection, and slow each other down.

    A turn counts only briefly, so that a worker whose server is down holds up no other.
    """

    def __init__(self) -> None:
        self._line = threading.Lock()  # Its holder is next. The others sleep, and are not woken by every change.
        self._changed = threading.Condition()
        self._turns: dict[object, float] = {}  # and when each stops counting

    @contextmanager
    def turn(self) -> Iterator[None]:
        own = object()
        with self._line, self._changed:
            while len(ends := [end for end in self._turns.values() if end > time.monotonic()]) >= _AT_ONCE:
                self._changed.wait(min(ends) - time.monotonic())
            self._turns[own] = time.monotonic() + _TURN_SECONDS
        try:
            yield
        finally:
            with self._changed:
                del self._turns[own]
                self._changed.notify()
