"""What the readers of CSV, delimited and fixed-length files share: empty rows, the header and the trailer."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.config.fields import FileField
from ismstream.config.format import SourceFormat
from ismstream.files.charset import Charset
from ismstream.files.readers.control_records import HEADER, SEND_AGAIN, TRAILER, ControlRecords, is_same
from ismstream.files.readers.reader import Damaged, FileReader, ReadSettings, check_names, too_large
from ismstream.files.readers.record_kinds import RecordKinds
from ismstream.files.readers.splitting import LINE_ENDS, by_handler, decoded
from ismstream.files.readers.values import table_of
from ismstream.model.columns import plain_name, positions_of, shown

_XML = re.compile(r"\s*<(\?xml|!--|!DOCTYPE|[A-Za-z_][\w:.-]*(\s+[\w:.-]+=|>\s*(<|$)))")


def check_sizes(records: pa.Array, limit: int) -> None:
    for row in positions_of(pc.greater(pc.binary_length(records), limit)) if records.nbytes > limit else ():
        raise too_large(limit, records[row].as_py(), row)


class FieldReader(FileReader):
    record_type = pa.string()

    def __init__(self, layout: SourceFormat, name: str, settings: ReadSettings) -> None:
        super().__init__(layout, name, settings)
        self.delimiter = "" if layout.type == "fixed" else layout.delimiter
        self._fields = layout.fields or []  # as they stand in a record
        self._control = ControlRecords(layout, settings, self.cells, self._is_row)
        self._kinds = layout.records and RecordKinds(layout.records, self.matches, self._table, self._control.add)

    @abstractmethod
    def records(self, texts: Iterator[str]) -> Iterator[pa.Array]:
        """The text of each record, the header and the trailer among them."""

    @abstractmethod
    def cells(self, records: pa.Array, fields: Sequence[FileField]) -> list[pa.Array]:
        """Raises Damaged for a record that does not have these fields."""

    @abstractmethod
    def matches(self, records: pa.Array, fields: Sequence[FileField]) -> pa.Array:
        """Which records have the `value` of each of these fields, whatever else they have."""

    def names_in(self, header: str) -> list[str]:
        return header.split(self.delimiter)

    def batches(self, file: IO[bytes]) -> Iterator[pa.Array]:
        if self.layout.splitter:
            return by_handler(file, self.layout.splitter, self.layout.encoding, self.settings, self.record_type)
        texts = decoded(file, self.layout.encoding)
        if self.layout.record_delimiter in LINE_ENDS and Charset(self.layout.encoding).is_ebcdic:
            texts = (text.replace("\x85", "\n") for text in texts)  # EBCDIC's own line end
        return self.records(texts)

    def tables(self, file: IO[bytes]) -> Iterator[pa.Table]:
        layout, batches = self.layout, self.batches(file)
        header = held = pa.array([], self.record_type)
        awaits_header = bool(layout.names_header or layout.header)
        while (records := _next(batches, len(held))) is not None:
            check_sizes(records, self.settings.record_limit)
            if awaits_header:
                if len(records) and _XML.match(str(records[0].as_py())):
                    remedy = "Convert it in a pre task."
                    raise Damaged("it is XML, which cannot be read as rows", remedy, place="line 1")
                if (first := pc.index(self.are_empty(records), False).as_py()) < 0:
                    continue
                header, records, awaits_header = records[first : first + 1], records[first + 1 :], False
                self._begin(header)
            records = self._filled(records)
            if layout.trailer:  # Which record is the last shows only at the end.
                records = pa.concat_arrays([held, records])
                records, held = records[:-1], records[-1:]
            if len(records):
                if layout.names_header and len(self._fields) > 1:
                    _refuse_repeat(header[0].as_py(), records)
                yield self._rows(records)
        groups = ((HEADER, layout.header, header), (TRAILER, layout.trailer, held))
        for place, group, record in groups:
            if group and not len(record):
                raise Damaged("it is missing", SEND_AGAIN, place=place)
        if not self.count and (self._fields or self._kinds):
            yield self._rows(held[:0])
        for place, group, record in reversed(groups):
            if group:
                self._control.check(place, record, ended=True)

    def are_empty(self, records: pa.Array) -> pa.Array:
        return pc.match_substring_regex(records, rf"^(?:[\s\x1a]|{literal(self.delimiter) or ' '})*$")

    def _filled(self, records: pa.Array) -> pa.Array:
        if not self.layout.keep_empty_rows:
            empty = self.are_empty(records)
        elif len(self._fields) != 1 or not self.delimiter:
            empty = pc.equal(pc.binary_length(records), 0)
        else:
            return records
        self.empty_rows += empty.true_count
        return records.filter(pc.invert(empty)) if empty.true_count else records

    def _begin(self, record: pa.Array) -> None:
        if self.layout.header:
            self._control.check(HEADER, record, ended=False)
            self.header_values = self._control.values(record)
            return
        header = record[0].as_py()
        names = [name.strip() for name in self.names_in(header)]
        used = names[: max((at + 1 for at, name in enumerate(names) if name), default=1)]
        declared = {(field.name or "").casefold(): field for field in self._fields}
        found = {name.casefold() for name in used}
        alike = {plain_name(key): key for key in declared.keys() - found}
        used = [name if name.casefold() in declared else alike.get(plain_name(name), name) for name in used]
        found = {name.casefold() for name in used}
        if lacking := [field.name for key, field in declared.items() if field.is_column and key not in found]:
            cause = f"it has no field {lacking[0]}, but {shown(self.delimiter.join(used))}"
            raise Damaged(cause, "Correct the format's fields, or set header: false.", place=HEADER)
        if re.fullmatch(r"[-+]?\d[\d.:/ -]*", used[0]) and used[0] not in declared:
            remedy = "If the file has none, set header: false. In either case list the format's fields."
            raise Damaged(f"{shown(header)} looks like a record", remedy, place=HEADER)
        check_names([name for name in used if name or "" not in declared], HEADER)
        # A spreadsheet saves columns that were once used, without a name and without values.
        unnamed = FileField(value="")
        self._fields = [
            declared.get(name.casefold()) or (FileField(name=name) if name else unnamed) for name in used
        ] + [unnamed] * (len(names) - len(used))

    def _rows(self, records: pa.Array) -> pa.Table:
        if self._kinds:
            return self._kinds.rows(records)
        self._control.add(rows := self._table(records, self._fields))
        return rows

    def _table(self, records: pa.Array, fields: Sequence[FileField]) -> pa.Table:
        columns = {}
        split = self.cells(records, fields) if len(records) else [pa.array([], pa.string())] * len(fields)
        for number, (field, texts) in enumerate(zip(fields, split, strict=True), 1):
            if field.is_column:
                columns[str(field.name)] = texts
                continue
            for text in pc.unique(texts).to_pylist():
                if not is_same(field, text, str(field.value)):
                    row = texts.to_pylist().index(text)
                    cause = f"field {field.name or number} is {shown(text)} and not {shown(field.value)}"
                    raise Damaged(cause, row=row)
        if not (self.count or self.layout.names_header) and len(records) and len(columns) > 1 and _are_names(columns):
            raise Damaged("it holds the fields' names", "Set header: true, or skip_lines: 1.")
        return table_of(columns, fields, self.layout, self.settings.zone)

    def _is_row(self, record: pa.Array) -> bool:
        for fields in [kind.fields for kind in self.layout.records.values()] if self.layout.records else [self._fields]:
            with suppress(Damaged):
                pairs = zip(fields, self.cells(record, fields), strict=True)
                if all(field.is_column or is_same(field, texts[0].as_py(), str(field.value)) for field, texts in pairs):
                    return True
        return False


def _refuse_repeat(header: str, records: pa.Array) -> None:
    """Files that were joined keep their headers, and their BOMs."""
    for row in positions_of(pc.or_(pc.equal(records, header), pc.equal(records, f"\ufeff{header}"))):
        remedy = "Remove that line. If it is a record, set header: false and skip_lines: 1, and list the fields."
        raise Damaged("it repeats the header", remedy, row=row)


def literal(text: str) -> str:
    """For a regular expression of Arrow's."""
    return "".join(f"\\x{{{ord(sign):x}}}" for sign in text)


def _next(batches: Iterator[pa.Array], held: int) -> pa.Array | None:
    try:
        return next(batches, None)
    except Damaged as error:
        error.row += held
        raise


def _are_names(columns: dict[str, pa.Array]) -> bool:
    return all(plain_name(str(texts[0].as_py())) == plain_name(name) for name, texts in columns.items())
