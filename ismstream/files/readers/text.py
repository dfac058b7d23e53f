"""What the readers of CSV, delimited and fixed-length files share: empty rows, the header and the trailer."""

import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.config.format import FileField, SourceFormat
from ismstream.files.readers.reader import Damaged, FileReader, ReadSettings, check_names, too_large
from ismstream.files.readers.splitting import by_handler, decoded
from ismstream.files.readers.values import TEXT, table_of
from ismstream.files.writers.cells import added, cells, column_named, total
from ismstream.model.columns import positions_of, shown
from ismstream.model.errors import Misconfigured
from ismstream.model.parameters import fill, used_in

_HEADER, _TRAILER = "the header", "the trailer"
# The file's writer cannot have known these.
_OF_THIS_JOB = ("JOB_ID", "PROC_START_TIME", "PREV_PROC_START_TIME", "PREV_PROC_END_TIME", "TGT_TABLE_NAME")
_XML = re.compile(r"\s*<(\?xml|!--|!DOCTYPE|[A-Za-z_][\w:.-]*(\s+[\w:.-]+=|>\s*(<|$)))")
_SEND_AGAIN = "The file may be cut short or damaged. Have it sent again, or correct the source's format."


def check_sizes(records: pa.Array, limit: int) -> None:
    for row in positions_of(pc.greater(pc.binary_length(records), limit)) if records.nbytes > limit else ():
        raise too_large(limit, records[row].as_py(), row)


class FieldReader(FileReader):
    def __init__(self, layout: SourceFormat, name: str, settings: ReadSettings) -> None:
        super().__init__(layout, name, settings)
        self.delimiter = "" if layout.type == "fixed" else layout.delimiter
        self._fields = layout.groups["fields"]  # as they stand in a record
        self._sums: dict[str, Decimal] = defaultdict(Decimal)

    @abstractmethod
    def records(self, texts: Iterator[str]) -> Iterator[pa.Array]:
        """The text of each record, the header and the trailer among them."""

    @abstractmethod
    def cells(self, records: pa.Array, fields: Sequence[FileField]) -> list[pa.Array]:
        """Raises Damaged for a record that does not have these fields."""

    def names_in(self, header: str) -> list[str]:
        return header.split(self.delimiter)

    def tables(self, file: IO[bytes]) -> Iterator[pa.Table]:
        layout, held = self.layout, pa.array([], pa.string())
        header: str | None = None if layout.names_header or layout.header else ""
        if layout.splitter:
            batches = by_handler(file, layout.splitter, layout.encoding, self.settings)
        else:
            batches = self.records(decoded(file, layout.encoding))
        while (records := _next(batches, len(held))) is not None:
            check_sizes(records, self.settings.record_limit)
            if header is None and len(records) and _XML.match(records[0].as_py()):
                raise Damaged("it is XML, which cannot be read as rows", "Convert it in a pre task.", place="line 1")
            if header is None and (first := pc.index(self._are_empty(records), False).as_py()) >= 0:
                header, records = records[first].as_py(), records[first + 1 :]
                self._begin(str(header))
            if header is None:
                continue
            records = self._filled(records)
            if layout.trailer:  # Which record is the last shows only at the end.
                records = pa.concat_arrays([held, records])
                records, held = records[:-1], records[-1:]
            if len(records):
                yield self._rows(records)
        if not self.count and self._fields:
            yield self._rows(held[:0])
        for place, group, record in ((_HEADER, layout.header, header), (_TRAILER, layout.trailer, held.to_pylist())):
            if group and not record:
                raise Damaged("it is missing", _SEND_AGAIN, place=place)
        if layout.trailer:
            self._check_group(_TRAILER, held[0].as_py(), layout.trailer, ended=True)
        if layout.header:
            self._check_group(_HEADER, str(header), layout.header, ended=True)

    def _are_empty(self, records: pa.Array) -> pa.Array:
        delimiter = "".join(f"\\x{{{ord(sign):x}}}" for sign in self.delimiter)
        return pc.match_substring_regex(records, rf"^(?:[\s\x1a]|{delimiter or ' '})*$")

    def _filled(self, records: pa.Array) -> pa.Array:
        if not self.layout.keep_empty_rows:
            empty = self._are_empty(records)
        elif len(self._fields) > 1 or not self.delimiter:
            empty = pc.equal(records, "")
        else:
            return records
        self.empty_rows += empty.true_count
        return records.filter(pc.invert(empty)) if empty.true_count else records

    def _begin(self, header: str) -> None:
        if self.layout.header:
            self._check_group(_HEADER, header, self.layout.header, ended=False)
            return
        names = [name.strip() for name in self.names_in(header)]
        used = names[: max((at + 1 for at, name in enumerate(names) if name), default=1)]
        declared = {(field.name or "").casefold(): field for field in self._fields}
        found = {name.casefold() for name in used}
        if lacking := [field.name for key, field in declared.items() if field.is_column and key not in found]:
            cause = f"it has no field {lacking[0]}, but {shown(self.delimiter.join(used))}"
            raise Damaged(cause, "Correct the format's fields, or set header: false.", place=_HEADER)
        if re.fullmatch(r"[-+]?\d[\d.:/ -]*", used[0]) and used[0] not in declared:
            remedy = "If the file has none, set header: false. In either case list the format's fields."
            raise Damaged(f"{shown(header)} looks like a record", remedy, place=_HEADER)
        check_names([name for name in used if name or "" not in declared], _HEADER)
        # A spreadsheet saves columns that were once used, without a name and without values.
        unnamed = FileField(value="")
        self._fields = [
            declared.get(name.casefold()) or (FileField(name=name) if name else unnamed) for name in used
        ] + [unnamed] * (len(names) - len(used))

    def _rows(self, records: pa.Array) -> pa.Table:
        fields, columns = self._fields, {}
        split = self.cells(records, fields) if len(records) else [records] * len(fields)
        for number, (field, texts) in enumerate(zip(fields, split, strict=True), 1):
            if field.is_column:
                columns[str(field.name)] = texts
                continue
            for text in pc.unique(texts).to_pylist():
                if not _is_same(field, text, str(field.value)):
                    row = texts.to_pylist().index(text)
                    cause = f"field {field.name or number} is {shown(text)} and not {shown(field.value)}"
                    raise Damaged(cause, row=row)
        if not (self.count or self.layout.names_header) and len(records) and len(columns) > 1 and _are_names(columns):
            raise Damaged("it holds the fields' names", "Set header: true, or skip_lines: 1.")
        rows = table_of(columns, fields, self.settings.zone)
        for name in {field.sum for group in self.layout.groups.values() for field in group if field.sum}:
            try:
                self._sums[name] = added(self._sums[name], total(*column_named(rows, name), self.settings.zone))
            except Misconfigured:
                raise Misconfigured(f"the format has a sum of {name}, and no such field", "Correct it.") from None
        return rows

    def _check_group(self, place: str, record: str, fields: Sequence[FileField], *, ended: bool) -> None:
        def wrong(cause: str, *, of_form: bool) -> Damaged:
            if of_form and place == _TRAILER and self._is_record(record):
                cause = f"it is missing, and the file ends with the record {shown(record)}"
            return Damaged(cause, _SEND_AGAIN, place=place)

        try:
            texts = [one[0].as_py() for one in self.cells(pa.array([record]), fields)]
        except Damaged as error:
            raise wrong(error.cause, of_form=True) from None
        given = {name: value for name, value in self.settings.parameters.items() if value is not None}
        known = {name: value for name, value in given.items() if name not in _OF_THIS_JOB} | {"DATA_COUNT": self.count}
        for number, (field, text) in enumerate(zip(fields, texts, strict=True), 1):
            used = used_in(field.value or "")
            if field.is_column or used - known.keys() or (field.is_total and not ended):
                continue
            expected = f"{self._sums[field.sum]:f}" if field.sum else fill(str(field.value), known)
            if field.format and used:
                spelled = cells(field, TEXT, pa.array([expected]), self.settings.zone, {})
                expected = spelled[0].as_py() or expected
            if not _is_same(field, text, expected):
                meaning = f"the sum of {field.sum} is" if field.sum else f"{field.value} is" if used else "not"
                meaning = "the records make it" if "DATA_COUNT" in used else meaning
                cause = f"field {field.name or number} is {shown(text)}, and {meaning} {shown(expected)}"
                raise wrong(cause, of_form=not (used or field.sum))

    def _is_record(self, record: str) -> bool:
        with suppress(Damaged):
            pairs = zip(self._fields, self.cells(pa.array([record]), self._fields), strict=True)
            return all(field.is_column or _is_same(field, texts[0].as_py(), str(field.value)) for field, texts in pairs)
        return False


def _next(batches: Iterator[pa.Array], held: int) -> pa.Array | None:
    try:
        return next(batches, None)
    except Damaged as error:
        error.row += held
        raise


def _are_names(columns: dict[str, pa.Array]) -> bool:
    return all(str(texts[0].as_py()).strip().casefold() == name.casefold() for name, texts in columns.items())


def _is_same(field: FileField, text: str | None, expected: str) -> bool:
    text, expected = (text or "").strip(), expected.strip()
    if text in (expected, expected.lstrip(field.fill), expected.rstrip(field.fill)) and field.point:
        return True
    with suppress(InvalidOperation):
        point = "" if field.point else f"e-{field.scale}"
        return (field.is_total or field.type != "text") and Decimal(text + point) == Decimal(expected)
    return False
