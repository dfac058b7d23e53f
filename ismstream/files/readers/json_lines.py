"""JSON Lines. Values become text as the file spells them, so that no number is rounded on its way."""

import json
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa

from ismstream.files.readers.preamble import without_lines
from ismstream.files.readers.reader import Damaged, FileReader, check_names
from ismstream.files.readers.splitting import at_delimiter, by_handler, decoded
from ismstream.files.readers.text import check_sizes
from ismstream.files.readers.values import table_of
from ismstream.model.columns import shown

_ROWS = 2000  # Keys may be sparse, and each makes a column for all rows.
_MAX_DEPTH = 100


class _Number(str):
    __slots__ = ()


class _Object(tuple[tuple[str, Any], ...]):
    __slots__ = ()


_parse = json.JSONDecoder(
    object_pairs_hook=_Object, parse_int=_Number, parse_float=_Number, parse_constant=_Number
).decode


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


class JsonLinesReader(FileReader):
    def tables(self, file: IO[bytes]) -> Iterator[pa.Table]:
        layout, limit = self.layout, self.settings.record_limit
        if layout.splitter:
            batches = by_handler(file, layout.splitter, layout.encoding, self.settings)
        else:
            batches = at_delimiter(_ended(without_lines(decoded(file, layout.encoding), layout, limit)), "\n", limit)
        names = {str(field.name).casefold(): str(field.name) for field in layout.groups["fields"] if field.is_column}
        for records in batches:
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
                yield table_of(columns, layout.groups["fields"], self.settings.zone)

    def _object(self, line: str, row: int, names: dict[str, str]) -> dict[str, str | None]:
        """By the keys in lower case. A new key is added to `names`."""
        try:
            pairs = _parse(line)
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
            remedy = "JSON Lines has one whole object on each line. For lines above the first, set skip_lines."
            raise Damaged(f"{shown(line[:100])} is not a JSON object: {why}", remedy, row=row) from None
        if len(found) < len(pairs) or not found.keys() <= names.keys():
            keys = [key.strip() for key, _ in pairs]
            try:
                check_names(keys)
                names |= {key.casefold(): key for key in keys if key.casefold() not in names}
                check_names(list(names.values()))
            except Damaged as error:
                error.row = row
                raise
        return found
