"""Follows a file that only grows, with one change on each line. The offset is a byte position.

{"table": "orders", "op": "insert", "row": {"id": 1, "region": "eu"}}

source:
  follow: jsonl
  options: {file: changes.jsonl, orders: "id int64, region string"}
"""

import json
from collections.abc import Iterator
from itertools import groupby, islice

import pyarrow as pa

from ismstream.errors import BadRow, Diverged, Unavailable
from ismstream.plugins import Changes, OffsetSource


class JsonlSource(OffsetSource):
    def schemas(self) -> dict[str, pa.Schema]:
        tables = {name: columns for name, columns in self.options.items() if name != "file"}
        return {name: pa.schema([tuple(one.split()) for one in columns.split(",")]) for name, columns in tables.items()}

    def _lines(self, after: int) -> Iterator[bytes]:
        path = self.folder / self.options["file"]
        try:
            with path.open("rb") as file:
                if path.stat().st_size < after:
                    raise Diverged(f"{path.name} is shorter than the {after} bytes that were read", "Restore it.")
                file.seek(after)
                # A last line without its end is still being written.
                yield from (line for line in file if line.endswith(b"\n"))
        except OSError as error:
            raise Unavailable(f"{path.name} cannot be read: {error.strerror}") from error

    def _changes(self, lines: list[bytes], after: int) -> list[Changes]:
        schemas, runs = self.schemas(), []
        try:
            changes = [json.loads(line) for line in lines if line.strip()]
            for (table, operation), run in groupby(changes, lambda change: (change["table"], change["op"])):
                rows = pa.Table.from_struct_array(pa.array([change["row"] for change in run]))
                schema = schemas[table]
                # A cast refuses what it would have to round, and an unknown column is an error too.
                typed = rows.cast(pa.schema(map(schema.field, rows.column_names)))
                runs.append(Changes(table, typed, operation))
        except (ValueError, KeyError, TypeError) as error:
            raise BadRow(f"a line after byte {after} is not a change: {error!r}", "Correct it in place.") from error
        return runs

    def read(self, after: int | None) -> tuple[list[Changes], int]:
        after = after or 0
        lines = list(islice(self._lines(after), self.limit))
        return self._changes(lines, after), after + sum(map(len, lines))

    def read_between(self, after: int | None, upto: int) -> list[Changes]:
        lines, reached = [], after or 0
        for line in self._lines(reached):
            if reached >= upto:
                break
            lines.append(line)
            reached += len(line)
        return self._changes(lines, after or 0)
