"""The table of database dialects. Code outside `databases` asks for a trait here, and never for a name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    """What the rest of the code may know about a kind of database without connecting to it."""

    session: str  # its class in `ismstream.databases`, imported at first use
    writer: str
    driver: str = ""  # SQLAlchemy's name
    aliases: tuple[str, ...] = ()
    replaces_driver: bool = False  # Any driver in a URL is replaced by ours, which looks for settings that lose data.
    is_file: bool = False  # It has no server, and so no users, procedures or prepared transactions.
    has_loose_types: bool = False  # Any column may hold any value.
    has_backslash_escapes: bool = False
    holds_state: bool = False  # It can be the state database.
    log: str = ""  # its class in `ismstream.producers.sources.log`, if it supports `follow: log`
    has_slots: bool = False  # That log is read through a slot and a publication.
    swaps_tables: bool = False  # Online schema tools alter a table by filling a copy and renaming that.
    mirrors: bool = False  # It can mirror the tables of a log.
    has_schemas: bool = False  # A mirror keeps a table in a schema of its source's name.
    numbers_rows: bool = False  # It supports `auto_serial`.
    spells_known: bool = False  # `verify` knows how it prints intervals, arrays and rare types.
    makes_digests: bool = False  # `verify` can have it compare ranges of rows.
    commits_silently: bool = False  # A procedure can end its caller's transaction without an error.
    row_limit: str | None = None  # the word with which a query limits its rows, if that is not LIMIT
    call: str = "call {name}({arguments})"


_MERGE = "vendors.vendor:MergeWriter"
DIALECTS = {
    "postgresql": Dialect(
        "postgresql.session:PostgresSession", "postgresql.writer:PostgresWriter", "postgresql+psycopg", ("postgres",),
        holds_state=True, numbers_rows=True, spells_known=True, makes_digests=True, mirrors=True, has_schemas=True,
        log="postgresql.log:PostgresLog", has_slots=True,
    ),
    "mysql": Dialect(
        "mysql.session:MySqlSession", "mysql.writer:MySqlWriter", "mysql+pymysql", ("mariadb",), replaces_driver=True,
        has_backslash_escapes=True, numbers_rows=True, spells_known=True, commits_silently=True, mirrors=True,
        log="mysql.log:MySqlLog", swaps_tables=True,
    ),
    "sqlite": Dialect(
        "sqlite.session:SqliteSession", "writer:SqliteWriter", "sqlite", replaces_driver=True, is_file=True,
        has_loose_types=True, holds_state=True, numbers_rows=True, spells_known=True, mirrors=True,
    ),
    "oracle": Dialect("vendors.oracle:OracleSession", _MERGE, "oracle+oracledb", row_limit="rownum"),
    "mssql": Dialect(
        "vendors.mssql:SqlServerSession", _MERGE, "mssql+pyodbc", row_limit="top", call="exec {name} {arguments}"
    ),
    "db2": Dialect("vendors.db2:Db2Session", _MERGE, "db2+ibm_db_dbi", replaces_driver=True),
    "informix": Dialect(
        "vendors.informix:InformixSession", _MERGE, "informix+ibm_db_dbi", replaces_driver=True, row_limit="first",
        call="execute procedure {name}({arguments})",
    ),
}  # fmt: skip
_GENERIC = Dialect("generic.plain:PlainSession", "writer:Writer")


def traits_of(name: str) -> Dialect:
    return DIALECTS.get(name, _GENERIC)
