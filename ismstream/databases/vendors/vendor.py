"""What Oracle, SQL Server, Db2 and Informix share: catalog queries, tables of type names, and MERGE."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, ClassVar

from ismstream.databases.generic.dbapi import DbapiSession
from ismstream.databases.generic.values import MOMENTS
from ismstream.databases.schema import Column, Index, Table
from ismstream.databases.writer import Row, Writer
from ismstream.model.columns import ColumnType, Kind
from ismstream.model.sqltext import PARAM


class VendorSession(DbapiSession):
    moments_as_text = True  # Drivers bind them with fewer digits than the servers hold.
    types: ClassVar[dict[str, ColumnType]]  # by name, without what stands in brackets
    declarations: ClassVar[dict[Kind, str]]  # A kind that is missing is kept as text.
    upper_case: ClassVar[bool] = False  # whether a name without quotes stands for one in upper case
    most_digits: ClassVar[int]
    key_bytes: ClassVar[int]
    tables_query: ClassVar[str]  # schema_name, table_name and kind, which is T for a table
    own_schema: ClassVar[str]  # a condition on those
    index_query: ClassVar[str]  # of a schema and a table: name, column, unique, primary; in order
    merge_head: ClassVar[str]
    merge_tail: ClassVar[str] = ""

    @classmethod
    def parse(cls, native: str, encoding: str = "") -> ColumnType:
        type_ = cls.types.get(re.sub(r"\(.*?\)", "", native), ColumnType("other"))
        numbers = [int(number) for number in re.findall(r"(?<=[(,]) ?(-?\d+)", native)]
        if type_.kind == "decimal" and len(numbers) == 2:
            type_ = replace(type_, size=numbers[0], scale=numbers[1])
        elif type_.kind in ("text", "binary") and numbers:
            type_ = replace(type_, size=numbers[0])
        elif type_.kind in MOMENTS and numbers:
            type_ = replace(type_, scale=numbers[0])
        return replace(type_, dialect=cls.dialect, native=native, encoding=encoding if type_.kind == "text" else "")

    def stored_name(self, name: str) -> str:
        return name.upper() if self.upper_case and re.fullmatch(r"[a-z][a-z0-9_]*", name) else name

    def table_names(self) -> list[str]:
        sql = f"select table_name from ({self.tables_query}) t where kind = 'T' and {self.own_schema} order by 1"
        return [name for (name,) in self.rows(sql)]

    def tables_like(self, schema: str | None, name: str) -> list[tuple[str, str]]:
        place = f"lower(schema_name) = {PARAM}" if schema else self.own_schema
        sql = (
            f"select schema_name, table_name from ({self.tables_query}) t where lower(table_name) = {PARAM} and {place}"
        )
        return self.rows(sql, name.lower(), *([schema.lower()] if schema else []))

    def load_table(self, name: str, schema: str, bare_name: str) -> Table:
        columns = {column.name: column for column in self.columns(schema, bare_name)}
        return Table(name, f"{self.quote(schema)}.{self.quote(bare_name)}", schema, bare_name, columns)

    def indexes(self, table: Table) -> list[Index]:
        return grouped(self.rows(self.index_query, table.schema, table.bare_name))

    def declare(self, types: Sequence[ColumnType], in_key: Sequence[bool]) -> list[str]:
        room = self.key_bytes // max(1, sum(in_key))
        return [
            f"{self._declaration(type_, room)} not null" if keyed else self._declaration(type_, None)
            for type_, keyed in zip(types, in_key, strict=True)
        ]

    def _declaration(self, type_: ColumnType, room: int | None) -> str:
        if type_.kind == "integer" and type_.unsigned and type_.size == 64:
            return "decimal(20, 0)"
        if type_.kind == "decimal" and type_.size:
            scale = type_.scale or 0
            digits = max(type_.size - min(scale, 0), scale)
            if digits <= self.most_digits:
                return f"decimal({digits:d}, {max(scale, 0):d})"
            return self.text_type(digits + 3, room)
        if type_.dialect == self.dialect and type_.kind in MOMENTS:
            return type_.native
        if type_.kind == "binary" and room:
            return self.binary_key_type(room)
        sizes: dict[Kind, int | None] = {"text": type_.size, "uuid": 36, "time": 20}
        return self.declarations.get(type_.kind) or self.text_type(sizes.get(type_.kind), room)

    def binary_key_type(self, room: int) -> str:
        return f"varbinary({room:d})"

    @abstractmethod
    def text_type(self, characters: int | None, room: int | None) -> str:
        """`room` is the number of bytes that a column of the key may take."""

    @abstractmethod
    def columns(self, schema: str, table: str) -> Iterable[Column]: ...


def grouped(entries: Iterable[Sequence[Any]]) -> list[Index]:
    indexes = []
    for _, group in groupby(entries, lambda entry: entry[0]):
        _, columns, unique, primary = zip(*group, strict=True)
        indexes.append(Index(columns, bool(unique[0]), bool(primary[0]), bool(unique[0])))
    return indexes


class MergeWriter(Writer):
    """One MERGE for each row, all sent at once. A MERGE of many rows would refuse a key that comes twice."""

    session: VendorSession

    def _merge(self, rows: list[Row], changed: Sequence[str]) -> None:
        sql = f"{self.session.merge_head.format(table=self.table.sql)} on ({self.has_key('t.')})"
        sql += f" when matched then update set {self.settings(changed)}" if changed else ""
        sql += f" when not matched then insert ({self.session.names(self.written)})"
        sql += f" values ({', '.join(map(self.value, self.written))}){self.session.merge_tail}"
        self.session.execute_many(sql, self.parameters([*self.key, *changed, *self.written], rows))

    def upsert(self, rows: list[Row]) -> None:
        self._merge(rows, [name for name in self.changed if name not in self.key])

    def insert_new(self, rows: list[Row]) -> None:
        self._merge(rows, [])
