"""The roles' own code on real databases, called step by step with no broker between them."""

from contextlib import closing
from datetime import datetime

from ismstream.block import Block, Routed, unpack
from ismstream.clock import wall_clock
from ismstream.databases.pool import Databases
from ismstream.processors.routing import Router
from ismstream.producers.poller import Poller
from ismstream.producers.publisher import make_block
from ismstream.producers.source import Source
from ismstream.sinks.plan import Opening
from ismstream.sinks.target import Mark, Parcel
from ismstream.state.store import State


class Direct:
    def __init__(self, rig, clock=wall_clock, service="orders"):
        self.rig, self.clock, self.name = rig, clock, service
        self.readers, self.writers = Databases(), Databases(writing=True)
        self.state = State(rig.project.settings)
        self.state.database.migrate()
        self.blocks = []
        self.restart()

    def restart(self):
        self.project = self.rig.project
        self.service = self.project.services[self.name]
        self.state.tasks.start(self.name, self.service.sinks)
        self.state.tasks.lease("test", [self.task.id])
        self.source = Source(self.name, self.project, self.readers)
        divider = self.service.parallel and self.service.parallel.handler
        self.poller = Poller(self.source, self.state, self.task, "test", divider, self.clock)

    @property
    def task(self):
        return self.state.tasks.get(self.name)

    def poll(self):
        outcome = self.poller.poll()
        if outcome.entry:
            self.blocks.append(Block.decode(make_block(self.task, outcome.entry, outcome.batch, 0).encode()))
        return outcome

    def drain(self):
        """Poll until there is nothing to do at once. Returns the last outcome."""
        while (outcome := self.poll()).again or outcome.entry:
            pass
        return outcome

    def read(self, column="seq"):
        """The values of a column in each block that has rows."""
        return [unpack(block.body)[0][column].to_pylist() for block in self.blocks if block.body]

    def serials(self):
        return [int(serial) for block in self.read() for serial in block]

    def parcel(self, block):
        routed = Router(self.service).route(block)
        mark = Mark(block.last_serial, self.state.ledger.get(block.task, block.number).bounds)
        return Parcel(block.number, mark, frozenset(self.service.sinks), routed, Routed.read(routed.body))

    def open(self):
        return Opening(self.project, self.state, self.task, list(self.service.sinks), self.writers).open()

    def copy(self):
        self.drain()
        coordinator, checkpoints = self.open()
        with closing(coordinator):
            for block in self.blocks[min(checkpoint.block for checkpoint in checkpoints.values()) :]:
                coordinator.commit(self.parcel(block))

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
