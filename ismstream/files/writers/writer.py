"""Rows as the bytes of a file: the contract that every format fills."""

import gzip
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import IO, NamedTuple
from zoneinfo import ZoneInfo

import pyarrow as pa

from ismstream.config.format import Format
from ismstream.databases.values.fit import Rejection
from ismstream.model.parameters import Parameters, used_in

Sums = Mapping[str, Decimal]  # by the `total_name` of a field
Pieces = Callable[[], IO[bytes]]  # opens what a job's blocks have made, from its start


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

    # A job's file grows by a piece for each block. It then gets its trailer, or is written anew as a whole.

    @property
    def is_rewritten(self) -> bool:
        return False

    def piece(self, rows: pa.Table, records: pa.Table, parameters: Parameters) -> Content:
        return self.content(rows, records, parameters)

    def sums(self, rows: pa.Table) -> Sums:
        """Of the columns that the header or the trailer adds up."""
        return {}

    def trailer(self, parameters: Parameters, sums: Sums) -> bytes:
        return b""

    def whole(self, pieces: Pieces, parameters: Parameters, sums: Sums) -> Iterator[bytes]:
        """For a format that `is_rewritten`, and for a file that got no piece."""
        file = pieces()
        while chunk := file.read(2**20):
            yield chunk
        yield self.trailer(parameters, sums)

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
