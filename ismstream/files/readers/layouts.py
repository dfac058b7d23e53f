"""How a record falls into fields: CSV, delimited and fixed-length."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ismstream.config.format import FileField
from ismstream.databases.values.text import joined
from ismstream.files.readers.preamble import SEPARATORS, from_header, without_lines
from ismstream.files.readers.reader import Damaged, check_names
from ismstream.files.readers.splitting import LINE_ENDS, at_delimiter, by_count, outside_quotes
from ismstream.files.readers.text import FieldReader
from ismstream.files.writers.charset import Charset
from ismstream.model.columns import positions_of, shown

_TITLE = " If it is a title, set skip_lines."


class _SeparatedReader(FieldReader):
    def top(self, texts: Iterator[str]) -> Iterator[str]:
        layout = self.layout
        texts = without_lines(texts, layout, self.settings.record_limit)
        if layout.names_header and layout.record_delimiter in LINE_ENDS:
            known = [*(field.name for field in layout.groups["fields"] if field.name), *self.settings.known_names()]
            texts, self.delimiter = from_header(texts, layout, known)
        return texts

    def misfit(self, record: str, found: int, wanted: int, row: int) -> Damaged:
        remedy = "Quote a value that holds the delimiter or a line break." * (self.layout.type == "csv")
        if found == 1 and (other := next((sign for sign in SEPARATORS if record.count(sign) == wanted - 1), None)):
            remedy = f"It would fit with {other!r} as source.format.delimiter."
        remedy = (remedy or "Correct the record, or the format's fields.") + _TITLE * (not self.count and not row)
        return Damaged(f"{shown(record[:100])} has {found} fields at {self.delimiter!r}, not {wanted}", remedy, row=row)


class CsvReader(_SeparatedReader):
    _is_spaced = False  # whether the header has a space after each separator, as the records may then have too

    def records(self, texts: Iterator[str]) -> Iterator[pa.Array]:
        texts = self.top(texts)
        return outside_quotes(texts, self.delimiter, self.settings.record_limit)

    def names_in(self, header: str) -> list[str]:
        sign = re.escape(self.delimiter)
        self._is_spaced = header.count(f"{self.delimiter} ") == header.count(self.delimiter) > 0
        cells = re.findall(rf' *"((?:[^"]|"")*+)" *{sign}|([^{sign}]*){sign}', header + self.delimiter)
        return [quoted.replace('""', '"') or plain for quoted, plain in cells]

    def cells(self, records: pa.Array, fields: Sequence[FileField]) -> list[pa.Array]:
        # With a header of our own, no first record can be mistaken for a byte order mark.
        names, wrong = [f"c{at}" for at in range(len(fields))], list[Any]()
        sign = self.delimiter
        if not sign.isascii():
            raise Damaged(f"a CSV's delimiter cannot be {sign!r}", "Use type: delimited.")
        if self._is_spaced:
            records = pc.replace_substring_regex(records, rf'("[^"]*")|(\x{ord(sign):02x}) ', r"\1\2")
        data = joined(pa.concat_arrays([pa.array([sign.join(names)]), records, pa.array([""])]), "\n").as_buffer()

        def refuse(row: Any) -> str:
            wrong.append(row)
            return "error"

        try:
            rows = csv.read_csv(
                pa.BufferReader(data),
                csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names, skip_rows=1),
                csv.ParseOptions(
                    delimiter=sign, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=refuse
                ),
                csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(names, pa.string()),
                    null_values=[self.layout.null_text],
                    strings_can_be_null=True,
                    quoted_strings_can_be_null=False,
                ),
            )
        except pa.ArrowInvalid as error:
            if not wrong:
                raise Damaged(f"from here on it is not CSV: {str(error)[:200]}") from None
            raise self.misfit(wrong[0].text, wrong[0].actual_columns, len(fields), wrong[0].number - 2) from None
        if rows.num_rows != len(records):
            raise Damaged("from here on, the splitter's records are not one CSV record each")
        return [column.combine_chunks() for column in rows.columns]


class DelimitedReader(_SeparatedReader):
    def records(self, texts: Iterator[str]) -> Iterator[pa.Array]:
        layout, limit = self.layout, self.settings.record_limit
        if layout.record_delimiter:
            return at_delimiter(self.top(texts), layout.record_delimiter, limit)
        head, body, tail = map(len, layout.groups.values())
        fields = (some.to_pylist() for some in at_delimiter(texts, layout.delimiter, limit))
        groups = by_count(fields, list[str](), (body if layout.names_header else head, body, tail), "fields")
        return (pa.array(map(layout.delimiter.join, some), pa.string()) for some in groups)

    def cells(self, records: pa.Array, fields: Sequence[FileField]) -> list[pa.Array]:
        split = pc.split_pattern(records, self.delimiter)
        for row in positions_of(pc.not_equal(pc.list_value_length(split), len(fields))):
            raise self.misfit(records[row].as_py(), len(split[row]), len(fields), row)
        columns = (pc.list_element(split, at) for at in range(len(fields)))
        return [pc.if_else(pc.equal(texts, self.layout.null_text), None, texts) for texts in columns]


class FixedReader(FieldReader):
    @cached_property
    def _charset(self) -> Charset:
        return Charset(self.layout.encoding)

    def records(self, texts: Iterator[str]) -> Iterator[pa.Array]:
        layout, limit, charset = self.layout, self.settings.record_limit, self._charset
        check_names([str(field.name) for field in layout.groups["fields"] if field.is_column], "the format")
        if layout.record_delimiter:
            # Split as text: in some encodings a character's second byte can be the delimiter's.
            yield from at_delimiter(without_lines(texts, layout, limit), layout.record_delimiter, limit)
            return
        head, body, tail = (sum(field.length or 0 for field in group) for group in layout.groups.values())
        data = (text.encode(charset.name, "replace")[len(charset.mark) :] for text in texts)
        for some in by_count(data, b"", (head, body, tail), "bytes", map(charset.encode, ("\r\n", "\n"))):
            yield self._texts(pa.array(some, pa.binary()), "the record")

    def _texts(self, data: pa.Array, what: str) -> pa.Array:
        try:
            return self._charset.texts(data)
        except UnicodeDecodeError as error:
            wrong = error.object.removeprefix(self._charset.mark)
            raise Damaged(
                f"{what} begins or ends in the middle of a character: {shown(wrong)}",
                "Lengths count bytes. Check them, and the encoding.",
                row=max(0, pc.index(data, wrong).as_py()),
            ) from None

    def cells(self, records: pa.Array, fields: Sequence[FileField]) -> list[pa.Array]:
        reasons: dict[int, str] = {}
        data, ends = self._charset.column(records, reasons), list(accumulate(field.length or 0 for field in fields))
        for row in sorted(reasons):
            raise Damaged(reasons[row], row=row)
        for row in positions_of(pc.not_equal(pc.binary_length(data), ends[-1])):
            raise Damaged(
                f"{shown(records[row].as_py()[:100])} has {len(data[row].as_py())} bytes, and its fields {ends[-1]}",
                "Check the lengths and the encoding, and that no editor has trimmed the lines."
                + _TITLE * (not self.count and not row),
                row=row,
            )
        return [
            _unfilled(field, self._texts(pc.binary_slice(data, start, end), f"field {field.name or number}"))
            for number, (field, start, end) in enumerate(zip(fields, [0, *ends], ends, strict=False), 1)
        ]


def _unfilled(field: FileField, texts: pa.Array) -> pa.Array:
    """A field of spaces is NULL, whatever its fill."""
    if field.fill == "0" and (field.format or field.type != "text"):
        bare = texts  # Its zeros may be its own, and those in front of a number do no harm.
    elif field.fill == "0" and field.align == "right":
        bare = pc.replace_substring_regex(texts, r"^(-?)0+([^.])", r"\1\2")
    else:
        bare = (pc.utf8_rtrim if field.align == "left" else pc.utf8_ltrim)(texts, field.fill)
    return pc.if_else(pc.equal(pc.utf8_trim(texts, " "), ""), None, bare)
