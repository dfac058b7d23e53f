"""Records whose fields have fixed lengths. Where any byte may be data, only those lengths tell where a record ends."""

import re
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.config.fields import FileField
from ismstream.config.format import SourceFormat
from ismstream.files import coded_numbers
from ismstream.files.readers.control_records import HEADER, SEND_AGAIN
from ismstream.files.readers.preamble import TITLE, without_lines
from ismstream.files.readers.reader import Damaged, ReadSettings, check_names
from ismstream.files.readers.record_kinds import unknown_kind
from ismstream.files.readers.splitting import LINE_ENDS, at_delimiter, by_count
from ismstream.files.readers.text import FieldReader
from ismstream.files.writers.layouts import FixedWriter
from ismstream.model.columns import positions_of, shown

_CHUNK = 2**20
_LINE_ENDS = ("\r\n", "\n", "\x85")  # The last is EBCDIC's own.
_LONGEST_ENDING = 16  # of the line ends that an editor or a transfer may have added


def _size(fields: Sequence[FileField]) -> int:
    return sum(field.length or 0 for field in fields)


class FixedReader(FieldReader):
    def __init__(self, layout: SourceFormat, name: str, settings: ReadSettings) -> None:
        super().__init__(layout, name, settings)
        self._writer = FixedWriter(layout, settings.zone, ascii_mode=False)
        self._charset = self._writer.charset
        self._space = self._charset.encode(" ")

    def records(self, texts: Iterator[str]) -> Iterator[pa.Array]:
        layout, limit, charset = self.layout, self.settings.record_limit, self._charset
        check_names([str(field.name) for field in layout.fields or () if field.is_column], "the format")
        if layout.record_delimiter:
            # Split as text: in some encodings a character's second byte can be the delimiter's.
            yield from at_delimiter(without_lines(texts, layout, limit), layout.record_delimiter, limit)
            return
        head, body, tail = map(_size, layout.groups.values())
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

    def _bytes(self, records: pa.Array) -> pa.Array:
        reasons: dict[int, str] = {}
        data = records if records.type == pa.binary() else self._charset.column(records, reasons)
        for row in sorted(reasons):
            raise Damaged(reasons[row], row=row)
        return data

    def _values(self, fields: Sequence[FileField]) -> Iterator[tuple[int, bytes]]:
        """Where each `value` stands in a record, and as which bytes."""
        for field, start in zip(fields, accumulate((field.length or 0 for field in fields), initial=0), strict=False):
            if field.value is not None:
                yield start, self._writer.value_bytes(field)

    def matches(self, records: pa.Array, fields: Sequence[FileField]) -> pa.Array:
        data = self._bytes(records)
        masks = (pc.equal(pc.binary_slice(data, start, start + len(own)), own) for start, own in self._values(fields))
        return reduce(pc.and_, masks, records.is_valid())

    def cells(self, records: pa.Array, fields: Sequence[FileField]) -> list[pa.Array]:
        data, ends = self._bytes(records), list(accumulate(field.length or 0 for field in fields))
        for row in positions_of(pc.not_equal(pc.binary_length(data), ends[-1])):
            raise Damaged(
                f"{shown(records[row].as_py()[:100])} has {len(data[row].as_py())} bytes, and its fields {ends[-1]}",
                "Check the lengths and the encoding, and that no editor has trimmed the lines."
                + TITLE * (not self.count and not row),
                row=row,
            )
        return [
            self._cell(field, pc.binary_slice(data, start, end), f"field {field.name or number}")
            for number, (field, start, end) in enumerate(zip(fields, [0, *ends], ends, strict=False), 1)
        ]

    def _cell(self, field: FileField, data: pa.Array, what: str) -> pa.Array:
        """A field of spaces is NULL, whatever its fill."""
        if field.is_coded:
            return coded_numbers.decode(field, data, self._space)
        texts = self._texts(data, what)
        if field.fill == "0" and (field.format or field.type != "text"):
            bare = texts  # Its zeros may be its own, and those in front of a number do no harm.
        elif field.fill == "0" and field.align == "right":
            bare = pc.replace_substring_regex(texts, r"^(-?)0+([^.])", r"\1\2")
        else:
            bare = (pc.utf8_rtrim if field.align == "left" else pc.utf8_ltrim)(texts, field.fill)
        return pc.if_else(pc.equal(pc.utf8_trim(texts, " \0" if self._charset.is_ebcdic else " "), ""), None, bare)


class ByteReader(FixedReader):
    """For packed fields, which may hold the delimiter's bytes, and for several kinds of record with no delimiter."""

    record_type = pa.binary()

    def __init__(self, layout: SourceFormat, name: str, settings: ReadSettings) -> None:
        super().__init__(layout, name, settings)
        line_ends = b"|".join(self._literals(_LINE_ENDS[: 3 if self._charset.is_ebcdic else 2]))
        own = line_ends if layout.record_delimiter in LINE_ENDS else self._literals([layout.record_delimiter])[0]
        self._delimiter = re.compile(b"(?:%s)" % own)
        self._ending = b"(?:%s)*" % b"|".join(filter(None, [own, line_ends, b"\x1a"]))
        kinds = [kind.fields for kind in layout.records.values()] if layout.records else [layout.fields or []]
        self._sizes = list(map(_size, kinds))
        self._starts = [self._start(fields) if layout.records else b"" for fields in kinds]
        # The first kind that a record begins like is its kind, even if the record is too short for that.
        bodies = (
            b"".join(b"(?!%s)" % other for other in self._starts[:at]) + b"%s.{%d}" % (start, size)
            for at, (start, size) in enumerate(zip(self._starts, self._sizes, strict=True))
        )
        self._body = b"|".join(bodies)

    def _literals(self, texts: Sequence[str]) -> list[bytes]:
        return [re.escape(self._charset.encode(text)) for text in texts]

    def _start(self, fields: Sequence[FileField]) -> bytes:
        return b"".join(b"(?=.{%d}%s)" % (start, re.escape(own)) for start, own in self._values(fields))

    def are_empty(self, records: pa.Array) -> pa.Array:
        return pc.match_substring_regex(records, "^(?:" + "".join(f"\\x{byte:02x}" for byte in self._space) + ")*$")

    def batches(self, file: IO[bytes]) -> Iterator[pa.Array]:
        return (
            super().batches(file) if self.layout.splitter else map(partial(pa.array, type=pa.binary()), self._cut(file))
        )

    def _cut(self, file: IO[bytes]) -> Iterator[list[bytes]]:
        head, tail = (_size(self.layout.groups[group]) for group in ("header", "trailer"))
        rest = file.read(_CHUNK + head).removeprefix(self._charset.mark)
        if head and rest:
            if len(rest) < head or not (after := self._delimiter.match(rest, head)):
                raise Damaged(f"it does not have {head} bytes, and the delimiter after them", SEND_AGAIN, place=HEADER)
            yield [rest[:head]]
            rest = rest[after.end() :]
        records = re.compile(b"(%s)%s" % (self._body, self._delimiter.pattern), re.DOTALL)
        whole = re.compile(b"(?:(?:%s)%s)*+" % (self._body, self._delimiter.pattern), re.DOTALL)
        held, longest = tail + _LONGEST_ENDING, max(self._sizes) + len(self._delimiter.pattern)
        while True:
            # The end is kept back, since a trailer may begin like a record.
            end = found.end() if (found := whole.match(rest, 0, max(0, len(rest) - held))) else 0
            yield records.findall(rest, 0, end)
            rest = rest[end:]
            if len(rest) > held + longest:
                raise self._misfit(rest)
            if not (chunk := file.read(_CHUNK)):
                break
            rest += chunk
        last = re.compile(b"(.{%d})%s" % (tail, self._ending), re.DOTALL)
        record = re.compile(b"(%s)(?:%s|\\Z)" % (self._body, self._delimiter.pattern), re.DOTALL)
        while rest and not (ended := last.fullmatch(rest)):
            if not (found := record.match(rest)):
                raise self._misfit(rest)
            yield [found[1]]
            rest = rest[found.end() :]
        if rest and ended and tail:
            yield [ended[1]]

    def _misfit(self, rest: bytes) -> Damaged:
        sizes = (size for start, size in zip(self._starts, self._sizes, strict=True) if re.match(b"(?s)" + start, rest))
        if (size := next(sizes, None)) is None:
            text = (self._charset.mark + rest[:40]).decode(self._charset.name, "replace")
            return unknown_kind(text, self.layout.records or {})
        if len(rest) < size:
            return Damaged(f"the file ends {len(rest)} bytes into a record of {size}", SEND_AGAIN)
        remedy = 'Check the lengths. If nothing stands between the records, set record_delimiter: "".'
        return Damaged(
            f"its {size} bytes are followed by {rest[size : size + 2].hex(' ')}, which is no delimiter", remedy
        )
