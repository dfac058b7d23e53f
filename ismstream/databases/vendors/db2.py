"""Db2 for Linux, UNIX and Windows. Not yet run on a server."""

import math
import re
from collections.abc import Iterator
from typing import ClassVar

import pyarrow as pa

from ismstream.databases.generic.values import Refusals, not_finite, too_many_digits
from ismstream.databases.schema import Column
from ismstream.databases.vendors.ibm import IbmSession
from ismstream.model.columns import ColumnType, Kind
from ismstream.model.errors import BadRow, IsmError, Misconfigured
from ismstream.model.sqltext import PARAM

# A trigger's SIGNAL; and a wrong password or database, which have the SQLSTATE of a lost connection.
_CODES: dict[str, type[IsmError]] = {"SQL0438N": BadRow, "SQL30082N": Misconfigured, "SQL30061N": Misconfigured}
_ENCODINGS = {
    1208: "",
    1200: "",
    819: "latin-1",
    970: "euc-kr",
    1363: "cp949",
    943: "cp932",
    954: "euc-jp",
    1386: "gbk",
}
_SIZED = ("character", "varchar", "graphic", "vargraphic", "clob", "dbclob", "blob", "binary", "varbinary")


class Db2Session(IbmSession):
    dialect = "db2"
    upper_case = True
    paging = "select {what} from {rest} fetch first {limit} rows only"
    most_digits, key_bytes = 31, 1000
    types: ClassVar[dict[str, ColumnType]] = {
        **dict.fromkeys(_SIZED[:6], ColumnType("text")),
        **dict.fromkeys(_SIZED[6:], ColumnType("binary")),
        **dict.fromkeys(("decimal", "decfloat"), ColumnType("decimal")),
        "smallint": ColumnType("integer", 16), "integer": ColumnType("integer", 32),
        "bigint": ColumnType("integer", 64), "real": ColumnType("float", 32), "double": ColumnType("float", 64),
        "date": ColumnType("date"), "time": ColumnType("time", scale=0), "timestamp": ColumnType("timestamp"),
        "boolean": ColumnType("boolean"),
    }  # fmt: skip
    declarations: ClassVar[dict[Kind, str]] = {
        "boolean": "smallint", "integer": "bigint", "decimal": "decfloat(34)", "float": "double", "date": "date",
        "binary": "blob(1G)", "timestamp": "timestamp(9)", "timestamptz": "timestamp(6)",
    }  # fmt: skip
    tables_query = (
        "select rtrim(tabschema) as schema_name, tabname as table_name, type as kind from syscat.tables "
        "where type in ('T', 'V')"
    )
    own_schema = "schema_name = current schema"
    index_query = (
        "select i.iid, c.colname, case i.uniquerule when 'D' then 0 else 1 end, "
        "case i.uniquerule when 'P' then 1 else 0 end from syscat.indexes i "
        "join syscat.indexcoluse c on c.indschema = i.indschema and c.indname = i.indname "
        f"where i.tabschema = {PARAM} and i.tabname = {PARAM} and c.colorder <> 'I' order by i.iid, c.colseq"
    )
    merge_head = "merge into {table} as t using (values (1)) as v (ismstream_one)"

    @classmethod
    def own_class(cls, error: Exception, text: str) -> type[IsmError] | None:
        code = re.search(r"SQL\d{4,5}N", text)
        return _CODES.get(code[0]) if code else None

    def settings(self) -> list[str]:
        return [f"set current lock timeout {math.ceil(self.server.lock_timeout)}"]

    def savepoint(self, name: str) -> None:
        self.execute(f"savepoint {name} on rollback retain cursors")

    def columns(self, schema: str, table: str) -> Iterator[Column]:
        for name, base, length, scale, page, nulls, filled, generated, identity in self.rows(
            "select colname, lower(typename), length, scale, codepage, nulls, "
            'case when "DEFAULT" is null then 0 else 1 end, generated, identity from syscat.columns '
            f"where tabschema = {PARAM} and tabname = {PARAM} order by colno",
            schema,
            table,
        ):
            if not page:  # FOR BIT DATA
                base = {"character": "binary", "varchar": "varbinary"}.get(base, base)
            sizes = {"decimal": f"({length},{scale})", "decfloat": f"({16 if length == 8 else 34})"}
            sizes |= {"timestamp": f"({scale})", **dict.fromkeys(_SIZED, f"({length})")}
            encoding = _ENCODINGS.get(page, f"cp{page}" if 1250 <= page <= 1258 else "ascii")
            type_ = self.parse(base + sizes.get(base, ""), encoding)
            yield Column(
                name, type_, nulls == "Y", bool(filled) or identity == "Y", generated == "A" and identity != "Y"
            )

    def as_selected(self, name: str, type_: ColumnType) -> str:
        if type_.kind == "timestamp" and (type_.scale or 0) > 6:  # The driver drops the digits after the sixth.
            return f"varchar_format({name}, 'YYYY-MM-DD HH24:MI:SS.FF12')"
        return f"varchar({name})" if type_.native.startswith("decfloat") else name

    def text_type(self, characters: int | None, room: int | None) -> str:
        size = 4 * characters if characters else None  # in bytes
        if room:
            return f"varchar({min(size or room, room):d})"
        return f"varchar({size:d})" if size and size <= 1000 else "clob(1G)"

    @classmethod
    def refused(cls, array: pa.Array, target: ColumnType) -> Refusals:
        yield from super().refused(array, target)
        yield from not_finite(array, "Db2")
        if target.native.startswith("decfloat"):
            yield from too_many_digits(array, target, 16 if "16" in target.native else 34)
