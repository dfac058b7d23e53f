"""A connection in the replication protocol, which psycopg leaves to libpq."""

import selectors
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.pq import ExecStatus

from ismstream.databases.postgresql.session import TEXT_SETTINGS, PostgresSession
from ismstream.databases.session import Server
from ismstream.model.errors import Unavailable

_CONNECT_SECONDS = 10
# Making a slot waits for other transactions, and its snapshot lasts only while the connection is left alone.
_NO_TIMEOUTS = dict.fromkeys(("statement_timeout", "lock_timeout", "idle_in_transaction_session_timeout"), 0)


def read_lsn(text: str) -> int:
    high, low = text.split("/")
    return int(high, 16) << 32 | int(low, 16)


def show_lsn(lsn: int) -> str:
    return f"{lsn >> 32:X}/{lsn & 0xFFFFFFFF:X}"


class ReplicationConnection:
    """No call waits longer than it is told to. One thread at a time uses it."""

    def __init__(self, server: Server) -> None:
        self.server = server
        _, given = server.engine.dialect.create_connect_args(server.engine.url)
        defaults = {"connect_timeout": _CONNECT_SECONDS, "application_name": "ismstream"}
        with self.errors():
            self._connection = psycopg.connect(**{**defaults, **given, "replication": "database"})
        self.libpq: Any = self._connection.pgconn
        self._selector = selectors.DefaultSelector()
        self._selector.register(self.libpq.socket, selectors.EVENT_READ)
        try:
            self.run("; ".join(f"set {name} = '{value}'" for name, value in (TEXT_SETTINGS | _NO_TIMEOUTS).items()))
        except BaseException:
            self.close()
            raise

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            raise PostgresSession.translate(error, self.server) from error

    def receive(self, seconds: float) -> bool:
        """Take in what has come, or comes within so long. Returns whether anything did."""
        if has_come := bool(self._selector.select(seconds)):
            self.libpq.consume_input()
        return has_come

    def send(self, command: str) -> None:
        with self.errors():
            self.libpq.send_query(command.encode())
            self.libpq.flush()

    def answer(self, seconds: float) -> list[str] | None:
        """The first row of the last command's result, or None if that has not come yet."""
        deadline, row = time.monotonic() + seconds, []
        with self.errors():
            while self.libpq.is_busy():
                if not self.receive(max(0.0, deadline - time.monotonic())):
                    return None
            while (result := self.libpq.get_result()) is not None and result.status != ExecStatus.COPY_BOTH:
                if result.status == ExecStatus.FATAL_ERROR:
                    raise psycopg.errors.error_from_result(result)
                if result.ntuples:
                    row = [bytes(result.get_value(0, at) or b"").decode() for at in range(result.nfields)]
                while self.libpq.is_busy():
                    if not self.receive(self.server.timeout):
                        raise self.silence(self.server.timeout)
        return row

    def run(self, command: str) -> list[str]:
        self.send(command)
        if (row := self.answer(self.server.timeout)) is None:
            raise self.silence(self.server.timeout)
        return row

    def silence(self, seconds: float) -> Unavailable:
        return Unavailable(f"{self.server.name}: no answer on the replication connection in {seconds:g} s")

    def cancel(self) -> None:
        """A server that waits for other transactions does not notice that its client has gone."""
        with self.errors():
            self._connection.cancel_safe(timeout=2)

    def close(self) -> None:
        self._selector.close()
        self._connection.close()
