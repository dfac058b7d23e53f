"""A lane: sinks that advance together. It skips what they have, applies the next block, and never jumps a gap."""

import logging
import time
from collections.abc import Sequence
from functools import cached_property

from ismstream.config.project import Project
from ismstream.databases.pool import Databases
from ismstream.model.block import Block
from ismstream.model.errors import BadRow, Diverged, IsmError, Superseded, Unavailable
from ismstream.model.faults import Point, reach
from ismstream.model.hashing import short_hash
from ismstream.sinks.bad_rows import DeadLetterStore
from ismstream.sinks.block_reader import BlockReader
from ismstream.sinks.bundle import MAX_BYTES, MAX_ROWS, bundle, goes_with, may_bundle
from ismstream.sinks.commit.coordinator import Coordinator
from ismstream.sinks.commit.parallel import Gate, ParallelCommit
from ismstream.sinks.commit.startup import LaneStartup
from ismstream.sinks.job_admission import JobAdmission
from ismstream.sinks.post_tasks import PostTasks
from ismstream.sinks.progress import ProgressReporter
from ismstream.sinks.target import Checkpoints, Delivery, make_delivery, tokens_in
from ismstream.state.records import Entry, Task, lane_origin
from ismstream.tasks.runner import TaskRunner
from ismstream.worker.metrics import count_block
from ismstream.worker.threads import Context, Worker, WorkerKey

log = logging.getLogger("ismstream")
_WAIT_SECONDS = 0.1
_IDLE_WAIT_SECONDS = 0.5
_STALL_SECONDS = 2.0
_SLOW_INTERVAL = 10.0
_IDLE_SECONDS = 40.0  # longer than the default interval, so that a service with steady rows keeps its consumer
IdleLanes = dict[WorkerKey, tuple[int, int]]  # the task's revision and last block when a worker ended as idle


class Lane(Worker):
    def __init__(
        self,
        context: Context,
        task: Task,
        project: Project,
        sinks: Sequence[str],
        number: int,
        databases: Databases,
        gate: Gate,
        resting: IdleLanes,
    ) -> None:
        super().__init__(context, task, project, lane_origin(sinks))
        self._sinks = sinks
        self._number = number
        self._databases = databases
        self._gate = gate
        self._routing = self.service.routing
        self._partitions = context.partitions[task.service]
        self._bundles = self._partitions == 1 and may_bundle(self.service)
        self._alone_until = 0
        self._progress = ProgressReporter(self.state, task)
        self._dead_letters = DeadLetterStore(self.state.letters, task, self.service.commit)
        runner = TaskRunner(project, task.service, databases, context.cluster)
        self._post_tasks = PostTasks(project, task, sinks, self.state.outbox, runner)
        self._admission = JobAdmission(self.state, task) if self.service.kind == "batch" else None
        self._coordinator: Coordinator | None = None
        self._checkpoints: Checkpoints = {}
        self._rebalances = 0
        self._entry: Entry | None = None
        self._catching_up = False
        self._asked: tuple[int, int] | None = None  # the block and the generation of the last request
        self._other_routing: tuple[int, int] | None = None  # a block, and how often it came with another hash
        self._looked_at = self._busy_at = time.monotonic()
        self._known_block = task.last_block
        self._resting = resting

    @cached_property
    def _reader(self) -> BlockReader:
        cluster, name, identity = self.context.cluster, self.task.service, self.context.identity(self.task.service)
        group = cluster.sink_group(name, None if self.service.commit.two_phase else self._sinks)
        consumer = cluster.consumer(group, identity and short_hash(identity, self._number))
        return BlockReader(consumer, cluster.routed_topic(name), self._partitions, merged=self.service.parallel is None)

    def forget(self) -> None:
        if self._coordinator is not None:
            self._coordinator.close()
        self._coordinator, self._entry = None, None

    def close(self) -> None:
        self.forget()
        self._post_tasks.close()
        try:
            self._progress.flush(now=True)
        finally:
            if "_reader" in vars(self):
                self._reader.close()

    def step(self) -> None:
        reader = self._reader
        ready = self._coordinator is not None and reader.peek(self._due() % self._partitions) is not None
        is_idle = (
            self._progress.is_reported and time.monotonic() > self._busy_at + 1
        )  # A message ends the wait at once.
        has_more = reader.poll(0 if ready else _IDLE_WAIT_SECONDS if is_idle else _WAIT_SECONDS)
        while has_more and self._bundles and not reader.peek(0, MAX_ROWS // self.service.source.fetch_count):
            has_more = reader.poll(0)
        if reader.rebalances != self._rebalances:
            self.forget()
            self._rebalances = reader.rebalances
        if reader.partitions:
            coordinator = self._coordinator or self._open()
            self._run_post_tasks()
            if reader.rebalances != self._rebalances or self.stop.is_set():  # That may happen while a task runs.
                return
            delivery = self._next_delivery()
            if delivery is not None:
                self._apply(coordinator, self._bundled(delivery))
            if delivery is not None or self._other_routing is None:
                self.reporter.fine()
            if not self.context.assignment.is_alone:  # Another host may be waiting to hear that the target is open.
                self._progress.keep_alive(self._checkpoints)
        self._progress.flush()
        self._rest_if_idle()

    def _rest_if_idle(self) -> None:
        """An idle consumer is not free. Where blocks are far apart anyway, it joins its group again for each."""
        task, interval = self.current, self.service.source.interval
        if self._known_block != task.last_block or task.has_jobs or task.problems or task.outbox_from is not None:
            self._known_block, self._busy_at = task.last_block, time.monotonic()
        elif interval >= _SLOW_INTERVAL and time.monotonic() > self._busy_at + _IDLE_SECONDS:
            own = [task.sinks.get(sink) for sink in self._sinks]
            if all(at and at.seen_at and at.block >= task.last_block for at in own):
                self._resting[task.service, self.origin, self._number] = (task.revision, task.last_block)
                self.stop.set()

    def _open(self) -> Coordinator:
        self.state.tasks.start(self.task.service, self.service.destinations)
        task = self.state.tasks.get(self.task.service)
        startup = LaneStartup(self.project, self.state, task, self._sinks, self._databases, self.context.cluster)
        last = self._admission or (self._post_tasks if self.service.block_tasks else None)
        self._coordinator, self._checkpoints = startup.open(self._dead_letters, last.before_decision if last else None)
        # Read after the recovery: a pause either shows here, or shuts this worker out later.
        if self.state.tasks.get(self.task.service).mode != "running":
            raise Superseded("it is being paused")
        if self._admission:
            self._admission.open(self._checkpoints, self._coordinator.epoch)
        self._catching_up, self._looked_at = len(self.service.lanes) == 1, time.monotonic()
        self._note_caught_up()
        return self._coordinator

    def _run_post_tasks(self) -> None:
        """One worker of the service runs them: the first lane's that has partition 0."""
        task, lanes = self.current, self.service.lanes
        if self._sinks[0] != lanes[0][0] or 0 not in self._reader.partitions:
            return
        own = min(checkpoint.block for checkpoint in self._checkpoints.values())
        own = max(own, *task.applied(self._sinks)) if self.service.parallel else own
        applied = min([own, *task.applied(sink for lane in lanes[1:] for sink in lane)])

        def keep_alive() -> None:
            self._reader.poll(0)
            self._progress.flush()

        self._post_tasks.catch_up(
            applied, keep_alive, pending=(task.outbox_from or applied + 1) <= applied, stop=self.stop
        )

    def _note_caught_up(self) -> None:
        if self._catching_up and len({checkpoint.block for checkpoint in self._checkpoints.values()}) == 1:
            self.state.tasks.end_catch_up(self.task)
            self._catching_up = False

    def _lacking(self, number: int) -> frozenset[str]:
        return frozenset(sink for sink, checkpoint in self._checkpoints.items() if not checkpoint.has(number))

    def _due(self) -> int:
        """The first block that a sink lacks, among those of this worker's partitions."""
        number, mine = (
            min(checkpoint.block for checkpoint in self._checkpoints.values()) + 1,
            self._reader.partitions,
        )
        while mine and (number % self._partitions not in mine or not self._lacking(number)):
            number += 1
        return number

    def _ledger_entry(self, number: int) -> Entry:
        if self._entry is None or self._entry.number != number:
            self._entry = self.state.ledger.get(self.task.id, number)
        if self._entry is None:
            raise Diverged(
                "a target needs it, and the ledger does not have it: it is older than ledger_retention, or the "
                "state database was restored from a backup",
                "Begin a new task as docs/guarantees.md describes.",
                block=number,
            )
        return self._entry

    def _next_delivery(self) -> Delivery | None:
        reader, due = self._reader, self._due()
        for partition in reader.partitions:
            while (old := reader.peek(partition)) and (
                old.task != self.task.id or not self._lacking(old.number) or old.number % self._partitions != partition
            ):
                reader.done(partition)
        partition = due % self._partitions
        block = reader.peek(partition)
        if block is None and due > self.current.last_block:
            self._looked_at = time.monotonic()
            return None
        entry = self._ledger_entry(due)
        if entry.void:
            return self._delivery(entry, None)
        if block is None:
            self._look_for_loss(due)
        elif block.number == due and block.routing == self._routing and self._is_current(block):
            return self._delivery(entry, block)
        else:
            self._pass_over(block, due)
            reader.done(partition)
        return None

    def _bundled(self, first: Delivery) -> Delivery:
        """Adds the blocks that wait behind it. Any that is in doubt waits for its own turn, which sorts it out."""
        if not (self._bundles and self._reader.peek(0, 1) and first.block and goes_with(first, first)):
            return first
        if first.number <= max(self._alone_until, self._dead_letters.last_block) or first.sinks != set(self._sinks):
            return first
        deliveries, rows, size = [first], first.entry.row_count, len(first.block.body)
        for entry in self.state.ledger.entries(
            self.task.id, first.number + 1, first.number + MAX_ROWS // self.service.source.fetch_count
        ):
            block = self._reader.peek(0, len(deliveries))
            if block is None or entry.void or (block.task, block.routing) != (self.task.id, self._routing):
                break
            rows, size = rows + entry.row_count, size + len(block.body)
            if (
                not (entry.number == first.number + len(deliveries) and _is_copy(block, entry))
                or rows > MAX_ROWS
                or size > MAX_BYTES
            ):
                break
            try:
                if not goes_with(first, delivery := self._delivery(entry, block)):
                    break
            except BadRow:
                break
            deliveries.append(delivery)
        return bundle(deliveries, self._dead_letters) if len(deliveries) > 1 else first

    def _delivery(self, entry: Entry, block: Block | None) -> Delivery:
        assert self._coordinator is not None
        delivery = make_delivery(
            entry, block, self._coordinator.together(self._lacking(entry.number)), self._dead_letters
        )
        return self._admission.with_job(delivery) if self._admission else delivery

    def _is_current(self, block: Block) -> bool:
        """Whether a copy holds what the ledger says, which it need not after a restore of the state database."""
        if block.digest != self._ledger_entry(block.number).digest:
            self._entry = None  # The operator may have accepted changes since it was read.
        return _is_copy(block, self._ledger_entry(block.number))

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
                self.reporter.retrying(error)
                self.stop.wait(min(times, 5))
            self._ask_again(due, block.generation, "it was mapped by another configuration")

    def _ask_again(self, number: int, seen: int, reason: str) -> None:
        if self._asked != (number, seen) and self.current.can_map(number):
            if self.state.ledger.request_resend(self.task.id, number, seen):
                log.warning("%s: asking for block %d again, because %s", self.task.service, number, reason)
            self._asked = (number, seen)
        self._looked_at = time.monotonic()

    def _look_for_loss(self, due: int) -> None:
        """When the last blocks are lost, no later one shows the gap. Drained topics do."""
        if time.monotonic() < self._looked_at + _STALL_SECONDS:
            return
        self._looked_at = time.monotonic()
        task = self.state.tasks.get(self.task.service)
        if task.published < due or task.resend_next is not None or not task.can_map(due):
            return
        # In the order in which a block travels, so that it cannot slip between two looks.
        cluster, topics, partition = self.context.cluster, self.context.topics, due % self._partitions
        source = cluster.source_topic(task.service)
        low, high = topics.bounds(source, partition)
        if low < high and topics.committed(cluster.processor_group, source, partition) < high:
            return
        low, high = topics.bounds(cluster.routed_topic(task.service), partition)
        if low == high or self._reader.position(partition) >= high:
            self._asked = None
            self._ask_again(due, task.generation, "the topics are drained and it has not come")

    def _apply(self, coordinator: Coordinator, delivery: Delivery) -> None:
        started = time.monotonic()
        try:
            if (parallel := self.service.parallel) is None:
                moved = coordinator.commit(delivery)
            else:
                moved = ParallelCommit(coordinator, parallel, self._gate, self._keep_alive).commit(delivery)
        except IsmError as error:
            error.block = delivery.number - len(delivery.earlier)
            if delivery.earlier and not isinstance(error, Superseded):
                # One at a time, so that the blocks before a bad row land and the error names the right one.
                self._alone_until = delivery.number
                raise Superseded("several blocks could not be applied together") from error
            raise
        count_block(self.task.service, delivery.routed.source.num_rows, started, 1 + len(delivery.earlier))
        self._checkpoints |= moved
        self._dead_letters.confirm(tokens_in(moved), {sink: checkpoint.block for sink, checkpoint in moved.items()})
        self._progress.add(delivery, moved)
        self._other_routing, self._looked_at = None, time.monotonic()
        reach(Point.BEFORE_OFFSET)
        if delivery.block is None:
            level = logging.DEBUG if self._admission or delivery.entry.is_move else logging.INFO
            log.log(
                level, "%s: block %d was given up, and nothing of it is written", self.task.service, delivery.number
            )
        else:
            self._dead_letters.committed(delivery.block, delivery.bad_rows)
            if not self._lacking(delivery.number):
                for _ in range(1 + len(delivery.earlier)):
                    self._reader.done(delivery.number % self._partitions)
        self._note_caught_up()

    def _keep_alive(self) -> None:
        self._reader.poll(0)
        self._progress.flush()
        if self.stop.is_set() or self._reader.rebalances != self._rebalances:
            raise Superseded("its wait ended, because the worker stops or the partitions were shared out anew")


def _is_copy(block: Block, entry: Entry) -> bool:
    same = (block.number, block.digest, block.period) == (entry.number, entry.digest, entry.period)
    return same and block.generation >= entry.generation
