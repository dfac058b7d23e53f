"""Oracle, through python-oracledb. Not yet run on a server."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import pyarrow as pa

from ismstream.databases.generic.values import Refusals, too_many_digits, where
from ismstream.databases.schema import Column, Table, spellings
from ismstream.databases.values.convert import is_padded
from ismstream.databases.vendors.vendor import VendorSession
from ismstream.model.columns import ColumnType, Kind
from ismstream.model.errors import BadRow, Duplicate, IsmError, Misconfigured, NoSuchTable, Unavailable
from ismstream.model.sqltext import PARAM

_UNAVAILABLE = {
    18, 20, 28, 1033, 1034, 1089, 1090, 1109, 3113, 3114, 3135, 12170, 12514, 12516, 12520, 12528, 12537, 12541,
    51, 54, 60, 1013, 1466, 1555, 2049, 4021, 4068, 8177, 30006,  # locks and timeouts
    257, 1650, 1652, 1653, 1654, 1683, 1688, 1691, 4030, 4031, 16000, 30036,  # disk, memory, read-only
    1591, 2050, 2054, 24756, 24757, 24761, 25351,  # two-phase commit, which recovery settles
}  # fmt: skip
_BAD_ROW = {1400, 1401, 1402, 1407, 1426, 1438, 1722, 2290, 2291, 2292, 12899, 14400, *range(1839, 1862)}
_DRIVER_CODES: dict[str, type[IsmError]] = {
    **dict.fromkeys(("DPY-1001", "DPY-4011", "DPY-4024"), Unavailable),
    **dict.fromkeys(("DPY-4003", "DPY-4004", "DPY-4014"), BadRow),
    **dict.fromkeys(("DPY-6000", "DPY-6001", "DPY-6002", "DPY-6005"), Unavailable),
}
_ENCODINGS = {
    "AL32UTF8": "", "UTF8": "", "WE8MSWIN1252": "cp1252", "WE8ISO8859P1": "latin-1", "WE8ISO8859P15": "iso8859-15",
    "KO16MSWIN949": "cp949", "KO16KSC5601": "euc-kr", "JA16SJIS": "shift_jis", "JA16EUC": "euc-jp", "ZHS16GBK": "gbk",
}  # fmt: skip
_DESCRIBED = {
    "timestamp_tz": "timestamp with time zone", "timestamp_ltz": "timestamp with local time zone",
    "varchar": "varchar2", "nvarchar": "nvarchar2", "long_raw": "long raw",
}  # fmt: skip
_FORMAT_ID, _BRANCH, _UNKNOWN_XID = 0x49534D, b"1", 24756
_MOMENT = "YYYY-MM-DD HH24:MI:SS"
_LONGEST_BIND = 1000  # in characters of four bytes; a longer value is sent as a LOB


class OracleSession(VendorSession):
    dialect = "oracle"
    upper_case = True
    has_two_phase = True
    paging = "select {what} from {rest} fetch first {limit} rows only"
    snapshot_statements = ("set transaction read only",)
    most_digits, key_bytes = 38, 4000
    types: ClassVar[dict[str, ColumnType]] = {
        **dict.fromkeys(("number", "float"), ColumnType("decimal")),
        **dict.fromkeys(("char", "nchar", "varchar2", "nvarchar2", "clob", "nclob", "long"), ColumnType("text")),
        **dict.fromkeys(("raw", "long raw", "blob"), ColumnType("binary")),
        **dict.fromkeys(("timestamp with time zone", "timestamp with local time zone"), ColumnType("timestamptz")),
        "binary_float": ColumnType("float", 32), "binary_double": ColumnType("float", 64), "json": ColumnType("json"),
        "date": ColumnType("timestamp", scale=0), "timestamp": ColumnType("timestamp"),
        "boolean": ColumnType("boolean"),
    }  # fmt: skip
    declarations: ClassVar[dict[Kind, str]] = {
        "boolean": "number(1)", "integer": "number(19)", "decimal": "number", "float": "binary_double",
        "binary": "blob", "date": "date", "timestamp": "timestamp(9)", "timestamptz": "timestamp(9) with time zone",
    }  # fmt: skip
    tables_query = (
        "select owner schema_name, object_name table_name, substr(object_type, 1, 1) kind from all_objects "
        "where object_type in ('TABLE', 'VIEW')"
    )
    own_schema = "schema_name = sys_context('userenv', 'current_schema')"
    index_query = (
        "select i.index_name, c.column_name, case i.uniqueness when 'UNIQUE' then 1 else 0 end, "
        "(select count(*) from all_constraints k where k.owner = i.table_owner and k.table_name = i.table_name "
        "and k.index_name = i.index_name and k.constraint_type = 'P') "
        "from all_indexes i join all_ind_columns c on c.index_owner = i.owner and c.index_name = i.index_name "
        f"where i.table_owner = {PARAM} and i.table_name = {PARAM} order by i.index_name, c.column_position"
    )
    merge_head = "merge into {table} t using (select 1 ismstream_one from dual) v"
    _xid: str | None = None

    @classmethod
    def own_class(cls, error: Exception, text: str) -> type[IsmError] | None:
        code = getattr(error.args[0], "full_code", "") if error.args else ""
        if not code.startswith("ORA-"):
            return _DRIVER_CODES.get(code, Misconfigured) if code else None
        number = int(code[4:])
        if number in _UNAVAILABLE or error.args[0].is_session_dead:
            return Unavailable
        if number in _BAD_ROW or 20000 <= number <= 20999:  # which triggers raise
            return BadRow
        return {1: Duplicate, 942: NoSuchTable}.get(number, Misconfigured)

    @property
    def _module(self) -> Any:
        return self.server.engine.dialect.loaded_dbapi

    def configure(self) -> None:
        self._driver.call_timeout = math.ceil(self.server.timeout * 1000)
        self._driver.outputtypehandler = None  # SQLAlchemy's turns some numbers into floats.
        self.execute(
            f"alter session set nls_numeric_characters = '.,' nls_date_format = '{_MOMENT}' "
            f"nls_timestamp_format = '{_MOMENT}.FF' nls_timestamp_tz_format = '{_MOMENT}.FFTZH:TZM'"
        )

    def _set_sizes(self, cursor: Any, rows: Sequence[Sequence[object]]) -> None:
        def size(values: Sequence[object]) -> Any:
            for value in values:
                if isinstance(value, float):  # It would be bound as a NUMBER, which ends at 1e126.
                    return self._module.DB_TYPE_BINARY_DOUBLE
                if isinstance(value, str | bytes) and len(value) > _LONGEST_BIND:
                    return self._module.DB_TYPE_CLOB if isinstance(value, str) else self._module.DB_TYPE_BLOB
            return None

        if any(sizes := [size(values) for values in zip(*rows, strict=True)]):
            cursor.setinputsizes(*sizes)

    def run(self, cursor: Any, sql: str, parameters: Sequence[object]) -> None:
        self._set_sizes(cursor, [parameters])
        cursor.execute(sql, list(parameters), fetch_lobs=False, fetch_decimals=True)

    def run_many(self, cursor: Any, sql: str, rows: Sequence[Sequence[object]]) -> None:
        self._set_sizes(cursor, rows)
        super().run_many(cursor, sql, rows)

    def values(self, type_: ColumnType, array: pa.Array) -> list[Any]:
        values = super().values(type_, array)
        if type_.kind != "timestamptz":
            return values
        # The zone follows the fraction in the session's format, so the fraction must be there.
        return [value and re.sub(r"(:\d\d)(?=[+-])", r"\1.0", value) for value in values]

    def bound(self, column: Column, *, compared: bool) -> str:
        if column.type.native.endswith("local time zone"):  # Text would be read in the session's zone, without its own.
            return f"to_timestamp_tz({PARAM}, '{_MOMENT}.FFTZH:TZM')"
        if compared and is_padded(column.type):  # A bound text is a VARCHAR2, whose comparison counts the padding.
            is_national = column.type.native.startswith("n")
            return f"cast({PARAM} as {column.type.native if is_national else f'char({column.type.size:d} char)'})"
        return PARAM

    def find_table(self, name: str) -> Table | None:
        if table := super().find_table(name):
            return table
        schema, bare = spellings(name)[0]
        owners = f"upper({PARAM})" if schema else "sys_context('userenv', 'current_schema'), 'PUBLIC'"
        found = self.rows(
            "select table_owner, table_name from all_synonyms where db_link is null "
            f"and synonym_name in ({PARAM}, upper({PARAM})) and owner in ({owners}) "
            "order by decode(owner, 'PUBLIC', 1, 0)",
            *(bare, bare, *[schema] * bool(schema)),
        )
        table = self.load_table(name, *found[0]) if found else None
        return table if table and table.columns else None

    def release(self, name: str) -> None:
        """Oracle has no such statement; a savepoint replaces an earlier one of its name."""

    def check_at_once(self) -> None:
        self.execute("set constraints all immediate")

    def _branch(self, xid: str) -> Any:
        return self._driver.xid(_FORMAT_ID, xid.encode(), _BRANCH)

    def begin(self, xid: str | None = None) -> None:
        self._open, self._xid = True, xid
        if xid:
            with self.errors():
                self._driver.tpc_begin(self._branch(xid), timeout=math.ceil(self.server.timeout))

    def rollback(self) -> None:
        self.discard() if self._xid else super().rollback()

    def prepare(self, xid: str) -> None:
        with self.errors():
            # Closing a connection rolls back the branch that it is attached to, even a prepared one.
            self._driver.tpc_end(self._branch(xid))
            self._driver.tpc_prepare(self._branch(xid))

    def settle(self, xid: str, *, commit: bool) -> None:
        with self.errors():
            try:
                (self._driver.tpc_commit if commit else self._driver.tpc_rollback)(self._branch(xid))
            except self._module.Error as error:
                if xid == self._xid or error.args[0].code != _UNKNOWN_XID:
                    raise
        self._open, self._xid = False, None

    def prepared(self) -> list[str]:
        with self.errors():
            found = self._driver.tpc_recover()
        return [bytes(name).decode() for format_id, name, _ in found if format_id == _FORMAT_ID]

    def cannot_prepare(self) -> str | None:
        try:
            self.prepared()
        except Misconfigured:
            return (
                f"{self.server.name} does not show its prepared transactions. "
                "Grant its user SELECT on DBA_PENDING_TRANSACTIONS, and FORCE ANY TRANSACTION"
            )
        return None

    def columns(self, schema: str, table: str) -> Iterator[Column]:
        charset = self.value("select value from nls_database_parameters where parameter = 'NLS_CHARACTERSET'")
        for name, base, digits, scale, characters, length, nullable, default, virtual, hidden in self.rows(
            "select column_name, lower(data_type), data_precision, data_scale, char_length, data_length, nullable, "
            f"default_length, virtual_column, hidden_column from all_tab_cols "
            f"where owner = {PARAM} and table_name = {PARAM} "
            "and user_generated = 'YES' order by column_id, internal_column_id",
            schema,
            table,
        ):
            size = length if base == "raw" else characters
            native = (
                _number(base, digits, scale) if base in ("number", "float") else f"{base}({size})" if size else base
            )
            type_ = self.parse(native, _ENCODINGS.get(charset, "ascii"))
            yield Column(name, type_, nullable == "Y", bool(default), virtual == "YES", hidden=hidden == "YES")

    def described(self, entry: Any) -> ColumnType:
        base = entry.type_code.name.removeprefix("DB_TYPE_").lower()
        sized = base == "number" and entry.precision and entry.scale != -127
        type_ = self.parse(_number(base, entry.precision, entry.scale) if sized else _DESCRIBED.get(base, base))
        return replace(type_, scale=9, native="") if base.startswith("timestamp") else type_

    def as_selected(self, name: str, type_: ColumnType) -> str:
        # The driver drops the zone, and the digits after the sixth.
        if type_.kind == "timestamptz":
            return f"to_char(sys_extract_utc({name}), 'S{_MOMENT}.FF9\"+00:00\"')"
        if type_.kind == "timestamp":
            return f"to_char({name}, 'S{_MOMENT}{'' if type_.native == 'date' else '.FF9'}')"
        if type_.kind == "json":
            return f"json_serialize({name} returning clob)"
        return f"to_char({name})" if type_.native.startswith("interval") else name

    def text_type(self, characters: int | None, room: int | None) -> str:
        size = min(characters or room, room // 4) if room else characters
        return f"varchar2({size:d} char)" if size and size <= _LONGEST_BIND else "clob"

    def binary_key_type(self, room: int) -> str:
        return f"raw({min(room, 2000):d})"

    @classmethod
    def refused(cls, array: pa.Array, target: ColumnType) -> Refusals:
        yield from super().refused(array, target)
        if array.type in (pa.string(), pa.binary()):
            yield where(array, lambda value: not value), "is empty, which Oracle would store as NULL"
        if target.kind == "decimal" and target.size is None:
            bits = re.fullmatch(r"float\((\d+)\)", target.native)
            yield from too_many_digits(array, target, math.ceil(int(bits[1]) * math.log10(2)) if bits else 38)


def _number(base: str, digits: object, scale: object) -> str:
    if base == "float":
        return f"float({digits})"
    return "number" if scale is None else f"number({digits or 38},{scale})"
