"""The blocks whose post tasks are still to run. A block enters before its decision, so no crash can drop it."""

from typing import Any, NamedTuple

from sqlalchemy import delete, func, select, update

from ismstream.state.database import StateDatabase
from ismstream.state.tables import outbox


class DueBlock(NamedTuple):
    block: int
    parts: list[dict[str, Any]]  # what each lane has stored
    done: list[str]


class Outbox:
    def __init__(self, database: StateDatabase) -> None:
        self._database = database

    def put(self, task: str, block: int, lane: str, facts: dict[str, Any] | None) -> None:
        """Replaces what an earlier attempt stored."""
        key = {"task": task, "block": block, "lane": lane}
        with self._database.writing() as connection:
            if facts is None:
                connection.execute(delete(outbox).filter_by(**key))
                return
            statement = self._database.insert(outbox).values(**key, job=facts, done=[])
            connection.execute(statement.on_conflict_do_update(index_elements=list(key), set_={"job": facts}))

    def first(self, task: str, applied: int) -> DueBlock | None:
        block = select(func.min(outbox.c.block)).where(outbox.c.task == task, outbox.c.block <= applied)
        query = select(outbox).where(outbox.c.task == task, outbox.c.block == block.scalar_subquery())
        with self._database.reading() as connection:
            rows = connection.execute(query.order_by(outbox.c.lane)).all()
        return DueBlock(rows[0].block, [row.job for row in rows], rows[0].done) if rows else None

    def note(self, task: str, block: int, done: list[str]) -> None:
        with self._database.writing() as connection:
            connection.execute(update(outbox).filter_by(task=task, block=block).values(done=done))

    def remove(self, task: str, block: int) -> None:
        with self._database.writing() as connection:
            connection.execute(delete(outbox).filter_by(task=task, block=block))
