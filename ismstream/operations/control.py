"""Task control, the same for the command line, the API and the console."""

import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import replace
from datetime import date
from functools import partial
from typing import Literal

from ismstream.config.project import Project
from ismstream.databases.pool import Databases
from ismstream.jobs.requests import has_producer
from ismstream.kafka.cluster import Cluster
from ismstream.model.clock import wall_clock
from ismstream.model.errors import Diverged, IsmError, Superseded, WrongCall
from ismstream.model.faults import Point, reach
from ismstream.operations.effects import Effect, effect_of, refusal_of_repeats
from ismstream.operations.refill import prepare_refill
from ismstream.producers.sources.serial.periods import Periods
from ismstream.producers.sources.serial.position import SerialPosition
from ismstream.producers.sources.serial.reader import SerialReader
from ismstream.producers.sources.serial.start import first_position
from ismstream.producers.sources.topic.position import Offset as TopicOffset
from ismstream.sinks.commit.pause import fence_sinks
from ismstream.sinks.target import TargetContext
from ismstream.state.audit import AuditEvent
from ismstream.state.identity import check_not_copied, identity_of
from ismstream.state.pausing import Move
from ismstream.state.records import PAUSE, Position, ResendMode, Task
from ismstream.state.store import State
from ismstream.supervisor.clusters import configured_cluster, reached_cluster

Change = Literal["abort", "reset", "set-serial", "set-date"]
_LARGEST_SERIAL = 10**65


class Operator:
    """Task control on one service, in one caller's name. Each action returns a sentence on how it stands now."""

    def __init__(self, project: Project, state: State, name: str, caller: str, cluster: Cluster | None = None) -> None:
        self._project = project
        self._state = state
        self._name = name
        self._service = project.service(name)
        self._caller = caller
        self._cluster = cluster

    def _task(self) -> Task:
        """A service can be paused and given a serial before its first run."""
        if self._name not in self._state.existing_tasks():
            self._state.database.migrate()
            self._state.tasks.start(self._name, self._service.destinations)
        check_not_copied(self._project, task := self._state.tasks.get(self._name))
        return task

    def _event(self, action: str, detail: str = "") -> AuditEvent:
        return AuditEvent(self._caller, self._name, action, detail)

    def start(self) -> str:
        task = self._task()
        self._state.pausing.go_on(task, self._event("start"), anew=True)
        skipped = task.mode == "aborted" and self._service.source.start_after == "latest"
        where = ", after the latest row" * skipped
        return f"{self._name} is started{where}" + ", and runs with the next `ismstream run`" * (not has_producer(task))

    def resume(self, *, keeps_change: bool = False) -> str:
        """With `keeps_change`, it is refused while an abort or a reset waits."""
        waiting = (task := self._task()).pause.waiting_change
        if waiting and keeps_change:
            raise WrongCall(f"{self._name} has a waiting {waiting} by now, which this would drop", "Look again.")
        self._state.pausing.go_on(task, self._event("resume"), anew=False)
        return f"{self._name} is resumed" + f", and its waiting {waiting} is dropped" * bool(waiting)

    def adopt(self) -> str:
        task = self._state.tasks.get(self._name)
        position = task.position
        if position and self._service.kind == "deferred" and self._service.source.follow == "serial":
            position = replace(SerialPosition.of(position), seen=None, closed=None).stored()
        if position and self._service.source.is_topic:
            position = replace(TopicOffset.of(position), is_adopted=True).at(position)
        self._state.control.adopt(task, identity_of(self._project, self._name), position)
        self._state.audit.record(self._event("adopt"))
        return f"{self._name} goes on {f'after {_place(task.position)}' if task.position else 'as it is'}"

    def pause(self, patience: float) -> str:
        self._state.pausing.pause(self._task(), self._event("pause"))
        outcome = self._outcome("is paused", patience, lambda task: task.mode == "paused")
        self._check_topics_are_level(self._state.tasks.get(self._name))
        return outcome

    def _check_topics_are_level(self, task: Task) -> None:
        """A topic commits after the other targets, and a pause cannot always give it their last block."""
        for lane in self._service.lanes:
            blocks = dict(zip(lane, task.applied(lane), strict=True))
            last = max(blocks.values())
            behind = [sink for sink in lane if self._service.sinks[sink].topic and blocks[sink] == last - 1]
            if behind and task.mode == "paused":
                raise Diverged(
                    f"{self._name} is paused, but block {last} has not reached {', '.join(behind)}, "
                    "although other sinks have it",
                    f"`ismstream task resume {self._name}` delivers it, or names what stands in the way.",
                )

    def _outcome(self, done: str, patience: float, has_happened: Callable[[Task], bool]) -> str:
        """Where no worker does so, this process settles the blocks itself."""
        reach(Point.PAUSING)
        deadline, cause = time.monotonic() + patience, ""
        own_turn = time.monotonic() + min(5, patience / 2)
        while (task := self._state.tasks.get(self._name)).mode == "pausing":
            if time.monotonic() > deadline or task.has_failed(PAUSE):
                cause = (
                    task.problems[PAUSE].message if PAUSE in task.problems else cause or "a block is still under way"
                )
                raise StillPausing(
                    f"{self._name} is still pausing: {cause}",
                    f"Correct that, and run `ismstream task pause {self._name}`, which carries the command out."
                    if task.has_failed(PAUSE)
                    else "The command stands, and takes effect once that is over.",
                )
            try:
                is_in_hand = has_producer(task) and (time.monotonic() < own_turn or PAUSE in task.problems)
                time.sleep(0.1) if is_in_hand else self._settle(task)
            except IsmError as error:
                cause, deadline = str(error), deadline if isinstance(error, Superseded) else 0
        if not has_happened(task):
            raise Superseded(f"another command came first, and {self._name} is {task.mode}", "See `ismstream audit`.")
        return f"{self._name} {done}"

    def _settle(self, task: Task) -> None:
        project, has_topic = self._project, any(sink.topic for sink in self._service.sinks.values())
        reaching = (
            reached_cluster(project)
            if has_topic and not self._cluster
            else nullcontext(self._cluster or configured_cluster(project))
        )
        with closing(Databases(writing=True)) as databases, reaching as cluster:
            self._state.pausing.settled(task, fence_sinks(project, self._state, self._name, databases, cluster))

    def _plan(self, change: Change, serial: int | None, day: date | None) -> tuple[Task, Move, Effect]:
        if self._service.kind == "batch":
            raise WrongCall(f"{self._name} runs jobs, and has no serial or date", "Use `ismstream batch cancel`.")
        self._service.source.require_serial(f"`task {change}`")
        if (change == "set-serial" and (serial is None or abs(serial) >= _LARGEST_SERIAL)) or (
            change == "set-date" and not day
        ):
            raise WrongCall(f"{change} needs {'a date' if change == 'set-date' else 'a serial of up to 65 digits'}")
        task = self._task()
        if task.mode != "paused" and change.startswith("set-"):
            raise WrongCall(f"{self._name} is not paused", f"Run `ismstream task pause {self._name}` first.")
        with closing(Databases()) as databases:
            source = SerialReader(self._name, self._project, databases)
            periods = Periods(source, wall_clock)
            first = task.position or first_position(source, periods).stored()
            old = self._state.pausing.standing(task, first)
            repeated = partial(refusal_of_repeats, TargetContext(self._project, self._name, databases), source, old)
            if change == "abort":
                move, lead = Move(first.to_json(), then="aborted"), f"The task forgets that it is at {_place(old)}."
                if source.config.start_after == "latest":
                    lost = "A later start begins after the latest row, so all that is not delivered by now is skipped."
                    return task, move, Effect(f"{lead} {lost}", 0, None)
                try:
                    new = first_position(source, periods).stored()
                except IsmError:
                    return task, move, Effect(f"{lead} A later start begins at start_after.", None, None)
                return (
                    task,
                    move,
                    effect_of(source, old, new, f"{lead} A later start begins at {_place(new)}:", repeated),
                )
            if change == "reset":
                then: Literal["running", "paused"] = (
                    "running" if (task.pause.move or {"then": task.mode})["then"] == "running" else "paused"
                )
                move = Move(first.to_json(), 0, periods.today().isoformat(), then)
            else:
                move = (
                    Move(first.to_json(), serial) if change == "set-serial" else Move(first.to_json(), None, str(day))
                )
            new = move.applied_to(old, first.period)
            move = replace(move, table=source.view(new.period, new.date).table, by_date=source.filters_by_date)
            return task, move, effect_of(source, old, new, f"It moves from {_place(old)} to {_place(new)}.", repeated)

    def preview(self, change: Change, serial: int | None = None, day: date | None = None) -> Effect:
        return self._plan(change, serial, day)[2]

    def change(self, change: Change, patience: float, serial: int | None = None, day: date | None = None) -> str:
        task, move, effect = self._plan(change, serial, day)
        self._state.pausing.pause(task, self._event(change, effect.text), move, only_paused=change.startswith("set-"))
        done = {
            "abort": "is aborted",
            "reset": "is reset",
            "set-serial": f"goes on after serial {serial} when it is resumed",
        }

        def is_recorded(now: Task) -> bool:
            later = self._state.ledger.entries(now.id, task.last_block + 1, now.last_block)
            return now.mode == "aborted" if change == "abort" else any(entry.is_move for entry in later)

        return self._outcome(done.get(change, f"goes on with the date {day} when it is resumed"), patience, is_recorded)

    def resend(self, mode: ResendMode, refill: str | None = None) -> str:
        self._project.sinks(self._name, [refill] if refill else None)
        task = self._task()
        if refill:
            prepare_refill(self._project, self._state, task, refill)
        first = self._state.control.resend(
            task, self._service.sinks, mode, refill, needs_backfill=self._service.backfills_changes
        )
        pending = (
            f"blocks {first} to {task.last_block} are sent again" if first <= task.last_block else "no block is pending"
        )
        how = {"topic": "", "source": ", from the source", "accept": ", accepting changes"}[mode]
        self._state.audit.record(self._event("resend", pending + how + f", to refill {refill}" * bool(refill)))
        return f"{self._name} {'is resumed' if task.mode == 'running' else f'is still {task.mode}'}; {pending}"

    def skip(self, block: int, *, only_stuck: bool = False) -> str:
        if only_stuck and block != self._task().stuck_block:
            raise WrongCall(f"{self._name} is no longer stopped on block {block}")
        task = self._task()
        self._state.control.skip(task, self._service.sinks, block, needs_backfill=self._service.backfills_changes)
        entry = self._state.ledger.get(task.id, block)
        self._state.audit.record(self._event("skip", f"block {block}"))
        return f"{self._name} goes on without block {block}" + (f", which has {entry.serials}" if entry else "")


class StillPausing(IsmError):
    """The command is stored, and the sinks have yet to settle."""


def _place(position: Position) -> str:
    return f"serial {position.serial} of {position.date}"
