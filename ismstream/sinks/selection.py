"""Chooses a lane's next block: it skips what the sinks have, never jumps a gap, and asks again for what is lost."""

import logging
import time

from ismstream.model.block import Block
from ismstream.model.errors import Diverged, Superseded, Unavailable
from ismstream.sinks.block_reader import BlockReader
from ismstream.sinks.checkpoint import Checkpoints
from ismstream.state.records import Entry, is_current
from ismstream.worker.threads import Worker

log = logging.getLogger("ismstream")
_STALL_SECONDS = 2.0
_COMPARE_SECONDS = 5.0
_RECORDING_SECONDS = 0.02
_RESTORED = "the ledger no longer has the block that was applied last"


class BlockSelector:
    """Matches the topic's messages with the ledger and the checkpoints. It belongs to the lane's thread.

    It offers only a block that is due, that some sink lacks, and that holds what the ledger says.
    """

    def __init__(self, lane: Worker, reader: BlockReader) -> None:
        self.checkpoints: Checkpoints = {}
        self._lane = lane
        self._reader = reader
        self._routing = lane.service.routing
        self._entry: Entry | None = None
        self._asked: tuple[int, int] | None = None  # the block and the generation of the last request
        self._other_routing: tuple[int, int] | None = None  # a block, and how often it came with another hash
        self._looked_at = self._level_at = self._compared_at = time.monotonic()

    @property
    def is_waiting_for_mapping(self) -> bool:
        return self._other_routing is not None

    def begin_at(self, checkpoints: Checkpoints) -> None:
        self.checkpoints, self._entry, self._looked_at = checkpoints, None, time.monotonic()

    def advance(self, moved: Checkpoints) -> None:
        self.checkpoints = self.checkpoints | moved
        self._other_routing, self._looked_at = None, time.monotonic()

    def lacking(self, number: int) -> frozenset[str]:
        return frozenset(sink for sink, checkpoint in self.checkpoints.items() if not checkpoint.has(number))

    def _applied(self) -> int:
        """Every sink has this block and all before it. The next may be another parallel worker's."""
        return min(checkpoint.block for checkpoint in self.checkpoints.values())

    def _due(self) -> int:
        """The first block that a sink lacks, among those of this worker's partitions."""
        number, own = self._applied() + 1, self._reader.partitions
        while own and (self._reader.partition_of(number) not in own or not self.lacking(number)):
            number += 1
        return number

    @property
    def has_message(self) -> bool:
        return self._reader.peek(self._reader.partition_of(self._due())) is not None

    @property
    def following(self) -> Block | None:
        """The message that is likely to come after the block that is due."""
        own, after = (self._reader.partition_of(self._due() + step) for step in (0, 1))
        return self._reader.peek(after, int(own == after)) or self._reader.peek(own, 1)

    def next(self) -> tuple[Entry, Block | None] | None:
        """The block that is due, if it has come. One that was given up has an entry alone."""
        reader, due = self._reader, self._due()
        for partition in reader.partitions:
            while (old := reader.peek(partition)) and not self._is_needed(old, partition):
                reader.done(partition)
        block = reader.peek(partition := reader.partition_of(due))
        if block is None and due > self._lane.current.last_block:
            self._looked_at = time.monotonic()
            self._mind_restore()
            return None
        if self._is_unrecorded(due):
            self._mind_restore()
            self._lane.stop.wait(min(max(_RECORDING_SECONDS, (time.monotonic() - self._looked_at) / 10), 1))
            return None
        if block is not None and block.number != due:
            self._entry = None  # The producer may have given it up since.
        if (entry := self._ledger_entry(due)).void:
            return entry, None
        if block is None:
            self._look_for_loss(due)
        elif block.number == due and block.routing == self._routing and self._is_current(block):
            return self._ledger_entry(due), block
        else:
            self._pass_over(block, due)
            reader.done(partition)
        return None

    def _is_needed(self, block: Block, partition: int) -> bool:
        is_own = block.task == self._lane.task.id and self._reader.partition_of(block.number) == partition
        return is_own and bool(self.lacking(block.number))

    def _is_unrecorded(self, number: int) -> bool:
        """A block of a load is sent before it is recorded. One from before a restore may never be."""
        if number <= self._lane.current.last_block:
            return False
        if self._entry is None or self._entry.number != number:
            self._entry = self._read_entry(number)
        return self._entry is None

    def _read_entry(self, number: int) -> Entry | None:
        """A state database can be restored without an error that would make the lane recover."""
        previous, entry = self._lane.state.ledger.with_previous(self._lane.task.id, number)
        before = (checkpoint for checkpoint in self.checkpoints.values() if checkpoint.block == number - 1)
        if previous and not all(previous.is_marked_by(checkpoint.bounds) for checkpoint in before):
            raise Superseded(_RESTORED)
        return entry

    def _mind_restore(self) -> None:
        """The task that a lane sees is a moment old, so it may lack a block for that long."""
        if (applied := self._applied()) <= self._lane.current.last_block:
            self._level_at = time.monotonic()
            if self._level_at > self._compared_at + _COMPARE_SECONDS:  # A restored ledger can reach the same number.
                self._compared_at = self._level_at
                self._read_entry(applied + 1)
        elif time.monotonic() > self._level_at + _STALL_SECONDS:
            self._level_at = time.monotonic()
            if applied > self._lane.state.tasks.get(self._lane.task.service).last_block:
                raise Superseded(_RESTORED)

    def _ledger_entry(self, number: int) -> Entry:
        if self._entry is None or self._entry.number != number:
            self._entry = self._read_entry(number)
        if self._entry is None:
            raise Diverged(
                "a target needs it, and the ledger does not have it: it is older than ledger_retention, or the "
                "state database was restored from a backup",
                "Begin a new task as docs/guarantees.md describes"
                + ", and let `ismstream backfill` bring what is missing" * self._lane.service.can_backfill
                + ".",
                block=number,
            )
        return self._entry

    def _is_current(self, block: Block) -> bool:
        """Whether a copy holds what the ledger says, which it need not after a restore of the state database."""
        if block.digest != self._ledger_entry(block.number).digest:
            self._entry = None  # The operator may have accepted changes since it was read.
        return is_current(block, self._ledger_entry(block.number))

    def _pass_over(self, block: Block, due: int) -> None:
        if block.number != due:
            self._ask_again(due, block.generation, "it is missing from the topic")
        elif block.routing == self._routing:
            self._ask_again(due, block.generation, "its copy is out of date")
        else:
            times = self._other_routing[1] + 1 if self._other_routing and self._other_routing[0] == due else 1
            self._other_routing = (due, times)
            if times > 2:
                error = Unavailable(
                    "the processor maps it by another mapping than this sink has",
                    "Give every host the same topic config, and restart it.",
                    block=due,
                )
                self._lane.reporter.retrying(error)
                self._lane.stop.wait(min(times, 5))
            self._ask_again(due, block.generation, "it was mapped by another configuration")

    def _ask_again(self, number: int, seen: int, reason: str) -> None:
        task = self._lane.current
        if self._asked != (number, seen) and task.can_map(number):
            if self._lane.state.ledger.request_resend(self._lane.task.id, number, seen):
                log.warning("%s: asking for block %d again, because %s", task.service, number, reason)
            self._asked = (number, seen)
        self._looked_at = time.monotonic()

    def _look_for_loss(self, due: int) -> None:
        """When the last blocks are lost, no later one shows the gap. Drained topics do."""
        if time.monotonic() < self._looked_at + _STALL_SECONDS:
            return
        self._looked_at, self._entry = time.monotonic(), None
        task = self._lane.state.tasks.get(self._lane.task.service)
        if task.published < due or task.resend.next is not None or not task.can_map(due):
            return
        # In the order in which a block travels, so that it cannot slip between two looks.
        cluster, topics, partition = (
            self._lane.context.cluster,
            self._lane.context.topics,
            self._reader.partition_of(due),
        )
        source = cluster.source_topic(task.service)
        low, high = topics.bounds(source, partition)
        if low < high and topics.committed(cluster.processor_group, source, partition) < high:
            return
        low, high = topics.bounds(cluster.routed_topic(task.service), partition)
        if low == high or self._reader.position(partition) >= high:
            self._asked = None
            self._ask_again(due, task.resend.generation, "the topics are drained and it has not come")
