"""Writes to MySQL and MariaDB: LOAD DATA for plain inserts, and statements with literals otherwise."""

from collections.abc import Iterator, Sequence
from functools import cached_property, reduce

import pyarrow as pa
import pyarrow.compute as pc

from ismstream.databases.mysql.session import MySqlSession
from ismstream.databases.schema import Query
from ismstream.databases.set_writer import SetWriter
from ismstream.databases.values.text import as_text, joined
from ismstream.databases.writer import Row
from ismstream.model.columns import columns_of, type_of
from ismstream.model.errors import BadRow
from ismstream.model.sqltext import PARAM

_IN_FILE = {"\\": "\\\\", "\t": "\\t", "\n": "\\n"}
_IN_QUOTES = {"\\": "\\\\", "'": "''", "\0": "\\0"}  # The session's sql_mode has backslash escapes.
_STATEMENT_ROWS, _STATEMENT_BYTES = 1000, 2**18


class MySqlWriter(SetWriter):
    session: MySqlSession

    def _text(self, array: pa.Array, escapes: dict[str, str]) -> pa.Array:
        text = as_text(self.session.for_driver(array))
        for sign, escape in escapes.items() if array.type == pa.string() else ():
            text = pc.replace_substring(text, sign, escape)
        return text

    def literals(self, name: str, array: pa.Array) -> pa.Array:
        return pc.binary_join_element_wise(" '", self._text(array, _IN_QUOTES), "'", "").fill_null("NULL")

    def _needs_cast(self, name: str) -> bool:
        """Whether the column would take text for something else than the value that it spells."""
        field = self.rows.field(name)
        return field.type == pa.binary() or type_of(field).native.startswith(("bit", "year"))

    def load(self) -> None:
        if not self.session.setting("local_infile"):
            for rows in self.chunks(self.cells()):
                self.insert(rows)
            return
        fields, targets, settings = [], [], []
        for at, (name, _, array) in enumerate(columns_of(self.rows)):
            fields.append(self._text(array, _IN_FILE).fill_null("\\N"))
            if self._needs_cast(name):
                settings.append(f"{self.session.quote(name)} = {self.typed(name, f'@c{at}')}")
                targets.append(f"@c{at}")
            else:
                targets.append(self.session.quote(name))
        data = joined(pc.binary_join_element_wise(*fields, "\t"), "\n").as_buffer()
        stored = self.session.send_file(
            f"load data local infile 'block' into table {self.table.sql} character set utf8mb4 "
            f"({', '.join(targets)}){' set ' if settings else ''}{', '.join(settings)}",
            data.to_pybytes() + b"\n",
        )
        if stored != self.rows.num_rows:
            raise BadRow(f"{self.session.server.name} stored {stored} of {self.rows.num_rows} rows")

    @cached_property
    def _sizes(self) -> list[int]:
        return list(reduce(pc.add, map(pc.binary_length, self.columns)).to_pylist())

    def chunks(self, rows: list[Row]) -> Iterator[list[Row]]:
        start = size = 0
        for at, own in enumerate(map(self._sizes.__getitem__, rows)):
            if at > start and (at - start == _STATEMENT_ROWS or size + own > _STATEMENT_BYTES):
                yield rows[start:at]
                start, size = at, 0
            size += own
        yield rows[start:]

    def _tells_apart(self, rows: list[Row]) -> bool:
        # Keys in different statements of one step may meet in any order, so all are compared at once.
        size = sum(self.columns[self.given[name]].nbytes + 24 * len(rows) for name in self.key)
        return size < self.session.setting("max_allowed_packet") // 2 and super()._tells_apart(rows)

    def derived(self, places: Sequence[int], rows: list[Row]) -> Query:
        columns = self.taken(places, rows)
        first = ", ".join(f"{column[0].as_py()} as c{at}" for at, column in zip(places, columns, strict=True))
        others = pc.binary_join_element_wise(*columns, ", ").to_pylist()[1:]
        return Query(f"(select {' union all select '.join([first, *others])}) v")

    def insert(self, rows: list[Row], clause: str = "") -> None:
        if self.destination.functions:
            super().insert(rows, clause)
            return
        # The server parses VALUES much faster than a derived table.
        columns = self.taken(range(len(self.given)), rows)
        for name in filter(self._needs_cast, self.given):
            before, after = self.typed(name, PARAM).split(PARAM)
            columns[self.given[name]] = pc.binary_join_element_wise(before, columns[self.given[name]], after, "")
        values = joined(pc.binary_join_element_wise(*columns, ","), "),(").as_py()
        self.session.execute_strictly(f"{self.insert_into()} values ({values}){clause}")

    def typed(self, name: str, text: str) -> str:
        field, column = self.rows.field(name), self.table.columns[name]
        type_ = type_of(field)
        if field.type == pa.binary():
            return f"unhex({text})"
        if type_.kind in ("integer", "boolean"):
            return f"cast({text} as {'unsigned' if type_.unsigned else 'signed'})"
        if type_.kind == "decimal":  # Text would be compared with it as a float.
            size, scale = (type_.size, type_.scale or 0) if type_.size else (65, 30)
            return f"cast({text} as decimal({size:d}, {scale:d}))"
        if type_.kind == "float":
            return f"({text} + 0e0)"
        if name in self.key and column.collation:
            return f"convert({text} using {column.collation.partition('_')[0]}) collate {column.collation}"
        return f"concat({text})"  # A bare column that is too long for a TEXT is cut with no warning.

    def execute(self, sql: str, values: Query) -> int:
        return self.session.execute_strictly(sql, *values.parameters)

    def _on_duplicate(self, names: Sequence[str], value: str) -> str:
        columns = [f"{self.table.sql}.{self.session.quote(name)}" for name in names]
        return " on duplicate key update " + ", ".join(f"{column} = {value.format(column)}" for column in columns)

    def insert_unique(self, rows: list[Row]) -> None:
        # INSERT IGNORE would swallow every other error too, and this clause fires UPDATE triggers.
        self.insert(rows, "" if self.destination.reacts else self._on_duplicate(self.written[:1], "{}"))

    def insert_new(self, rows: list[Row]) -> None:
        # The clause matches on any unique index.
        super().insert_new(rows) if self.has_rivals or self.destination.reacts else self.insert_unique(rows)

    def upsert(self, rows: list[Row]) -> None:
        super().upsert(rows) if self.has_rivals else self.insert(rows, self._on_duplicate(self.changed, "values({})"))

    def update_from(self, values: str, settings: Sequence[tuple[str, str]]) -> str:
        changes = ", ".join(f"t.{name} = {value}" for name, value in settings)
        return f"update {values} join {self.table.sql} t on {self.match} set {changes}"

    def delete_from(self, values: str) -> str:
        return f"delete t from {values} join {self.table.sql} t on {self.match}"

    def delete_equal(self) -> None:
        for row in self.cells():
            tests = " and ".join(self._equals(name, self.columns[at][row].as_py()) for name, at in self.given.items())
            self.session.execute_strictly(f"delete from {self.table.sql} where {tests} limit 1")

    def _equals(self, name: str, literal: str) -> str:
        """Exactly, whatever the column's collation."""
        column, type_ = self.session.quote(name), self.table.columns[name].type
        value = self.destination.functions.get(name, PARAM).replace(PARAM, self.typed(name, literal))
        if type_.kind == "json" and not self.session.is_mariadb:
            value = f"cast({value} as json)"
        elif type_.kind == "float" and type_.size == 32:
            value = f"cast({value} as float)"
        elif type_.kind in ("text", "json"):
            column, value = (f"cast(convert({one} using utf8mb4) as binary)" for one in (column, value))
        return f"{column} <=> {value}"
