"""An operator's repairs, as changes to the state database that the workers follow."""

from collections.abc import Collection
from typing import Any

from sqlalchemy import ColumnElement, Connection, delete, null, select, update

from ismstream.model.errors import WrongCall
from ismstream.state.database import StateDatabase
from ismstream.state.ledger import begin_resend, cancel_backfills
from ismstream.state.records import MAPPING, Position, ResendMode, Task
from ismstream.state.tables import file_sinks, job_steps, jobs, ledger, metadata, problems, progress, tasks


class Control:
    def __init__(self, database: StateDatabase) -> None:
        self._database = database

    def resume(self, task: Task) -> None:
        with self._database.writing() as connection:
            lift_problems(connection, task)

    def restart_workers(self, task: Task, origins: Collection[str], cause: str) -> bool:
        """Has the workers begin again, and shows `cause` until these have.

        False if the task has another revision or a problem by now, which another host must not lift.
        """
        with self._database.writing() as connection:
            revision = connection.scalar(select(tasks.c.revision).filter_by(id=task.id).with_for_update())
            if revision != task.revision or connection.scalar(select(problems.c.origin).filter_by(task=task.id)):
                return False
            connection.execute(update(tasks).filter_by(id=task.id).values(revision=task.revision + 1))
            shown = problems.insert().values(task=task.id, failed=False, message=cause, since=self._database.now)
            connection.execute(shown, [{"origin": origin} for origin in origins])
            return True

    def identify(self, task: Task, identity: dict[str, Any], *, anew: bool = False) -> None:
        """With `anew`, it begins again at start_after, and its earlier blocks no longer describe the source."""
        with self._database.writing() as connection:
            own = tasks.c.id == task.id
            if connection.scalar(select(tasks.c.identity).where(own).with_for_update()) != task.identity:
                return  # Another worker was first.
            connection.execute(update(tasks).where(own).values(identity=identity))
            if anew:
                connection.execute(update(tasks).where(own).values(position=null()))
                connection.execute(update(progress).filter_by(task=task.id).values(joined_after=task.last_block))
                connection.execute(update(ledger).filter_by(task=task.id).values(recheck_at=None))

    def adopt(self, task: Task, identity: dict[str, Any], position: Position | None) -> None:
        """Go on with the source as it is now. `position` is the task's own, less what it remembers of the source."""
        with self._database.writing() as connection:
            own = update(tasks).where(tasks.c.id == task.id)
            connection.execute(own.values(identity=identity))
            if position:
                connection.execute(own.where(tasks.c.last_block == task.last_block).values(position=position.to_json()))
            lift_problems(connection, task)

    def rename(self, task: Task, service: str, unused: Task | None) -> None:
        """It takes the place of a task that has never begun, under a revision that a `run` sees as newer."""
        revision = max(task.revision, unused.revision if unused else 0) + 1
        with self._database.writing() as connection:
            if unused:
                _remove(connection, unused)
            renamed = {"service": service, "revision": revision}
            connection.execute(update(tasks).filter_by(id=task.id).values(renamed))
            connection.execute(update(jobs).filter_by(task=task.id).values(service=service))

    def remove(self, task: Task) -> None:
        """Forget the task, and all that belongs to it but the audit trail."""
        with self._database.writing() as connection:
            _remove(connection, task)

    def note_gone_back(self, task: Task, sink: str, block: int) -> None:
        with self._database.writing() as connection:
            _note_gone_back(connection, task, sink, block)

    def resend(
        self,
        task: Task,
        sinks: Collection[str],
        mode: ResendMode,
        refill: str | None = None,
        *,
        needs_backfill: bool = False,
    ) -> int:
        """Send again all that some sink lacks, and let a sink that is behind the others catch up alone.

        The sink `refill` may begin again at block 1, if its target has lost its checkpoint. `needs_backfill` is as
        for `skip`.
        """
        first = 1 if refill else min(task.applied(sinks)) + 1
        with self._database.writing() as connection:
            emptied = (progress.c.task == task.id, progress.c.sink == refill)
            connection.execute(
                update(progress)
                .where(*emptied)
                .values(block=0, serial=None, former=None, joined_after=0, lacks_history=False)
            )
            if refill:
                _forget_backfills(connection, task, refill)
            if refill and needs_backfill:
                _note_gone_back(connection, task, refill, 0)
            connection.execute(delete(file_sinks).filter_by(task=task.id, sink=refill, held=None))
            lift_problems(connection, task)
            connection.execute(update(tasks).where(tasks.c.id == task.id).values(catch_up=True))
            if generation := begin_resend(connection, task.id, first, mode=mode):
                pending = (ledger.c.task == task.id, ledger.c.number >= first)
                connection.execute(update(ledger).where(*pending).values(generation=generation))
        return first

    def skip(self, task: Task, sinks: Collection[str], number: int, *, needs_backfill: bool = False) -> None:
        """Give a block up: it will move the checkpoints and write nothing.

        With `needs_backfill` the sinks that do not have it lack history, which no backfill under way will bring.
        """
        first = min(task.applied(sinks)) + 1
        if not first <= number <= task.last_block:
            pending = f"blocks {first} to {task.last_block} are" if first <= task.last_block else "no block is"
            raise WrongCall(f"block {number} is not waiting to be applied; {pending}")
        with self._database.writing() as connection:
            connection.execute(
                update(ledger).where(ledger.c.task == task.id, ledger.c.number == number).values(void=True)
            )
            if needs_backfill:
                takers = connection.scalar(select(ledger.c.replay_for).filter_by(task=task.id, number=number)) or sinks
                _note_lack_of_history(connection, task, progress.c.sink.in_(takers), progress.c.block < number)
            lift_problems(connection, task)


def _note_gone_back(connection: Connection, task: Task, sink: str, block: int) -> None:
    """A sink that is back at this block lacks history if a later one of its blocks has been given up.

    It may have had that block then, so that no backfill was planned to make up for it.
    """
    given_up = (ledger.c.task == task.id, ledger.c.number > block, ledger.c.void, ledger.c.row_count > 0)
    takers = connection.scalars(select(ledger.c.replay_for).where(*given_up)).all()
    if any(sink in (own or [sink]) for own in takers):
        _note_lack_of_history(connection, task, progress.c.sink == sink)


def _note_lack_of_history(connection: Connection, task: Task, *sinks: ColumnElement[bool]) -> None:
    """No backfill that is under way was planned to bring it."""
    connection.execute(update(progress).where(progress.c.task == task.id, *sinks).values(lacks_history=True))
    cancel_backfills(connection, task.id)


def _forget_backfills(connection: Connection, task: Task, sink: str) -> None:
    """The sink is going to get the service's own blocks from the first, which have those rows too."""
    cancel_backfills(connection, task.id)
    own = (ledger.c.task == task.id, ledger.c.backfill.is_not(None))
    for number, sinks in connection.execute(select(ledger.c.number, ledger.c.replay_for).where(*own)).all():
        if sink in sinks:  # An empty list would stand for all sinks.
            others = ["" if name == sink else name for name in sinks]
            connection.execute(update(ledger).filter_by(task=task.id, number=number).values(replay_for=others))
            connection.execute(update(progress).filter_by(task=task.id, sink=sink).values(lacks_history=True))


def _remove(connection: Connection, task: Task) -> None:
    connection.execute(delete(job_steps).where(job_steps.c.job.in_(select(jobs.c.number).filter_by(task=task.id))))
    for table in (table for table in metadata.sorted_tables if "task" in table.c):
        connection.execute(delete(table).filter_by(task=task.id))
    connection.execute(delete(tasks).filter_by(id=task.id))


def lift_problems(connection: Connection, task: Task) -> None:
    connection.execute(update(tasks).where(tasks.c.id == task.id).values(revision=tasks.c.revision + 1))
    connection.execute(delete(problems).where(problems.c.task == task.id))
    dropped = task.problems.get(MAPPING)
    if dropped and dropped.block:
        begin_resend(connection, task.id, dropped.block)
