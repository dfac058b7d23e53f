"""Changes to several tables in one block: a table of rows for each, with every change's operation and serial."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from ismstream.model.columns import OPERATION, SERIAL, TABLE, ColumnType, Operation, columns_of, make_table
from ismstream.model.errors import Misconfigured

_NUMBER, _TEXT = ColumnType("integer", 64), ColumnType("text")


@dataclass(frozen=True)
class Changes:
    """Consecutive changes of one kind to one table."""

    table: str
    rows: pa.Table
    operation: Operation = "insert"


def by_table(runs: Iterable[Changes], after: int) -> dict[str, pa.Table]:
    """Number the changes in their order, from the serial after `after`, and gather those of each table."""
    pieces: dict[str, list[pa.Table]] = {}
    for run in runs:
        count = run.rows.num_rows
        own = [
            (SERIAL, _NUMBER, pa.arange(after + 1, after + 1 + count)),
            (OPERATION, _TEXT, pa.repeat(run.operation, count)),
        ]
        pieces.setdefault(run.table, []).append(make_table([*own, *columns_of(run.rows)]))
        after += count
    return {table: _joined(some, table) for table, some in pieces.items()}


def in_order(tables: Sequence[str], rows: Sequence[pa.Table]) -> pa.Table:
    """All changes as one table in the source's order, with NULL in the columns that a change's own table lacks."""
    named = [
        make_table([(TABLE, _TEXT, pa.repeat(table, own.num_rows)), *columns_of(own)])
        for table, own in zip(tables, rows, strict=True)
    ]
    joined = _joined(named, " and ".join(tables))
    return joined.sort_by(SERIAL) if len(named) > 1 else joined


def _joined(pieces: Sequence[pa.Table], place: str) -> pa.Table:
    try:
        return pa.concat_tables(pieces, promote_options="default").combine_chunks()
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise Misconfigured(f"a column has two types in {place}: {error}", "Give each its own name.") from None
