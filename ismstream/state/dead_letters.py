"""Dead letters: source rows that a commit left out, each with its reason.

They are stored before that commit, unconfirmed, under a token that the commit puts into its checkpoints.
So a letter counts exactly if its block was committed without the row.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, and_, delete, func, insert, or_, select, update

from ismstream.model.errors import Superseded
from ismstream.state.database import StateDatabase
from ismstream.state.records import DeadLetter, DeadLetterState, Task
from ismstream.state.tables import letters, tasks

_PAGE = 200
_FIELDS = [column for column in letters.c if column.name not in ("task", "token")]


class DeadLetterTable:
    def __init__(self, database: StateDatabase) -> None:
        self._database = database

    def store(self, task: str, token: str, new: Sequence[DeadLetter]) -> None:
        rows = [{**vars(letter), "task": task, "token": token} for letter in new]
        with self._database.writing() as connection:
            connection.execute(insert(letters), [{k: v for k, v in row.items() if k != "id"} for row in rows])

    def confirm(self, task: str, tokens: Collection[str], applied: Mapping[str, int]) -> None:
        """`tokens` are those in checkpoints that stand at `applied`. Other attempts at those blocks have failed."""
        unconfirmed = (letters.c.task == task, letters.c.fate == "unconfirmed")
        failed = or_(*(and_(letters.c.sink == sink, letters.c.block <= block) for sink, block in applied.items()))
        with self._database.reading() as connection:
            if connection.scalar(select(letters.c.id).where(*unconfirmed).limit(1)) is None:
                return  # Writers take turns, and every lane comes here at its start.
        with self._database.writing() as connection:
            connection.execute(update(letters).where(*unconfirmed, letters.c.token.in_(tokens)).values(fate="kept"))
            connection.execute(delete(letters).where(*unconfirmed, failed))

    def _read(self, task: str, *where: ColumnElement[bool]) -> Iterator[DeadLetter]:
        """In the order in which they were stored, a page at a time."""
        query, last = select(*_FIELDS).where(letters.c.task == task, *where).order_by(letters.c.id).limit(_PAGE), 0
        while True:
            with self._database.reading() as connection:
                page = [DeadLetter(**row._asdict()) for row in connection.execute(query.where(letters.c.id > last))]
            yield from page
            if len(page) < _PAGE:
                return
            last = page[-1].id

    def _one(self, task: str, what: Any, *where: ColumnElement[bool]) -> int:
        with self._database.reading() as connection:
            return int(connection.scalar(select(what).where(letters.c.task == task, *where)) or 0)

    def pending(self, task: Task) -> Iterator[DeadLetter]:
        """Those that are not discarded, and whose replay, if any, some sink has yet to apply."""
        slowest = min(task.applied(task.sinks), default=0)
        for letter in self._read(task.id, or_(letters.c.fate.in_(("kept", "wanted")), letters.c.replay > slowest)):
            sinks = [sink for sink in letter.sinks if sink in task.sinks]
            if letter.replay is None or letter.replay > min(task.applied(sinks), default=letter.replay):
                yield letter

    def counts(self) -> dict[str, int]:
        """Of those that wait, by task."""
        waiting = select(func.count()).where(letters.c.task == tasks.c.id, letters.c.fate.in_(("kept", "wanted")))
        query = select(tasks.c.id, waiting.scalar_subquery()).where(tasks.c.project == self._database.project)
        with self._database.reading() as connection:
            return {row[0]: row[1] for row in connection.execute(query)}

    def last_block(self, task: str) -> int:
        return self._one(task, func.max(letters.c.block))

    def of_blocks(self, task: str, first: int, last: int, tokens: Collection[str] = ()) -> Iterator[DeadLetter]:
        """All that these blocks left out, whatever has become of them."""
        counts = or_(letters.c.fate != "unconfirmed", letters.c.token.in_(tokens))
        return self._read(task, letters.c.block.between(first, last), counts)

    def replaying_blocks(self, task: str) -> set[int]:
        query = select(letters.c.replay).where(letters.c.task == task, letters.c.replay.is_not(None)).distinct()
        with self._database.reading() as connection:
            return set(connection.scalars(query))

    def replays_of(self, task: str, ids: Collection[int]) -> set[int]:
        among = self._read(task, letters.c.id.between(min(ids), max(ids)), letters.c.replay.is_not(None))
        return {letter.replay for letter in among if letter.id in ids and letter.replay}

    def wanted(self, task: str) -> Iterator[DeadLetter]:
        return self._read(task, letters.c.fate == "wanted")

    def replayed_by(self, task: str, block: int) -> Iterator[DeadLetter]:
        return self._read(task, letters.c.replay == block)

    def decide(self, task: str, fate: DeadLetterState, changes: Mapping[int, Mapping[str, object]]) -> int:
        """Give waiting letters, by id, this fate, and each the new `row` or `reason` in its changes. Counts them."""
        waiting = update(letters).where(letters.c.task == task, letters.c.fate.in_(("kept", "wanted")))
        with self._database.writing() as connection:
            connection.execute(update(tasks).where(tasks.c.id == task).values(replay_wanted=True, idle_at=None))
            return sum(
                connection.execute(waiting.where(letters.c.id == letter).values(fate=fate, **own)).rowcount
                for letter, own in changes.items()
            )

    def end_replay(self, task: str) -> None:
        with self._database.writing() as connection:
            connection.execute(select(tasks.c.id).where(tasks.c.id == task).with_for_update())
            more = select(letters.c.id).where(letters.c.task == task, letters.c.fate == "wanted").exists()
            connection.execute(update(tasks).where(tasks.c.id == task).values(replay_wanted=more))


def mark_replayed(connection: Connection, sent: Sequence[DeadLetter], block: int) -> None:
    for letter in sent:
        same = (letters.c.id == letter.id, letters.c.fate == "wanted", letters.c.row == letter.row)
        if not connection.execute(update(letters).where(*same).values(fate="replayed", replay=block)).rowcount:
            raise Superseded("a dead letter was changed while it was being replayed")
