"""SQL Server, through pyodbc. Not yet run on a server."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import pyarrow as pa

from ismstream.databases.generic.values import Refusals, not_finite, where
from ismstream.databases.schema import Column, Query
from ismstream.databases.vendors.vendor import VendorSession
from ismstream.model.columns import ColumnType, Kind
from ismstream.model.errors import BadRow, Duplicate, IsmError, Misconfigured, Unavailable
from ismstream.model.sqltext import PARAM

_NUMBERS: dict[int, type[IsmError]] = {
    **dict.fromkeys((2601, 2627), Duplicate),
    **dict.fromkeys((220, 242, 515, 547, 550, 2628, 8115, 8152), BadRow),
    **dict.fromkeys((596, 701, 922, 942, 976, 1101, 1105, 1204, 1205, 1222, 3906, 3960, 6005, 9002), Unavailable),
    **dict.fromkeys(
        (615, 926, 4060, 4221, 10928, 10929, 40197, 40501, 40613, 49918, 49919, 49920), Unavailable
    ),  # Azure's
    544: Misconfigured,  # a value for an identity column, which no row could have
}
_FIRST_THROWN = 50000  # by a trigger
_UNICODE = ("nchar", "nvarchar", "ntext", "xml")
_DESCRIBE = (
    "select name, system_type_name, is_nullable, cast(collationproperty(collation_name, 'CodePage') as int), "
    f"is_updateable, is_identity_column from sys.dm_exec_describe_first_result_set({PARAM}, null, 0) "
    "where error_number is null order by column_ordinal"
)
_TABLE = f"object_id(quotename({PARAM}) + '.' + quotename({PARAM}))"


class SqlServerSession(VendorSession):
    dialect = "mssql"
    paging = "select top ({limit}) {what} from {rest}"
    most_digits, key_bytes = 38, 900
    types: ClassVar[dict[str, ColumnType]] = {
        **dict.fromkeys(("char", "varchar", "text", *_UNICODE), ColumnType("text")),
        **dict.fromkeys(("binary", "varbinary", "image", "timestamp"), ColumnType("binary")),
        **dict.fromkeys(("decimal", "numeric"), ColumnType("decimal")),
        "bit": ColumnType("boolean"), "tinyint": ColumnType("integer", 8, unsigned=True),
        "smallint": ColumnType("integer", 16), "int": ColumnType("integer", 32), "bigint": ColumnType("integer", 64),
        "money": ColumnType("decimal", 19, 4), "smallmoney": ColumnType("decimal", 10, 4),
        "real": ColumnType("float", 32), "float": ColumnType("float", 64), "uniqueidentifier": ColumnType("uuid"),
        "date": ColumnType("date"), "time": ColumnType("time"), "datetimeoffset": ColumnType("timestamptz"),
        "datetime": ColumnType("timestamp", scale=3), "smalldatetime": ColumnType("timestamp", scale=0),
        "datetime2": ColumnType("timestamp"), "json": ColumnType("json"),
    }  # fmt: skip
    declarations: ClassVar[dict[Kind, str]] = {
        "boolean": "bit", "integer": "bigint", "decimal": "decimal(38, 10)", "float": "float", "date": "date",
        "binary": "varbinary(max)", "time": "time(7)", "timestamp": "datetime2(7)", "timestamptz": "datetimeoffset(7)",
        "uuid": "uniqueidentifier",
    }  # fmt: skip
    tables_query = (
        "select schema_name(schema_id) as schema_name, name as table_name, iif(type = 'U', 'T', 'V') as kind "
        "from sys.objects where type in ('U', 'V')"
    )
    own_schema = "schema_name = schema_name()"
    index_query = (
        "select i.index_id, col_name(c.object_id, c.column_id), i.is_unique & ~i.has_filter, i.is_primary_key "
        "from sys.indexes i join sys.index_columns c on c.object_id = i.object_id and c.index_id = i.index_id "
        f"where i.object_id = {_TABLE} and c.key_ordinal > 0 order by i.index_id, c.key_ordinal"
    )
    # Without HOLDLOCK, two MERGEs can both find a key missing.
    merge_head = "merge into {table} with (holdlock) as t using (select 1 as ismstream_one) as v"
    merge_tail = ";"

    @classmethod
    def own_class(cls, error: Exception, text: str) -> type[IsmError] | None:
        numbers = map(int, re.findall(r"\((\d+)\)(?= \(SQL|;|$)", text))
        kinds = (BadRow if number >= _FIRST_THROWN else _NUMBERS.get(number) for number in numbers)
        return next(filter(None, kinds), None)

    def configure(self) -> None:
        self._driver.timeout = math.ceil(self.server.timeout)
        self.execute(
            f"set lock_timeout {math.ceil(self.server.lock_timeout * 1000)}; set dateformat ymd; "
            "set xact_abort off; set nocount off; set ansi_warnings on"
        )

    def quote(self, name: str) -> str:
        return "[" + name.replace("]", "]]") + "]"

    def execute(self, sql: str, *parameters: object) -> int:
        # A trigger's counts come before the statement's own, and its error only after them.
        with self.cursor(sql, parameters) as cursor:
            count = cursor.rowcount
            while cursor.nextset():
                count = cursor.rowcount
        return int(count)

    def run_many(self, cursor: Any, sql: str, rows: Sequence[Sequence[object]]) -> None:
        for row in rows:  # as pyodbc does too, but without looking past the first result
            self.run(cursor, sql, row)
            while cursor.nextset():
                pass

    def savepoint(self, name: str) -> None:
        # It needs a transaction, which the driver's mode opens only at a statement that reads a table.
        self.execute(f"if @@trancount = 0 select top (1) 1 from sys.objects; save transaction {name}")

    def rollback_to(self, name: str) -> None:
        self.execute(f"rollback transaction {name}")

    def release(self, name: str) -> None:
        """SQL Server has no such statement; a rollback goes to the latest savepoint of a name."""

    def _described(self, sql: str) -> Iterator[tuple[Column, bool, bool]]:
        for name, native, nullable, page, writable, identity in self.rows(_DESCRIBE, sql):
            narrow = page not in (None, 65001) and not native.startswith(_UNICODE)
            yield Column(name, self.parse(native, f"cp{page}" if narrow else ""), nullable), writable, identity

    def columns(self, schema: str, table: str) -> Iterator[Column]:
        sql = f"select name from sys.columns where object_id = {_TABLE} and default_object_id <> 0"
        defaulted = {name for (name,) in self.rows(sql, schema, table)}
        for column, writable, identity in self._described(f"select * from {self.quote(schema)}.{self.quote(table)}"):
            # An identity column is not passed over, so that the server says why it takes no value.
            filled, generated = identity or column.name in defaulted, not (writable or identity)
            yield Column(column.name, column.type, column.nullable, filled, generated)

    def result_columns(self, query: Query) -> list[Column]:
        found = [column for column, _, _ in self._described(query.sql.replace(PARAM, "null"))]
        return found or super().result_columns(query)  # which raises the query's own error

    def as_selected(self, name: str, type_: ColumnType) -> str:
        # pyodbc drops the seventh digit, and cannot read a zone or a CLR type.
        if type_.kind == "timestamptz":
            return f"convert(varchar(40), switchoffset({name}, 0), 121)"
        if type_.kind in ("timestamp", "time"):
            return f"convert(varchar(40), {name}, 121)"
        if type_.kind == "uuid":
            return f"lower(convert(char(36), {name}))"
        return f"cast({name} as nvarchar(max))" if type_.kind in ("other", "json") else name

    def text_type(self, characters: int | None, room: int | None) -> str:
        size = 2 * characters if characters else None  # It counts halves of a surrogate pair.
        if room:  # Under the usual collations, `a` and `A` would be one key.
            return f"nvarchar({min(size or room, room // 2):d}) collate Latin1_General_100_BIN2"
        return f"nvarchar({size if size and size <= 4000 else 'max'})"

    @classmethod
    def refused(cls, array: pa.Array, target: ColumnType) -> Refusals:
        yield from super().refused(array, target)
        yield from not_finite(array, "SQL Server")
        if target.native == "smalldatetime":
            yield (
                where(array, lambda value: not re.search(r":\d\d:00$", str(value))),
                "has seconds, which would be lost",
            )
        if target.native == "datetime":  # It counts in steps of 1/300 s.
            yield where(array, lambda value: re.search(r"\.\d\d[124-689]", str(value))), "would be rounded by datetime"
