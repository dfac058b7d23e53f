"""Appends rows to a table in a DuckDB file, in one transaction with the checkpoint.

sinks:
  local: {target: duckdb, options: {file: shop.duckdb, table: orders}}
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import duckdb
import pyarrow as pa

from ismstream.errors import Misconfigured, Superseded, Unavailable
from ismstream.plugins import Operation, SimpleTarget


class DuckDbTarget(SimpleTarget):
    @contextmanager
    def _connection(self) -> Iterator[duckdb.DuckDBPyConnection]:
        """One process at a time can have the file open, so it is closed after each call."""
        try:
            with duckdb.connect(self.folder / self.options["file"]) as connection:
                connection.execute("create table if not exists ismstream_checkpoint (key text primary key, value text)")
                yield connection
        except (duckdb.IOException, duckdb.TransactionException) as error:
            raise Unavailable(f"{self.name}: {error}") from error
        except duckdb.Error as error:
            raise Misconfigured(f"{self.name}: {error}") from error

    def _stored(self, connection: duckdb.DuckDBPyConnection) -> str | None:
        found = connection.execute("select value from ismstream_checkpoint where key = ?", [self.key]).fetchall()
        return found[0][0] if found else None

    def read_checkpoint(self) -> str | None:
        if not (self.folder / self.options["file"]).exists():
            return None
        with self._connection() as connection:
            return self._stored(connection)

    def refused(self, rows: pa.Table) -> dict[int, str]:
        """DuckDB would round a value for a narrower column, so the table must have the rows' own types."""
        with self._connection() as connection:
            connection.register("block", rows)
            connection.execute(f"create table if not exists {self._table} as from block limit 0")
            if connection.sql(f"from {self._table}").description != connection.sql("from block").description:
                raise Misconfigured(f"{self._table} has other columns than the sink", "Alter the table to match.")
        return {}

    @property
    def _table(self) -> str:
        return '"' + self.options["table"].replace('"', '""') + '"'

    def write(self, rows: pa.Table, operations: Sequence[Operation], checkpoint: str, expected: str | None) -> None:
        if set(operations) - {"insert"}:
            raise Misconfigured(f"{self.name} only inserts", "Remove the sink's operation.")
        with self._connection() as connection:
            connection.begin()
            if self._stored(connection) != expected:
                raise Superseded("another worker has written meanwhile")
            if rows.num_rows:
                connection.register("block", rows)
                connection.execute(f"insert into {self._table} from block")
            connection.execute("insert or replace into ismstream_checkpoint values (?, ?)", [self.key, checkpoint])
            connection.commit()
