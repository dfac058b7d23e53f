"""The bytes of a file as rows: the contract that every format fills."""

import gzip
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, cast
from zoneinfo import ZoneInfo

import pyarrow as pa

from ismstream.config.format import SourceFormat
from ismstream.files.streams import as_file
from ismstream.model.columns import PROBLEM, RECORD, numbered, shown
from ismstream.model.errors import BadRow
from ismstream.model.parameters import Parameters
from ismstream.model.row_parameters import Constant, with_constants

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
    known_names: Collection[str] = ()  # that a header is likely to hold
    parameters: Parameters = field(default_factory=dict)  # that a header or a trailer must show
    header_names: Collection[str] = ()  # of the header's fields that each row gets as parameters


class FileReader(ABC):
    """For one pass over one file."""

    unzips = True  # Else the format has its own compression.

    def __init__(self, layout: SourceFormat, name: str, settings: ReadSettings) -> None:
        self.layout = layout
        self.name = name
        self.settings = settings
        self.count = 0
        self.empty_rows = 0
        self.header_values: dict[str, Constant] = {}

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
                yield numbered(with_constants(rows, self.header_values), self.count)
                self.count += rows.num_rows
        except Damaged as error:
            place = error.place or f"record {self.count + error.row + 1}"
            raise BadRow(f"{self.name}, {place}: {error.cause}", error.remedy) from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise BadRow(f"{self.name} is not a whole gzip file: {error}", "Have it sent again.") from None


def too_large(limit: int, start: str | bytes, row: int = 0) -> Damaged:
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
