"""What a source knows beside its position, such as a log's tables, in numbered versions that a position names."""

import json
import zlib
from typing import Any

from sqlalchemy import delete, func, insert, select

from ismstream.state.database import StateDatabase
from ismstream.state.tables import schema_history
from ismstream.state.tasks import change_owned


class SchemaHistory:
    def __init__(self, database: StateDatabase) -> None:
        self._database = database

    def get(self, task: str, version: int) -> Any:
        """None once it has been pruned."""
        with self._database.reading() as connection:
            content = connection.scalar(select(schema_history.c.content).filter_by(task=task, version=version))
        return content and json.loads(zlib.decompress(content))

    def newest(self, task: str) -> Any:
        with self._database.reading() as connection:
            version = connection.scalar(select(func.max(schema_history.c.version)).filter_by(task=task))
        return version and self.get(task, version)

    def put(self, task: str, owner: str, version: int, content: Any) -> None:
        """Before the position that names it. It replaces a version that no stored position has come to name."""
        row = {"task": task, "version": version}
        with self._database.writing() as connection:
            change_owned(connection, task, owner, owner=owner)
            connection.execute(delete(schema_history).filter_by(**row))
            connection.execute(insert(schema_history), {**row, "content": zlib.compress(json.dumps(content).encode())})

    def prune(self, task: str, before: int) -> None:
        with self._database.writing() as connection:
            connection.execute(delete(schema_history).filter_by(task=task).where(schema_history.c.version < before))
