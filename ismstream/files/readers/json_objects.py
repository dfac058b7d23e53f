"""JSON Lines, or a JSON array of objects. Values stay text as the file spells them, so no number is rounded."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import IO, Any

import pyarrow as pa

from ismstream.config.format import SourceFormat
from ismstream.files.readers.preamble import without_lines
from ismstream.files.readers.reader import Damaged, FileReader, ReadSettings, check_names
from ismstream.files.readers.splitting import at_delimiter, by_handler, decoded
from ismstream.files.readers.text import check_sizes
from ismstream.files.readers.values import table_of
from ismstream.model.columns import plain_name, shown

_ROWS = 2000  # Keys may be sparse, and each makes a column for all rows.
_MAX_DEPTH = 100


class _Number(str):
    __slots__ = ()


class _Object(tuple[tuple[str, Any], ...]):
    __slots__ = ()


_DECODER = json.JSONDecoder(object_pairs_hook=_Object, parse_int=_Number, parse_float=_Number, parse_constant=_Number)
_SPACE = re.compile(r"\s*")


def _spelled(value: Any, depth: int = 0) -> str:
    if depth > _MAX_DEPTH:
        raise RecursionError
    if isinstance(value, _Object):
        return "{" + ",".join(f"{_spelled(key)}:{_spelled(inner, depth + 1)}" for key, inner in value) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_spelled(inner, depth + 1) for inner in value) + "]"
    return value if isinstance(value, _Number) else json.dumps(value, ensure_ascii=False)


def _ended(texts: Iterator[str]) -> Iterator[str]:
    """A last line without its end is read with the others, so that they get its keys too."""
    held = ""
    for text in filter(None, texts):
        yield held
        held = text
    yield held if held.endswith("\n") else held + "\n"


def _elements(text: str, texts: Iterator[str], limit: int) -> Iterator[str]:
    """The text of each element of the array that `text` begins."""
    at, expected = text.index("[") + 1, "an object or ]"
    while True:
        at = space.end() if (space := _SPACE.match(text, at)) else at
        cause = "the array is not closed"
        if at < len(text):
            if text[at] == "]" and "]" in expected:
                break
            if expected == ", or ]" and text[at] == ",":
                at, expected = at + 1, "an object"
                continue
            if expected == ", or ]" or text[at] != "{":
                raise Damaged(f"{shown(text[at : at + 100])} stands where the array needs {expected}")
            try:
                start, at, expected = at, _DECODER.raw_decode(text, at)[1], ", or ]"
                yield text[start:at]
                continue
            except json.JSONDecodeError as error:
                cause = f"{shown(text[at : at + 100])} is not a JSON object: {error.msg}"
            except RecursionError:
                raise Damaged(f"it nests deeper than {_MAX_DEPTH} levels") from None
        if len(text) - at > limit or (more := next(texts, None)) is None:
            raise Damaged(cause, "It may be cut short, or larger than source.max_row_size. Else correct the file.")
        text, at = text[at:] + more, 0
    for after in chain([text[at + 1 :]], texts):
        if after.strip():
            raise Damaged(f"{shown(after.strip()[:100])} follows the array")


def _in_batches(elements: Iterator[str], limit: int) -> Iterator[pa.Array]:
    some, size = list[str](), 0
    try:
        for element in elements:
            some.append(element)
            if len(some) == _ROWS or (size := size + len(element)) > limit:
                yield pa.array(some, pa.string())
                some, size = [], 0
    except Damaged as error:
        error.row = len(some)
        raise
    yield pa.array(some, pa.string())


class JsonReader(FileReader):
    def __init__(self, layout: SourceFormat, name: str, settings: ReadSettings) -> None:
        super().__init__(layout, name, settings)
        names = [str(field.name) for field in layout.groups["fields"] if field.is_column]
        self._listed = {plain_name(name): name.casefold() for name in names}
        self._respelled: set[str] = set()  # the keys that have filled a listed field of another spelling

    def _records(self, file: IO[bytes]) -> Iterator[pa.Array]:
        layout, limit = self.layout, self.settings.record_limit
        if layout.splitter:
            return by_handler(file, layout.splitter, layout.encoding, self.settings, pa.string())
        texts = without_lines(decoded(file, layout.encoding), layout, limit)
        if (start := next(filter(str.strip, texts), "")).lstrip().startswith("["):
            return _in_batches(_elements(start, texts, limit), limit)
        return at_delimiter(_ended(chain([start], texts)), "\n", limit)

    def tables(self, file: IO[bytes]) -> Iterator[pa.Table]:
        layout, limit = self.layout, self.settings.record_limit
        names = {str(field.name).casefold(): str(field.name) for field in layout.groups["fields"] if field.is_column}
        for records in self._records(file):
            check_sizes(records, limit)
            lines = [line for line in records.to_pylist() if line.strip()]
            self.empty_rows += len(records) - len(lines)
            for start in range(0, len(lines), _ROWS):
                objects = [self._object(line, row, names) for row, line in enumerate(lines[start : start + _ROWS])]
                if not names:
                    raise Damaged("the object has no keys")
                columns = {
                    name: pa.array([one.get(key) for one in objects], pa.string()) for key, name in names.items()
                }
                yield table_of(columns, layout.groups["fields"], layout, self.settings.zone)

    def _object(self, line: str, row: int, names: dict[str, str]) -> dict[str, str | None]:
        """By the keys in lower case. A new key is added to `names`."""
        try:
            pairs = _DECODER.decode(line)
            if not isinstance(pairs, _Object):
                raise ValueError("it is no object")
            found = {
                key.strip().casefold(): value if value is None or isinstance(value, str) else _spelled(value)
                for key, value in pairs
            }
            if "\\u" in line:
                "".join(filter(None, [*found, *found.values()])).encode()
        except (ValueError, RecursionError) as error:
            why = f"{error.msg} at character {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            why = f"it nests deeper than {_MAX_DEPTH} levels" if isinstance(error, RecursionError) else why
            remedy = "Write an array of objects, or one whole object on each line. For lines above, set skip_lines."
            raise Damaged(f"{shown(line[:100])} is not a JSON object: {why}", remedy, row=row) from None
        for key in found.keys() - names.keys():
            if (listed := self._listed.get(plain_name(key))) and listed not in found:
                found[listed] = found.pop(key)
                self._respelled.add(key)
            elif key in self._respelled:
                cause = f"it has both {key} and {listed}, and an earlier record's {key} was taken for {listed}"
                raise Damaged(cause, "List both in the format's fields.", row=row)
        if len(found) < len(pairs) or not found.keys() <= names.keys():
            keys = [key.strip() for key, _ in pairs]
            try:
                check_names(keys)
                new = found.keys() - names.keys()
                names |= {key.casefold(): key for key in keys if key.casefold() in new}
                check_names(list(names.values()))
            except Damaged as error:
                error.row = row
                raise
        return found
