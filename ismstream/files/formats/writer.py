"""Rows as the bytes of a file: the contract that every format fills."""

import gzip
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple
from zoneinfo import ZoneInfo

import pyarrow as pa

from ismstream.config.format import Format
from ismstream.databases.fit import Rejection
from ismstream.parameters import Parameters, used_in


class Content(NamedTuple):
    head: bytes  # Left out when the rest is appended to a file.
    body: bytes


@dataclass(frozen=True)
class Encoded:
    """A block's rows, each in the form in which it is written, or the reason why it has none."""

    records: pa.Table
    rejected: dict[int, Rejection]


class FileWriter(ABC):
    def __init__(self, layout: Format, zone: ZoneInfo, *, ascii_mode: bool) -> None:
        self.layout = layout
        self.zone = zone
        self.ascii_mode = ascii_mode

    @abstractmethod
    def encode(self, rows: pa.Table) -> Encoded: ...

    @abstractmethod
    def content(self, rows: pa.Table, records: pa.Table, parameters: Parameters) -> Content:
        """A whole file of these rows and their records, none of which was rejected."""

    def head_test(self, head: bytes) -> Callable[[bytes], bool] | None:
        """Tells from a file's first bytes whether rows that come with this head can be appended to it."""
        varies = any(used_in(field.value or "") for field in self.layout.groups["header"])
        return None if varies or not head else lambda start: start.startswith(head)

    @property
    def ending(self) -> bytes:
        """The last bytes of a file that ends with a whole record, where they can be told."""
        return b""


def zipped(data: bytes) -> bytes:
    """A gzip member. Members that follow each other are one valid file."""
    return gzip.compress(data, 6, mtime=0) if data else b""
