"""Applies many rows with each statement, and gets the result of applying them one by one."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.databases.schema import Query
from ismstream.databases.values.convert import plain_text
from ismstream.databases.writer import Row, Step, Writer
from ismstream.model.columns import MIXED, Operation, columns_of, to_values
from ismstream.model.errors import BadRow
from ismstream.model.sqltext import PARAM

_ONE_SPELLING = ("integer", "uuid")  # kinds whose values are equal only if their text is


def waves(operations: Sequence[Operation], keys: Sequence[Hashable], rows: list[Row]) -> Iterator[Step]:
    """Each key's first row, then each key's second, and so on."""
    seen: Counter[Hashable] = Counter()
    groups: dict[tuple[int, Operation], list[Row]] = defaultdict(list)
    for operation, key, row in zip(operations, keys, rows, strict=True):
        groups[seen[key], operation].append(row)
        seen[key] += 1
    for wave, operation in sorted(groups):
        yield operation, groups[wave, operation]


def runs(operations: Sequence[Operation], keys: Sequence[Hashable], rows: list[Row]) -> Iterator[Step]:
    """Neighbouring rows with one operation and no key twice."""
    start, seen = 0, set[Hashable]()
    for at, (operation, key) in enumerate(zip(operations, keys, strict=True)):
        if operation != operations[start] or key in seen:
            yield operations[start], rows[start:at]
            start, seen = at, set()
        seen.add(key)
    yield operations[start], rows[start:]


class SetWriter(Writer, ABC):
    """The rows enter a statement as a derived table `v` with the columns c0, c1 and so on.

    A temporary table would not do: PostgreSQL cannot prepare a transaction that has touched one.
    """

    @abstractmethod
    def literals(self, name: str, array: pa.Array) -> pa.Array:
        """A column in the form that `derived` takes, with NULL spelled out."""

    @abstractmethod
    def derived(self, places: Sequence[int], rows: list[Row]) -> Query:
        """`v`, with the columns at these places."""

    @abstractmethod
    def typed(self, name: str, text: str) -> str:
        """SQL for a column's value, which compares as the table's column does."""

    @abstractmethod
    def update_from(self, values: str, settings: Sequence[tuple[str, str]]) -> str: ...

    @abstractmethod
    def delete_from(self, values: str) -> str: ...

    def chunks(self, rows: list[Row]) -> Iterator[list[Row]]:
        """As many rows as one statement can take."""
        yield rows

    @abstractmethod
    def execute(self, sql: str, values: Query) -> int: ...

    def count(self, sql: str, values: Query) -> int:
        return int(self.session.value(sql, *values.parameters))

    @cached_property
    def has_rivals(self) -> bool:
        """Whether a row can collide with another by something else than the key."""
        numbered = {name for name, column in self.table.columns.items() if column.numbered} - set(self.written)
        others = [index for index in self.destination.indexes if not self.destination.is_key(index)]
        return any(index.restricts and not numbered.issuperset(index.columns) for index in others)

    @cached_property
    def columns(self) -> list[pa.Array]:
        def plain(array: pa.Array) -> pa.Array:
            if array.type != MIXED:
                return array
            try:
                return pa.array([None if value is None else plain_text(value) for value in to_values(array)], "string")
            except ValueError as error:
                raise BadRow(f"a value in a column of mixed types {error}") from None

        return [self.literals(name, plain(array)) for name, _, array in columns_of(self.rows)]

    def cells(self) -> list[Row]:
        """A row is its position, so that its values can stay in Arrow."""
        return list(range(self.rows.num_rows))

    def taken(self, places: Sequence[int], rows: list[Row]) -> list[pa.Array]:
        """The literals of these rows, which are in ascending order."""
        if rows[-1] - rows[0] == len(rows) - 1:
            return [self.columns[at].slice(rows[0], len(rows)) for at in places]
        positions = pa.array(rows, pa.int64())
        return [self.columns[at].take(positions) for at in places]

    def steps(self, operations: Sequence[Operation], rows: list[Row]) -> Iterator[Step]:
        for operation, step in self._plan(operations, rows):
            yield from ((operation, chunk) for chunk in self.chunks(step))

    def _plan(self, operations: Sequence[Operation], rows: list[Row]) -> Iterator[Step]:
        kinds = set(operations)
        if kinds <= {"insert", "insert_ignore"}:
            yield from super().steps(operations, rows)
            return
        # A literal shows where it ends, so joined keys are equal only if all their parts are.
        parts = self.taken(self._key_places, rows)
        encoded = pc.binary_join_element_wise(*parts, pa.scalar("", parts[0].type)).dictionary_encode()
        repeats = len(encoded.dictionary) < len(rows)
        keys = encoded.indices.to_pylist() if repeats else rows
        distinct = sorted(dict(zip(keys, rows, strict=True)).values()) if repeats else rows
        entangled = self.destination.reacts or self.has_rivals
        numbers = any(column.numbered and name not in self.written for name, column in self.table.columns.items())
        if not self._tells_apart(distinct):
            yield from ((operation, [row]) for operation, row in zip(operations, rows, strict=True))
        elif len(kinds) == 1 and not (repeats or entangled):
            yield operations[0], rows
        elif not (entangled or numbers):
            yield from waves(operations, keys, rows)
        else:
            for operation, run in runs(operations, keys, rows):
                # Inserts are made in the order of their rows, but a join's order is the server's choice.
                singly = entangled and operation in ("update", "update_ignore", "delete")
                singly |= self.destination.reacts and operation == "upsert"  # A trigger may make two keys one.
                yield from ((operation, [row]) for row in run) if singly else [(operation, run)]

    def _tells_apart(self, rows: list[Row]) -> bool:
        """Whether keys that differ in text are different to the database, unlike `a` and `A` or 1.0 and 1."""
        if len(rows) == 1 or all(self.table.columns[name].type.kind in _ONE_SPELLING for name in self.key):
            return True
        values = self.keys(rows)
        keys = ", ".join(f"{self.value(name)} as k{at}" for at, name in enumerate(self.key))
        sql = f"select count(*) from (select distinct {keys} from {values.sql}) d"
        return self.count(sql, values) == len(rows)

    @property
    def _key_places(self) -> list[int]:
        return [self.given[name] for name in self.key]

    def keys(self, rows: list[Row]) -> Query:
        return self.derived(self._key_places, rows)

    def value(self, name: str) -> str:
        own = self.typed(name, f"v.c{self.given[name]}") if name in self.given else ""
        return super().value(name).replace(PARAM, own)

    @property
    def match(self) -> str:
        return " and ".join(f"t.{self.session.quote(name)} = {self.value(name)}" for name in self.key)

    def insert(self, rows: list[Row], clause: str = "") -> None:
        values = self.derived(range(len(self.given)), rows)
        selected = ", ".join(map(self.value, self.written))
        self.execute(f"{self.insert_into()} select {selected} from {values.sql}{clause}", values)

    def insert_into(self) -> str:
        return f"insert into {self.table.sql} ({self.session.names(self.written)})"

    def exist(self, rows: list[Row]) -> bool:
        values = self.keys(rows)
        sql = (
            f"select count(*) from {values.sql} where not exists (select 1 from {self.table.sql} t where {self.match})"
        )
        return not self.count(sql, values)

    def update(self, rows: list[Row]) -> bool:
        values = self.derived(range(len(self.given)), rows)
        settings = [(self.session.quote(name), self.value(name)) for name in self.changed]
        count = self.execute(self.update_from(values.sql, settings), values)
        return (count == len(rows) and self.destination.key_is_unique) or self.exist(rows)

    def delete(self, rows: list[Row]) -> None:
        values = self.keys(rows)
        self.execute(self.delete_from(values.sql), values)

    def change_key(self) -> None:
        old, new = self.keys([0]), self.keys([1])
        settings = [(self.session.quote(name), f"(select {self.value(name)} from {new.sql})") for name in self.key]
        parameters = [*[*new.parameters] * len(self.key), *old.parameters]
        self.execute(self.update_from(old.sql, settings), Query(old.sql, parameters))
