"""Opens a lane's targets: chooses the decider, recovers, and checks the checkpoints against the ledger."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from ismstream.config.service import is_sink
from ismstream.model.errors import Diverged, Misconfigured, arising_at
from ismstream.sinks.bad_rows import DeadLetterStore
from ismstream.sinks.checkpoint import Checkpoint, Checkpoints, tokens_in
from ismstream.sinks.commit.coordinator import BeforeDecision, Coordinator
from ismstream.sinks.file.target import FileTarget
from ismstream.sinks.kinds import check_owner, target_class, targets_of
from ismstream.sinks.ledger_check import check_against_ledger
from ismstream.sinks.table.target import TableTarget
from ismstream.sinks.target import Target, TargetContext
from ismstream.state.records import Plan, Progress

log = logging.getLogger("ismstream")


def _of_each(targets: Sequence[Target], ask: Callable[[Target], Any]) -> dict[Target, Any]:
    found = {}
    for target in targets:
        with arising_at(target.sinks):
            found[target] = ask(target)
    return found


def decider_first(targets: Sequence[Target]) -> list[Target]:
    """The decider is the one target that cannot prepare, or else the first."""
    reasons = _of_each(targets, lambda target: target.cannot_prepare()) if len(targets) > 1 else {}
    unable = [reason for reason in reasons.values() if reason]
    if len(unable) > 1:
        for_tasks = any(reason and not any(map(is_sink, target.sinks)) for target, reason in reasons.items())
        raise Misconfigured(
            f"the targets cannot commit together: {'; '.join(unable)}",
            "All but one must be able to prepare. Or set "
            + (
                "afterwards: true on the post tasks."
                if for_tasks
                else "commit: {two_phase: false}, and each advances alone."
            ),
        )
    return sorted(targets, key=lambda target: not reasons.get(target))


class LaneStartup:
    """Brings a lane's targets to a state in which the next block can be committed. It runs after every error too."""

    def __init__(self, context: TargetContext, sinks: Sequence[str]) -> None:
        assert context.state is not None and context.task is not None
        self._context = context
        self._project = context.project
        self._state = context.state
        self._task = context.task
        self._sinks = sinks
        self._service = context.service

    def _coordinator(self, targets: Sequence[Target], before_decision: BeforeDecision | None = None) -> Coordinator:
        return Coordinator(self._project.settings.prefix, self._task.service, self._task.id, targets, before_decision)

    def open(
        self, dead_letters: DeadLetterStore, before_decision: BeforeDecision | None = None, *, to_pause: bool = False
    ) -> tuple[Coordinator, Checkpoints]:
        """`to_pause` shuts out parallel workers too, and takes no interest in whether a block could be written."""
        task = self._task
        # What is in doubt is settled first, as far as the targets are up, and by the decider that it had.
        if task.plan.targets and len(task.plan.targets) > 1:
            self._settle(task.plan.targets)
        every = targets_of(self._context, [*self._sinks, *self._service.task_systems])
        targets = decider_first([target for target in every if not target.follows])
        plan = [(target.name, list(target.sinks)) for target in targets] if len(self._service.lanes) == 1 else None
        targets += [target for target in every if target.follows]
        coordinator = self._coordinator(targets, before_decision)
        try:
            self._join(targets)
            catch_up = task.plan.catch_up or (plan != task.plan.targets and task.last_block > 0)
            if plan != task.plan.targets:
                self._state.tasks.store_plan(task.id, plan, catch_up=catch_up)
            checkpoints = coordinator.recover() if to_pause else self._recover(coordinator)
            dead_letters.confirm(
                tokens_in(checkpoints), {sink: at.block for sink, at in checkpoints.items()}, startup=True
            )
            self._check(checkpoints, catch_up)
            # A job's pre task may make the table.
            _of_each(targets if self._service.kind == "deferred" and not to_pause else (), lambda one: one.check())
        except BaseException:
            coordinator.close()
            raise
        return coordinator, checkpoints

    def _join(self, targets: Sequence[Target]) -> None:
        """See to it that everything that commits has a checkpoint."""
        task, found = self._task, _of_each(targets, lambda target: target.checkpoints())
        for target, checkpoints in found.items():
            for sink, checkpoint in checkpoints.items():
                check_owner(task, task.service, target, sink, checkpoint)
        # A new sink must not get its first checkpoint from a state database that is older than the other targets.
        if any(not task.sinks[sink].seen_at for sink in self._sinks):
            own = {sink: found[one][sink] for one in targets for sink in one.sinks if sink in found[one]}
            check_against_ledger(self._context, own)
        for target in targets:
            for sink in filter(is_sink, target.sinks):
                former = task.sinks[sink].former
                # A backup from before the rename has the former name again.
                is_due = not task.sinks[sink].seen_at or sink not in found[target]
                if former in found[target] and former not in self._service.sinks and is_due:
                    target.rename(str(former), sink)
                elif sink not in found[target]:
                    with arising_at([sink]):
                        target.join(sink, self._first_checkpoint(target, sink))
            target.complete_decided()
        planned = {name for _, names in task.plan.targets or () for name in names}
        for target in targets:
            for name in (name for name in target.sinks if not is_sink(name)):
                if name not in found[target] or name not in planned:
                    self._join_tasks(targets, target, name)

    def _join_tasks(self, targets: Sequence[Target], target: Target, name: str) -> None:
        """Post tasks begin where the sinks are, also if the database has had some before."""
        found = {one: one.checkpoints() for one in targets}
        standing = [found[one][sink] for one in targets for sink in filter(is_sink, one.sinks)]
        furthest = replace(max(standing, key=lambda checkpoint: checkpoint.block), letters=())
        if name not in found[target]:
            target.join(name, furthest)
        elif found[target][name].block < furthest.block:
            target.join("@", furthest)
            target.rename("@", name)

    def _recover(self, coordinator: Coordinator) -> Checkpoints:
        if self._service.parallel is None:
            return coordinator.recover()
        # Parallel workers share an epoch. With one target, nothing can be in doubt.
        [target] = coordinator.targets
        found = target.checkpoints()
        coordinator.epoch = found[self._sinks[0]].epoch
        return {sink: found[sink] for sink in target.sinks}

    def _settle(self, plan: Plan) -> None:
        targets = {system: self._former_target(system, sinks) for system, sinks in plan}
        for system in (system for system, target in targets.items() if target is None):
            log.warning("%s: the former target %s is not checked for prepared transactions", self._task.service, system)
        with closing(self._coordinator(list(filter(None, targets.values())))) as coordinator:
            if decider := targets[plan[0][0]]:
                decider.sinks = self._stored_names(decider)
                coordinator.recover()
            else:
                coordinator.check_settled(plan[0][0])

    def _stored_names(self, decider: Target) -> tuple[str, ...]:
        """A decider that was restored may have a renamed sink's checkpoint under the other of its two names."""
        other: dict[str, str] = {}
        for sink, progress in self._task.sinks.items():
            other |= {sink: progress.former, progress.former: sink} if progress.former else {}
        if other.keys().isdisjoint(decider.sinks):
            return decider.sinks
        with arising_at(decider.sinks):
            found = decider.checkpoints()
        return tuple(other[one] if one not in found and other.get(one) in found else one for one in decider.sinks)

    def _former_target(self, name: str, sinks: Sequence[str]) -> Target | None:
        """A system's target can be made although its sinks are gone from the configuration."""
        context, settings = self._context, self._project.settings
        if settings.is_store(name):
            return FileTarget(context, name, sinks[0])
        if settings.is_database(name):
            return TableTarget(context, name, sinks)
        present = targets_of(context, [sink for sink in sinks if sink in self._service.sinks])
        return next((target for target in present if target.name == name), None)

    def _first_checkpoint(self, target: Target, sink: str) -> Checkpoint:
        task, progress = self._task, self._task.sinks[sink]
        if progress.seen_at and progress.block:
            raise Diverged(
                f"{target.name} has lost the checkpoint of the sink {sink}, which was at serial {progress.serial}",
                "Restore it or correct the system's URL. If the table is empty too, fill it again with "
                f"`ismstream task resend {task.service} --refill {sink}`.",
            )
        if progress.block:
            self._state.tasks.note_no_history(task.id, sink)
            log.warning(
                "%s: the new sink %s begins after serial %s, where the others are, and so lacks the earlier rows",
                task.service,
                sink,
                progress.serial,
            )
        return Checkpoint(task.id, progress.block, progress.serial)

    def _check(self, checkpoints: Checkpoints, catch_up: bool) -> None:
        task = self._task
        check_against_ledger(self._context, checkpoints)
        progress = {sink: Progress(checkpoints[sink].block, checkpoints[sink].serial) for sink in self._sinks}
        # The task was read before the checkpoints, so only a target that has gone back can be behind it.
        restored = [sink for sink, now in progress.items() if task.sinks[sink].block > now.block]
        for sink in restored if self._service.backfills_changes else ():
            self._state.control.note_gone_back(task, sink, progress[sink].block)
        self._state.tasks.report_progress(task.id, progress, back=bool(restored))
        leading = {
            at.block
            for sink, at in checkpoints.items()
            if not (is_sink(sink) and target_class(self._context, sink).follows)
        }
        if leading and leading != {max(checkpoint.block for checkpoint in checkpoints.values())} and not catch_up:
            stands = ", ".join(f"{sink} at block {checkpoint.block}" for sink, checkpoint in checkpoints.items())
            raise Diverged(
                f"the targets disagree ({stands}): a decided transaction was rolled back by hand, or a target was "
                "restored from a backup",
                f"`ismstream task resend {task.service}` lets those that are behind catch up.",
            )
