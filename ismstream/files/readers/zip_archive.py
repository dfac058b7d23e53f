"""The files of a zip archive, read one after the other as if they were one. None is unpacked to the disk."""

import posixpath
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import partial

import pyarrow as pa

from ismstream.config.format import SourceFormat
from ismstream.files.readers.reader import Damaged, FileReader
from ismstream.files.readers.seekable import open_zip, seekable_copy
from ismstream.files.streams import as_file
from ismstream.model.columns import RECORD, numbered
from ismstream.model.errors import BadRow

_CHUNK = 2**20


class ZipReader:
    def __init__(
        self, layout: SourceFormat | None, name: str, reader_of: Callable[[SourceFormat, str], FileReader]
    ) -> None:
        """Without a format, each file has that of its suffix."""
        self._layout = layout and layout.model_copy(update={"compression": None})
        self._name = name
        self._reader_of = reader_of
        self.empty_rows = 0

    def read(self, chunks: Iterable[bytes]) -> Iterator[pa.Table]:
        count = 0
        try:
            with seekable_copy(as_file(chunks)) as copy, open_zip(copy, "a zip archive") as archive:
                for member in self._members(archive):
                    reader = self._reader(member.filename)
                    for rows in reader.read(self._unpacked(archive, member)):
                        yield numbered(rows.drop_columns(RECORD), count)
                        count += rows.num_rows
                    self.empty_rows += reader.empty_rows
        except Damaged as error:
            raise BadRow(f"{self._name}, {error.place}: {error.cause}", error.remedy) from None

    def _members(self, archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
        """macOS adds hidden files of its own."""
        pattern = ((self._layout and self._layout.member) or "*").replace("[", "[[]")
        files = [one for one in archive.infolist() if not one.is_dir()]
        wanted = [
            one
            for one in files
            if not (last := posixpath.basename(one.filename)).startswith(".")
            and any(fnmatchcase(name.casefold(), pattern.casefold()) for name in (last, one.filename))
        ]
        if not wanted:
            cause = f"no file in it matches {pattern}. It has {', '.join(one.filename for one in files[:10]) or 'none'}"
            raise Damaged(cause, "Correct the archive, or source.format.member.", place="the zip index")
        return sorted(wanted, key=lambda one: one.filename)

    def _reader(self, member: str) -> FileReader:
        try:
            layout = SourceFormat.for_file(member, self._layout)
            if layout.compression == "zip":
                raise ValueError("an archive within an archive is not read")
        except ValueError as error:
            raise Damaged(str(error), "Or leave it out with source.format.member.", place=member) from None
        return self._reader_of(layout, f"{self._name}, {member}")

    def _unpacked(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[bytes]:
        try:
            with archive.open(member) as file:
                yield from iter(partial(file.read, _CHUNK), b"")
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, NotImplementedError) as error:
            cause = f"{self._name} is not a whole zip archive: {str(error) or 'it ends too soon'}"
            raise BadRow(cause, "Have it sent again.") from None
