"""Compares the rows that a table should hold with those that it has, on disk."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import duckdb
import numpy as np
import pyarrow as pa

from ismstream.databases.schema import Table
from ismstream.databases.values.canonical import canonical
from ismstream.model.columns import Operation, columns_of, shown
from ismstream.operations.verify.spool import KeySpool

Kind = Literal["missing", "extra", "changed"]
_MEMORY = "192MB"

# What is left of each key after its operations, given that each of them succeeded.
_FOLD = """
create table should as
with deleted as (select id, max(turn) filter (operation = 'delete') as last from wanted group by id),
later as (select * from wanted join deleted using (id) where turn > coalesce(last, -1)),
made as (select id, min(turn) filter (operation <> 'update_ignore') as first from later group by id),
final as (
    select id, max(turn) as turn, first is null as if_present from later join made using (id)
    where turn = first or (operation <> 'insert_ignore' and (turn > first or (first is null and last is null)))
    group by id, first
)
select turn, id, hash from wanted join final using (id, turn) where not if_present or id in (select id from has)
"""
# Equal rows cancel out. Those that remain are paired by their id.
_PAIR = """
create table pairs as
with surplus as (
    select hash, sum(n) as n from (select hash, 1 as n from should union all select hash, -1 from has)
    group by hash having sum(n) <> 0
),
lacking as (
    select turn, id from should join surplus using (hash) where n > 0
    qualify row_number() over (partition by hash order by turn desc) <= n
),
spare as (
    select turn, id from has join surplus using (hash) where n < 0
    qualify row_number() over (partition by hash order by turn desc) <= -n
)
select case when s.turn is null then 'missing' when l.turn is null then 'extra' else 'changed' end as kind,
    l.turn as expected, s.turn as actual, id
from (select *, row_number() over (partition by id order by turn) as k from lacking) l
full join (select *, row_number() over (partition by id order by turn) as k from spare) s using (id, k)
where id not in (select id from wanted where unsure)
"""

_NOT_EARLIER = """
delete from pairs p where not exists (
    select 1 from earlier.pairs e left join earlier.wanted w on w.turn = e.expected
    where e.id = p.id and w.hash is not distinct from (select hash from wanted where turn = p.expected))
"""


@dataclass(frozen=True)
class Difference:
    kind: Kind
    table: str
    serial: int | None
    key: dict[str, str | None] = field(default_factory=dict)
    detail: str = ""


@dataclass(frozen=True)
class Outcome:
    rows: int
    counts: dict[Kind, int]
    differences: list[Difference]
    untraced: int


class Comparison:
    """Collects the expected and the actual rows of one table in files, and joins them with DuckDB."""

    def __init__(self, table: Table, file: Path) -> None:
        self.table = table
        # For a repair, whoever adds rows adds as many keys.
        self.keys = {side: KeySpool(file.with_name(f"{file.name}.{side}")) for side in ("expected", "actual")}
        self._places = {name: f"c{at}" for at, name in enumerate(table.columns)}
        settings = {"memory_limit": _MEMORY, "threads": 1, "preserve_insertion_order": False}
        self._file, self._settings = file, settings
        self._open: duckdb.DuckDBPyConnection | None = None
        self._turns = {"actual": 0, "expected": 0}

    @property
    def is_empty(self) -> bool:
        """It then has no file either."""
        return not any(self._turns.values())

    @property
    def _sql(self) -> duckdb.DuckDBPyConnection:
        if self._open is None:
            self._open = duckdb.connect(self._file, config=self._settings)  # type: ignore[arg-type]
            # In a program that it takes for interactive, DuckDB draws one on standard output, into --json.
            self._open.execute("set enable_progress_bar = false")
            columns = ", ".join(f"{place} varchar" for place in self._places.values())
            about = "serial varchar, operation varchar, unsure boolean, refusal varchar"
            self._open.execute(f"create table if not exists actual (turn bigint, {columns})")
            self._open.execute(f"create table if not exists expected (turn bigint, {about}, {columns})")
        return self._open

    def close(self) -> None:
        """Frees its memory. It opens again when it is next used."""
        if self._open is not None:
            self._open.close()
        self._open = None

    def _add(self, side: str, rows: pa.Table, **about: pa.Array) -> None:
        if not rows.num_rows:
            return
        texts = {
            self._places[name]: canonical(array, self.table.columns[name].type) for name, _, array in columns_of(rows)
        }
        first, self._turns[side] = self._turns[side], self._turns[side] + rows.num_rows
        self._sql.register("given", pa.table({"turn": pa.arange(first, self._turns[side]), **about, **texts}))
        self._sql.execute(f"insert into {side} by name select * from given")
        self._sql.unregister("given")

    def has(self, rows: pa.Table) -> None:
        self._add("actual", rows)

    def expects(
        self,
        rows: pa.Table,
        serials: Iterable[int],
        operations: Sequence[Operation],
        *,
        unsure: bool,
        refused: Mapping[int, object] | None = None,
    ) -> None:
        """Rows that were fitted to the table, in their order. Whatever shares an id with an `unsure` one passes.

        One that is `refused` has NULL for the value that did not fit, and equals no row.
        """
        reasons = [refused.get(row) and str(refused[row]) for row in range(rows.num_rows)] if refused else None
        self._add(
            "expected",
            rows,
            serial=pa.array(map(str, serials), pa.string()),
            operation=pa.array(operations, pa.string()),
            unsure=pa.repeat(unsure, rows.num_rows),
            refusal=pa.array(reasons, pa.string()) if reasons else pa.nulls(rows.num_rows, pa.string()),
        )

    def _hash(self, names: Sequence[str]) -> str:
        return f"md5_number(to_json([{', '.join(self._places[name] for name in names) or 'null'}]))"

    def compare(
        self,
        columns: Sequence[str],
        key: Sequence[str],
        *,
        fold: bool,
        traceable: str | None,
        limit: int,
        earlier: Path | None = None,
    ) -> Outcome:
        """`traceable` is a condition on `first_key`, for a table that may rightly hold rows from elsewhere.

        With the file of an `earlier` comparison, only a difference counts that it had too, from the same expected row.
        """
        sql, id_, hash_ = self._sql, self._hash(key or columns), self._hash(columns)
        sql.execute(f"create table has as select turn, {id_} as id, {hash_} as hash from actual")
        hashes = f"{id_} as id, coalesce(md5_number(refusal), {hash_}) as hash"
        sql.execute(f"create table wanted as select turn, operation, unsure, {hashes} from expected")
        sql.execute(_FOLD if fold else "create view should as select turn, id, hash from wanted")
        sql.execute(_PAIR)
        untraced = 0
        if traceable is not None:
            first_key = self._places[key[0]] if key else "null"
            [(untraced,)] = sql.execute(
                "delete from pairs where kind = 'extra' and id not in (select id from wanted) and actual not in "
                f"(select turn from (select turn, {first_key} as first_key from actual) where {traceable})"
            ).fetchall()
        if earlier is not None:
            sql.execute(f"attach '{str(earlier).replace(chr(39), chr(39) * 2)}' as earlier (read_only)")
            [(untraced,)] = sql.execute(_NOT_EARLIER).fetchall()
        counts = dict(sql.execute("select kind, count(*) from pairs group by kind").fetchall())
        [(rows,)] = sql.execute("select count(*) from should").fetchall()
        return Outcome(rows, counts, self._listed(columns, key, limit), untraced)

    def _keys(self, side: str, kinds: Sequence[Kind]) -> Iterator[pa.Table]:
        query = f"select {side} from pairs where kind in (select unnest(?)) order by 1"
        return self.keys[side].at(np.asarray(self._sql.execute(query, [kinds]).fetchnumpy()[side]))

    def expected_keys(self) -> Iterator[pa.Table]:
        """After `compare`, those of the missing and the changed rows."""
        return self._keys("expected", ["missing", "changed"])

    def extra_keys(self, *, with_changed: bool = False) -> Iterator[pa.Table]:
        return self._keys("actual", ["extra", "changed"] if with_changed else ["extra"])

    def _listed(self, columns: Sequence[str], key: Sequence[str], limit: int) -> list[Difference]:
        listed = self._sql.execute(
            "select kind, expected, actual from pairs qualify row_number() over "
            "(partition by kind order by expected, actual) <= ? order by expected, actual",
            [limit],
        ).fetchall()

        def rows(side: str, at: int, *more: str) -> dict[int, tuple[str | None, ...]]:
            places = ", ".join([*(self._places[name] for name in columns), *more])
            turns = [pair[at] for pair in listed if pair[at] is not None]
            found = self._sql.execute(f"select turn, {places} from {side} where turn in (select unnest(?))", [turns])
            return {turn: tuple(values) for turn, *values in found.fetchall()}

        expected, actual, differences = rows("expected", 1, "refusal", "serial"), rows("actual", 2), []
        for kind, theirs, ours in listed:
            should, has = expected.get(theirs, ()), actual.get(ours, ())
            values = dict(zip(columns, should or has, strict=False))
            detail = "; ".join(
                f"{name} is {shown(found)}, and should be {shown(wanted)}"
                for name, wanted, found in zip(columns, should, has, strict=False)
                if wanted != found
            )
            if should and should[-2]:
                detail = f"it cannot be written as it is now: {should[-2]}"
            serial = int(str(should[-1])) if should else None
            differences.append(
                Difference(kind, self.table.name, serial, {name: values[name] for name in key or columns}, detail)
            )
        return differences
