"""The reader for each type of format."""

from functools import partial

from ismstream.config.format import SourceFormat
from ismstream.files.readers.binary import AvroReader, ParquetReader
from ismstream.files.readers.fixed import ByteReader, FixedReader
from ismstream.files.readers.json_objects import JsonReader
from ismstream.files.readers.layouts import CsvReader, DelimitedReader
from ismstream.files.readers.reader import FileReader, ReadSettings
from ismstream.files.readers.workbook import WorkbookReader
from ismstream.files.readers.zip_archive import ZipReader
from ismstream.model.suffixes import compression_of

_READERS: dict[str, type[FileReader]] = {
    "csv": CsvReader, "delimited": DelimitedReader, "fixed": FixedReader, "jsonl": JsonReader, "json": JsonReader,
    "avro": AvroReader, "parquet": ParquetReader, "xlsx": WorkbookReader,
}  # fmt: skip


def file_reader(layout: SourceFormat, name: str, settings: ReadSettings) -> FileReader:
    by_length = layout.type == "fixed" and (layout.has_packed or (layout.records and not layout.record_delimiter))
    return (ByteReader if by_length else _READERS[layout.type])(layout, name, settings)


def reader_for_name(given: SourceFormat | None, name: str, settings: ReadSettings) -> FileReader | ZipReader:
    """What the given format leaves open, the name's suffixes decide. Raises ValueError."""
    if ((given and given.compression) or compression_of(name)) == "zip":
        return ZipReader(given, name, partial(file_reader, settings=settings))
    return file_reader(SourceFormat.for_file(name, given), name, settings)
