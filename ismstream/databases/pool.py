"""The systems of a project, each with its pool of sessions."""

import logging
import threading
from pathlib import Path

from sqlalchemy import inspect

from ismstream.config.project import System
from ismstream.databases.mysql import MySqlSession
from ismstream.databases.mysql_writer import MySqlWriter
from ismstream.databases.postgresql import PostgresSession
from ismstream.databases.postgresql_writer import PostgresWriter
from ismstream.databases.session import Server, Session
from ismstream.databases.sqlite import SqliteSession
from ismstream.databases.writer import SqliteWriter, Writer
from ismstream.engines import open_engine

_DIALECTS: dict[str, tuple[type[Session], type[Writer]]] = {
    "postgresql": (PostgresSession, PostgresWriter),
    "mysql": (MySqlSession, MySqlWriter),
    "sqlite": (SqliteSession, SqliteWriter),
}
# The pool logs a traceback when it closes a broken connection; the session reports the cause itself.
logging.getLogger("sqlalchemy.pool").setLevel(logging.CRITICAL)


class Database:
    def __init__(self, name: str, system: System, *, writing: bool = False, create: bool = False) -> None:
        self.name = name
        self.system = system
        self.kind, self.writer = _DIALECTS[system.dialect]
        self._server = Server(name, system.timeout, writing)
        self._engine = open_engine(system.address, system.timeout, create=create, **self.kind.connect_arguments)

    @property
    def is_missing(self) -> bool:
        """Whether it is a file that a session would create."""
        return self.system.dialect == "sqlite" and not Path(str(self.system.address.database)).exists()

    def session(self) -> Session:
        try:
            pooled = self._engine.raw_connection()
        except Exception as error:
            cause = getattr(error, "orig", error)
            if not isinstance(cause, self.kind.driver_error):
                raise
            raise self.kind.translate(cause, self._server) from error
        session = self.kind(pooled, self._server)
        if not pooled.info.get("configured"):
            try:
                session.configure()
            except BaseException:
                session.discard()
                raise
            pooled.info["configured"] = True
        return session

    def table_names(self) -> list[str]:
        self.session().close()  # which explains a failure to connect
        return inspect(self._engine).get_table_names()

    def close(self) -> None:
        self._engine.dispose()


class Databases:
    """Lets all services of a process share one pool for each system."""

    def __init__(self, *, writing: bool = False) -> None:
        self._writing = writing
        self._open: dict[tuple[str, System, bool], Database] = {}
        self._lock = threading.Lock()

    def get(self, name: str, system: System, *, create: bool = False) -> Database:
        with self._lock:
            if (key := (name, system, create)) not in self._open:
                self._open[key] = Database(name, system, writing=self._writing, create=create)
            return self._open[key]

    def close(self) -> None:
        for database in self._open.values():
            database.close()
