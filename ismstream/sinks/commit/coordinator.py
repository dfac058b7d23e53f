"""Two-phase commit with a last resource: the order of the steps, and recovery.

The first target is the decider. It never prepares: its own commit is the decision, and its checkpoint
is the record of it. The others are branches, or followers, which take the block after the decision.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ismstream.model.errors import BadRow, Diverged, Superseded, Unavailable, arising_at
from ismstream.model.faults import Point, reach
from ismstream.model.hashing import short_hash
from ismstream.sinks.bad_rows import DeadLetterNote
from ismstream.sinks.checkpoint import Checkpoints
from ismstream.sinks.delivery import Delivery
from ismstream.sinks.target import Target

log = logging.getLogger("ismstream")

BeforeDecision = Callable[[Delivery, Mapping[Target, Any]], None]  # runs when all have staged, and none has prepared


def xid_prefix(project: str, task: str, system: str) -> str:
    return f"ismstream-{short_hash(project, task, system)}-"


@dataclass(frozen=True)
class EarlyWrite:
    """In parallel mode a block may be written before its turn. It is then claimed only just before the decision."""

    wait_for_turn: Callable[[], bool]  # False gives the attempt up.
    ordered: bool


class Coordinator:
    """Commits each block to all of a lane's targets or to none. The lane's thread calls it; branches run in a pool."""

    def __init__(
        self,
        project: str,
        service: str,
        task: str,
        targets: Sequence[Target],
        before_decision: BeforeDecision | None = None,
    ) -> None:
        self.targets = list(targets)
        self.before_decision = before_decision
        self.epoch = 0
        self._service = service
        self._names = (project, task)
        self._pool = ThreadPoolExecutor(max(1, len(targets) - 1), f"{service} branch")

    def close(self) -> None:
        self._pool.shutdown()
        for target in self.targets:
            target.close()

    def _prefix(self, target: Target) -> str:
        return xid_prefix(*self._names, target.name)

    def _on_all(self, action: Callable[[Target], Any], targets: Sequence[Target]) -> list[Any]:
        """Work on the targets side by side. Returns or raises only when all have finished."""

        def act(target: Target) -> Any:
            with arising_at(target.sinks):
                return action(target)

        others = [self._pool.submit(act, target) for target in targets[1:]]
        try:
            first = [act(target) for target in targets[:1]]
        finally:
            wait(others)
        return first + [other.result() for other in others]

    def together(self, lacking: frozenset[str]) -> frozenset[str]:
        """Those of the sinks that lack a block which take it in the next commit."""
        first = next(target for target in self.targets if lacking.intersection(target.sinks))
        # A target that catches up without the decider has nobody to agree with.
        return lacking if first is self.targets[0] else lacking.intersection(first.sinks)

    def render(self, delivery: Delivery) -> dict[Target, Any]:
        targets = [target for target in self.targets if delivery.sinks.intersection(target.sinks)]
        rendered = dict(zip(targets, self._on_all(lambda target: target.render(delivery), targets), strict=True))
        reach(Point.RENDERED)
        return rendered

    def commit(
        self, delivery: Delivery, rendered: dict[Target, Any] | None = None, early: EarlyWrite | None = None
    ) -> Checkpoints:
        """Returns the new checkpoints, or none if an early write was given up. After an error, call `recover`."""
        rendered = rendered or self.render(delivery)
        decider, *others = rendered
        checkpoints, letter_note = self._decide(
            delivery, [decider, *(one for one in others if not one.follows)], rendered, early
        )
        for follower in (other for other in others if other.follows):
            with arising_at(follower.sinks), ExitStack() as undo:
                undo.callback(follower.abort)
                follower.begin(None)
                checkpoints |= follower.claim(delivery, self.epoch)
                follower.stage(rendered[follower])
                checkpoints |= follower.note(rendered[follower], letter_note) if letter_note else {}
                reach(Point.FOLLOWER_STAGED)
                follower.commit()
                reach(Point.FOLLOWER_COMMITTED)
        return checkpoints

    def _decide(
        self, delivery: Delivery, targets: list[Target], rendered: dict[Target, Any], early: EarlyWrite | None
    ) -> tuple[Checkpoints, DeadLetterNote | None]:
        (decider, *branches), lenient, letter_note = targets, delivery.bad_rows.lenient, None
        # Another target may yet reject one of a branch's rows, or a post task write to it.
        waits = lenient or self.before_decision is not None

        def stage(target: Target) -> Checkpoints:
            if target is decider:
                # Before its turn a row may fail only for want of an earlier block, which makes it no bad row.
                target.stage(rendered[target], find_bad_rows=early is None)
                reach(Point.DECIDER_STAGED)
                return {}
            target.begin(f"{self._prefix(target)}{self.epoch}-{delivery.number}")
            claimed = target.claim(delivery, self.epoch)
            target.stage(rendered[target])
            reach(Point.BRANCH_STAGED)
            if not waits:
                prepare(target)
            return claimed

        def prepare(branch: Target) -> None:
            branch.prepare()
            reach(Point.BRANCH_PREPARED)

        def finish(branch: Target) -> None:
            branch.commit()
            reach(Point.BRANCH_COMMITTED)

        with ExitStack() as undo:
            for target in targets:
                undo.callback(target.abort)
            self._on_all(lambda target: target.preload(rendered[target]), targets)
            # 1. Hold the decider's checkpoint, so that no recovery can pass until this block is decided.
            with arising_at(decider.sinks):
                decider.begin(None)
                checkpoints = {} if early else dict(decider.claim(delivery, self.epoch))
            # 2. Write everywhere, and prepare the branches.
            for claimed in self._on_all(stage, targets):
                checkpoints |= claimed
            while delivery.bad_rows.new and any(self._on_all(lambda one: one.restage(rendered[one]), targets)):
                pass
            if early:
                if not early.wait_for_turn():
                    return {}, None
                checkpoints |= decider.claim(delivery, self.epoch, ordered=early.ordered)
            if letter_note := delivery.bad_rows.store():
                for target in targets:
                    checkpoints |= target.note(rendered[target], letter_note)
            if self.before_decision is not None:
                self.before_decision(delivery, {target: rendered[target] for target in targets})
            if waits:
                self._on_all(prepare, branches)
            reach(Point.BEFORE_DECISION)
            undo.pop_all()
        try:
            # 3. Decide. If the reply is lost the outcome is unknown, so the branches must stay prepared.
            try:
                with arising_at(decider.sinks):
                    decider.commit()
            except BadRow:  # A deferred constraint: a clear no, after which the service stops without a recovery.
                self._on_all(lambda branch: branch.abort(), branches)
                raise
            reach(Point.DECIDED)
            # 4. Commit every branch before the next block begins.
            self._on_all(finish, branches)
        finally:
            for target in targets:
                target.release()
        return checkpoints, letter_note

    def recover(self, at_least: int = 0) -> Checkpoints:
        """Shut out earlier workers, settle what they left in doubt, and return the checkpoints."""
        decider, *branches = self.targets
        # 1. From here on no earlier epoch can decide, so what the decider says now is final.
        with arising_at(decider.sinks):
            decided = decider.fence(at_least)
        self.epoch = max((checkpoint.epoch for checkpoint in decided.values()), default=at_least)
        reach(Point.FENCED)

        def settle(branch: Target) -> Checkpoints:
            # 2. Only now list the branch's transactions: a list made earlier could miss the decided one.
            for xid in self._in_doubt(branch):
                reach(Point.LISTED)
                self._settle(branch, xid, decided)
                reach(Point.SETTLED)
            if left := self._in_doubt(branch):
                raise Unavailable(f"{branch.name} still holds {left[0]} for the worker that prepared it")
            # 3. Raise the branch's epoch too, so that a frozen worker cannot even prepare when it wakes.
            return branch.fence(self.epoch)

        checkpoints = dict(decided)
        try:
            for found in self._on_all(settle, branches):
                checkpoints |= found
        except Superseded:
            # A later worker raises the decider's epoch before it prepares. Else the decider was restored.
            epochs = (self._epoch_and_block(one, xid)[0] for one in branches for xid in self._in_doubt(one))
            latest = max(epochs, default=0)
            if latest <= max((checkpoint.epoch for checkpoint in decider.checkpoints().values()), default=latest):
                raise
            return self.recover(latest + 1)
        highest = max((checkpoint.epoch for checkpoint in checkpoints.values()), default=self.epoch)
        if highest > self.epoch:
            if at_least:
                raise Superseded("another worker is recovering the targets")
            return self.recover(highest + 1)  # A target that used to advance alone has counted further.
        reach(Point.VERIFIED)
        return checkpoints

    def _in_doubt(self, branch: Target) -> list[str]:
        return [xid for xid in branch.in_doubt() if xid.startswith(self._prefix(branch))]

    def _epoch_and_block(self, branch: Target, xid: str) -> tuple[int, int]:
        epoch, number = xid.removeprefix(self._prefix(branch)).split("-")
        return int(epoch), int(number)

    def _settle(self, branch: Target, xid: str, decided: Checkpoints) -> None:
        epoch, number = self._epoch_and_block(branch, xid)
        if not decided:
            raise undecidable(branch, xid, self.targets[0].name)
        if epoch >= self.epoch:
            raise Superseded("another worker has taken over the targets")
        commit = any(c.decided_by == epoch and c.has(number) for c in decided.values())
        branch.recover(xid, commit=commit)
        outcome = "committing" if commit else "rolling back"
        log.info("%s: block %d was in doubt in %s; %s", self._service, number, branch.name, outcome)

    def check_settled(self, lost_decider: str) -> None:
        """For branches whose decider is gone: raise if any of them still needs it."""
        for branch in self.targets:
            for xid in self._in_doubt(branch):
                raise undecidable(branch, xid, lost_decider)


def undecidable(branch: Target, xid: str, decider: str) -> Diverged:
    return Diverged(
        f"{branch.name} holds the prepared transaction {xid}, and the checkpoint in {decider} that decides it is gone",
        f"Bring {decider} back, or settle the transaction by hand as docs/guarantees.md describes.",
    )
