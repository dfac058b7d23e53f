"""Checks a file's header and trailer against the job's parameters and against the records between them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation

import pyarrow as pa

from ismstream.config.fields import FileField
from ismstream.config.format import SourceFormat
from ismstream.databases.values.file_text import with_point
from ismstream.files.readers.reader import Damaged, ReadSettings
from ismstream.files.readers.values import TEXT, text_type, typed
from ismstream.files.writers.cells import added, cells, column_named, total
from ismstream.model.columns import match_name, shown
from ismstream.model.errors import Misconfigured
from ismstream.model.parameters import fill, used_in
from ismstream.model.row_parameters import Constant

HEADER, TRAILER = "the header", "the trailer"
SEND_AGAIN = "The file may be cut short or damaged. Have it sent again, or correct the source's format."
# The file's writer cannot have known these.
_OF_THIS_JOB = ("JOB_ID", "PROC_START_TIME", "PREV_PROC_START_TIME", "PREV_PROC_END_TIME", "TGT_TABLE_NAME")

Split = Callable[[pa.Array, Sequence[FileField]], list[pa.Array]]


class ControlRecords:
    def __init__(
        self, layout: SourceFormat, settings: ReadSettings, split: Split, is_row: Callable[[pa.Array], bool]
    ) -> None:
        self._layout = layout
        self._settings = settings
        self._split = split
        self._is_row = is_row
        self._count = 0
        self._totals: dict[str, Decimal] = defaultdict(Decimal)

    def add(self, rows: pa.Table, kind: str | None = None, inherited: Sequence[str] = ()) -> None:
        self._count += rows.num_rows
        own = [name for name in rows.column_names if name not in inherited]
        for field in (field for field in self._layout.totals if field.record in (None, kind)):
            if field.sum is None:
                amount = Decimal(rows.num_rows)
            elif match_name(field.sum, own):
                amount = total(*column_named(rows, field.sum), self._settings.zone)
            elif kind is None:
                cause = f"the format has a sum of {field.sum}, and no such field"
                raise Misconfigured(cause, "Correct it.", of_columns=True)
            else:
                continue
            self._totals[field.total_name] = added(self._totals[field.total_name], amount)

    def values(self, header: pa.Array) -> dict[str, Constant]:
        """Of those of the header's fields that the rows need."""
        found, fields = {}, self._layout.groups["header"]
        for field, texts in zip(fields, self._split(header, fields), strict=True):
            if field.is_column and (name := str(field.name).upper()) in self._settings.header_names:
                reasons: dict[int, str] = {}
                type_, array = typed(field, texts, text_type(self._layout), self._settings.zone, reasons)
                for reason in reasons.values():
                    raise Damaged(f"field {field.name}: {reason}", SEND_AGAIN, place=HEADER)
                found[name] = (type_, array[0])
        return found

    def check(self, place: str, record: pa.Array, *, ended: bool) -> None:
        """Totals are compared only once the file has ended."""
        fields = self._layout.groups["header" if place == HEADER else "trailer"]

        def wrong(cause: str, *, of_form: bool) -> Damaged:
            if of_form and place == TRAILER and self._is_row(record):
                cause = f"it is missing, and the file ends with the record {shown(record[0].as_py())}"
            return Damaged(cause, SEND_AGAIN, place=place)

        try:
            split = self._split(record, fields)
        except Damaged as error:
            raise wrong(error.cause, of_form=True) from None
        given = {name: value for name, value in self._settings.parameters.items() if value is not None}
        known = {name: value for name, value in given.items() if name not in _OF_THIS_JOB}
        for number, (field, texts) in enumerate(zip(fields, split, strict=True), 1):
            known["DATA_COUNT"] = int(self._totals[field.total_name]) if field.record else self._count
            used, text = used_in(field.value or ""), texts[0].as_py()
            if field.is_column or used - known.keys() or (field.is_total and not ended):
                continue
            expected = f"{self._totals[field.total_name]:f}" if field.sum else fill(str(field.value), known)
            if field.format and used:
                spelled = cells(field, TEXT, pa.array([expected]), self._settings.zone, {})
                expected = spelled[0].as_py() or expected
            if (field.is_number or field.is_total) and not field.is_coded:
                text = with_point(texts, text_type(self._layout), {})[0].as_py() or text
            if not is_same(field, text, expected):
                meaning = f"the sum of {field.sum} is" if field.sum else f"{field.value} is" if used else "not"
                meaning = (
                    f"the {f'{field.record} ' * bool(field.record)}records make it" if "DATA_COUNT" in used else meaning
                )
                cause = f"field {field.name or number} is {shown(text)}, and {meaning} {shown(expected)}"
                raise wrong(cause, of_form=not (used or field.sum))


def is_same(field: FileField, text: str | None, expected: str) -> bool:
    text, expected = (text or "").strip(), expected.strip()
    if text in (expected, expected.lstrip(field.fill), expected.rstrip(field.fill)) and field.point:
        return True
    with suppress(InvalidOperation):
        point = "" if field.point else f"e-{field.scale}"
        return (field.is_total or field.type != "text") and Decimal(text + point) == Decimal(expected)
    return False
