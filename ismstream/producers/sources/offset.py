"""The base for a source without serials, such as a log or a queue. The producer counts its changes instead."""

import json
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from ismstream.model.arrow_types import typed_array
from ismstream.model.changes import Changes, by_table, in_order
from ismstream.model.columns import SERIAL, make_table
from ismstream.model.errors import BadRow, Misconfigured
from ismstream.model.findings import Notes
from ismstream.producers.row_set import RowSet
from ismstream.producers.source import Fetch, NewBlock, Remaining, Source, SourceContext, SourceTable
from ismstream.state.records import Entry, Position


def _typed(table: str, rows: pa.Table) -> pa.Table:
    try:
        return make_table((name, *typed_array(rows[name].combine_chunks())) for name in rows.column_names)
    except (TypeError, ValueError) as error:
        raise BadRow(f"the source's table {table}: {error}", "Correct the source.") from None


def _fault(run: object, schemas: Mapping[str, pa.Schema]) -> str | None:
    """What is wrong with changes that another package has made."""
    if not isinstance(run, Changes) or not isinstance(run.rows, pa.Table):
        return f"a {type(getattr(run, 'rows', run)).__name__} where Changes(table, a pyarrow.Table) belongs"
    if run.table not in schemas:
        return f"rows of {run.table}, and `schemas` has {', '.join(schemas)}"
    if run.operation not in ("insert", "update", "delete"):
        return f"the operation {run.operation}, which is not insert, update or delete"
    schema = schemas[run.table]
    for field in run.rows.schema:
        if field.name not in schema.names:
            return f"{run.table} the column {field.name}, and `schemas` has {', '.join(schema.names)}"
        if field.type not in (wanted := schema.field(field.name).type, pa.null()):
            return f"{run.table}.{field.name} as {field.type}, and `schemas` has {wanted}"
    return None


class OffsetSource(Source):
    """A subclass writes `schemas` and `read`. An offset is any JSON value of its own, and None at the start."""

    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        self.folder = context.project.folder
        self._fitting = self.limit  # changes, by the bytes that the last ones had
        given = getattr(context.service.source, "options", {})
        self.options: dict[str, str] = {name: value.get_secret_value() for name, value in given.items()}

    @abstractmethod
    def schemas(self) -> dict[str, pa.Schema]:
        """The columns of each table, by its name."""

    @abstractmethod
    def read(self, after: Any) -> tuple[Sequence[Changes], Any]:
        """The changes after an offset, with about `self.limit` rows in all, and the offset after them."""

    def read_between(self, after: Any, upto: Any) -> Sequence[Changes] | None:
        """The changes that `read` gave between two offsets. None if the source no longer has them."""
        return None

    def release_upto(self, offset: Any) -> None:
        """Every sink has committed the changes up to this offset."""

    def count_after(self, offset: Any) -> int | None:
        """How many changes are left, for `status`."""
        return None

    @cached_property
    def _declared(self) -> dict[str, pa.Schema]:
        schemas = self.schemas()
        self.privacy.check((table, schema.names) for table, schema in schemas.items())
        return schemas

    @cached_property
    def _empty(self) -> list[Changes]:
        return [Changes(table, _typed(table, schema.empty_table())) for table, schema in self._declared.items()]

    def _wrong(self, what: str) -> Misconfigured:
        return Misconfigured(f"{type(self).__name__}.read gave {what}", "Correct the source's class.")

    def _checked_read(self, position: Position) -> tuple[RowSet, Any]:
        answer = self.read(position.offset)
        if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[0], Sequence)):
            raise self._wrong(f"a {type(answer).__name__}, and not a list of Changes with an offset")
        try:
            offset = json.loads(json.dumps(answer[1], allow_nan=False))  # as it will be after a restart
        except (TypeError, ValueError) as error:
            raise self._wrong(f"an offset that cannot be stored: {error}") from None
        rows = self._row_set(answer[0], position.serial)
        if rows and offset == position.offset:
            raise self._wrong("changes and the offset before them, so they would come again and again")
        if large := rows.first_larger_than(limit := self.context.service.source.max_row_size):
            cause = f"change {large[0]} has {large[1]:,} bytes, and max_row_size is {limit:,}"
            raise BadRow(cause, "Raise source.max_row_size (48MB at most).")
        return rows, offset

    def _row_set(self, runs: Sequence[Changes], after: int) -> RowSet:
        """Every block has every table, so that a sink's mapping finds its columns in each."""
        for fault in filter(None, (_fault(run, self._declared) for run in runs)):
            raise self._wrong(fault)
        typed = (replace(run, rows=_typed(run.table, self._as_declared(run))) for run in runs if run.rows.num_rows)
        tables = by_table([*self._empty, *typed], after)
        rows = in_order(list(tables), list(tables.values()))
        return self.hidden(RowSet(rows, SERIAL, range(after + 1, after + 1 + rows.num_rows), by_table=tables), None)

    def _as_declared(self, run: Changes) -> pa.Table:
        """A column of nothing but NULL has no type yet."""
        return run.rows.cast(pa.schema(map(self._declared[run.table].field, run.rows.column_names)))

    def check(self, position: Position | None) -> list[tuple[str, Notes]]:
        def notes() -> Notes:
            rows, _ = self._checked_read(position or self.start())
            yield (
                "ok",
                f"{self.context.service.source.follow} has {', '.join(self._declared)}; next changes: {len(rows)}",
            )

        return [("source", notes())]

    def tables(self) -> list[SourceTable]:
        return [SourceTable(table, rows) for table, rows in self._row_set([], 0).by_table.items()]

    def start(self) -> Position:
        return Position(1, self.context.today, 0)

    def fetch(self, position: Position) -> Fetch:
        budget, wanted = self.context.budget, self.limit
        while True:
            self.limit = asked = min(wanted, self._fitting)
            rows, offset = self._checked_read(position)
            self._fitting = max(1, len(rows) * budget // rows.rows.nbytes) if rows else self._fitting
            if rows.rows.nbytes <= 2 * budget or self._fitting >= asked:
                break
        self.limit = wanted
        moved = Position(position.period, position.date, position.serial + len(rows), offset)
        if not rows:
            return Fetch(moved, again=moved != position)
        table = self._empty[0].table if len(self._empty) == 1 else None
        block = NewBlock(
            rows, moved.period, moved.date, table, position.serial, moved.serial, [position.offset, offset]
        )
        return Fetch(moved, block, again=True)

    def reread(self, entry: Entry) -> RowSet | None:
        runs = self.read_between(*entry.offsets) if entry.offsets else None
        rows = None if runs is None else self._row_set(runs, entry.after)
        # With another count, two changes would share a serial.
        return rows if rows is not None and len(rows) <= entry.upto - entry.after else super().reread(entry)

    def release(self, entry: Entry) -> None:
        if entry.offsets:
            self.release_upto(entry.offsets[1])

    def remaining(self, position: Position) -> Remaining | None:
        count = self.count_after(position.offset)
        return (
            None if count is None else Remaining(count, (position.period, position.serial + count) if count else None)
        )
