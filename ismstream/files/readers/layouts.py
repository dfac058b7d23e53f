"""How a record falls into fields where a delimiter stands between them: CSV and delimited."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ismstream.config.fields import FileField
from ismstream.databases.values.text import joined
from ismstream.files.readers import escapes
from ismstream.files.readers.preamble import SEPARATORS, TITLE, from_header, without_lines
from ismstream.files.readers.reader import Damaged
from ismstream.files.readers.splitting import ESCAPE, LINE_ENDS, at_delimiter, by_count, outside_quotes
from ismstream.files.readers.text import FieldReader, literal
from ismstream.model.columns import positions_of, shown


class _SeparatedReader(FieldReader):
    def top(self, texts: Iterator[str]) -> Iterator[str]:
        layout = self.layout
        texts = self.escaped(without_lines(texts, layout, self.settings.record_limit))
        if layout.names_header and layout.record_delimiter in LINE_ENDS:
            known = [*(field.name for field in layout.groups["fields"] if field.name), *self.settings.known_names]
            texts, self.delimiter = from_header(texts, layout, known)
        return texts

    def escaped(self, texts: Iterator[str]) -> Iterator[str]:
        return escapes.hidden(texts, self.layout) if self.layout.escape else texts

    @abstractmethod
    def split(self, records: pa.Array, count: int) -> list[pa.Array]:
        """Raises Damaged for a record with another number of fields."""

    def cells(self, records: pa.Array, fields: Sequence[FileField]) -> list[pa.Array]:
        columns = self.split(records, len(fields))
        return list(map(escapes.restored_column, columns)) if self.layout.escape else columns

    def names_in(self, header: str) -> list[str]:
        return list(map(escapes.restored, header.split(self.delimiter)))

    def misfit(self, record: str, found: int, wanted: int, row: int) -> Damaged:
        remedy = "Quote a value that holds the delimiter or a line break." * (self.layout.type == "csv")
        if f"\\{self.delimiter}" in record and not self.layout.escape:
            remedy = ESCAPE
        if found == 1 and (other := next((sign for sign in SEPARATORS if record.count(sign) == wanted - 1), None)):
            remedy = f"It would fit with {other!r} as source.format.delimiter."
        remedy = (remedy or "Correct the record, or the format's fields.") + TITLE * (not self.count and not row)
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
        return [escapes.restored(quoted.replace('""', '"') or plain) for quoted, plain in cells]

    def matches(self, records: pa.Array, fields: Sequence[FileField]) -> pa.Array:
        sign = literal(self.delimiter)
        last = max((at for at, field in enumerate(fields) if field.value is not None), default=-1)
        cells = [
            f'(?:"(?:[^"]|"")*"|[^{sign}]*)' if field.value is None else f' *"? *{literal(field.value)} *"? *'
            for field in fields[: last + 1]
        ]
        return pc.match_substring_regex(records, f"^{sign.join(cells)}(?:{sign}|$)" if cells else "")

    def split(self, records: pa.Array, count: int) -> list[pa.Array]:
        # With a header of our own, no first record can be mistaken for a byte order mark.
        names, wrong = [f"c{at}" for at in range(count)], list[Any]()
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
            raise self.misfit(wrong[0].text, wrong[0].actual_columns, count, wrong[0].number - 2) from None
        if rows.num_rows != len(records):
            raise Damaged("from here on, the splitter's records are not one CSV record each")
        return [column.combine_chunks() for column in rows.columns]


class DelimitedReader(_SeparatedReader):
    def records(self, texts: Iterator[str]) -> Iterator[pa.Array]:
        layout, limit = self.layout, self.settings.record_limit
        if layout.record_delimiter:
            return at_delimiter(self.top(texts), layout.record_delimiter, limit)
        head, body, tail = map(len, layout.groups.values())
        fields = (some.to_pylist() for some in at_delimiter(self.escaped(texts), layout.delimiter, limit))
        groups = by_count(fields, list[str](), (body if layout.names_header else head, body, tail), "fields")
        return (pa.array(map(layout.delimiter.join, some), pa.string()) for some in groups)

    def matches(self, records: pa.Array, fields: Sequence[FileField]) -> pa.Array:
        padded = pc.binary_join_element_wise(records, self.delimiter * len(fields), "")
        split, mask = pc.split_pattern(padded, self.delimiter, max_splits=len(fields)), records.is_valid()
        for at, field in enumerate(fields):
            if field.value is not None:
                mask = pc.and_(mask, pc.equal(pc.utf8_trim_whitespace(pc.list_element(split, at)), field.value.strip()))
        return mask

    def split(self, records: pa.Array, count: int) -> list[pa.Array]:
        split = pc.split_pattern(records, self.delimiter)
        for row in positions_of(pc.not_equal(pc.list_value_length(split), count)):
            raise self.misfit(records[row].as_py(), len(split[row]), count, row)
        columns = (pc.list_element(split, at) for at in range(count))
        return [pc.if_else(pc.equal(texts, self.layout.null_text), None, texts) for texts in columns]
