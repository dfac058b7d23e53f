"""The systems of a project, each with its pool of sessions."""

import logging
import pkgutil
import threading
from functools import cached_property
from pathlib import Path
from typing import Any

from sqlalchemy.dialects import registry
from sqlalchemy.exc import SQLAlchemyError

from ismstream.config.project import System
from ismstream.databases.engines import open_engine
from ismstream.databases.session import Server, Session
from ismstream.databases.writer import Writer
from ismstream.model.dialects import DIALECTS
from ismstream.model.errors import Misconfigured

for _backend in ("db2", "informix"):
    registry.register(f"{_backend}.ibm_db_dbi", "ismstream.databases.vendors.ibm", "IbmDialect")
# The pool logs a traceback when it closes a broken connection; the session reports the cause itself.
logging.getLogger("sqlalchemy.pool").setLevel(logging.CRITICAL)


class Database:
    """One configured database with its connection pool. Any thread may take a session from it."""

    def __init__(
        self, name: str, system: System, *, writing: bool = False, create: bool = False, source: bool = False
    ) -> None:
        self.name = name
        self.system = system
        self.kind: type[Session] = pkgutil.resolve_name(f"{__package__}.{system.traits.session}")
        self.writer: type[Writer] = pkgutil.resolve_name(f"{__package__}.{system.traits.writer}")
        self._writing = writing
        self._create = create
        self._source = source
        self._lock = threading.Lock()

    @cached_property
    def _server(self) -> Server:
        system = self.system
        try:
            engine = open_engine(
                system.address, system.timeout, create=self._create, lets_go=self._source, **self.kind.connect_arguments
            )
        except ImportError as error:
            package = f"'ismstream[{system.dialect}]'" if system.dialect in DIALECTS else "its package"
            raise Misconfigured(f"{self.name}: the driver cannot be loaded: {error}", f"Install {package}.") from error
        except (SQLAlchemyError, ValueError) as error:
            raise Misconfigured(f"{self.name}: {error}", "Correct the system's URL.") from error
        errors: tuple[Any, ...] = (engine.dialect.loaded_dbapi.Error, *self.kind.other_errors)
        return Server(
            self.name,
            system.timeout,
            self._writing,
            engine,
            errors,
            whole=self._source and not system.accept_row_security,
        )

    @property
    def is_missing(self) -> bool:
        """Whether it is a file that a session would create."""
        return self.system.traits.is_file and not Path(str(self.system.address.database)).exists()

    def session(self) -> Session:
        with self._lock:
            server = self._server
        try:
            pooled = server.engine.raw_connection()
        except TypeError as error:  # The URL has an option that the driver does not know.
            raise Misconfigured(f"{self.name}: {error}", "Correct the system's URL.") from error
        except Exception as error:
            cause = getattr(error, "orig", error)
            if not isinstance(cause, server.driver_errors):
                raise
            raise self.kind.translate(cause, server) from error
        session = self.kind(pooled, server)
        if not pooled.info.get("configured"):
            try:
                session.configure()
            except BaseException:
                session.discard()
                raise
            pooled.info["configured"] = True
        return session

    def close(self) -> None:
        if "_server" in vars(self):
            self._server.engine.dispose()


class Databases:
    """Lets all services of a process share one pool for each system."""

    def __init__(self, *, writing: bool = False) -> None:
        self._writing = writing
        self._open: dict[tuple[str, System, bool, bool], Database] = {}
        self._lock = threading.Lock()

    def get(self, name: str, system: System, *, create: bool = False, source: bool = False) -> Database:
        with self._lock:
            if (key := (name, system, create, source)) not in self._open:
                self._open[key] = Database(name, system, writing=self._writing, create=create, source=source)
            return self._open[key]

    def close(self) -> None:
        for database in self._open.values():
            database.close()
