"""Holds checkpoints against the ledger, which finds a state database that is older than a target."""

from ismstream.model.errors import WrongTask
from ismstream.sinks.checkpoint import Checkpoints
from ismstream.sinks.target import TargetContext


def check_against_ledger(context: TargetContext, checkpoints: Checkpoints) -> None:
    state, task = context.state, context.task
    assert state is not None and task is not None
    last_block = state.tasks.get(task.service).last_block  # Before the entries, which only grow.
    for sink, checkpoint in checkpoints.items():
        entry = state.ledger.get(task.id, checkpoint.block)
        unknown = entry is None and checkpoint.block > last_block
        if unknown or (entry is not None and not entry.is_marked_by(checkpoint.bounds)):
            raise WrongTask(
                f"the sink {sink} has applied a block {checkpoint.block}, up to serial {checkpoint.serial}, that "
                "the ledger does not have: the state database is older than the target, or a copy of the project "
                "writes there too. Dead letters that were made since a backup are gone with it",
                _remedy(context),
            )


def _remedy(context: TargetContext) -> str:
    name, service, anew = context.name, context.service, "begin a new task as docs/guarantees.md describes"
    if service.can_backfill:
        return (
            f"Restore a newer one. Or let `ismstream verify {name}` list the rows that the target lacks, and "
            f"{anew}. `ismstream backfill` can then fill a table with a key."
        )
    go_on = "retry the jobs that have failed" if service.kind == "batch" else f"run `ismstream task resume {name}`"
    return f"Restore a newer one, and {go_on}. Or {anew}."
