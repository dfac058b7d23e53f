"""Parallel mode: several workers, one target, and the order in which they commit."""

import threading
import time
from collections.abc import Callable
from typing import Any

from ismstream.config.service import Parallel
from ismstream.model.errors import BadRow, Superseded, Unavailable
from ismstream.sinks.checkpoint import Checkpoints
from ismstream.sinks.commit.coordinator import Coordinator, EarlyWrite
from ismstream.sinks.delivery import Delivery
from ismstream.sinks.target import Target

_LOOK_SECONDS = 0.05  # between looks at the checkpoint, for the sake of workers on other hosts
_SHORTEST_PATIENCE = 1.0


class CommitSignal:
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
        self, coordinator: Coordinator, settings: Parallel, signal: CommitSignal, keep_alive: Callable[[], None]
    ) -> None:
        self._target = target = coordinator.targets[0]
        self._coordinator = coordinator
        self._timeout = settings.commit_timeout
        would_yield = target.single_writer or time.monotonic() < signal.in_turn_until
        self._level = 2 if settings.checkpoint == 3 and would_yield else settings.checkpoint
        self._signal = signal
        self._keep_alive = keep_alive
        self._applied = 0

    def commit(self, delivery: Delivery) -> Checkpoints:
        if self._level == 1:
            self._await_turn(delivery)
        rendered = self._coordinator.render(delivery)
        checkpoints = self._early(delivery, rendered) if self._level in (0, 3) else {}
        if not checkpoints:
            self._await_turn(delivery)
            checkpoints = self._coordinator.commit(delivery, rendered)
        self._signal.announce()
        # A claim that locks nothing does not see the blocks that commit beside it.
        return (
            checkpoints
            if self._target.holds_locks
            else {sink: self._target.checkpoints()[sink] for sink in checkpoints}
        )

    def _early(self, delivery: Delivery, rendered: dict[Target, Any]) -> Checkpoints:
        """Write without waiting. No checkpoints mean that the block must be written again, in its turn."""
        started = time.monotonic()

        def may_commit() -> bool:
            if self._level == 3 and not self._target.holds_locks:
                self._await_turn(delivery)
                return True
            # The earlier block may be waiting for a lock that this transaction holds, and no database
            # can see that deadlock. So wait only about as long as a write takes.
            patience = min(self._timeout, max(_SHORTEST_PATIENCE, 2 * (time.monotonic() - started)))
            if self._level == 0 or self._signal.wait(lambda: self._is_due(delivery), patience):
                return True
            self._signal.in_turn_until = time.monotonic() + 10 * patience
            return False

        try:
            return self._coordinator.commit(delivery, rendered, EarlyWrite(may_commit, ordered=self._level > 0))
        except BadRow:
            return {}  # It may need an earlier block's rows, or another worker may have applied it.

    def _is_due(self, delivery: Delivery) -> bool:
        self._keep_alive()
        checkpoint = self._target.checkpoints().get(self._target.sinks[0])
        if checkpoint is None or checkpoint.has(delivery.number):
            raise Superseded("another worker has applied it", block=delivery.number)
        self._applied = checkpoint.block
        return checkpoint.block == delivery.number - 1

    def _await_turn(self, delivery: Delivery) -> None:
        if not self._signal.wait(lambda: self._is_due(delivery), self._timeout):
            raise Unavailable(
                f"rolled back after waiting {self._timeout:g} s (commit_timeout) for block {self._applied + 1}",
                block=delivery.number,
            )
