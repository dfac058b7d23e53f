"""Plans, starts, awaits and cancels a service's backfill or repair, the same for every caller."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import dropwhile
from typing import Literal

from ismstream.config.project import Project
from ismstream.databases.pool import Databases
from ismstream.jobs.requests import has_producer
from ismstream.model.errors import IsmError, Misconfigured, WrongCall
from ismstream.operations.backfill import changes, serial
from ismstream.operations.backfill.plan import Planning
from ismstream.operations.backfill.status import BackfillStatus, backfill_status
from ismstream.operations.own_workers import serve_until
from ismstream.operations.verify.table import Progress
from ismstream.operations.verify.verdict import Verdict
from ismstream.operations.verify.verifier import Repairs, patient, verify
from ismstream.producers.sources.serial.position import SerialPosition
from ismstream.sinks.table.mirror.sink import MirrorSink
from ismstream.state.audit import AuditEvent
from ismstream.state.backfills import BackfillPlan
from ismstream.state.identity import check_not_copied
from ismstream.state.records import Task
from ismstream.state.store import State
from ismstream.supervisor.supervisor import stop_signals

_RELOAD_SECONDS = 20


@dataclass(frozen=True)
class Planned:
    """What a backfill or a repair would do. Nothing happens until it is started."""

    id: str | None  # None if there is nothing to do
    text: str
    rows_read: int
    rows_deleted: int
    verdicts: list[Verdict] = field(default_factory=list)  # of a repair
    left_out: list[str] = field(default_factory=list)  # the lines of `text` that say what a sink does not get

    def require_whole(self) -> None:
        if self.left_out:
            raise IsmError(f"the backfill has left something out: {' '.join(self.left_out)}")


class BackfillRequests:
    def __init__(self, project: Project, state: State, name: str, caller: str) -> None:
        self._project = project
        self._state = state
        self._name = name
        self._service = service = project.service(name)
        self._caller = caller
        if not service.can_backfill:
            raise WrongCall(f"{name} follows no serial, timestamp or log, so it has nothing to read again")

    def _task(self) -> Task:
        if (task := self._state.existing_tasks().get(self._name)) is None:
            raise WrongCall(f"{self._name} has never run", "`ismstream run` gives its sinks all rows.")
        check_not_copied(self._project, task)
        return task

    def _await_sinks(self) -> None:
        """Where a new sink begins is fixed once the workers have its topic config."""
        deadline = time.monotonic() + _RELOAD_SECONDS
        while (task := self._task()).sinks.keys() != self._service.sinks.keys():
            if not has_producer(task):
                self._state.tasks.start(self._name, self._service.destinations)
            if time.monotonic() > deadline:
                raise WrongCall(
                    f"{self._name} runs with other sinks than its topic config has", "See `ismstream status`."
                )
            time.sleep(0.1)

    def _await_lost_blocks(self) -> None:
        """A plan deletes only rows that it finds, and a block that was given up may have deleted one still to come."""
        deadline = time.monotonic() + _RELOAD_SECONDS
        while self._service.backfills_changes:
            task = self._task()
            pending = self._state.ledger.entries(task.id, min(task.applied(task.sinks)) + 1, task.last_block)
            is_early = any(entry.void for entry in dropwhile(lambda entry: entry.void, pending))
            is_over = time.monotonic() > deadline or not has_producer(task) or task.has_failed(*task.problems)
            if is_early and is_over:
                raise WrongCall(
                    f"the sinks of {self._name} have yet to pass a block that was given up",
                    "Let the service run until they have.",
                )
            if not is_early and (is_over or task.resend.next is None):
                return
            time.sleep(0.2)

    @contextmanager
    def _planning(self, progress: Progress, where: str | None = None) -> Iterator[Planning]:
        self._await_sinks()
        self._await_lost_blocks()
        id_ = self._state.backfills.begin_plan(self._task())
        task, is_serial = self._task(), self._service.source.follow == "serial"
        if task.position is None or (SerialPosition.of(task.position).at_start if is_serial else not task.last_block):
            raise WrongCall(f"{self._name} has delivered nothing yet", "`ismstream run` gives its sinks all rows.")
        with closing(Databases()) as databases:
            try:
                yield Planning(patient(self._project), self._state, databases, task, id_, progress, where)
            except Misconfigured as error:
                if "--where" in error.cause or (where and "Referenced column" in error.cause):
                    raise WrongCall(error.cause, error.remedy) from None
                raise

    def plan(
        self,
        sinks: Sequence[str] = (),
        tables: Sequence[str] = (),
        where: str | None = None,
        rate: int | None = None,
        progress: Progress = lambda *_: None,
    ) -> Planned:
        """Without `sinks`: those that lack history, or else all that can take a row twice without harm."""
        every, source = list(self._service.sinks), self._service.source
        sinks = self._project.sinks(self._name, list(sinks)) if sinks else []
        with self._planning(progress, where) as planning:
            after_gap = source.is_log and changes.has_gap(planning)
            if after_gap:
                changes.plan_position(planning, every)
            lacking = [sink for sink in every if after_gap or planning.task.sinks[sink].lacks_history]
            if source.has_changes:
                sinks = sinks or lacking or [sink for sink in every if _is_mirror(planning, sink)]
                changes.plan_backfill(planning, sinks, tables, after_gap=after_gap)
            else:
                source.refuse_tables(tables)
                planner, is_named = serial.SerialPlanner(planning), bool(sinks)
                for sink in (sinks := sinks or lacking or every):
                    planner.plan(sink, is_named=is_named)
        is_whole = not (where or (tables and source.is_log))
        completes = [sink for sink in sinks if is_whole and sink not in planning.left_out]
        return self._stored(planning, "backfill", rate, completes, every if after_gap else [], [])

    def plan_repair(
        self,
        sinks: Sequence[str] = (),
        tables: Sequence[str] = (),
        rate: int | None = None,
        progress: Progress = lambda *_: None,
        limit: int = 100,
    ) -> Planned:
        chosen = self._project.sinks(self._name, list(sinks) or None)
        with self._planning(progress) as planning:
            if self._service.source.is_log and changes.has_gap(planning):
                raise WrongCall(f"the log of {self._name} has a gap", f"Run `ismstream backfill {self._name}`.")
            repairs = Repairs(partial(serial.plan_repair, planning), partial(changes.plan_repair, planning))
            verdicts = list(verify(self._project, self._name, chosen, limit, progress, tables, repairs))
            whole = [one.sink for one in verdicts if one.compared and not (tables or one.unfollowed or one.histories)]
            if not self._service.source.has_changes:  # Rows that were never sent are not compared.
                lacking = [sink for sink in whole if planning.task.sinks[sink].lacks_history]
                whole = [sink for sink in lacking if not serial.SerialPlanner(planning).lacks_rows(sink)]
        completes = [sink for sink in whole if sink not in planning.left_out]
        return self._stored(planning, "repair", rate, completes, [], verdicts)

    def _stored(
        self,
        planning: Planning,
        kind: Literal["backfill", "repair"],
        rate: int | None,
        completes: list[str],
        empties: list[str],
        verdicts: list[Verdict],
    ) -> Planned:
        """A sink whose table is emptied lacks history until that is filled again."""
        had = planning.task.sinks
        emptied = [sink for part in planning.parts if part.kind == "replace" for sink in part.sinks]
        restored = [sink for sink in emptied if not had[sink].lacks_history and sink not in empties]
        plan = BackfillPlan(
            kind,
            planning.parts,
            planning.lines,
            planning.where,
            rate,
            [*completes, *restored],
            [*empties, *emptied],
            self._service.destinations,
        )
        has_work = bool(plan.parts) or any(had[sink].lacks_history for sink in completes)
        if has_work:
            self._state.backfills.store_plan(planning.id, plan)
        text = "\n".join(plan.lines) or f"There is nothing to {kind}."
        rows = sum(part.rows for part in plan.parts)
        return Planned(planning.id if has_work else None, text, rows, planning.deleted, verdicts, planning.reasons)

    def start(self, id_: str) -> BackfillStatus:
        return backfill_status(self._state.backfills.start(task := self._task(), id_, self._caller), task)

    def latest(self) -> BackfillStatus | None:
        task = self._task()
        found = self._state.backfills.latest(task.id).get(task.id)
        return backfill_status(found, task) if found else None

    def cancel(self) -> str:
        task = self._task()
        found = self._state.backfills.latest(task.id).get(task.id)
        if not (found and self._state.backfills.end(task.id, found, "cancelled")):
            raise WrongCall(f"no backfill or repair of {self._name} is under way")
        self._state.audit.record(AuditEvent(self._caller, self._name, f"{found.plan.kind} cancel"))
        if (stuck := self._state.ledger.get(task.id, task.stuck_block or 0)) and stuck.backfill:
            self._state.control.skip(task, self._service.sinks, stuck.number)
            return f"the {found.plan.kind} of {self._name} is cancelled, and its block {stuck.number} is given up"
        return f"the {found.plan.kind} of {self._name} is cancelled. What it has sent is still applied"

    def wait(self, show: Callable[[BackfillStatus], None]) -> BackfillStatus:
        """With workers of its own if none are up. Raises unless it succeeds. A signal ends only the wait."""

        task, status = self._task(), self.latest()

        def is_over() -> bool:
            nonlocal status, task
            task, status = self._state.tasks.get(self._name), self.latest()
            assert status is not None
            show(status)
            return status.state != "running" or bool(signals) or bool(_obstacle(task, self._service.enabled))

        with stop_signals() as signals:
            serve_until(self._project, self._state, self._name, is_over, "The backfill waits until then.")
        assert status is not None
        if status.state == "running":
            raise IsmError(
                f"the {status.kind} is not done: {_obstacle(task, self._service.enabled) or 'the wait was ended'}",
                f"It goes on whenever {self._name} runs. `ismstream backfill {self._name} --cancel` ends it.",
            )
        if status.state != "succeeded":
            raise IsmError(f"the {status.kind} has failed: {status.error}" if status.error else "it was cancelled")
        return status


def _is_mirror(planning: Planning, sink: str) -> bool:
    member = planning.member(sink)
    return isinstance(member, MirrorSink) and not any(
        one.keeps_history for one in (member.config, *member.config.tables.values())
    )


def _obstacle(task: Task, is_enabled: bool) -> str | None:
    if task.mode != "running" or not is_enabled:
        return f"{task.service} is {task.mode if is_enabled else 'disabled'}"
    return next((f"{task.service} has stopped: {one.message}" for one in task.problems.values() if one.failed), None)
