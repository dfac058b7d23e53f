"""The state database, with one object for each group of tables."""

from ismstream.config.project import Settings
from ismstream.state.arrivals import Arrivals
from ismstream.state.audit import Audit
from ismstream.state.backfills import Backfills
from ismstream.state.control import Control
from ismstream.state.database import StateDatabase
from ismstream.state.dead_letters import DeadLetterTable
from ismstream.state.job_blocks import JobBlocks
from ismstream.state.jobs import Jobs
from ismstream.state.ledger import Ledger
from ismstream.state.outbox import Outbox
from ismstream.state.pausing import Pausing
from ismstream.state.records import Task
from ismstream.state.schema_history import SchemaHistory
from ismstream.state.tasks import Tasks
from ismstream.state.verifications import Verifications


class State:
    """A project's view of the state database."""

    def __init__(self, settings: Settings) -> None:
        self.database = StateDatabase(settings)
        self.tasks = Tasks(self.database)
        self.ledger = Ledger(self.database)
        self.history = SchemaHistory(self.database)
        self.letters = DeadLetterTable(self.database)
        self.outbox = Outbox(self.database)
        self.jobs = Jobs(self.database)
        self.arrivals = Arrivals(self.database, self.jobs)
        self.job_blocks = JobBlocks(self.database)
        self.audit = Audit(self.database)
        self.pausing = Pausing(self.database, self.audit)
        self.backfills = Backfills(self.database, self.audit)
        self.verifications = Verifications(self.database)
        self.control = Control(self.database)

    def __enter__(self) -> "State":
        return self

    def __exit__(self, *_: object) -> None:
        self.database.close()

    def existing_tasks(self) -> dict[str, Task]:
        """For commands that only look: a project that has never run gets no state database."""
        if self.database.version() is None:
            return {}
        self.database.migrate()
        return self.tasks.all()
