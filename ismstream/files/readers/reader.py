"""The bytes of a file as rows: the contract that every format fills."""

import gzip
import io
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, cast
from zoneinfo import ZoneInfo

import pyarrow as pa

from ismstream.config.format import SourceFormat
from ismstream.model.columns import PROBLEM, RECORD, numbered, shown
from ismstream.model.errors import BadRow
from ismstream.model.parameters import Parameters

MAX_COLUMNS = 4096
_CORRECT = "Correct the file, or the source's format."


class Damaged(BadRow):
    """What a file holds cannot be read. The reader adds which file, and where in it."""

    def __init__(self, cause: str, remedy: str = _CORRECT, *, row: int = 0, place: str = "") -> None:
        super().__init__(cause, remedy)
        self.row = row  # among the records that are being read
        self.place = place  # where a record's number would not say it


@dataclass(frozen=True)
class ReadSettings:
    record_limit: int = 16 * 2**20
    zone: ZoneInfo = ZoneInfo("UTC")  # noqa: RUF009
    folder: Path = Path()
    known_names: Callable[[], Collection[str]] = tuple  # that a header is likely to hold
    parameters: Parameters = field(default_factory=dict)  # that a header or a trailer must show


class _Stream(io.RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count


def as_file(chunks: Iterable[bytes]) -> IO[bytes]:
    return io.BufferedReader(_Stream(chunks))


class FileReader(ABC):
    """For one pass over one file."""

    unzips = True  # Else the format has its own compression.

    def __init__(self, layout: SourceFormat, name: str, settings: ReadSettings) -> None:
        self.layout = layout
        self.name = name
        self.settings = settings
        self.count = 0
        self.empty_rows = 0

    @abstractmethod
    def tables(self, file: IO[bytes]) -> Iterator[pa.Table]:
        """Raises Damaged. A file that has columns and no records gives one table without rows."""

    def read(self, chunks: Iterable[bytes]) -> Iterator[pa.Table]:
        """The records, a bounded number at a time, each with its number. Raises BadRow."""
        file = as_file(chunks)
        if self.layout.compression == "gzip" and self.unzips:
            file = cast(IO[bytes], gzip.GzipFile(fileobj=file))
        try:
            for rows in self.tables(file):
                yield numbered(rows, self.count)
                self.count += rows.num_rows
        except Damaged as error:
            place = error.place or f"record {self.count + error.row + 1}"
            raise BadRow(f"{self.name}, {place}: {error.cause}", error.remedy) from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise BadRow(f"{self.name} is not a whole gzip file: {error}", "Have it sent again.") from None


def too_large(limit: int, start: str, row: int = 0) -> Damaged:
    return Damaged(
        f"the record that begins {shown(start[:100])} is larger than max_row_size, {limit:,} bytes",
        "Look for a quote that is not closed, and check the record_delimiter. Else raise source.max_row_size.",
        row=row,
    )


def check_names(names: Sequence[str], place: str = "") -> None:
    if len(names) > MAX_COLUMNS:
        raise Damaged(f"it has {len(names):,} fields, and the limit is {MAX_COLUMNS:,}", place=place)
    seen = {RECORD, PROBLEM}
    for name in names:
        if name.casefold() in seen:
            raise Damaged(f"the name {shown(name)} is given twice", "Rename one of the two.", place=place)
        if not name or "\0" in name:
            remedy = "Check source.format.encoding." if name else "Give it one."
            raise Damaged(f"field {names.index(name) + 1} has no usable name: {shown(name)}", remedy, place=place)
        seen.add(name.casefold())
