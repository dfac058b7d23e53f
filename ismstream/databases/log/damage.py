"""Turns whatever a parser trips over in a log's bytes into one error with a cause."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from ismstream.model.errors import Unavailable


@contextmanager
def unless_damaged(what: str) -> Iterator[None]:
    """It is read again, in case the damage was done on the way."""
    try:
        yield
    except (LookupError, ValueError, ArithmeticError, RecursionError, struct.error, zlib.error) as error:
        raise Unavailable(f"{what} in the source's log is damaged, or of a form that is not known") from error
