"""The roles' own code on real databases, called step by step with no broker between them."""

import tempfile
from contextlib import closing
from datetime import datetime
from functools import cache
from pathlib import Path

from ismstream.config.kinds import SOURCES
from ismstream.databases.pool import Databases
from ismstream.model.block import Block
from ismstream.model.clock import wall_clock
from ismstream.operations.verify.verifier import verify
from ismstream.processors.routing import Router
from ismstream.producers.publisher import make_block
from ismstream.producers.recorder import Recorder
from ismstream.producers.source import LeaseHolder, SourceContext
from ismstream.sinks.bad_rows import DeadLetterStore
from ismstream.sinks.checkpoint import tokens_in
from ismstream.sinks.commit.startup import LaneStartup
from ismstream.sinks.delivery import make_delivery
from ismstream.sinks.post_tasks import PostTasks
from ismstream.sinks.target import TargetContext
from ismstream.state.identity import confirm_identity
from ismstream.state.records import Progress
from ismstream.state.store import State
from ismstream.supervisor.clusters import configured_cluster
from ismstream.tasks.runner import TaskRunner
from tests.rig import Rig


@cache
def _empty_state():
    """The bytes of a migrated state database. Migrating one takes longer than many tests do."""
    with tempfile.TemporaryDirectory() as folder:
        (rig := Rig(Path(folder))).configure()
        with State(rig.project.settings) as state:
            state.database.migrate()
        return Path(rig.project.settings.state.address.database).read_bytes()


class Direct:
    def __init__(self, rig, clock=wall_clock, service="orders"):
        self.rig, self.clock, self.name = rig, clock, service
        self.readers, self.writers = Databases(), Databases(writing=True)
        settings = rig.project.settings
        if settings.state.traits.is_file and not (file := Path(settings.state.address.database)).exists():
            file.parent.mkdir(exist_ok=True)
            file.write_bytes(_empty_state())
        self.state = State(settings)
        self.state.database.migrate()
        self.blocks = []
        self.restart()

    def restart(self):
        self.project = self.rig.project
        self.service = self.project.services[self.name]
        self.state.tasks.start(self.name, self.service.destinations)
        confirm_identity(self.project, self.state, self.name)
        self.state.tasks.lease("test", [self.task.id])
        self.dead_letters = DeadLetterStore(self.state.letters, self.task, self.service)
        self.cluster = self.project.settings.kafka and configured_cluster(self.project)
        self.recorder = self.new_recorder()
        self.source = self.recorder.source

    def new_recorder(self):
        holder = LeaseHolder(self.state, self.task, "test")
        context = SourceContext(self.project, self.name, self.readers, holder, self.clock)
        return Recorder(SOURCES.load(self.service.source.follow)(context), holder)

    @property
    def task(self):
        return self.state.tasks.get(self.name)

    @property
    def target_context(self):
        return TargetContext(self.project, self.name, self.writers, self.task, self.state, self.cluster)

    def poll(self):
        outcome = self.recorder.replay() if self.task.due.replay else self.recorder.poll()
        if outcome.entry:
            self.blocks.append(Block.decode(make_block(self.task, outcome.entry, outcome.row_set, 0).encode()))
        return outcome

    def drain(self):
        """Poll until there is nothing to do at once. Returns the last outcome."""
        while (outcome := self.poll()).again or outcome.entry:
            pass
        return outcome

    def read(self, column="seq"):
        """The values of a column in each block that has rows."""
        return [block.rows()[column].to_pylist() for block in self.blocks if block.body]

    def serials(self):
        return [int(serial) for block in self.read() for serial in block]

    def delivery(self, block):
        lacking = frozenset([*self.service.sinks, *self.service.task_systems])
        routed = Router(self.service, self.project.folder).route(block)
        entry = self.state.ledger.get(block.task, block.number)
        return make_delivery(entry, None if entry.void else routed, lacking, self.dead_letters)

    def open(self):
        sinks = list(self.service.sinks)
        runner = TaskRunner(self.project, self.name, self.writers, self.cluster)
        self.post_tasks = PostTasks(self.project, self.task, sinks, self.state.outbox, runner)
        startup = LaneStartup(self.target_context, sinks)
        return startup.open(self.dead_letters, self.post_tasks.before_decision if self.service.post_tasks else None)

    def verify(self, sink="copy"):
        return next(verify(self.project, self.name, [sink], 100))

    def letters(self):
        return list(self.state.letters.pending(self.task))

    def copy(self):
        self.drain()
        self.apply()

    def apply(self):
        coordinator, checkpoints = self.open()
        applied = min(checkpoint.block for checkpoint in checkpoints.values())
        with closing(coordinator), closing(self.post_tasks):
            self.post_tasks.catch_up(applied, lambda: None)
            known = {block.number: block for block in self.blocks}
            for entry in self.state.ledger.entries(self.task.id, applied + 1, self.task.last_block):
                block = known.get(entry.number) or make_block(self.task, entry, None, 0)  # A move is not published.
                moved = coordinator.commit(delivery := self.delivery(block))
                self.dead_letters.confirm(tokens_in(moved), {sink: at.block for sink, at in moved.items()})
                self.dead_letters.committed(block, delivery.bad_rows)
                progress = {sink: Progress(at.block, at.serial) for sink, at in moved.items()}
                self.state.tasks.report_progress(block.task, progress)
                self.post_tasks.catch_up(block.number, lambda: None)

    def close(self):
        for resource in (self.readers, self.writers, self.state.database):
            resource.close()


class Dial:
    """An injected clock."""

    def __init__(self, moment):
        self.set(moment)

    def set(self, moment):
        self.now = datetime.fromisoformat(moment).timestamp()

    def __call__(self):
        return self.now
