"""The producer of a deferred service: it polls, publishes and resends."""

import logging
import time
from functools import partial

from ismstream.config.project import Project
from ismstream.model import faults
from ismstream.model.block import Block
from ismstream.model.errors import Diverged, Superseded
from ismstream.producers.publisher import WINDOW, Publisher, make_block
from ismstream.producers.resender import Resender
from ismstream.producers.role import ProducerRole
from ismstream.producers.backlog import Unread
from ismstream.producers.sources.serial.reader import SerialReader
from ismstream.producers.sources.serial.reread import reread
from ismstream.producers.sources.serial.source import Poll, Poller
from ismstream.state.records import MAPPING, SOURCE, Entry, Task, lane_origin
from ismstream.worker.metrics import count_block
from ismstream.worker.threads import SIGN_OF_LIFE, TICK, Context, Worker

log = logging.getLogger("ismstream")
_PRUNE_SECONDS = 600


class ServiceProducer(Worker):
    def __init__(self, context: Context, task: Task, project: Project, role: ProducerRole) -> None:
        super().__init__(context, task, project, SOURCE)
        self._role = role
        self._publisher = Publisher(self, role.producer)
        self._poller: Poller | None = None
        self._resender = Resender(self, self._publisher, role.owner)
        self._published = self._generation = 0
        self._due = self._prune_due = self._held_since = self._reported_at = 0.0
        self._unread = Unread(task)
        self._reported: tuple[object, ...] | None = None

    def forget(self) -> None:
        self._poller, self._reported, self._due = None, None, 0.0
        self._resender.close()

    def close(self) -> None:
        self.forget()
        self._flush()

    def _open(self) -> Poller:
        self._publisher.wait()
        task = self.state.tasks.get(self.task.service)
        if task.owner != self._role.owner:
            raise Superseded("another producer has taken the service")
        if task.revision != self.task.revision:
            raise Superseded("an operator's command has come")
        divider = self.service.parallel.handler if self.service.parallel else None
        source = SerialReader(task.service, self.project, self._role.databases)
        poller = Poller(source, self.state, task, self._role.owner, divider)
        self._published = task.published
        if (acknowledged := max(task.published, self._publisher.acknowledged)) < task.last_block:
            self.state.ledger.request_resend(task.id, acknowledged + 1, task.generation)
            self._generation = task.generation + 1
        return poller

    def step(self) -> None:
        if self.task.mode != "running":
            self._rest()
            return
        if self._poller is None:
            self._poller = self._open()
        elif time.monotonic() < self._due and self.current.resend_next is None and not self.current.replay_wanted:
            self.sleep(self._due - time.monotonic())
            return
        if not self._may_read(self.current):
            self.stop.wait(TICK)
            return
        task = self._latest(self._poller)
        fastest = max(task.applied(self.service.sinks))
        free = not task.has_failed(MAPPING)
        if task.resend_next is not None:
            self._resender.step(task, self._poller.last_block, partial(self._from_source, self._poller))
            # New blocks go on only for the sake of a sink that is past the ones being sent again.
            free = free and fastest > task.resend_next
        if (
            free
            and self._poller.last_block < fastest + WINDOW
            and (time.monotonic() >= self._due or task.replay_wanted)
        ):
            self._poll(self._poller, task)
        elif task.resend_next is None:
            self._flush()
            self.stop.wait(0.02 if free and not task.problems else TICK)
        else:
            return
        self.reporter.fine()
        self._tidy(self._poller, task)

    def _may_read(self, task: Task) -> bool:
        """Nothing is read before the sinks have found their targets free of another task's checkpoint."""
        seen = {sink for sink, at in task.sinks.items() if at.seen_at}
        tried = (lane[0] in seen or lane_origin(lane) in task.problems for lane in self.service.lanes)
        return bool(seen) and (task.last_block > 0 or all(tried))

    def _latest(self, poller: Poller) -> Task:
        """While nothing is amiss, the task as it was a moment ago will do, and saves three queries a block."""
        task = self.current
        is_plain = not (task.problems or task.replay_wanted) and task.resend_next is None
        has_room = poller.last_block < max(task.applied(self.service.sinks)) + WINDOW
        if not (is_plain and has_room and task.generation >= self._generation):
            task = self.state.tasks.get(task.service)
        self._generation = task.generation
        return task

    def _rest(self) -> None:
        """While it is paused, the lag is still counted."""
        if self.task.mode != "aborted":
            poller = self._poller = self._poller or self._open()
            if time.monotonic() >= self._unread.due:
                self._count(poller, None)
            self.reporter.fine()
        self.sleep(1)

    def _count(self, poller: Poller, waiting: str | None) -> None:
        self._unread.measure(poller)
        self.state.tasks.report_source(
            self.task.id, self._role.owner, idle=False, waiting=waiting, **self._unread.facts
        )

    def _poll(self, poller: Poller, task: Task) -> None:
        # A block sent in the middle of a resend keeps the older generation, so a sink that is still
        # behind does not take it for a new gap. The resend goes on until it has passed that block too.
        generation = task.generation - (task.resend_next is not None)
        published = max(
            task.published, self._published, self._publisher.acknowledged if task.resend_next is None else 0
        )
        started = time.monotonic()
        outcome = (poller.replay if task.replay_wanted else poller.poll)(
            generation, published=published, **self._unread.facts
        )
        if outcome.entry:
            self._published, self._reported = published, None
            self._unread.took(poller, outcome.entry.row_count)
            count_block(task.service, outcome.entry.row_count, started)
            log.debug("%s: block %d fetched, %s", task.service, outcome.entry.number, outcome.entry.serials)
            self._publisher.send(make_block(task, outcome.entry, outcome.row_set, generation))
            faults.reach(faults.Point.AFTER_PUBLISH)
        self._due = time.monotonic() + self._pause(outcome)
        if not outcome.again or self._due > time.monotonic():
            self._flush()
        if not outcome.again:
            if not outcome.held:
                self._unread.drained()
            self._report(outcome)
            self._unread.rows = self._unread.rows or None

    def _pause(self, outcome: Poll) -> float:
        source, now = self.service.source, time.monotonic()
        self._held_since = (self._held_since or now) if outcome.held else 0.0
        if outcome.again:
            return source.busy_interval if outcome.row_set else 0.0
        return min(source.interval, max(0.02, (now - self._held_since) / 4), 1.0) if outcome.held else source.interval

    def _report(self, outcome: Poll) -> None:
        facts = (outcome.held, outcome.waiting, self._unread.rows)
        if facts != self._reported and outcome.waiting and not outcome.held:
            log.info("%s: waiting for %s", self.task.service, outcome.waiting)
        # Only a supervisor that waits for the source to drain needs to hear the same again. Another host's might.
        is_heard = self.context.assignment.is_awaited or not self.context.assignment.is_alone
        if facts != self._reported or (is_heard and time.monotonic() > self._reported_at + SIGN_OF_LIFE):
            self._reported_at = time.monotonic()
            self.state.tasks.report_source(
                self.task.id,
                self._role.owner,
                idle=not outcome.held,
                waiting=outcome.waiting,
                **self._unread.facts,
            )
            self._reported = facts

    def _flush(self) -> None:
        self._publisher.wait()
        if self._publisher.acknowledged > self._published:
            self.state.ledger.mark_published(self.task.id, self._role.owner, self._publisher.acknowledged)
            self._published = self._publisher.acknowledged

    def _from_source(self, poller: Poller, task: Task, entry: Entry) -> Block | None:
        try:
            now, row_set = reread(poller, entry, accept=task.resend_mode == "accept")
        except Diverged:
            # Only a block that some sink still needs is worth stopping for, and their reports lag a little.
            time.sleep(2 * TICK)
            if min(self.state.tasks.get(task.service).applied(self.service.sinks)) < entry.number:
                raise
            return None
        if now != entry:
            log.warning("%s: block %d is sent as the source has it now", task.service, entry.number)
            self.state.ledger.accept(task.id, self._role.owner, now)
        return make_block(task, now, row_set, task.generation)

    def _tidy(self, poller: Poller, task: Task) -> None:
        now = time.monotonic()
        # Between two polls that drain the source, nothing needs counting.
        if now >= self._unread.due and (self._reported is None or self._held_since or now > self._due + 1):
            self._count(poller, task.waiting)
            self._reported = None
        if now >= self._prune_due:
            self._prune_due = now + _PRUNE_SECONDS
            oldest = time.time() - self.project.settings.ledger_retention
            self.state.ledger.prune(task.id, min(task.applied(self.service.sinks)), oldest)
