"""A sheet of an Excel workbook, which is read as the CSV that it would be saved as."""

import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, time, timedelta
from decimal import Decimal
from functools import partial
from itertools import chain, islice
from typing import IO, Any, cast

import pyarrow as pa

from ismstream.files.readers.binary import parsing
from ismstream.files.readers.layouts import CsvReader
from ismstream.files.readers.reader import Damaged
from ismstream.files.readers.seekable import open_zip, seekable_copy
from ismstream.model.columns import match_name
from ismstream.model.extras import from_extra

_ROWS = 2000
_LAST_ROW = 2**20
_IN_MEMORY = 128 * 2**20  # The texts and the styles of all sheets are read at once.
_ESCAPES = re.compile("(?:_x[0-9A-Fa-f]{4}_)+")  # UTF-16, for what XML cannot hold, such as a carriage return
_BARE_FORMULA = re.compile(rb'<c r="(\w+)"(?![^>]*t="str")[^>]*+><f(?:[^<>]*/>|[^<]*+</f>)(?:<v ?/>|<v></v>)?</c>')

warnings.filterwarnings("ignore", module="openpyxl")  # It warns of each feature that it would not save again.


def _text(cell: Any) -> str | None:
    match value := cell.value:
        case None:
            return None
        case bool():
            return str(value).lower()
        case int():
            return f"{value:0{len(cell.number_format)}}" if re.fullmatch("00+", cell.number_format) else str(value)
        case float():
            return f"{Decimal(f'{value:.15g}'):f}"  # the digits that Excel itself keeps
        case datetime():
            is_day = value.time() == time() and "h" not in cell.number_format.lower()
            return value.date().isoformat() if is_day else value.isoformat(" ")
        case timedelta():
            hours, rest = divmod(abs(value), timedelta(hours=1))
            return f"{'-' * (value < timedelta())}{hours:02}{str(rest)[1:]}"
    return _ESCAPES.sub(_unescaped, str(value))


def _unescaped(escapes: re.Match[str]) -> str:
    return bytes.fromhex(re.sub("_x?", "", escapes[0])).decode("utf-16-be")


def _read_texts(reader: Any) -> None:
    """Reads the shared texts unchanged. openpyxl would turn an escaped `_x000D_` into the escape itself."""
    from openpyxl.cell.text import Text
    from openpyxl.xml import constants, functions

    if part := reader.package.find(constants.SHARED_STRINGS):
        with reader.archive.open(part.PartName[1:]) as source:
            for _, node in functions.iterparse(source):
                if node.tag == f"{{{constants.SHEET_MAIN_NS}}}si":
                    reader.shared_strings.append(cast(Text, Text.from_tree(node)).content)
                    node.clear()


def _cells(row: tuple[Any, ...]) -> list[str]:
    texts = ["" if not (text := _text(cell)) else '"' + text.replace('"', '""') + '"' for cell in row]
    while texts and not texts[-1]:
        texts.pop()
    return texts


def _refuse_bare_formulas(sheet: Any) -> None:
    """Programs other than spreadsheets save a formula without its result, which the library reads as no value."""
    with sheet._get_source() as source:
        rest = b""
        while piece := source.read(2**20):
            if found := _BARE_FORMULA.search(text := rest + piece):
                remedy = "Open the workbook in a spreadsheet program, and save it again."
                raise Damaged("its formula has no saved result", remedy, place=f"cell {found[1].decode()}")
            rest = text[-(2**16) :]


class WorkbookReader(CsvReader):
    def batches(self, file: IO[bytes]) -> Iterator[pa.Array]:
        openpyxl = from_extra("openpyxl", "excel")
        with seekable_copy(file) as copy:
            with open_zip(copy, "an Excel workbook") as archive:
                parts = [part for part in archive.infolist() if re.search(r"^xl/[^/]*\.xml$", part.filename)]
            if (size := sum(part.file_size for part in parts)) > _IN_MEMORY:
                cause = f"its texts and styles have {size:,} bytes, and the limit is {_IN_MEMORY:,}"
                raise Damaged(cause, "Save the sheet as CSV.", place="the workbook")
            with parsing("an Excel workbook"):
                reader = openpyxl.reader.excel.ExcelReader(copy, read_only=True, data_only=True, keep_links=False)
                reader.read_strings = partial(_read_texts, reader)
                reader.read()
                with closing(reader.wb) as workbook:
                    _refuse_bare_formulas(sheet := self._sheet(workbook))
                    yield from self.records(self._lines(sheet))

    def _sheet(self, workbook: Any) -> Any:
        sheets = {sheet.title: sheet for sheet in workbook.worksheets}
        for sheet in sheets.values():
            sheet.reset_dimensions()  # Some programs state too few rows.
        if self.layout.sheet:
            chosen, cause = [match_name(self.layout.sheet, sheets)], f"it has no sheet {self.layout.sheet}"
        else:
            shown = [name for name, sheet in sheets.items() if sheet.sheet_state == "visible"]
            chosen = [name for name in shown if any(map(_cells, islice(sheets[name].rows, _ROWS)))] or shown[:1]
            cause = "it has several sheets"
        if len(chosen) != 1 or chosen[0] is None:
            raise Damaged(cause, f"Set source.format.sheet to one of {', '.join(sheets)}.", place="the workbook")
        return sheets[chosen[0]]

    def _lines(self, sheet: Any) -> Iterator[str]:
        rows = map(_cells, islice(sheet.rows, _LAST_ROW))
        first = list(islice(rows, _ROWS))
        listed = 0 if self.layout.names_header else len(self.layout.groups["fields"])
        width = max([listed, *map(len, first[self.layout.skip_lines :])])
        for some in chain([first], iter(lambda: list(islice(rows, _ROWS)), [])):
            yield "".join(",".join(cells + [""] * (width - len(cells))) + "\n" for cells in some)
