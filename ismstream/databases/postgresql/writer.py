"""Writes to PostgreSQL: COPY for plain inserts, and one array for each column otherwise."""

from collections.abc import Sequence

import pyarrow as pa
from pyarrow import csv

from ismstream.databases.postgresql import types as postgresql_types
from ismstream.databases.postgresql.binary_arrays import elements, packed
from ismstream.databases.postgresql.binary_copy import binary_copy
from ismstream.databases.postgresql.session import PostgresSession, spelled
from ismstream.databases.schema import Query
from ismstream.databases.set_writer import SetWriter
from ismstream.databases.writer import Row, Writer
from ismstream.model.columns import columns_of, extremes, type_of
from ismstream.model.errors import BadRow, Duplicate, Unavailable
from ismstream.model.sqltext import PARAM

_NATIVE = {"integer": "int8", "timestamp": "timestamp", "timestamptz": "timestamptz"}
_SAVEPOINT, _WORTH_A_LOOK = "ismstream_copy", 200
_WORTH_BINARY = 2**17  # bytes
_CSV = csv.WriteOptions(include_header=False, batch_size=8192)


class PostgresWriter(SetWriter):
    session: PostgresSession

    def load(self) -> None:
        if self.table.rewritten or self.table.row_security:  # COPY passes a rule by, and refuses the others.
            self.insert(self.cells())
            return
        copy = f"copy {self.table.sql} ({self.session.names(self.written)}) from stdin"
        oids = self._oids() if self.rows.nbytes >= _WORTH_BINARY else None
        if oids is None or (data := binary_copy(self.rows, oids)) is None:
            self.session.copy_in(f"{copy} (format csv)", [self._csv()])
            return
        self.session.copy_in(f"{copy} (format binary)", data)
        # Only now is the table locked. Another type of the same width would have taken the bytes in silence.
        if self._oids() != oids:
            raise Unavailable(f"a column of {self.table.name} has just changed its type")

    def _oids(self) -> list[int]:
        sql = f"select attname, atttypid from pg_attribute where attrelid = {PARAM}::regclass"
        found = dict(self.session.rows(sql, self.table.sql))
        return [found.get(name, 0) for name in self.written]

    def _csv(self) -> memoryview:
        def for_copy(array: pa.Array) -> pa.Array:
            return spelled(array) if array.type == pa.binary() or pa.types.is_timestamp(array.type) else array

        data = pa.BufferOutputStream()
        csv.write_csv(pa.table({name: for_copy(array) for name, _, array in columns_of(self.rows)}), data, _CSV)
        return memoryview(data.getvalue()).cast("B")

    def _element(self, name: str) -> str:
        """The type in which a column is sent. Any other is cast from text on the server."""
        kind, arrow = self.table.columns[name].type.kind, self.rows.field(name).type
        native = name not in self.destination.functions and arrow == self.table.columns[name].type.arrow
        return _NATIVE.get(kind, "text") if native else "text"

    def literals(self, name: str, array: pa.Array) -> pa.Array:
        return elements(spelled(array) if self._element(name) == "text" else array)

    def derived(self, places: Sequence[int], rows: list[Row]) -> Query:
        types = [self._element(self.rows.field(at).name) for at in places]
        # In FROM, each unnest would first be stored whole.
        columns = ", ".join(f"unnest({PARAM}::{type_}[]) c{at}" for at, type_ in zip(places, types, strict=True))
        return Query(f"(select {columns}) v", list(map(packed, types, self.taken(places, rows))))

    def typed(self, name: str, text: str) -> str:
        if name in self.destination.functions:
            return f"{text}::{postgresql_types.declaration(type_of(self.rows.field(name)))}"
        column = self.table.columns[name]
        return f"{text}::{column.cast}" + (f" collate {column.collation}" if column.collation else "")

    def execute(self, sql: str, values: Query) -> int:
        with self.session.with_arrays(sql, values.parameters) as cursor:
            return cursor.rowcount

    def count(self, sql: str, values: Query) -> int:
        with self.session.with_arrays(sql, values.parameters) as cursor:
            return int(cursor.fetchall()[0][0])

    def insert_into(self) -> str:
        return f"{super().insert_into()} overriding system value"  # as COPY does

    def insert_unique(self, rows: list[Row]) -> None:
        # Without a target the clause would also swallow the violation of an exclusion constraint.
        self.insert(rows, "" if self.destination.reacts else " on conflict do nothing")

    def insert_new(self, rows: list[Row]) -> None:
        if self.table.rewritten:  # It takes no ON CONFLICT.
            Writer.insert_new(self, rows)
        elif not self._load_if_new(rows):
            self.insert(rows, self.on_conflict(update=False))

    def upsert(self, rows: list[Row]) -> None:
        if self.table.rewritten:
            Writer.upsert(self, rows)
        elif not self._load_if_new(rows):
            self._keep_identities(rows)
            self.insert(rows, self.on_conflict(update=bool(self.changed)))

    def update(self, rows: list[Row]) -> bool:
        self._keep_identities(rows)
        if not self.changed:
            return self.exist(rows)
        found = super().update(rows)
        return self.exist(rows) if self.table.rewritten else found  # A rule's count may be of other rows.

    def _keep_identities(self, rows: list[Row]) -> None:
        for name in (name for name in self.written if self.table.columns[name].fixed and name not in self.key):
            values = self.derived(range(len(self.given)), rows)
            differs = f"t.{self.session.quote(name)} <> {self.value(name)}"
            if self.count(
                f"select count(*) from {values.sql} join {self.table.sql} t on {self.match} where {differs}", values
            ):
                raise BadRow(f"the row with this key has another {name}, and GENERATED ALWAYS allows no update of it")

    def _load_if_new(self, rows: list[Row]) -> bool:
        """COPY is twice as fast as ON CONFLICT, and one look at the index shows if a range of keys is unused."""
        keys, session = self.rows[self.key[0]], self.session
        plain = len(self.key) == 1 and not (self.destination.functions or self.destination.reacts)
        if not (plain and pa.types.is_integer(keys.type) and len(rows) == len(keys) >= _WORTH_A_LOOK):
            return False
        key = session.quote(self.key[0])
        lowest = f"select min({key}) from {self.table.sql} where {key} between {PARAM} and {PARAM}"
        if session.value(lowest, *extremes(keys)) is not None:
            return False
        session.savepoint(_SAVEPOINT)
        try:
            self.load()
        except Duplicate:  # Another writer was faster.
            session.rollback_to(_SAVEPOINT)
            session.release(_SAVEPOINT)
            return False
        session.release(_SAVEPOINT)
        return True

    def update_from(self, values: str, settings: Sequence[tuple[str, str]]) -> str:
        changes = ", ".join(f"{name} = {value}" for name, value in settings)
        return f"update {self.table.sql} t set {changes} from {values} where {self.match}"

    def delete_from(self, values: str) -> str:
        return f"delete from {self.table.sql} t using {values} where {self.match}"

    def delete_equal(self) -> None:
        """By the text of whole rows, since some types have no equality. It scans the table once."""
        values = self.derived(range(len(self.given)), self.cells())
        stored = ", ".join(f"{self.value(name)}::{self.table.columns[name].type.native}" for name in self.given)
        self.execute(
            f'with gone as (select row({stored})::text collate "C" as image, count(*) from {values.sql} group by 1), '
            "found as (select t.tableoid, t.ctid, gone.count, row_number() over (partition by gone.image) "
            f"from {self.table.sql} t join gone on gone.image = "
            f"row({', '.join(f't.{self.session.quote(name)}' for name in self.given)})::text) "
            f"delete from {self.table.sql} t using found f "
            "where t.ctid = f.ctid and t.tableoid = f.tableoid and f.row_number <= f.count",
            values,
        )
