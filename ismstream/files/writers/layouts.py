"""How fields make a record: CSV, delimited and fixed-length."""

from collections.abc import Sequence
from decimal import Decimal
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.config.fields import FileField
from ismstream.files import coded_numbers
from ismstream.files.writers.text import Cells, FieldWriter, holding
from ismstream.model.columns import ColumnType, positions_of, shown

_FORMULA = r"^\s*[=+\-@＝＋－＠]|^[\t\r]"  # noqa: RUF001
_PLAIN_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


def _breaks(record_delimiter: str) -> str:
    """Where records are lines, their readers may take either character for the end of one."""
    return "\r\n" if set(record_delimiter) & set("\r\n") else ""


def _join(parts: Sequence[pa.Array], separator: bytes, end: bytes) -> pa.Array:
    return pc.binary_join_element_wise(*parts[:-1], pc.binary_join_element_wise(parts[-1], end, b""), separator)


def _escaped(texts: pa.Array, escape: str, signs: str) -> pa.Array:
    """Line breaks are spelled as letters."""
    if holding(texts, f"{escape}{signs}\r\n") is None:
        return texts
    for sign in dict.fromkeys(f"{escape}{signs}\r\n"):
        texts = pc.replace_substring(texts, sign, escape + {"\r": "r", "\n": "n"}.get(sign, sign))
    return texts


class CsvWriter(FieldWriter):
    def records(self, fields: Sequence[Cells]) -> pa.Array:
        layout, encode = self.layout, self.charset.encode
        parts = [self._part(column).fill_null(encode(layout.null_text)) for column in fields]
        return _join(parts, encode(layout.delimiter), encode(layout.record_delimiter))

    def _part(self, column: Cells) -> pa.Array:
        layout = self.layout
        column.texts = texts = self.within_length(column)
        if layout.escape_formulas and column.is_text:
            risky = pc.and_not(*(pc.match_substring_regex(texts, form) for form in (_FORMULA, _PLAIN_NUMBER)))
            texts = pc.if_else(risky, pc.binary_join_element_wise("'", texts, ""), texts)
        texts = _escaped(texts, layout.escape, '"') if layout.escape else texts
        # In quotes, an empty text or one that spells NULL is told from NULL.
        quoted = reduce(pc.or_, (pc.equal(texts, text) for text in {"", layout.null_text})).fill_null(False)
        if (special := holding(texts, f'"\r\n{layout.delimiter}')) is not None:
            quoted = pc.or_(quoted, special.fill_null(False))
        if quoted.true_count:
            doubled = texts if layout.escape else pc.replace_substring(texts, '"', '""')
            texts = pc.if_else(quoted, pc.binary_join_element_wise('"', doubled, '"', ""), texts)
        return self.charset.column(texts, column.reasons)


class DelimitedWriter(FieldWriter):
    """Nothing is quoted. Without a record delimiter, every field is followed by the field delimiter."""

    def records(self, fields: Sequence[Cells]) -> pa.Array:
        layout, encode = self.layout, self.charset.encode
        end, breaks = layout.record_delimiter or layout.delimiter, _breaks(layout.record_delimiter)
        if layout.escape:
            return _join([self._with_escapes(column) for column in fields], encode(layout.delimiter), encode(end))
        # Such as `|` and `||`, where two empty fields spell the end of a record.
        entangled = bool(set(layout.record_delimiter) & set(layout.delimiter))
        suspects = set(range(len(fields[0].texts))) if entangled else set()
        for column in fields:
            if layout.null_text:
                column.refuse(pc.equal(column.texts, layout.null_text), "would be read as NULL")
            if (mask := holding(column.texts, breaks)) is not None:
                column.refuse(mask, "holds a line break")
            if (mask := holding(column.texts, layout.delimiter + end)) is not None:
                suspects.update(positions_of(mask))
        if suspects:
            rows = pa.array(sorted(suspects), pa.int64())
            values = [column.texts.take(rows).fill_null(layout.null_text).to_pylist() for column in fields]
            for row, record in zip(sorted(suspects), zip(*values, strict=True), strict=True):
                if (at := self._misread(record)) is not None:
                    why = f"the value {shown(record[at])} holds a delimiter, or makes one with what stands beside it"
                    fields[at].reasons.setdefault(row, why)
        parts = [self.encoded(column).fill_null(encode(layout.null_text)) for column in fields]
        return _join(parts, encode(layout.delimiter), encode(end))

    def _with_escapes(self, column: Cells) -> pa.Array:
        layout = self.layout
        column.texts = self.within_length(column)
        column.texts = _escaped(column.texts, str(layout.escape), layout.delimiter + layout.record_delimiter)
        if layout.null_text:
            column.refuse(pc.equal(column.texts, layout.null_text), "would be read as NULL")
        return self.charset.column(column.texts, column.reasons).fill_null(self.charset.encode(layout.null_text))

    def _misread(self, values: Sequence[str]) -> int | None:
        """The first field that a reader, who splits at each delimiter from the left, would not get back."""
        between, end = self.layout.delimiter, self.layout.record_delimiter
        line = between.join(values) + (end or between)
        read = (line.partition(end)[0].split(between) if end else line.split(between)[:-1]) + [None] * len(values)
        return next((at for at, value in enumerate(values) if read[at] != value), None)


class FixedWriter(FieldWriter):
    def records(self, fields: Sequence[Cells]) -> pa.Array:
        end = self.layout.record_delimiter
        return _join([self._part(column, end) for column in fields], b"", self.charset.encode(end))

    def value_bytes(self, field: FileField) -> bytes:
        return bytes(self._part(self.cells(field, ColumnType("text"), pa.array([field.value])), "")[0].as_py())

    def _coded(self, column: Cells) -> pa.Array:
        spec = column.field
        fits = pc.match_substring_regex(column.texts, rf"^{'-?' * spec.signed}\d{{1,{spec.digits}}}$")
        for row in positions_of(pc.invert(fits)):
            number = column.texts[row].as_py()
            value = f"{Decimal(number).scaleb(-spec.scale):f}" if spec.scale else number
            unsigned = " without a sign" * (not spec.signed)
            column.reasons.setdefault(row, f"the value {value} does not fit {spec.digits} {spec.type} digits{unsigned}")
        return coded_numbers.encode(spec, pc.if_else(fits, column.texts, None), self.charset.encode(" "))

    def _part(self, column: Cells, end: str) -> pa.Array:
        spec, encode = column.field, self.charset.encode
        if spec.is_coded:
            return self._coded(column)
        if (mask := holding(column.texts, _breaks(end))) is not None:
            column.refuse(mask, "holds a line break")
        if end and holding(column.texts, end) is not None:
            column.refuse(pc.match_substring(column.texts, end), "holds the record delimiter")
        length, fill, data = int(spec.length or 0), encode(spec.fill), self.encoded(column)
        lengths = pc.binary_length(data)
        if (pc.min(lengths).as_py() or 0) < length:
            padding = pc.binary_repeat(fill, pc.divide(pc.subtract(length, lengths), len(fill)))
            padded = pc.binary_join_element_wise(*((data, padding) if spec.align == "left" else (padding, data)), b"")
            is_number = spec.type in ("integer", "decimal") or not column.is_text
            if spec.fill == "0" and spec.align == "right" and is_number and holding(column.texts, "-") is not None:
                minus = encode("-")
                signed = pc.binary_join_element_wise(minus, padding, pc.binary_slice(data, len(minus), length), b"")
                padded = pc.if_else(pc.starts_with(column.texts, "-"), signed, padded)
            data = padded
        # NULL is blank whatever the fill: zeros would be a value.
        return data.fill_null(encode(" ") * (length // len(fill)))
