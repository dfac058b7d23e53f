"""Connection pools in which no call waits for ever, whatever happens to the server or the network."""

import math
import sqlite3
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Engine, NullPool, QueuePool, create_engine, event
from sqlalchemy.exc import DisconnectionError

_CONNECT_TIMEOUT = 10


def open_engine(url: URL, timeout: float, *, create: bool = False, lets_go: bool = False, **arguments: Any) -> Engine:
    """A pool whose calls fail after `timeout` seconds.

    A missing SQLite file is made only if `create`. With `lets_go` it is closed between calls, so that its
    write-ahead log does not outlive it when another file takes its name.
    """
    pool: dict[str, Any] = {"poolclass": QueuePool, "max_overflow": -1, "pool_use_lifo": True}
    if url.get_backend_name() == "sqlite":
        file = Path(url.database or "")

        def connect() -> sqlite3.Connection:
            if create:
                file.parent.mkdir(parents=True, exist_ok=True)
            address = f"{file.as_uri()}?mode={'rwc' if create else 'rw'}"
            return sqlite3.connect(address, timeout, isolation_level=None, check_same_thread=False, uri=True)

        engine = create_engine("sqlite://", creator=connect, **({"poolclass": NullPool} if lets_go else pool))
        _follow_file(engine, file)
        return engine
    patience = max(2, min(_CONNECT_TIMEOUT, math.ceil(timeout)))
    defaults: dict[str, Any] = {}
    match url.drivername:
        case "mysql+pymysql":
            defaults = {"connect_timeout": patience, "read_timeout": timeout, "write_timeout": timeout}
        case "postgresql+psycopg":
            defaults = {"connect_timeout": patience, "application_name": "ismstream"}
        case "oracle+oracledb":
            defaults = {"tcp_connect_timeout": patience}
            pool["thick_mode"] = url.query.get("thick") == "true" or None
            url = url.difference_update_query(["thick"])
        case "mssql+pyodbc":
            defaults = {"timeout": patience}
            if url.database and not {"driver", "dsn", "odbc_connect"} & {name.lower() for name in url.query}:
                raise ValueError("the URL names no ODBC driver, as in ?driver=ODBC+Driver+18+for+SQL+Server")
        case "db2+ibm_db_dbi" | "informix+ibm_db_dbi":
            limits = {"ConnectTimeout": str(patience), "ReceiveTimeout": str(math.ceil(timeout))}
            limits |= {"DELIMIDENT": "1"} if url.drivername.startswith("informix") else {}  # Else "a" is a text.
            url = url.set(query={**limits, **url.query})
    arguments |= {name: value for name, value in defaults.items() if name not in url.query}
    engine = create_engine(url, connect_args=arguments, pool_pre_ping=True, hide_parameters=True, **pool)
    if url.drivername == "postgresql+psycopg":
        _give_deadline(engine, timeout)
    return engine


def _follow_file(engine: Engine, file: Path) -> None:
    """An open connection would go on with a file that has been replaced."""

    @event.listens_for(engine, "checkout")
    def check(_connection: Any, record: Any, _proxy: Any) -> None:
        inode = file.stat().st_ino if file.exists() else None
        if record.info.setdefault("file", inode) != inode:
            raise DisconnectionError


def _give_deadline(engine: Engine, seconds: float) -> None:
    """libpq has no read timeout, so a frozen socket would hold a worker for good."""
    import psycopg

    class Connection(psycopg.Connection[Any]):
        def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
            try:
                return super().wait(gen, interval, seconds)
            except psycopg.errors._WaitTimeout:
                self.pgconn.finish()
                raise psycopg.OperationalError(f"timeout: no answer in {seconds:g} s") from None

    @event.listens_for(engine, "do_connect")
    def connect(_dialect: Any, _record: Any, arguments: Any, keywords: Any) -> Any:
        return Connection.connect(*arguments, **keywords)
