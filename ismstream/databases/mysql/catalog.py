"""What MySQL's and MariaDB's catalog says about tables and queries."""

import re
from abc import ABC
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

from ismstream.databases.mysql import types as mysql_types
from ismstream.databases.schema import Column, Index, Query, Table, spellings
from ismstream.databases.session import Session, Ties
from ismstream.model.columns import ColumnType
from ismstream.model.errors import Misconfigured
from ismstream.model.sqltext import PARAM


class MySqlCatalog(Session, ABC):
    @property
    def is_mariadb(self) -> bool:
        return "mariadb" in self._driver.get_server_info().lower()

    @property
    def version(self) -> tuple[int, ...]:
        """Before 11, MariaDB puts 5.5.5 in front of its own."""
        return tuple(map(int, re.findall(r"\d+", self._driver.get_server_info().removeprefix("5.5.5-"))[:3]))

    def is_replica(self) -> bool:
        """Whether it is applying another server's log."""
        appliers = "user = 'system user' and command in ('Connect', 'Query', 'Slave_SQL', 'Slave_IO', 'Slave_worker')"
        return bool(self.rows(f"select 1 from information_schema.processlist where {appliers}"))

    def sortable(self, column: Column) -> str:
        """An enum sorts by its labels' numbers, and is compared by their texts."""
        return f"concat({self.quote(column.name)})" if column.type.labels else self.quote(column.name)

    def tables_like(self, schema: str | None, name: str) -> list[tuple[str, str]]:
        place = f"lower(table_schema) = lower({PARAM})" if schema else "table_schema = database()"
        return self.rows(
            "select table_schema, table_name from information_schema.tables "
            f"where lower(table_name) = lower({PARAM}) and {place}",
            name,
            *([schema] if schema else []),
        )

    def load_table(self, name: str, schema: str, bare_name: str) -> Table:
        engine = self.value(
            "select engine from information_schema.tables join information_schema.engines using (engine) "
            f"where table_schema = {PARAM} and table_name = {PARAM} and transactions <> 'YES'",
            schema,
            bare_name,
        )
        sql = f"{self.quote(schema)}.{self.quote(bare_name)}"
        unsafe = engine and f"its engine, {engine}, ignores a rollback. Run: alter table {sql} engine = InnoDB"
        definition = self._shown_columns(sql)
        return Table(name, sql, schema, bare_name, self._columns(schema, bare_name), unsafe, definition=definition)

    def _shown_columns(self, table: str) -> list[tuple[str, str, bool]]:
        return [
            (name, type_, "INVISIBLE" in extra) for name, type_, *_, extra in self.rows(f"show columns from {table}")
        ]

    def definition(self, table: Table) -> object:
        return self._shown_columns(table.sql)

    def hidden_columns(self, table: Table) -> list[str]:
        return [name for name, _, hidden in self._shown_columns(table.sql) if hidden]

    def table_state(self, table: Table, column: str) -> tuple[str | None, int | None]:
        place = f"table_schema = {PARAM} and table_name = {PARAM}"
        sql = f"select create_time, auto_increment from information_schema.tables where {place}"
        if not (found := self.rows(sql, table.schema, table.bare_name)):
            return None, None
        [(created, following)], name, number = found, f"{table.schema}/{table.bare_name}", None
        with suppress(Misconfigured):  # It needs PROCESS. TRUNCATE changes it, and may leave the time.
            tables = "innodb_sys_tables" if self.is_mariadb else "innodb_tables"
            number = self.value(f"select table_id from information_schema.{tables} where name = {PARAM}", name)
        return f"{created} {number}", following - 1 if following and table.columns[column].numbered else None

    def cannot_create(self, name: str) -> str | None:
        schema = spellings(name)[0][0]
        if schema and not self.rows(f"select 1 from information_schema.schemata where schema_name = {PARAM}", schema):
            return f"there is no database {schema} that the user may see. Create it, or correct the name"
        return None

    def _columns(self, schema: str, table: str) -> dict[str, Column]:
        checks = set()
        if self.is_mariadb:  # Its JSON is LONGTEXT with a check.
            sql = "select check_clause from information_schema.check_constraints"
            checks = {
                c
                for (c,) in self.rows(
                    f"{sql} where constraint_schema = {PARAM} and table_name = {PARAM}", schema, table
                )
            }
        columns = {}
        for name, native, nullable, default, extra, collation in self.rows(
            "select column_name, column_type, is_nullable, column_default, lower(extra), collation_name "
            f"from information_schema.columns where table_schema = {PARAM} and table_name = {PARAM} "
            "order by ordinal_position",
            schema,
            table,
        ):
            is_json = f"json_valid({self.quote(name)})" in checks
            type_ = mysql_types.from_declaration("json" if is_json else native.partition(" /*")[0])
            numbered = "auto_increment" in extra or "nextval(" in (default or "")
            columns[name] = Column(
                name,
                type_,
                nullable == "YES",
                default is not None or numbered,
                " generated" in extra,
                numbered=numbered,
                collation=collation or "",
            )
        return columns

    def indexes(self, table: Table) -> list[Index]:
        entries = self.rows(
            "select index_name, non_unique, sub_part, column_name from information_schema.statistics "
            f"where table_schema = {PARAM} and table_name = {PARAM} order by index_name, seq_in_index",
            table.schema,
            table.bare_name,
        )
        indexes = []
        for name, group in groupby(entries, lambda entry: entry[0]):
            parts = list(group)
            unique = not any(non_unique or prefix for _, non_unique, prefix, _ in parts)
            indexes.append(Index(tuple(part[3] for part in parts), unique, name == "PRIMARY", not parts[0][1]))
        return indexes

    def reacts(self, table: Table) -> bool:
        names = (table.schema, table.bare_name)
        return bool(
            self.rows(
                "select 1 from information_schema.triggers "
                f"where event_object_schema = {PARAM} and event_object_table = {PARAM} "
                "union select 1 from information_schema.key_column_usage "
                f"where table_schema = {PARAM} and table_name = {PARAM} and referenced_table_name = table_name",
                *names,
                *names,
            )
        )

    def ties(self, table: Table) -> Ties:
        names = (table.schema, table.bare_name)
        # Triggers are shown only to a user who may make them.
        if self.rows(
            "select 1 from information_schema.triggers "
            f"where event_object_schema = {PARAM} and event_object_table = {PARAM} union "
            f"select 1 from information_schema.views where table_schema = {PARAM} and table_name = {PARAM}",
            *names * 2,
        ):
            return "code"
        keys = self.rows(
            "select 1 from information_schema.key_column_usage where referenced_table_name is not null "
            f"and table_schema = {PARAM} and {PARAM} in (table_name, referenced_table_name)",
            *names,
        )
        return "keys" if keys else "none"

    def replica_ties(self, table: Table) -> Ties:
        """Nothing keeps a trigger from firing."""
        return "code" if self.ties(table) == "code" else "none"

    def create_schema(self, name: str) -> None:
        if not self.rows(f"select 1 from information_schema.schemata where schema_name = {PARAM}", name):
            self.execute(f"create database if not exists {self.quote(name)}")

    def retyping(self, table: Table, name: str, type_: ColumnType) -> str | None:
        required = "" if table.columns[name].nullable else " not null"
        return f"alter table {table.sql} modify {self.quote(name)} {self.added_type(type_)}{required}"

    def added_type(self, type_: ColumnType) -> str:
        # The table's own character set may lack some characters.
        declared = super().added_type(type_)
        is_text = re.match(r"(var)?char|longtext|enum|set", declared)
        return f"{declared} collate {self._collation}" if is_text else declared

    @property
    def _collation(self) -> str:
        """Under any other, keys that differ by case or by a final space would be one key."""
        return "utf8mb4_nopad_bin" if self.is_mariadb else "utf8mb4_0900_bin"

    def declare(self, types: Sequence[ColumnType], in_key: Sequence[bool]) -> list[str]:
        return mysql_types.declarations(types, in_key, mariadb=self.is_mariadb)

    def table_definition(self, name: str, columns: Sequence[tuple[str, ColumnType]], key: Sequence[str]) -> str:
        return f"{super().table_definition(name, columns, key)} engine = InnoDB collate = {self._collation}"

    def result_columns(self, query: Query) -> list[Column]:
        # A subquery would refuse repeated names, and hide the table behind each column.
        with self.cursor(f"{query.sql} limit 0", query.parameters) as cursor:
            fields = cursor._result.fields
        return [self._result_column(field) for field in fields]

    def _result_column(self, field: Any) -> Column:
        plain, schema = mysql_types.from_field(field), field.db.decode()
        if not (schema and field.org_table):
            return Column(field.name, plain)
        declared = self.remembered(
            (schema, field.org_table, field.org_name, plain, field.length),
            lambda: self._columns(schema, field.org_table).get(field.org_name),
        )
        origin = (f"{self.quote(schema)}.{self.quote(field.org_table)}", field.org_name)
        return replace(declared, name=field.name, origin=origin) if declared else Column(field.name, plain)
