"""What Db2 and Informix share: IBM's driver, ibm_db, which speaks DRDA to both."""

import importlib
from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import URL
from sqlalchemy.engine.default import DefaultDialect

from ismstream.databases.vendors.vendor import VendorSession
from ismstream.model.columns import ColumnType
from ismstream.model.errors import Misconfigured

# The driver describes a column by the set of the type names that it may have.
_DESCRIBED = {
    "INTEGER": "integer", "BIGINT": "bigint", "VARCHAR": "varchar", "CLOB": "clob", "BLOB": "blob", "DATE": "date",
    "BOOLEAN": "boolean",
}  # fmt: skip


class IbmDialect(DefaultDialect):
    """Just enough for SQLAlchemy's pool. IBM's own dialect cannot read Informix's catalog."""

    driver = "ibm_db_dbi"
    supports_statement_cache = True

    @classmethod
    def import_dbapi(cls) -> Any:
        return importlib.import_module("ibm_db_dbi")

    def create_connect_args(self, url: URL) -> tuple[list[str], dict[str, Any]]:
        given = {"DATABASE": url.database, "HOSTNAME": url.host, "PORT": url.port, "UID": url.username}
        keywords = {"PROTOCOL": "TCPIP", **given, **url.query, "PWD": url.password}
        if any(";" in f"{name}{value}" for name, value in keywords.items()):
            raise Misconfigured("IBM's driver takes no semicolon in a URL or a password")
        return ["".join(f"{name}={value};" for name, value in keywords.items() if value is not None)], {}

    def do_ping(self, dbapi_connection: Any) -> bool:
        return bool(importlib.import_module("ibm_db").active(dbapi_connection.conn_handler))


class IbmSession(VendorSession):
    def run_many(self, cursor: Any, sql: str, rows: Sequence[Sequence[object]]) -> None:
        # The driver's executemany goes on after a refused row, and then reports every error as one text.
        for row in rows:
            self.run(cursor, sql, row)

    def fetched(self, cursor: Any) -> Iterator[Any]:
        try:
            yield from super().fetched(cursor)
        except Exception as error:
            if type(error) is not Exception:  # The driver gives a class only to the errors of an execute.
                raise
            raise importlib.import_module("ibm_db_dbi")._get_exception(error) from None

    def described(self, entry: Any) -> ColumnType:
        _, names, _, _, digits, scale, *_ = entry
        names = set(names) if isinstance(names, frozenset) else set()
        if "DECIMAL" in names:
            return self.parse(f"decimal({digits},{scale})" if scale <= digits else f"decimal({digits})")
        if "TIMESTAMP" in names:
            return ColumnType("timestamp", scale=scale, dialect=self.dialect)
        return next((self.parse(native) for name, native in _DESCRIBED.items() if name in names), ColumnType("any"))
