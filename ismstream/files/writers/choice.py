"""The writer for each type of format."""

from zoneinfo import ZoneInfo

from ismstream.config.format import Format
from ismstream.files.writers.binary import AvroWriter, ParquetWriter
from ismstream.files.writers.layouts import CsvWriter, DelimitedWriter, FixedWriter
from ismstream.files.writers.text import JsonLinesWriter
from ismstream.files.writers.writer import FileWriter

_WRITERS: dict[str, type[FileWriter]] = {
    "csv": CsvWriter, "delimited": DelimitedWriter, "fixed": FixedWriter, "jsonl": JsonLinesWriter,
    "avro": AvroWriter, "parquet": ParquetWriter,
}  # fmt: skip


def file_writer(layout: Format, zone: str | None, *, ascii_mode: bool = False) -> FileWriter:
    """`zone` is the one in which a date pattern shows an instant."""
    return _WRITERS[layout.type](layout, ZoneInfo(zone or "UTC"), ascii_mode=ascii_mode)
