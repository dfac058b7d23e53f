"""What the last `verify` of each sink has found."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import or_, select, update

from ismstream.state.database import StateDatabase
from ismstream.state.tables import tasks, verifications

Outcome = Literal["equal", "differs", "incomplete", "failed"]


@dataclass(frozen=True)
class Verified:
    sink: str
    at: float
    outcome: Outcome  # `incomplete` has found no difference, and could not compare everything
    summary: str
    differences: int = 0


class Verifications:
    def __init__(self, database: StateDatabase) -> None:
        self._database = database

    def store(self, task: str, found: Verified) -> None:
        values = vars(found) | {"summary": found.summary.replace("\0", "\\0")}
        with self._database.writing() as connection:
            new = self._database.insert(verifications).values(task=task, **values)
            connection.execute(new.on_conflict_do_update(index_elements=["task", "sink"], set_=values))

    def all(self) -> dict[str, dict[str, Verified]]:
        """By task and sink."""
        own = select(tasks.c.id).filter_by(project=self._database.project)
        found: dict[str, dict[str, Verified]] = defaultdict(dict)
        with self._database.reading() as connection:
            for task, *values in connection.execute(select(verifications).where(verifications.c.task.in_(own))):
                found[task][values[0]] = Verified(*values)
        return found

    def claim(self, task: str, due: float) -> bool:
        """True for one of the hosts that ask for the `verify` of this time."""
        is_new = or_(tasks.c.verify_began.is_(None), tasks.c.verify_began < due)
        with self._database.writing() as connection:
            return bool(
                connection.execute(update(tasks).where(tasks.c.id == task, is_new).values(verify_began=due)).rowcount
            )
