"""The top of a file as people save it: lines above the header, and the separator that it really has."""

import csv
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from ismstream.config.format import SourceFormat
from ismstream.files.readers.reader import Damaged, too_large
from ismstream.files.readers.splitting import LINE_ENDS
from ismstream.model.columns import plain_name, shown

SEPARATORS = ",;\t|"
TITLE = " If it is a title, set skip_lines."
_ROWS = 20  # in which a header is looked for
_LINE = re.compile(r"[^\r\n]*+(?:\r\n|\n|\r|\Z)")
_EMPTY = re.compile(r'[\s,;|"]*')


class _Row(NamedTuple):
    line: int
    cells: list[str]  # up to the last that is filled
    width: int  # with the empty ones after it


def without_lines(texts: Iterator[str], layout: SourceFormat, limit: int) -> Iterator[str]:
    """Leaves out `skip_lines`, whatever they hold."""
    ending = r"\r\n|\n|\r(?!\Z)" if layout.record_delimiter in LINE_ENDS else re.escape(layout.record_delimiter)
    rest, count = "", layout.skip_lines
    while count and (text := next(texts, None)) is not None:
        *skipped, rest = re.split(ending, rest + text, maxsplit=count)
        count -= len(skipped)
        if count and len(rest) > limit:
            raise too_large(limit, rest)
    return chain([rest + next(texts, "")] if not count else [], texts)


def from_header(texts: Iterator[str], layout: SourceFormat, known: Collection[str]) -> tuple[Iterator[str], str]:
    """The file from its header on, and its separator. Raises Damaged where either is in doubt."""
    start = next(texts, "")
    lines = [line[0] for line in islice(_LINE.finditer(start), 10 * _ROWS)]
    separators = list(dict.fromkeys([layout.delimiter, *SEPARATORS]))
    if declared := re.fullmatch(r'sep=([^"\r\n])[\r\n]+', lines[0], re.IGNORECASE):  # as spreadsheets write it
        separators = [declared[1]]
    first = next((at for at, line in enumerate(lines) if at >= bool(declared) and not _EMPTY.fullmatch(line)), None)
    line, separator = 0, separators[0]
    if first is not None:
        readings = {sign: _rows(lines, first, sign, layout) for sign in separators}
        line, separator = first, separators[0]
        if all(readings.values()):
            line, separator = _by_names(readings, known) or _by_shape(readings, layout)
            _refuse_records_above(readings[separator], line, separator, layout)
    return chain([start[sum(map(len, lines[:line])) :]], texts), separator


def _rows(lines: list[str], first: int, sign: str, layout: SourceFormat) -> list[_Row]:
    found: list[_Row] = []
    quoted = csv.reader(lines[first:], delimiter=sign) if layout.type != "delimited" else None
    line = first
    with suppress(csv.Error):  # A field beyond the module's limit. The rows before it are enough.
        for cells in quoted or (text.split(sign) for text in lines[first:]):
            cells = [cell.strip() for cell in cells]
            if any(cells):
                found.append(_Row(line, cells[: max(at for at, cell in enumerate(cells) if cell) + 1], len(cells)))
            line = first + quoted.line_num if quoted else line + 1
    return found[:_ROWS]


def _shape(row: _Row) -> list[bool]:
    """Which fields begin as a number or a date does."""
    return [any(map(str.isdigit, cell[:2])) for cell in row.cells]


def _filled(row: _Row) -> dict[int, bool]:
    """The shape of its filled fields, by their places."""
    return {at: is_number for at, is_number in enumerate(_shape(row)) if row.cells[at]}


def _refuse_records_above(rows: list[_Row], header: int, sign: str, layout: SourceFormat) -> None:
    """A file that was sorted or joined has its header among its records."""
    below = [row for row in rows if row.line > header]
    names = next((len(_filled(row)) for row in rows if row.line == header), 0)

    def is_record(row: _Row) -> bool:
        """It has the shape of a record below, or it fills most fields and has that shape where both are filled."""
        if len(row.cells) > 1 and _shape(row) in map(_shape, below):
            return True
        filled = _filled(row)
        fills_most = row.width >= names and 2 * len(filled) > names
        agrees = any(all(other.get(at, own) == own for at, own in filled.items()) for other in map(_filled, below))
        return len(filled) > 1 and (fills_most and agrees if below else len(filled) >= names)

    for row in (row for row in rows if row.line < header and is_record(row)):
        raise Damaged(
            f"{shown(sign.join(row.cells))} looks like a record, and stands above the header",
            f"Put the header first. For a title, set source.format.skip_lines: {layout.skip_lines + header}.",
            place=f"line {layout.skip_lines + row.line + 1}",
        )


def _by_names(readings: dict[str, list[_Row]], known: Collection[str]) -> tuple[int, str] | None:
    """The first row that is mostly names which the format or a target knows."""
    names = set(map(plain_name, known))
    for line, at, sign, cells in sorted(
        (row.line, at, sign, row.cells) for at, (sign, rows) in enumerate(readings.items()) for row in rows
    ):
        hits = len(names.intersection(map(plain_name, cells)))
        is_first = line == readings[sign][0].line
        # A title can hold one such name too.
        is_alone = is_first and hits == 1 and not at and len(cells) >= len(readings[sign][-1].cells)
        if is_alone or (hits > 1 and (is_first or 2 * hits > len(cells))):
            return line, sign
    return None


def _by_shape(readings: dict[str, list[_Row]], layout: SourceFormat) -> tuple[int, str]:
    sign, *others = readings
    splitting = [other for other in others if len(readings[other][0].cells) > 1]
    if len(readings[sign][0].cells) == 1 and splitting:
        if len(splitting) > 1:
            signs = " or at ".join(map(repr, splitting))
            raise Damaged(f"it could be split at {signs}", "Set source.format.delimiter.", place="the header")
        sign = splitting[0]
    top, *below = readings[sign]
    suspects = [sign, *(others if len(top.cells) == 1 and not layout.given("delimiter") else ())]
    for suspect in suspects:
        rows = readings[suspect][1:]
        wider = [row for row in rows if len(row.cells) > len(top.cells)]
        if len(wider) > 1 and (len(wider) == len(rows) or (suspect == sign and 2 * len(wider) > len(below))):
            raise Damaged(
                f"{shown(sign.join(top.cells))} has fewer fields than the lines below it, so it may be a title",
                f"If line {layout.skip_lines + wider[0].line + 1} is the header, set source.format.skip_lines: "
                f"{layout.skip_lines + wider[0].line}. Else set the delimiter, and quote the values that hold it.",
                place=f"line {layout.skip_lines + top.line + 1}",
            )
    return top.line, sign
