"""The reader for each type of format."""

from ismstream.config.format import SourceFormat
from ismstream.files.readers.binary import AvroReader, ParquetReader
from ismstream.files.readers.json_lines import JsonLinesReader
from ismstream.files.readers.layouts import CsvReader, DelimitedReader, FixedReader
from ismstream.files.readers.reader import FileReader, ReadSettings

_READERS: dict[str, type[FileReader]] = {
    "csv": CsvReader, "delimited": DelimitedReader, "fixed": FixedReader, "jsonl": JsonLinesReader,
    "avro": AvroReader, "parquet": ParquetReader,
}  # fmt: skip


def file_reader(layout: SourceFormat, name: str, settings: ReadSettings) -> FileReader:
    return _READERS[layout.type](layout, name, settings)
