"""Connections to the state database, and its migrations."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Double, Table, column, event, inspect, literal_column, select, table, text
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DBAPIError

from ismstream.config.project import Settings
from ismstream.databases.engines import open_engine
from ismstream.model.errors import Misconfigured, Unavailable
from ismstream.state.tables import VERSION, VERSION_TABLE

_WRITERS = 16
_MIGRATION_LOCK = 0x69736D73
STORED_VERSION = select(table(VERSION_TABLE, column("version_num"))).scalar_subquery()


def refuse_later(version: str | None) -> None:
    if version is not None and int(version) > int(VERSION):
        raise Misconfigured(
            f"the state database has format {version}, and this version of ismstream knows up to {VERSION}",
            "Upgrade ismstream on this host.",
        )


class StateDatabase:
    """Opens transactions on the state database, which is SQLite or PostgreSQL. Any thread may call it."""

    def __init__(self, settings: Settings) -> None:
        self.project = settings.prefix
        self._url = settings.state.address
        self._is_sqlite = settings.state.traits.is_file
        self._engine = open_engine(self._url, settings.state.timeout, create=True)
        self._timeout = settings.state.timeout
        self._writers = threading.Semaphore(1 if self._is_sqlite else _WRITERS)
        event.listen(self._engine, "connect", self._configure)
        # Leases are timed here and not by the hosts, whose clocks may differ.
        now = "extract(epoch from clock_timestamp())::float8"
        self.now = literal_column("((julianday('now') - 2440587.5) * 86400)" if self._is_sqlite else now, Double)

    def _configure(self, connection: Any, _record: Any) -> None:
        if self._is_sqlite:
            connection.execute("pragma synchronous = full")
        else:
            # A frozen worker must not hold a task's row for longer than its lease.
            connection.execute("set idle_in_transaction_session_timeout = '10s'; set synchronous_commit = on")
            connection.commit()

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        try:
            with self._engine.connect() as connection:
                yield connection
                connection.commit()  # psycopg forgets its prepared statements on a rollback.
        except DBAPIError as error:
            raise Unavailable(f"the state database: {' '.join(str(error.orig).splitlines()[0].split())}") from error

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        with self._turn(), self.reading() as connection:
            if self._is_sqlite:
                connection.exec_driver_sql("begin immediate")
            yield connection

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """SQLite has its writers poll for the lock, and hundreds of them would starve the one that has it."""
        if not self._writers.acquire(timeout=self._timeout):
            raise Unavailable("the state database: it is busy")
        try:
            yield
        finally:
            self._writers.release()

    def insert(self, into: Table) -> postgresql.Insert | sqlite.Insert:
        """An INSERT that can take ON CONFLICT."""
        return sqlite.insert(into) if self._is_sqlite else postgresql.insert(into)

    def version(self) -> str | None:
        """The stored format's version, or None before the first run. Creates nothing."""
        if self._is_sqlite and not Path(str(self._url.database)).exists():
            return None
        with self.reading() as connection:
            if not inspect(connection).has_table(VERSION_TABLE):
                return None
            version: str | None = connection.scalar(select(STORED_VERSION))
        refuse_later(version)
        return version

    def migrate(self) -> None:
        if self.version() == VERSION:
            return
        from alembic import command, config

        if self._is_sqlite:
            with self.reading() as connection:
                connection.exec_driver_sql("pragma journal_mode = wal")
        with self.writing() as connection:
            if not self._is_sqlite:
                connection.execute(text(f"select pg_advisory_xact_lock({_MIGRATION_LOCK})"))
            alembic = config.Config(attributes={"connection": connection})
            alembic.set_main_option("script_location", "ismstream.state:migrations")
            command.upgrade(alembic, "head")

    def close(self) -> None:
        self._engine.dispose()
