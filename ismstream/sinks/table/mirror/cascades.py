"""Repeats a source's cascades in a mirror, which finds their rows in its own tables."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from ismstream.config.log import TableKeys
from ismstream.config.log_cascades import cannot_apply, cannot_pass, copied_as
from ismstream.databases.pool import Database
from ismstream.databases.schema import Column, Query, Relation, Table
from ismstream.databases.session import Session, Ties
from ismstream.databases.values.fit import fit
from ismstream.model.cascades import Name, Reference, Step
from ismstream.model.columns import columns_of
from ismstream.model.errors import BadRow, Misconfigured
from ismstream.model.hashing import short_hash
from ismstream.model.table_changes import DELETE, Mask, Numbers, TableInfo, info_of, old_rows, operations_of

log = logging.getLogger("ismstream")
_KEYS = 500  # in one statement
_BUDGET = 2**20
Values = Mapping[str, pa.Table | None]  # by a source's column: one row with its new value, or NULL


class CascadeTables:
    """The tables of one mirror that cascades reach."""

    def __init__(self, database: Database, describe: Callable[[TableInfo], tuple[TableKeys, str]]) -> None:
        """`describe` gives the sink's keys for a source's table, and the name of its mirror."""
        self.database = database
        self._describe = describe
        self._found: dict[Reference, Table] = {}
        self.ties: dict[Reference, tuple[bool, bool]] = {}  # whether triggers or keys act, and whether some need not

    def forget(self) -> None:
        self._found.clear()

    def describe(self, info: TableInfo, name: Name) -> tuple[TableKeys, str]:
        return self._describe(TableInfo(info.database, *name, name[0] == info.database, (), True))

    def find(self, info: TableInfo, reference: Reference) -> Table | None:
        """Outside the block's transaction, since it may make an index."""
        if reference not in self._found:
            config, name = self.describe(info, reference.table)
            with self.database.session() as session:
                if (table := session.find_table(name)) is None:
                    return None
                if config.create:
                    _index(session, table, [column.name for column in columns_in(table, config, reference.columns)])
                may_be_replica = session.ties(table) != "none" and not session.cannot_be_replica()
                self._found[reference], self.ties[reference] = (
                    table,
                    (session.replica_ties(table) != "none", may_be_replica),
                )
        return self._found[reference]


def columns_in(table: Table, config: TableKeys, names: Sequence[str]) -> list[Column]:
    found = [table.column(copied_as(config, name) or "") for name in names]
    if None in found:
        cause = f"{table.name} lacks the column {names[found.index(None)]}, by which a cascade finds its rows"
        raise Misconfigured(cause, "Add it, with the source's values.")
    return [column for column in found if column]


def _index(session: Session, table: Table, names: list[str]) -> None:
    """Without one, each cascade would scan the table."""
    if not any(index.columns[:1] == tuple(names[:1]) for index in session.indexes(table)):
        name = session.quote(f"{table.bare_name[:20]}_{short_hash(table.bare_name, names)[:8]}")
        with suppress(Misconfigured, BadRow):
            session.execute(f"create index {name} on {table.sql} ({session.names(names)})")
            log.info("made an index on %s (%s), for cascades", table.name, ", ".join(names))


class Cascade:
    """The cascades of one foreign key in a block. It leaves out what the user has accepted as missed."""

    def __init__(self, tables: CascadeTables, changes: pa.Table) -> None:
        info, self._database = info_of(changes), tables.database
        self._chain, self._operations = info.cascade, operations_of(changes)
        self._configs = {one.table: tables.describe(info, one.table)[0] for one in info.cascade}
        usable = (one for one in info.cascade if not cannot_apply(self._configs[one.table], Step(one, ())))
        self._tables = {one: table for one in usable if (table := tables.find(info, one))}
        self.ties: Ties = "code" if any(tables.ties[one][0] for one in self._tables) else "none"
        self.as_replica = any(tables.ties[one][1] for one in self._tables)
        self._old, self._new = old_rows(changes, info.key), changes.select(info.key)

    @property
    def reach(self) -> set[Name]:
        return {one.table for one in self._tables}

    @property
    def can_wait(self) -> Mask:
        """Which may be gathered: those that give no row a new key."""
        is_null = np.logical_and.reduce([np.asarray(array.is_null()) for _, _, array in columns_of(self._new)])
        return np.asarray((self._operations == DELETE) | is_null)

    def write(self, session: Session, changes: Numbers) -> None:
        """Several changes must all be ones that can wait."""
        first, steps = self._chain[0], list[tuple[Step, pa.Table, Values]]()
        for is_delete in (False, True):
            if len(own := changes[(self._operations[changes] == DELETE) == is_delete]) and first in self._tables:
                old, new = self._old.take(pa.array(own)), self._new[own[0] : own[0] + 1]
                changed = [name for name in first.columns if not new[name].equals(old[name][:1])]
                steps.append((Step(first, tuple(changed)), old, {name: new.select([name]) for name in changed}))
        try:
            while steps:
                step, keys, values = steps.pop()
                for start in range(
                    0, 0 if cannot_apply(self._configs[step.reference.table], step) else len(keys), _KEYS
                ):
                    if where := self._having(session, step.reference, keys[start : start + _KEYS]):
                        steps += self._onward(session, step, where, values)
                        self._apply(session, step, where, values)
        except BadRow as error:
            raise Misconfigured(f"a cascade by {first.name} cannot be repeated: {error.cause}") from None

    def _columns(self, reference: Reference, names: Sequence[str]) -> list[Column]:
        return columns_in(self._tables[reference], self._configs[reference.table], names)

    def _fitted(
        self, session: Session, reference: Reference, rows: pa.Table
    ) -> tuple[list[list[object]], Mapping[int, object]]:
        """Each row as parameters for the mirror's columns."""
        renamed = rows.rename_columns([column.name for column in self._columns(reference, rows.column_names)])
        fitted, refused = fit(renamed, self._tables[reference], self._database.kind)
        session.expect(fitted)
        values = zip(*(session.values(type_, array) for _, type_, array in columns_of(fitted)), strict=True)
        return list(map(list, values)), refused

    def _having(self, session: Session, reference: Reference, keys: pa.Table) -> Query | None:
        """A key that the mirror's column cannot hold has no rows there."""
        rows, refused = self._fitted(session, reference, keys)
        if not (rows := [row for at, row in enumerate(rows) if at not in refused]):
            return None
        sides = [
            [_compared(reference, one, sql) for sql in (session.quote(one.name), session.bound(one, compared=True))]
            for one in self._columns(reference, reference.columns)
        ]
        sql = " or ".join([" and ".join(map(" = ".join, sides))] * len(rows))
        sql = sql if sides[1:] else f"{sides[0][0]} in ({', '.join([sides[0][1]] * len(rows))})"
        return Query(sql, [value for row in rows for value in row])

    def _onward(
        self, session: Session, step: Step, where: Query, values: Values
    ) -> Iterator[tuple[Step, pa.Table, Values]]:
        """The keys by which further tables refer to the rows that are about to change."""
        for following in step.onward(self._tables):
            child = following.reference
            if cannot_pass(self._configs[step.reference.table], child):
                continue
            columns, table = self._columns(step.reference, child.parent_columns), self._tables[step.reference]
            select = f"select {session.names([one.name for one in columns])} from {table.sql} where {where.sql}"
            relation = Relation(Query(select, where.parameters), tuple(columns))
            pairs, copies = zip(child.columns, child.parent_columns, strict=True), child.on_update == "cascade"
            given = {name: values.get(parent) if copies else None for name, parent in pairs if name in following.sets}
            for keys, _ in list(session.chunks(relation, "", (), None, _BUDGET)):
                yield following, keys.rename_columns(list(child.columns)), given

    def _apply(self, session: Session, step: Step, where: Query, values: Values) -> None:
        table, settings, parameters = self._tables[step.reference], [], list[object]()
        for column, (name, row) in zip(self._columns(step.reference, list(values)), values.items(), strict=True):
            found, refused = self._fitted(session, step.reference, row.rename_columns([name])) if row else ([[]], {})
            if refused:
                raise BadRow(str(refused[0]))
            settings.append(
                f"{session.quote(column.name)} = {session.bound(column, compared=False) if row else 'null'}"
            )
            parameters += found[0]
        change = f"update {table.sql} set {', '.join(settings)}" if step.sets else f"delete from {table.sql}"
        session.execute(f"{change} where {where.sql}", *parameters, *where.parameters)


def _compared(reference: Reference, column: Column, sql: str) -> str:
    """As the source's collation would have it."""
    if column.type.kind != "text":
        return sql
    sql = f"rtrim({sql})" if reference.ignores_final_spaces else sql
    return f"lower({sql})" if reference.ignores_case else sql
