"""Places in a log, and how much of it is read at once. An LSN is any number that grows along one server's log."""

from dataclasses import dataclass
from typing import NamedTuple

NO_END = 2**64


class Timeline(NamedTuple):
    """Which history of which server positions count in."""

    system: str
    number: int


@dataclass(frozen=True)
class Limits:
    changes: int  # These two end a batch at the next commit.
    size: int
    transaction_size: int  # beyond which one is split
