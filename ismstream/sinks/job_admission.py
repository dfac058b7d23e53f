"""Ties a lane to batch jobs: it fills in a job's parameters, and commits no block of a job that has been stopped."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

from ismstream.model.faults import Point, reach
from ismstream.model.handlers import Period
from ismstream.model.parameters import start_of
from ismstream.sinks.checkpoint import Checkpoints
from ismstream.sinks.delivery import Delivery
from ismstream.sinks.target import Target, staged_outputs
from ismstream.state.jobs import MAIN_PARAMETERS
from ismstream.state.records import Task
from ismstream.state.store import State


class JobAdmission:
    def __init__(self, state: State, task: Task) -> None:
        self._state = state
        self._task = task
        self._epoch = self._furthest = 0
        self._period: Period | None = None

    def open(self, checkpoints: Checkpoints, epoch: int) -> None:
        self._epoch, self._furthest = epoch, max(checkpoint.block for checkpoint in checkpoints.values())
        self._state.job_blocks.withdraw(self._task.id, self._furthest, epoch)

    def with_job(self, delivery: Delivery) -> Delivery:
        entry = delivery.entry
        if delivery.block is None:
            return delivery
        if self._period is None or self._period.number != entry.period:
            parameters = self._state.jobs.step(entry.period, MAIN_PARAMETERS) or {}
            # Dead letters can outlive the steps of their job.
            started = start_of(parameters) if parameters else datetime.fromisoformat(entry.date.isoformat())
            self._period = Period(self._task.service, entry.date, entry.period, started, parameters)
        return replace(delivery, job=self._period)

    def before_decision(self, delivery: Delivery, rendered: Mapping[Target, Any]) -> None:
        """A block that some sink has already is only being caught up with."""
        if delivery.block is None or delivery.block.replay_for or delivery.number <= self._furthest:
            return
        outputs = {
            "sinks": staged_outputs(delivery, rendered, delivery.sinks),
            "dead_letters": len(delivery.bad_rows.new),
            "unmatched": delivery.routed.unmatched(),
        }
        self._state.job_blocks.let_pass(self._task.id, delivery.entry, self._epoch, outputs)
        reach(Point.JOB_PASSED)
