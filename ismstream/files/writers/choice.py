"""The writer for each type of format."""

from zoneinfo import ZoneInfo

from ismstream.config.format import Format
from ismstream.config.pgp import Pgp
from ismstream.files.writers.binary import AvroWriter, ParquetWriter
from ismstream.files.writers.layouts import CsvWriter, DelimitedWriter, FixedWriter
from ismstream.files.writers.record_kinds import KindsWriter
from ismstream.files.writers.text import FieldWriter, JsonLinesWriter
from ismstream.files.writers.wrappings import WrappingWriter
from ismstream.files.writers.writer import FileWriter

_WRITERS: dict[str, type[FileWriter]] = {
    "csv": CsvWriter, "delimited": DelimitedWriter, "fixed": FixedWriter, "jsonl": JsonLinesWriter,
    "avro": AvroWriter, "parquet": ParquetWriter,
}  # fmt: skip


def file_writer(
    layout: Format, zone: str | None, *, ascii_mode: bool = False, pgp: Pgp | None = None, work_key: str | None = None
) -> FileWriter:
    """`zone` is the one in which a date pattern shows an instant. `work_key` encrypts a job's pieces."""
    inner = layout.model_copy(update={"compression": None}) if layout.compression == "zip" else layout
    writer = _WRITERS[layout.type](inner, ZoneInfo(zone or "UTC"), ascii_mode=ascii_mode)
    if layout.records and isinstance(writer, FieldWriter):
        writer = KindsWriter(writer)
    return WrappingWriter(layout, writer, pgp, work_key) if pgp or inner is not layout else writer
