"""Writes to PostgreSQL: COPY for plain inserts, and one array for each column otherwise."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ismstream.columns import columns_of, type_of
from ismstream.databases import postgresql_types
from ismstream.databases.postgresql import PostgresSession
from ismstream.databases.schema import Query
from ismstream.databases.set_writer import SetWriter
from ismstream.databases.text import as_text, joined
from ismstream.databases.writer import Row
from ismstream.sqltext import PARAM

_PARSED = ("boolean", "integer", "decimal", "float", "date", "timestamp", "timestamptz", "uuid")
_CSV = csv.WriteOptions(include_header=False, batch_size=8192)


def _spelled(array: pa.Array) -> pa.Array:
    text = as_text(array, "+00")
    return pc.binary_join_element_wise("\\x", text, "") if array.type == pa.binary() else text


class PostgresWriter(SetWriter):
    session: PostgresSession

    def load(self) -> None:
        def for_copy(array: pa.Array) -> pa.Array:
            return _spelled(array) if array.type == pa.binary() or pa.types.is_timestamp(array.type) else array

        data = pa.BufferOutputStream()
        csv.write_csv(pa.table({name: for_copy(array) for name, _, array in columns_of(self.rows)}), data, _CSV)
        statement = f"copy {self.table.sql} ({self.session.names(self.written)}) from stdin (format csv)"
        self.session.copy_in(statement, memoryview(data.getvalue()).cast("B"))

    def literals(self, array: pa.Array) -> pa.Array:
        """Elements of an array literal."""
        text = _spelled(array)
        if array.type in (pa.string(), pa.binary()):
            text = pc.replace_substring(pc.replace_substring(text, "\\", "\\\\"), '"', '\\"')
            text = pc.binary_join_element_wise('"', text, '"', "")
        return text.fill_null("NULL")

    def _element(self, name: str) -> str:
        """The common types are parsed at once, which is faster than making text and casting it."""
        column = self.table.columns[name]
        return column.cast if column.type.kind in _PARSED and name not in self.destination.functions else "text"

    def derived(self, places: Sequence[int], rows: list[Row]) -> Query:
        arrays = ", ".join(f"{PARAM}::{self._element(self.rows.field(at).name)}[]" for at in places)
        values = ["{" + joined(column, ",").as_py() + "}" for column in self.taken(places, rows)]
        return Query(f"unnest({arrays}) v ({', '.join(f'c{at}' for at in places)})", values)

    def typed(self, name: str, text: str) -> str:
        if name in self.destination.functions:
            return f"{text}::{postgresql_types.declaration(type_of(self.rows.field(name)))}"
        column = self.table.columns[name]
        return f"{text}::{column.cast}" + (f" collate {column.collation}" if column.collation else "")

    def execute(self, sql: str, values: Query) -> int:
        return self.session.execute_bound(sql, *values.parameters)

    def insert_into(self) -> str:
        return f"{super().insert_into()} overriding system value"  # as COPY does

    def insert_unique(self, rows: list[Row]) -> None:
        # Without a target the clause would also swallow the violation of an exclusion constraint.
        self.insert(rows, "" if self.destination.reacts else " on conflict do nothing")

    def insert_new(self, rows: list[Row]) -> None:
        self.insert(rows, self.on_conflict(update=False))

    def upsert(self, rows: list[Row]) -> None:
        self.insert(rows, self.on_conflict(update=True))

    def update_from(self, values: str, settings: Sequence[tuple[str, str]]) -> str:
        changes = ", ".join(f"{name} = {value}" for name, value in settings)
        return f"update {self.table.sql} t set {changes} from {values} where {self.match}"

    def delete_from(self, values: str) -> str:
        return f"delete from {self.table.sql} t using {values} where {self.match}"
