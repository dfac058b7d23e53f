"""Decides whether a job's block may commit.

Admitting a block and stopping the job both lock the job's row. So a block is either admitted, and the job waits for
its outcome, or void, and can never be committed.
"""

from collections.abc import Iterator
from typing import Any

from sqlalchemy import ColumnElement, Connection, delete, func, select, update

from ismstream.model.errors import Superseded
from ismstream.state.database import StateDatabase
from ismstream.state.records import ACTIVE, DELIVERED, Entry
from ismstream.state.tables import job_blocks, job_steps, jobs, ledger

_PAGE = 500


def _own(task: str, job: int) -> list[ColumnElement[bool]]:
    return [ledger.c.task == task, ledger.c.period == job, ~ledger.c.void, ledger.c.replay_for.is_(None)]


def _lock(connection: Connection, job: int) -> str:
    return str(connection.scalar(select(jobs.c.state).where(jobs.c.number == job).with_for_update()))


def void_unpassed(connection: Connection, task: str, job: int) -> None:
    """Blocks pass in order."""
    passed = connection.scalar(select(func.max(job_blocks.c.block)).where(job_blocks.c.job == job)) or 0
    connection.execute(update(ledger).where(*_own(task, job), ledger.c.number > passed).values(void=True))


class JobBlocks:
    def __init__(self, database: StateDatabase) -> None:
        self._database = database

    def let_pass(self, task: str, entry: Entry, epoch: int, outputs: dict[str, Any]) -> None:
        key, values = {"task": task, "block": entry.number}, {"epoch": epoch, "outputs": outputs}
        with self._database.writing() as connection:
            state = _lock(connection, entry.period)
            is_late = state == "stopping" and connection.scalar(select(job_blocks.c.job).filter_by(**key)) is None
            if is_late or connection.scalar(select(ledger.c.void).filter_by(task=task, number=entry.number)):
                raise Superseded("its job has stopped", block=entry.number)
            if state not in ACTIVE:
                return  # Its blocks that are not void had been committed, and a restored target takes them again.
            statement = self._database.insert(job_blocks).values(job=entry.period, **key, **values)
            upsert = statement.on_conflict_do_update(
                index_elements=list(key), set_=values, where=job_blocks.c.epoch <= epoch
            )
            connection.execute(upsert)

    def withdraw(self, task: str, applied: int, epoch: int) -> None:
        """After a recovery: what passed in an earlier epoch and is not in a target never will be.

        A job that has seen all its blocks committed keeps them. They are missing only from a restored target.
        """
        delivered = select(job_steps.c.job).where(job_steps.c.job == jobs.c.number, job_steps.c.name == DELIVERED)
        waiting = select(jobs.c.number).where(jobs.c.task == task, jobs.c.state.in_(ACTIVE), ~delivered.exists())
        lapsed = delete(job_blocks).filter_by(task=task).where(job_blocks.c.block > applied, job_blocks.c.epoch < epoch)
        lapsed = lapsed.where(job_blocks.c.job.in_(waiting))
        with self._database.writing() as connection:
            connection.execute(lapsed)

    def rewind(self, task: str, job: int) -> int:
        """Void what has not passed, and return the job's last block that has."""
        with self._database.writing() as connection:
            if _lock(connection, job) not in ACTIVE:  # By the ledger, since an expired job has no `job_blocks`.
                return connection.scalar(select(func.max(ledger.c.number)).where(*_own(task, job))) or 0
            void_unpassed(connection, task, job)
            return connection.scalar(select(func.max(job_blocks.c.block)).where(job_blocks.c.job == job)) or 0

    def committed(self, task: str, job: int) -> Iterator[tuple[str | None, int, str, dict[str, Any]]]:
        """The source, the row count, the digest and the sinks' outputs of each block that has passed."""
        same = (ledger.c.task == job_blocks.c.task) & (ledger.c.number == job_blocks.c.block)
        query = select(job_blocks.c.block, ledger.c.table, ledger.c.row_count, ledger.c.digest, job_blocks.c.outputs)
        query = query.join(ledger, same).where(job_blocks.c.job == job, *_own(task, job)).order_by(job_blocks.c.block)
        last = 0
        while True:
            with self._database.reading() as connection:
                page = connection.execute(query.where(job_blocks.c.block > last).limit(_PAGE)).all()
            yield from ((row.table, row.row_count, row.digest, row.outputs) for row in page)
            if len(page) < _PAGE:
                return
            last = page[-1].block
