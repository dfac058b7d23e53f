"""Who did what to which service, and when."""

import getpass
import socket
from contextlib import suppress
from dataclasses import dataclass

from sqlalchemy import Connection, insert, select

from ismstream.model.clock import iso_time
from ismstream.state.database import StateDatabase
from ismstream.state.tables import audit


@dataclass(frozen=True)
class AuditEvent:
    caller: str
    service: str
    action: str
    detail: str = ""


@dataclass(frozen=True)
class AuditEntry:
    at: str
    caller: str
    service: str
    action: str
    detail: str
    id: int = 0


class Audit:
    def __init__(self, database: StateDatabase) -> None:
        self._database = database

    def record(self, event: AuditEvent, connection: Connection | None = None) -> None:
        """With a connection, in the transaction of the action itself."""
        if connection is None:
            with self._database.writing() as own:
                return self.record(event, own)
        values = {name: text.replace("\0", "\\0") for name, text in vars(event).items()}
        connection.execute(insert(audit).values(project=self._database.project, at=self._database.now, **values))
        return None

    def newest(self, services: list[str] | None, limit: int, before: int | None = None) -> list[AuditEntry]:
        query = select(audit).filter_by(project=self._database.project).order_by(audit.c.id.desc()).limit(limit)
        query = query.where(audit.c.id < before) if before else query
        with self._database.reading() as connection:
            rows = connection.execute(query.where(audit.c.service.in_(services)) if services else query)
            return [
                AuditEntry(iso_time(row.at), row.caller, row.service, row.action, row.detail, row.id) for row in rows
            ]


def local_caller() -> str:
    with suppress(OSError, KeyError):  # A container's user may have no name.
        return f"{getpass.getuser()}@{socket.gethostname()}"
    return socket.gethostname()
