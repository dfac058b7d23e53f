"""Gives a sink's mapping one kind of a file's records, as if the file had no other."""

from collections.abc import Callable
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.model.columns import KIND, columns_of, make_table
from ismstream.model.errors import Diverged
from ismstream.model.routed import Route


def route_kind(rows: pa.Table, kind: str, route: Callable[[pa.Table], Route]) -> Route:
    if KIND not in rows.column_names:
        raise Diverged("the rows were read before the source's format had `records`", "Put the format back for them.")
    positions = pc.indices_nonzero(pc.equal(rows[KIND].combine_chunks(), kind)).cast(pa.int64())
    # Ours begin with #, and belong to every kind.
    origins = {
        name.removeprefix(f"{kind}."): name
        for name in rows.column_names
        if name.startswith((f"{kind}.", "#")) and name != KIND
    }
    own = columns_of(rows.select(list(origins.values())).take(positions))
    found = route(make_table((name, *column[1:]) for name, column in zip(origins, own, strict=True)))
    return replace(
        found,
        picked=positions if found.picked is None else positions.take(found.picked),
        columns={name: origin and origins[origin] for name, origin in found.columns.items()},
        rejected={positions[row].as_py(): reason for row, reason in found.rejected.items()},
    )
