"""A lane: the sinks of a service that advance together, and the thread that applies blocks to them."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ismstream.config.project import Project
from ismstream.databases.pool import Databases
from ismstream.model.block import Block
from ismstream.model.errors import IsmError, Superseded, Unavailable
from ismstream.model.faults import Point, reach
from ismstream.model.hashing import short_hash
from ismstream.sinks.bad_rows import DeadLetterStore
from ismstream.sinks.block_reader import BlockReader, ConsumerLost
from ismstream.sinks.checkpoint import tokens_in
from ismstream.sinks.commit.coordinator import Coordinator
from ismstream.sinks.commit.parallel import CommitSignal, ParallelCommit
from ismstream.sinks.commit.startup import LaneStartup
from ismstream.sinks.delivery import Delivery, make_delivery
from ismstream.sinks.idle import SLOW_INTERVAL, IdleLanes
from ismstream.sinks.job_admission import JobAdmission
from ismstream.sinks.post_tasks import PostTasks
from ismstream.sinks.progress import ProgressReporter
from ismstream.sinks.read_ahead import ReadAhead
from ismstream.sinks.selection import BlockSelector
from ismstream.sinks.target import TargetContext
from ismstream.state.records import Entry, Task, lane_origin
from ismstream.tasks.runner import TaskRunner
from ismstream.worker.context import Context
from ismstream.worker.metrics import count_block
from ismstream.worker.threads import Worker

log = logging.getLogger("ismstream")
_WAIT_SECONDS = 0.1
_IDLE_WAIT_SECONDS = 0.5
_LOST_AGAIN_SECONDS = 15


@dataclass(frozen=True)
class SinkRole:
    """What the lanes of one process share. Each part has its own lock."""

    context: Context
    databases: Databases
    idle: IdleLanes = field(default_factory=IdleLanes)
    signals: dict[str, CommitSignal] = field(default_factory=lambda: defaultdict(CommitSignal))  # by service


class Lane(Worker):
    """Consumes a service's routed topic, and commits each block to its sinks in order.

    `BlockSelector` says which block is due, and `Coordinator` commits it. After any error the lane drops its
    coordinator, and the next step begins with a recovery from the targets' checkpoints.
    """

    def __init__(self, role: SinkRole, task: Task, project: Project, sinks: Sequence[str], number: int) -> None:
        """`number` counts the workers of one lane in parallel mode."""
        super().__init__(role.context, task, project, lane_origin(sinks))
        self._role = role
        self._sinks = sinks
        self._key = (task.service, self.origin, number)
        self._signal = role.signals[task.service]
        self._ahead = ReadAhead(task.service)
        self._progress = ProgressReporter(self.state, task)
        self._dead_letters = DeadLetterStore(self.state.letters, task, self.service)
        runner = TaskRunner(project, task.service, role.databases, self.context.cluster)
        self._post_tasks = PostTasks(project, task, sinks, self.state.outbox, runner)
        self._admission = JobAdmission(self.state, task) if self.service.kind == "batch" else None
        self._coordinator: Coordinator | None = None
        self._rebalances = 0
        self._lost_at: float | None = None
        self._catching_up = False
        role.idle.started(self._key)

    @cached_property
    def _reader(self) -> BlockReader:
        cluster, name, identity = self.context.cluster, self.task.service, self.context.identity(self.task.service)
        group = cluster.sink_group(name, None if self.service.commit.two_phase else self._sinks)
        consumer = cluster.consumer(
            group,
            identity and short_hash(identity, self._key[2]),
            is_quiet=self.service.source.interval >= SLOW_INTERVAL,
        )
        partitions = self.context.partitions[name]
        return BlockReader(consumer, cluster.routed_topic(name), partitions, merged=self.service.parallel is None)

    @cached_property
    def _selector(self) -> BlockSelector:
        return BlockSelector(self, self._reader)

    def drop_after_error(self) -> None:
        self._ahead.take(None)
        if self._coordinator is not None:
            self._coordinator.close()
        self._coordinator = None

    def close(self) -> None:
        self.drop_after_error()
        self._ahead.close()
        self._post_tasks.close()
        try:
            self._progress.flush(now=True)
        finally:
            if "_reader" in vars(self):
                self._reader.close()

    def step(self) -> None:
        try:
            self._step()
        except ConsumerLost as error:
            # A broker that has crashed can take a member for its own double. A real double comes back at once.
            if self._lost_at is not None and time.monotonic() < self._lost_at + _LOST_AGAIN_SECONDS:
                raise
            self._lost_at, self._rebalances = time.monotonic(), 0
            vars(self).pop("_reader").close()
            vars(self).pop("_selector")
            raise Unavailable(error.cause) from error

    def _step(self) -> None:
        reader, selector = self._reader, self._selector
        is_idle = self._progress.is_reported and self.current.last_block <= min(self.current.applied(self._sinks))
        wait = _IDLE_WAIT_SECONDS if is_idle else _WAIT_SECONDS  # A message ends the wait at once.
        if (
            reader.poll(0 if self._coordinator and selector.has_message else wait)
            and self._coordinator
            and not selector.following
        ):
            reader.poll(0)
        if reader.rebalances != self._rebalances:
            self.drop_after_error()
            self._rebalances = reader.rebalances
            self.reporter.has_reported |= bool(reader.partitions) and self.origin in self.current.problems
        if reader.partitions:
            with self.first_turn("open"):
                coordinator = self._coordinator or self._open()
            self._run_post_tasks()
            if reader.rebalances != self._rebalances or self.stop.is_set():  # That may happen while a task runs.
                return
            if due := selector.next():
                delivery = self._delivery(*due)
                self._ahead.begin(selector.following, coordinator.targets)
                with self.first_turn("apply"):
                    self._apply(coordinator, delivery)
            if not selector.is_waiting_for_mapping:
                self.reporter.fine(
                    is_only_worker=len(reader.partitions) == self.context.partitions.get(self.task.service)
                )
            if not self.context.assignment.is_alone:  # Another host may be waiting to hear that the target is open.
                self._progress.keep_alive(selector.checkpoints)
        self._progress.flush()
        if self._role.idle.may_end(self._key, self.current, self._sinks, self.service.source.interval):
            self.stop.set()

    def _open(self) -> Coordinator:
        name = self.task.service
        task = self.state.tasks.get(name)
        if {sink: at.destination for sink, at in task.sinks.items()} != self.service.destinations:
            self.state.tasks.start(name, self.service.destinations, self.task.revision)
            task = self.state.tasks.get(name)
        context = TargetContext(self.project, name, self._role.databases, task, self.state, self.context.cluster)
        last = self._admission or (self._post_tasks if self.service.block_tasks else None)
        startup = LaneStartup(context, self._sinks)
        self._coordinator, checkpoints = startup.open(self._dead_letters, last.before_decision if last else None)
        # Read after the recovery: a pause either shows here, or shuts this worker out later.
        if (task := self.state.tasks.get(name)).mode != "running":
            raise Superseded("it is being paused")
        if self._admission:
            self._admission.open(checkpoints, self._coordinator.epoch)
        self._selector.begin_at(checkpoints)
        self._catching_up = task.plan.catch_up and len(self.service.lanes) == 1
        self._note_caught_up()
        return self._coordinator

    def _run_post_tasks(self) -> None:
        """One worker of the service runs them: the first lane's that has partition 0."""
        task, lanes = self.current, self.service.lanes
        if self._sinks[0] != lanes[0][0] or 0 not in self._reader.partitions:
            return
        own = min(checkpoint.block for checkpoint in self._selector.checkpoints.values())
        own = max(own, *task.applied(self._sinks)) if self.service.parallel else own
        applied = min([own, *task.applied(sink for lane in lanes[1:] for sink in lane)])
        pending = (task.due.post_tasks_from or applied + 1) <= applied
        self._post_tasks.catch_up(applied, self._keep_alive, pending=pending, stop=self.stop)

    def _note_caught_up(self) -> None:
        if self._catching_up and len({checkpoint.block for checkpoint in self._selector.checkpoints.values()}) == 1:
            self.state.tasks.end_catch_up(self.task)
            self._catching_up = False

    def _delivery(self, entry: Entry, block: Block | None) -> Delivery:
        assert self._coordinator is not None
        sinks = self._coordinator.together(self._selector.lacking(entry.number))
        delivery = make_delivery(entry, block, sinks, self._dead_letters, self._ahead.take(block))
        return self._admission.with_job(delivery) if self._admission else delivery

    def _apply(self, coordinator: Coordinator, delivery: Delivery) -> None:
        started = time.monotonic()
        try:
            if (parallel := self.service.parallel) is None:
                moved = coordinator.commit(delivery)
            else:
                moved = ParallelCommit(coordinator, parallel, self._signal, self._wait_on).commit(delivery)
        except IsmError as error:
            error.block = delivery.number
            raise
        count_block(self.task.service, delivery.routed.source.num_rows, started)
        self._selector.advance(moved)
        self._dead_letters.confirm(tokens_in(moved), {sink: checkpoint.block for sink, checkpoint in moved.items()})
        self._progress.add(delivery, moved)
        reach(Point.BEFORE_OFFSET)
        if delivery.block is None:
            level = logging.DEBUG if self._admission or delivery.entry.is_move else logging.INFO
            log.log(
                level, "%s: block %d was given up, and nothing of it is written", self.task.service, delivery.number
            )
        else:
            self._dead_letters.committed(delivery.block, delivery.bad_rows)
            if not self._selector.lacking(delivery.number):
                self._reader.done(self._reader.partition_of(delivery.number))
        self._note_caught_up()

    def _keep_alive(self) -> None:
        self._reader.poll(0)
        self._progress.flush()

    def _wait_on(self) -> None:
        self._keep_alive()
        if self.stop.is_set() or self._reader.rebalances != self._rebalances:
            raise Superseded("its wait ended, because the worker stops or the partitions were shared out anew")
