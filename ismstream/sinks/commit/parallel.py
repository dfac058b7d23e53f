"""Parallel mode: several workers, one target, and the gate at which they take their turns."""

import threading
import time
from collections.abc import Callable

from ismstream.config.service import Parallel
from ismstream.model.errors import BadRow, Superseded, Unavailable
from ismstream.model.faults import Point, reach
from ismstream.sinks.commit.coordinator import Coordinator
from ismstream.sinks.target import Checkpoints, Delivery

_LOOK_SECONDS = 0.05  # between looks at the checkpoint, for the sake of workers on other hosts
_SHORTEST_PATIENCE = 1.0


class Gate:
    """Tells the workers of one process at once when one of them has committed."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._commits = 0
        self.in_turn_until = 0.0  # Blocks that contend for locks are likely to be followed by more.

    def announce(self) -> None:
        with self._changed:
            self._commits += 1
            self._changed.notify_all()

    def wait(self, is_open: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while True:
            seen = self._commits
            if is_open():
                return True
            if time.monotonic() >= deadline:
                return False
            with self._changed:
                if self._commits == seen:
                    self._changed.wait(_LOOK_SECONDS)


class ParallelCommit:
    """Applies one worker's blocks. `keep_alive` is called during waits, and raises to end one."""

    def __init__(
        self, coordinator: Coordinator, settings: Parallel, gate: Gate, keep_alive: Callable[[], None]
    ) -> None:
        self._target = target = coordinator.targets[0]
        self._epoch = coordinator.epoch
        self._before_decision = coordinator.before_decision
        self._timeout = settings.commit_timeout
        would_yield = target.single_writer or time.monotonic() < gate.in_turn_until
        self._level = 2 if settings.checkpoint == 3 and would_yield else settings.checkpoint
        self._gate = gate
        self._keep_alive = keep_alive
        self._applied = 0

    def commit(self, delivery: Delivery) -> Checkpoints:
        if self._level == 1:
            self._await_turn(delivery)
        rendered = self._target.render(delivery)
        reach(Point.RENDERED)
        checkpoints = self._early(delivery, rendered) if self._level in (0, 3) else None
        if checkpoints is None:
            self._await_turn(delivery)
            checkpoints = self._transaction(delivery, rendered, None)
        assert checkpoints is not None
        self._gate.announce()
        # A claim that locks nothing does not see the blocks that commit beside it.
        return (
            checkpoints
            if self._target.holds_locks
            else {sink: self._target.checkpoints()[sink] for sink in checkpoints}
        )

    def _early(self, delivery: Delivery, rendered: object) -> Checkpoints | None:
        """Write without waiting. None means that the block must be written again, in its turn."""
        started = time.monotonic()

        def may_commit() -> bool:
            if self._level == 3 and not self._target.holds_locks:
                self._await_turn(delivery)
                return True
            # The earlier block may be waiting for a lock that this transaction holds, and no database
            # can see that deadlock. So wait only about as long as a write takes.
            patience = min(self._timeout, max(_SHORTEST_PATIENCE, 2 * (time.monotonic() - started)))
            if self._level == 0 or self._gate.wait(lambda: self._is_due(delivery), patience):
                return True
            self._gate.in_turn_until = time.monotonic() + 10 * patience
            return False

        try:
            return self._transaction(delivery, rendered, may_commit)
        except BadRow:
            return None  # It may need an earlier block's rows, or another worker may have applied it.

    def _transaction(
        self, delivery: Delivery, rendered: object, may_commit: Callable[[], bool] | None
    ) -> Checkpoints | None:
        target = self._target
        try:
            target.begin(None)
            checkpoints = None if may_commit else target.claim(delivery, self._epoch)
            # Before its turn a row may fail only for want of an earlier block, which makes it no bad row.
            target.stage(rendered, find_bad_rows=may_commit is None)
            while target.restage(rendered):
                pass
            reach(Point.DECIDER_STAGED)
            if may_commit and may_commit():
                checkpoints = target.claim(delivery, self._epoch, ordered=self._level > 0)
            if checkpoints is not None:
                if letter_note := delivery.bad_rows.store():
                    checkpoints = target.note(rendered, letter_note)
                if self._before_decision is not None:
                    self._before_decision(delivery, {target: rendered})
                reach(Point.BEFORE_DECISION)
                target.commit()
                reach(Point.DECIDED)
            return checkpoints
        finally:
            target.abort()

    def _is_due(self, delivery: Delivery) -> bool:
        self._keep_alive()
        checkpoint = self._target.checkpoints().get(self._target.sinks[0])
        if checkpoint is None or checkpoint.has(delivery.number):
            raise Superseded("another worker has applied it", block=delivery.number)
        self._applied = checkpoint.block
        return checkpoint.block == delivery.number - 1

    def _await_turn(self, delivery: Delivery) -> None:
        if not self._gate.wait(lambda: self._is_due(delivery), self._timeout):
            raise Unavailable(
                f"rolled back after waiting {self._timeout:g} s (commit_timeout) for block {self._applied + 1}",
                block=delivery.number,
            )
