"""Informix, through its DRDA port. The database must have logging. Not yet run on a server."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

import pyarrow as pa

from ismstream.databases.generic.values import Refusals, not_finite, too_many_digits, where
from ismstream.databases.schema import Column, Index, Table
from ismstream.databases.vendors.ibm import IbmSession
from ismstream.databases.vendors.vendor import grouped
from ismstream.model.columns import ColumnType, Kind
from ismstream.model.errors import BadRow, Duplicate, IsmError, Misconfigured, NoSuchTable, Unavailable
from ismstream.model.sqltext import PARAM

_CODES: dict[int, type[IsmError]] = {
    **dict.fromkeys((100, 239, 268), Duplicate),
    **dict.fromkeys((391, 530, 691, 692, 703, 746, 1213, 1214, 1215, 1226, 1279), BadRow),
    **dict.fromkeys((107, 113, 131, 134, 136, 143, 144, 154, 213, 243, 244, 245, 246, 263, 458, 710), Unavailable),
    206: NoSuchTable,
    30082: Misconfigured,
}
_COULD_NOT_WRITE = (240, 271, 346)
_TYPE_NAMES = {
    0: "char", 1: "smallint", 2: "integer", 3: "float", 4: "smallfloat", 5: "decimal", 6: "integer", 7: "date",
    8: "decimal", 10: "datetime", 11: "byte", 12: "text", 13: "varchar", 14: "interval", 15: "nchar",
    16: "nvarchar", 17: "bigint", 18: "bigint", 52: "bigint", 53: "bigint",
}  # fmt: skip
_SERIALS, _NOT_NULL, _FLOATING = (6, 18, 53), 0x100, 255
_YEAR, _HOUR, _SECOND = 0, 6, 10  # A DATETIME's last unit is 10 + n with n digits of fraction.
_TABLE = f"(select tabid from systables where owner = {PARAM} and tabname = {PARAM})"
_PARTS = ", ".join(f"i.part{number}" for number in range(1, 17))


def declaration(code: int, length: int, extended: str | None) -> str:
    """Decode a row of syscolumns, whose `collength` packs two numbers."""
    name, (high, low) = _TYPE_NAMES.get(code & 0xFF, extended or "opaque"), divmod(length & 0xFFFF, 256)
    if name == "decimal":
        return f"decimal({high})" if low == _FLOATING else f"decimal({high},{low})"
    if name == "datetime":
        first, last = divmod(low, 16)
        if first not in (_YEAR, _HOUR) or last < _SECOND:
            return f"datetime of units {first} to {last}"
        unit = f"fraction({last - _SECOND})" if last > _SECOND else "second"
        return f"datetime {'hour' if first else 'year'} to {unit}"
    sizes = {"char": length, "nchar": length, "lvarchar": length, "varchar": low, "nvarchar": low}
    return f"{name}({sizes[name]})" if name in sizes else name


class InformixSession(IbmSession):
    dialect = "informix"
    paging = "select first {limit} {what} from {rest}"
    most_digits, key_bytes = 32, 380
    types: ClassVar[dict[str, ColumnType]] = {
        **dict.fromkeys(("char", "nchar", "varchar", "nvarchar", "lvarchar", "text", "clob"), ColumnType("text")),
        **dict.fromkeys(("byte", "blob"), ColumnType("binary")),
        **dict.fromkeys(("datetime year to second", "datetime year to fraction"), ColumnType("timestamp", scale=0)),
        **dict.fromkeys(("datetime hour to second", "datetime hour to fraction"), ColumnType("time", scale=0)),
        "smallint": ColumnType("integer", 16), "integer": ColumnType("integer", 32),
        "bigint": ColumnType("integer", 64), "smallfloat": ColumnType("float", 32), "float": ColumnType("float", 64),
        "decimal": ColumnType("decimal"), "date": ColumnType("date"), "boolean": ColumnType("boolean"),
    }  # fmt: skip
    declarations: ClassVar[dict[Kind, str]] = {
        "boolean": "smallint", "integer": "bigint", "decimal": "decimal(32)", "float": "float", "date": "date",
        "binary": "blob", "timestamp": "datetime year to fraction(5)", "timestamptz": "datetime year to fraction(5)",
    }  # fmt: skip
    tables_query = (
        "select trim(owner) as schema_name, tabname as table_name, tabtype as kind from systables "
        "where tabid >= 100 and tabtype in ('T', 'V')"
    )
    own_schema = "1 = 1"  # Outside ANSI mode, a table's name is unique in its database.
    index_query = (
        f"select i.idxname, i.idxtype, c.constrtype, {_PARTS} from sysindexes i "
        "left join sysconstraints c on c.idxname = i.idxname and c.tabid = i.tabid and c.constrtype = 'P' "
        f"where i.tabid = {_TABLE}"
    )
    merge_head = "merge into {table} as t using (select tabid as ismstream_one from systables where tabid = 1) as v"

    @classmethod
    def own_class(cls, error: Exception, text: str) -> type[IsmError] | None:
        code = re.search(r"SQLCODE=-(\d+)", text)
        if code and int(code[1]) in _COULD_NOT_WRITE:
            # Only the ISAM code tells a lock from a refused row. Without one, no row is blamed.
            isam = re.search(r"ISAM\D{0,20}(\d+)", text, re.IGNORECASE)
            return _CODES.get(int(isam[1]), BadRow) if isam else Unavailable
        return _CODES.get(int(code[1])) if code else None

    def settings(self) -> list[str]:
        wait = math.ceil(self.server.lock_timeout)
        return [f"set lock mode to wait {wait}", "set isolation to committed read last committed"]

    def check_at_once(self) -> None:
        self.execute("set constraints all immediate")

    def table_definition(self, name: str, columns: Sequence[tuple[str, ColumnType]], key: Sequence[str]) -> str:
        return f"{super().table_definition(name, columns, key)} lock mode row"

    def load_table(self, name: str, schema: str, bare_name: str) -> Table:
        table = super().load_table(name, schema, bare_name)
        if self.value(f"select bitand(flags, 16) from systables where tabid = {_TABLE}", schema, bare_name):
            return replace(table, unsafe=f"it is a RAW table. Run: alter table {table.sql} type (standard)")
        return table

    def columns(self, schema: str, table: str) -> Iterator[Column]:
        for name, code, length, extended, default in self.rows(
            "select c.colname, c.coltype, c.collength, x.name, d.type from syscolumns c "
            "left join sysxtdtypes x on x.extended_id = c.extended_id "
            "left join sysdefaults d on d.tabid = c.tabid and d.colno = c.colno "
            f"where c.tabid = {_TABLE} order by c.colno",
            schema,
            table,
        ):
            type_ = self.parse(declaration(code, length, extended))
            yield Column(name, type_, not code & _NOT_NULL, default is not None or code & 0xFF in _SERIALS)

    def indexes(self, table: Table) -> list[Index]:
        names = ["", *table.columns]  # A part is a column's number, negative if it descends.
        return grouped(
            (index, names[abs(part)], kind in "Uu", constraint == "P")
            for index, kind, constraint, *parts in self.rows(self.index_query, table.schema, table.bare_name)
            for part in parts
            if part
        )

    def as_selected(self, name: str, type_: ColumnType) -> str:
        return f"cast({name} as lvarchar)" if type_.kind in ("time", "other") else name

    def text_type(self, characters: int | None, room: int | None) -> str:
        size = 4 * characters if characters else 4000  # in bytes; a whole row has 32,767
        return f"varchar({min(size, room - 1, 255):d})" if room else f"lvarchar({min(size, 4000):d})"

    def binary_key_type(self, room: int) -> str:
        raise Misconfigured("Informix has no binary type that can be in a key", "Map that column to text.")

    @classmethod
    def refused(cls, array: pa.Array, target: ColumnType) -> Refusals:
        yield from not_finite(array, "Informix")
        if target.kind == "text" and (size := target.size):  # The server cuts it, with no error.
            yield where(array, lambda text: len(str(text).encode()) > size), f"has too many bytes for {target}"
        if digits := re.fullmatch(r"decimal\((\d+)\)", target.native):
            yield from too_many_digits(array, target, int(digits[1]))
