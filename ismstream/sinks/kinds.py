"""Finds the class for each sink in the table of targets."""

from collections.abc import Sequence

from ismstream.config.kinds import TARGETS
from ismstream.config.service import is_sink
from ismstream.model.errors import WrongTask
from ismstream.sinks.checkpoint import Checkpoint
from ismstream.sinks.target import Target, TargetContext
from ismstream.state.records import Task


def _kind(context: TargetContext, sink: str) -> str:
    """Post tasks that join the commit have their checkpoint in a database."""
    return context.service.sinks[sink].kind if is_sink(sink) else "table"


def target_class(context: TargetContext, sink: str) -> type[Target]:
    kind: type[Target] = TARGETS.load(_kind(context, sink))
    return kind


def targets_of(context: TargetContext, sinks: Sequence[str]) -> list[Target]:
    kinds = {sink: _kind(context, sink) for sink in sinks}
    groups = (
        [sink for sink in sinks if kinds[sink] == kind] for kind in dict.fromkeys([*TARGETS.built_in, *kinds.values()])
    )
    return [target for group in groups if group for target in target_class(context, group[0]).for_sinks(context, group)]


def check_owner(task: Task | None, service: str, target: Target, sink: str, checkpoint: Checkpoint) -> None:
    if task is None or checkpoint.task != task.id:
        raise WrongTask(
            f"{target.name} holds the checkpoint of another task for {service}, sink {sink}, at serial "
            f"{checkpoint.serial}: the state database was lost or replaced, or two projects share a prefix",
            f"Give each project its own `prefix`, or restore the state database. Or, once all targets stand there, "
            f"set start_after: {checkpoint.serial or 0} and delete the rows with service = '{service}' from the "
            "target's checkpoint table.",
        )
