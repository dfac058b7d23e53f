"""The producer thread of a deferred service: it decides when the producer loop polls, resends and reports."""

import logging
import time
from dataclasses import replace

from ismstream.config.kinds import SOURCES
from ismstream.config.project import Project
from ismstream.model.errors import IsmError, Superseded
from ismstream.producers.backlog import BacklogCounter
from ismstream.producers.loop import ProducerLoop
from ismstream.producers.publisher import Publisher
from ismstream.producers.recorder import Poll, Recorder
from ismstream.producers.role import ProducerRole
from ismstream.producers.source import LeaseHolder, SourceContext
from ismstream.producers.table_counts import TableCounts
from ismstream.state.records import MAPPING, SOURCE, LogReport, Task, lane_origin
from ismstream.worker.context import Context
from ismstream.worker.threads import SIGN_OF_LIFE, TICK, Worker

log = logging.getLogger("ismstream")


class ServiceProducer(Worker):
    """Polls a service's source at its interval, and only as far ahead of the sinks as the loop allows."""

    def __init__(self, context: Context, task: Task, project: Project, role: ProducerRole) -> None:
        super().__init__(context, task, project, SOURCE)
        self._role = role
        self._publisher = Publisher(self, role.producer)  # It outlives a loop, so that no block overtakes another.
        self._loop: ProducerLoop | None = None
        self._due = self._prune_due = self._held_since = self._reported_at = 0.0
        self._backlog = BacklogCounter(task)
        self._tables, self._log_report = TableCounts(task.source.log), task.source.log
        self._reported: tuple[object, ...] | None = None
        self._refusal: IsmError | None = None

    def drop_after_error(self) -> None:
        loop, self._loop, self._reported, self._due = self._loop, None, None, 0.0
        if loop is not None:
            loop.close()

    def close(self) -> None:
        try:
            if self._loop is not None:
                self._loop.flush()
                self._loop.release(self.state.tasks.get(self.task.service))
                if self.service.source.is_log:  # The successor counts on from the last report.
                    self._report_log(
                        self._backlog.log
                        or self._log_report
                        or self._loop.recorder.source.report(self._loop.recorder.position)
                    )
        finally:
            self.drop_after_error()

    def _open(self) -> ProducerLoop:
        self._publisher.wait()
        task = self.state.tasks.get(self.task.service)
        if task.lease.owner != self._role.owner:
            raise Superseded("another producer has taken the service")
        if task.revision != self.task.revision:
            raise Superseded("an operator's command has come")
        holder = LeaseHolder(self.state, task, self._role.owner)
        kind = SOURCES.load(self.service.source.follow)
        source = kind(
            SourceContext(self.project, task.service, self._role.databases, holder, cluster=self.context.cluster)
        )
        return ProducerLoop(self, holder, Recorder(source, holder), self._publisher)

    def step(self) -> None:
        if self.task.mode != "running":
            self._rest()
            return
        if self._loop is None:
            with self.first_turn("open"):
                self._loop = self._open()
        elif (rest := self._rest_left(self.current)) > 0 and self.current.resend.next is None:
            self.sleep(rest)
            return
        if not self._may_read(self.current):
            self._tidy(self._loop, self.current, "the sink role to open the targets")
            self.stop.wait(max(TICK, self.context.watch.rest))
            return
        loop, task = self._loop, self._latest(self._loop)
        fastest, free = max(task.applied(self.service.sinks)), not task.has_failed(MAPPING)
        if task.resend.next is not None:
            loop.resend(task)
            # New blocks go on only for the sake of a sink that is past the ones being sent again.
            free = free and fastest > task.resend.next
        loop.release(task)
        if free and loop.has_room(task) and self._rest_left(task) <= 0:
            self._read(loop, task)
        elif task.resend.next is None:
            loop.flush()
            self.stop.wait(loop.sizer.pause if free and not task.problems else TICK)
        else:
            return
        self.reporter.retrying(self._refusal) if self._refusal else self.reporter.fine()
        self._tidy(loop, task, task.source.waiting)

    def _rest_left(self, task: Task) -> float:
        """The seconds until the source is to be read again."""
        return 0.0 if task.due.replay else self._due - time.monotonic()

    def _may_read(self, task: Task) -> bool:
        """Nothing is read before the sinks have found their targets free of another task's checkpoint."""
        seen = {sink for sink, at in task.sinks.items() if at.seen_at}
        tried = (lane[0] in seen or lane_origin(lane) in task.problems for lane in self.service.lanes)
        return bool(seen) and (task.last_block > 0 or all(tried))

    def _latest(self, loop: ProducerLoop) -> Task:
        """While nothing is amiss, the task as it was a moment ago will do, and saves three queries a block."""
        task = self.current
        is_plain = not (task.problems or task.due.replay) and task.resend.next is None
        if not (is_plain and loop.has_room(task) and task.resend.generation >= loop.generation):
            task = self.state.tasks.get(task.service)
        loop.generation = task.resend.generation
        return task

    def _rest(self) -> None:
        """While it is paused, the lag is still counted."""
        if self.task.mode != "aborted":
            loop = self._loop = self._loop or self._open()
            if time.monotonic() >= self._backlog.due:
                self._count(loop, None)
            self.reporter.fine()
        self.sleep(1)

    def _count(self, loop: ProducerLoop, waiting: str | None) -> None:
        self._backlog.measure(loop.recorder.source, loop.recorder.position)
        self._report_log(self._backlog.log)
        if self.service.source.is_log and self._reported and not self._reported[0] and self.task.mode == "running":
            self._backlog.drained()  # It is idle, and has said so.
            return
        self._reported = None
        self.state.tasks.report_source(
            self.task.id, self._role.owner, idle=False, waiting=waiting, backlog=self._backlog.now
        )

    def _report_log(self, measured: LogReport | None) -> None:
        if measured is None:
            return
        counts = self._tables.now(min(self.current.applied(self.service.sinks)))
        expires_at = measured.expires_at or (self._log_report and self._log_report.expires_at) or None
        if (report := replace(measured, counts=counts, expires_at=expires_at)) != self._log_report:
            self.state.tasks.report_log(self.task.id, self._role.owner, report)
            self._log_report = report

    def _read(self, loop: ProducerLoop, task: Task) -> None:
        with self.first_turn("poll"):
            outcome = loop.produce(task, self._backlog.now, loop.recorder.replay if task.due.replay else None)
        self._refusal = outcome.refusal
        if outcome.entry:
            self._reported = None
            if self.service.source.is_log and outcome.row_set:
                self._tables.add(outcome.entry.number, outcome.row_set.by_table)
            self._backlog.took(loop.recorder.position, outcome.entry.row_count)
        self._due = time.monotonic() + self._pause(outcome)
        if not outcome.again or self._due > time.monotonic():
            loop.flush()
        if not outcome.again:
            if not outcome.held and outcome.refusal and self.context.assignment.is_awaited:
                raise outcome.refusal
            if not outcome.held:
                self._backlog.drained()
            self._report(outcome)
            self._backlog.rows = self._backlog.rows or None

    def _pause(self, outcome: Poll) -> float:
        source, now = self.service.source, time.monotonic()
        self._held_since = (self._held_since or now) if outcome.held else 0.0
        if outcome.again:
            return source.busy_interval if outcome.row_set else 0.0
        interval = self.service.interval
        return min(interval, max(0.02, (now - self._held_since) / 4), 1.0) if outcome.held else interval

    def _report(self, outcome: Poll) -> None:
        facts = (outcome.held, outcome.waiting, self._backlog.rows)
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
                backlog=self._backlog.now,
            )
            self._reported = facts

    def _tidy(self, loop: ProducerLoop, task: Task, waiting: str | None) -> None:
        now = time.monotonic()
        # Between two polls that drain the source, nothing needs counting.
        is_stale = self._reported is None or self._held_since or now > self._due + 1 or self.service.source.is_log
        if now >= self._backlog.due and is_stale:
            self._count(loop, waiting)
        if now >= self._prune_due:
            self._prune_due = now + self.project.settings.prune_interval
            oldest = time.time() - self.project.settings.ledger_retention
            self.state.ledger.prune(task.id, min(task.applied(self.service.sinks)), oldest)
