"""A service's post tasks: those that join a block's commit, and those that follow it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import asdict
from threading import Event
from typing import Any

from ismstream.config.project import Project
from ismstream.config.service import task_checkpoint
from ismstream.config.task import PostTask
from ismstream.model.clock import wall_clock
from ismstream.model.errors import IsmError, Misconfigured, Unavailable
from ismstream.model.faults import Point, reach
from ismstream.model.hashing import short_hash
from ismstream.model.parameters import Parameters
from ismstream.sinks.block_parameters import BlockParameters, block_parameters, moments, time_text
from ismstream.sinks.delivery import Delivery
from ismstream.sinks.table.target import TableTarget
from ismstream.sinks.target import Target, staged_outputs
from ismstream.state.outbox import Outbox
from ismstream.state.records import Task, lane_origin
from ismstream.tasks.runner import TaskRunner
from ismstream.tasks.sql import run_sql


@contextmanager
def _named(number: int, task: PostTask, block: int) -> Iterator[None]:
    """A row that a task's SQL cannot store is not one of the block's, so it is no bad row."""
    try:
        yield
    except IsmError as error:
        kind = Unavailable if isinstance(error, Unavailable) else Misconfigured
        raise kind(f"post task {number} ({task.kind}): {error.cause}", error.remedy, block=block) from error


class PostTasks:
    """Runs SQL tasks inside a block's commit, and the others after it.

    Those others are stored in the outbox before the decision, so they run at least once. The lane's thread calls
    it.
    """

    def __init__(self, project: Project, task: Task, sinks: Sequence[str], outbox: Outbox, runner: TaskRunner) -> None:
        """`sinks` are those of the lane."""
        self._task = task
        self._service = project.services[task.service]
        self._sinks = sinks
        self._outbox = outbox
        self._runner = runner
        self._tasks = dict(enumerate(self._service.block_tasks, 1))
        self._later = {number: one for number, one in self._tasks.items() if not one.in_commit}
        # By what it says and not by its place, which an operator's correction may change.
        texts = [one.fingerprint for one in self._service.block_tasks]
        self._names = {number: short_hash(text, texts[:number].count(text)) for number, text in enumerate(texts, 1)}
        self._ran_through = 0

    def close(self) -> None:
        self._runner.close()

    def _sinks_of(self, task: PostTask) -> list[str]:
        return [task.sink] if task.sink else list(self._service.sinks)

    def _parameters(self, facts: BlockParameters, block: int, number: int) -> Parameters | None:
        """None if the task is not for this block."""
        task = self._tasks[number]
        found = facts.of(self._sinks_of(task))
        ends = found["END_REACHED"] == "true"
        if not ends and (task.when == "end_reached" or (task.sink and not found["DATA_COUNT"])):
            return None
        if "TGT_FILE_NAME" in task.parameters and found["TGT_FILE_NAME"] is None:
            return None
        return {**found, "IDEMPOTENCY_KEY": f"{block}-{short_hash(self._task.id, self._names[number])}"}

    def _facts(self, delivery: Delivery, rendered: Mapping[Target, Any]) -> BlockParameters | None:
        entry = delivery.entry
        if delivery.block is None or not entry.job_order:
            return None
        outputs = staged_outputs(delivery, rendered, delivery.sinks.intersection(self._sinks))
        left_out = max((len(delivery.bad_rows.left_out_of(sink)) for sink in outputs), default=0)
        common = block_parameters(self._task.service, self._service, entry, entry.row_count - left_out)
        return BlockParameters({**common, "PROC_END_TIME": time_text(self._service, wall_clock())}, outputs)

    def before_decision(self, delivery: Delivery, rendered: Mapping[Target, Any]) -> None:
        """Every target has its final rows in an open transaction."""
        facts = self._facts(delivery, rendered) if self._tasks else None
        for number, task in self._tasks.items():
            checkpoint = task_checkpoint(str(task.system))
            joins = facts and task.in_commit and checkpoint in delivery.sinks
            if facts and joins and (parameters := self._parameters(facts, delivery.number, number)):
                [target] = (one for one in rendered if isinstance(one, TableTarget) and checkpoint in one.sinks)
                with _named(number, task, delivery.number):
                    run_sql(task, parameters, target.transaction)
                reach(Point.TASK_JOINED)
        # A sink that catches up alone repeats a block that has had its tasks.
        if self._later and delivery.sinks.issuperset(self._sinks):
            self._outbox.put(self._task.id, delivery.number, lane_origin(self._sinks), asdict(facts) if facts else None)

    def catch_up(
        self, applied: int, keep_alive: Callable[[], None], *, pending: bool = False, stop: Event | None = None
    ) -> None:
        """Run the later tasks of the blocks up to one that every sink has. `pending`: the outbox may hold any."""
        if not (pending or (self._later and applied > self._ran_through)):
            return
        while due := self._outbox.first(self._task.id, applied):
            facts, done = BlockParameters.merge(due.parts), list(due.done)
            for number, task in self._later.items():
                name, parameters = self._names[number], self._parameters(facts, due.block, number)
                if name in done or parameters is None:
                    continue
                if stop and stop.is_set():
                    return
                reach(Point.TASK_DUE)
                with _named(number, task, due.block), ThreadPoolExecutor(1) as thread:
                    moment, servers = moments(self._service, parameters), facts.servers(self._sinks_of(task))
                    running = thread.submit(self._runner.run, task, parameters, moment, servers)
                    while wait([running], 1).not_done:
                        keep_alive()
                    running.result()
                reach(Point.TASK_RAN)
                if number != max(self._later):
                    self._outbox.note(self._task.id, due.block, done := [*done, name])
            self._outbox.remove(self._task.id, due.block)
        self._ran_through = applied
