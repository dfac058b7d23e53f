"""What the text formats share: groups of fields, an encoding, and records that are built a column at a time."""

import gzip
import io
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.config.fields import FileField
from ismstream.databases.values.fit import Rejection
from ismstream.databases.values.text import joined
from ismstream.files.charset import Charset
from ismstream.files.records import as_json, fit_records
from ismstream.files.writers.cells import NUMBER, cells, column_named, respelled, total
from ismstream.files.writers.writer import Content, Encoded, FileWriter, Pieces, Sums, zipped
from ismstream.model.columns import ColumnType, positions_of, shown
from ismstream.model.errors import Misconfigured
from ismstream.model.parameters import Parameters, fill, used_in

_TEXT = ColumnType("text")


@dataclass
class Cells:
    """One field of all records."""

    field: FileField
    texts: pa.Array
    is_text: bool  # Else it is a number, a date or a truth value, in ASCII.
    reasons: dict[int, str]

    def refuse(self, mask: pa.Array, why: str) -> None:
        for row in positions_of(mask):
            self.reasons.setdefault(row, f"the value {shown(self.texts[row].as_py())} {why}")


def holding(texts: pa.Array, signs: str) -> pa.Array | None:
    """A mask of the values that hold any of these characters, or None if no value does."""
    everything = bytes(texts.buffers()[2] or b"")  # Much faster than a look at each value.
    present = [sign for sign in dict.fromkeys(signs) if sign.encode() in everything]
    if not present:
        return None
    return pc.match_substring_regex(texts, "[" + "".join(f"\\x{{{ord(sign):x}}}" for sign in present) + "]")


class TextWriter(FileWriter):
    @cached_property
    def charset(self) -> Charset:
        return Charset(self.layout.encoding)

    @property
    def ending(self) -> bytes:
        return b"" if self.layout.compression == "gzip" else self.charset.encode(self.layout.record_delimiter[-1:])

    def packed(self, head: bytes, body: bytes) -> Content:
        head = self.charset.mark + head
        return Content(zipped(head), zipped(body)) if self.layout.compression == "gzip" else Content(head, body)

    def never_empty(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """A file of no bytes is no gzip file."""
        is_empty = True
        for chunk in filter(None, chunks):
            is_empty = False
            yield chunk
        if is_empty and self.layout.compression == "gzip":
            yield gzip.compress(b"", mtime=0)

    def whole(self, pieces: Pieces, parameters: Parameters, sums: Sums) -> Iterator[bytes]:
        return self.never_empty(self._joined(pieces, parameters, sums))

    def _joined(self, pieces: Pieces, parameters: Parameters, sums: Sums) -> Iterator[bytes]:
        return super().whole(pieces, parameters, sums)

    def head_test(self, head: bytes) -> Callable[[bytes], bool] | None:
        if self.layout.compression != "gzip" or super().head_test(head) is None:
            return super().head_test(head)

        def test(start: bytes) -> bool:  # Two versions of zlib pack the same header differently.
            with suppress(OSError, EOFError):
                return gzip.GzipFile(fileobj=io.BytesIO(start)).read(len(plain := gzip.decompress(head))) == plain
            return False

        return test


class JsonLinesWriter(TextWriter):
    def encode(self, rows: pa.Table) -> Encoded:
        fitted, rejected = fit_records(rows, avro=False)
        lines = pa.array([line + b"\n" for line in as_json(fitted, "Row", None)], pa.binary()).cast(pa.string())
        reasons: dict[int, str] = {}
        records = self.charset.column(lines, reasons)
        return Encoded(
            pa.table({"record": records}), {r: Rejection(None, why) for r, why in reasons.items()} | rejected
        )

    def content(self, rows: pa.Table, records: pa.Table, parameters: Parameters) -> Content:
        return self.packed(b"", _concatenated(records))


class FieldWriter(TextWriter):
    @abstractmethod
    def records(self, fields: Sequence[Cells]) -> pa.Array:
        """The bytes of each record, with its delimiter. Adds to the reasons of each field."""

    def encoded(self, column: Cells) -> pa.Array:
        """Within the field's length, if it has one."""
        data, limit = self.charset.column(column.texts, column.reasons), column.field.length
        if limit is None or (pc.max(lengths := pc.binary_length(data)).as_py() or 0) <= limit:
            return data
        long = pc.greater(lengths, limit).fill_null(False)
        if column.field.truncate:
            cut = [self.charset.encode(self.charset.cut(text, limit)) for text in column.texts.filter(long).to_pylist()]
            return pc.replace_with_mask(data, long, pa.array(cut, pa.binary()))
        column.refuse(long, f"is longer than the {limit} bytes of its field")
        return pc.if_else(long, pa.scalar(None, pa.binary()), data)

    def within_length(self, column: Cells) -> pa.Array:
        """Still as text, since a length is that of the value without its quotes and escapes."""
        if not column.field.length:
            return column.texts
        data, charset = self.encoded(column).to_pylist(), self.charset
        return pa.array(
            [None if one is None else (charset.mark + one).decode(charset.name) for one in data], pa.string()
        )

    def cells(self, spec: FileField, type_: ColumnType, array: pa.Array) -> Cells:
        reasons: dict[int, str] = {}
        texts = cells(spec, type_, array, self.zone, reasons)
        is_text = pa.types.is_string(array.type) or array.type == pa.large_binary()
        column, layout = (
            Cells(spec, texts, bool(spec.format) or (spec.type == "text" and is_text), reasons),
            self.layout,
        )
        is_number = spec.is_number or (type_.kind in ("decimal", "float") and spec.type == "text" and not spec.format)
        if is_number and spec.point and not spec.is_coded and layout.given("decimal_separator", "thousands_separator"):
            column.texts = respelled(texts, layout.decimal_separator, layout.thousands_separator)
        if spec.null_text:
            null_text = spec.null_text + "0" * (spec.scale or 0) * spec.is_coded
            column.refuse(pc.equal(column.texts, null_text), "would be read as NULL")
            column.texts = column.texts.fill_null(null_text)
        return column

    def _fields(self, columns: Sequence[str]) -> Sequence[FileField]:
        """A source's format, which a sink may inherit, need list only some fields beside a header of names."""
        fields = self.layout.fields or []
        listed = {str(spec.name).casefold(): spec for spec in fields}
        is_partial = self.layout.reads and self.layout.names_header and {*map(str.casefold, columns)} - listed.keys()
        if fields and not is_partial:
            return fields
        return [listed.get(name.casefold()) or FileField(name=name or " ") for name in columns]

    def _body(self, rows: pa.Table) -> Iterator[Cells]:
        for spec in self._fields(rows.column_names):
            if spec.value is None:
                yield self.cells(spec, *column_named(rows, str(spec.name)))
            else:
                yield self.cells(spec, _TEXT, pa.repeat(pa.scalar(spec.value), rows.num_rows))

    def encode(self, rows: pa.Table) -> Encoded:
        body = list(self._body(rows))
        for column in body if self.ascii_mode else ():
            if (mask := holding(column.texts, "\r\n")) is not None:
                column.refuse(mask, "holds a line break, which ascii mode would change")
        records, rejected = self.records(body), dict[int, Rejection]()
        summed = [spec.sum for spec in self.layout.totals if spec.sum]
        for column in [
            *body,
            *(self.cells(NUMBER.model_copy(update={"name": n}), *column_named(rows, n)) for n in summed),
        ]:
            rejected = {row: Rejection(column.field.name, why) for row, why in column.reasons.items()} | rejected
        return Encoded(pa.table({"record": records}), rejected)

    def _group(self, name: str, parameters: Parameters, sums: Sums) -> bytes:
        fields = []
        for spec in self.layout.groups[name]:
            own = {**parameters, "DATA_COUNT": int(sums.get(spec.total_name, 0))} if spec.record else parameters
            value = f"{sums.get(spec.total_name, Decimal()):f}" if spec.sum else fill(spec.value or "", own)
            type_ = ColumnType("timestamp") if spec.format and used_in(spec.value or "") else _TEXT
            fields.append(self.cells(spec, type_, pa.array([value], pa.string())))
            fields[-1].is_text &= not spec.sum
        record: bytes = self.records(fields)[0].as_py() if fields else b""
        for number, column in enumerate(fields, 1):
            for reason in column.reasons.values():
                raise Misconfigured(f"field {number} of the file's {name}: {reason}", "Change the sink's format.")
        return record

    def _head(self, columns: Sequence[str], parameters: Parameters, sums: Sums) -> bytes:
        layout = self.layout
        if not layout.names_header:
            return self._group("header", parameters, sums)
        names = [spec.name or "" for spec in self._fields(columns)] if layout.fields else columns
        titles = [Cells(FileField(), pa.array([name]), True, {}) for name in names]
        head: bytes = self.records(titles)[0].as_py() if titles else b""
        for reason in (reason for title in titles for reason in title.reasons.values()):
            raise Misconfigured(f"a column's name cannot stand in the header: {reason}", "Rename it in `columns`.")
        return head

    def sums(self, rows: pa.Table) -> Sums:
        return {spec.sum: total(*column_named(rows, spec.sum), self.zone) for spec in self.layout.totals if spec.sum}

    def content(self, rows: pa.Table, records: pa.Table, parameters: Parameters) -> Content:
        sums = self.sums(rows)
        body = _concatenated(records) + self._group("trailer", parameters, sums)
        return self.packed(self._head(rows.column_names, parameters, sums), body)

    @property
    def is_rewritten(self) -> bool:
        return self.layout.has_totals_first or (self.ascii_mode and bool(self.layout.trailer))

    def piece(self, rows: pa.Table, records: pa.Table, parameters: Parameters) -> Content:
        if self.layout.has_totals_first:
            return Content(b"", self.packed(b"", _concatenated(records)).body)
        return self.packed(self._head(rows.column_names, parameters, {}), _concatenated(records))

    def header(self, parameters: Parameters, sums: Sums) -> bytes:
        return self.packed(self._head((), parameters, sums), b"").head

    def trailer(self, parameters: Parameters, sums: Sums) -> bytes:
        return self.packed(b"", self._group("trailer", parameters, sums)).body

    def _joined(self, pieces: Pieces, parameters: Parameters, sums: Sums) -> Iterator[bytes]:
        file = pieces()
        if not (first := file.read(1)) or self.layout.has_totals_first:
            yield self.header(parameters, sums)
        yield first
        yield from super()._joined(lambda: file, parameters, sums)


def _concatenated(records: pa.Table) -> bytes:
    return bytes(joined(records["record"].combine_chunks(), "").as_py())
