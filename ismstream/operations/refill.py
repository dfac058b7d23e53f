"""`task resend --refill`: makes sure that a sink can be filled from block 1, and takes its checkpoint back."""

from contextlib import closing

from ismstream.config.project import Project
from ismstream.databases.pool import Databases
from ismstream.model.errors import WrongCall
from ismstream.sinks.kinds import check_owner
from ismstream.sinks.table.sink import TableSink
from ismstream.sinks.table.target import TableTarget
from ismstream.sinks.target import TargetContext
from ismstream.state.records import Task
from ismstream.state.store import State


def prepare_refill(project: Project, state: State, task: Task, sink: str) -> None:
    name = task.service
    otherwise = (
        f"Take the sink out of {name}, add it again under a new name, and run `ismstream backfill {name}`."
        if len(project.services[name].sinks) > 1 and project.services[name].can_backfill
        else f"Take the sink out of {name}, and give it a topic config of its own, which reads from the start."
        if len(project.services[name].sinks) > 1
        else f"Read the source from its start: run `ismstream task abort {name}`, then `ismstream task start {name}`."
    )
    if (kind := project.services[name].sinks[sink].kind) not in ("table", "file"):
        raise WrongCall(f"the sink {sink} writes to a {kind}, which cannot be refilled", otherwise)
    if not state.ledger.is_whole(task.id, task.last_block):
        raise WrongCall("the ledger no longer has all blocks (ledger_retention), so rows would be missing", otherwise)
    with closing(Databases(writing=True)) as databases:
        for target in TableTarget.for_sinks(TargetContext(project, name, databases), [sink]):
            checkpoint, member = target.checkpoints().get(sink), target.members[sink]
            if checkpoint is None and isinstance(member, TableSink) and member.fixed_name and not member.config.key:
                target.rewind(sink, member.fixed_name)  # Only to see that it is empty.
            if checkpoint is None or not checkpoint.block:
                continue
            check_owner(task, name, target, sink, checkpoint)
            if not (isinstance(member, TableSink) and member.fixed_name):
                raise WrongCall(
                    f"{target.name} still has the checkpoint of {sink}, and its tables cannot be told to be empty",
                    f"If they are, delete the row with service = '{name}' and sink = '{sink}' from the checkpoint "
                    "table, and run this again.",
                )
            target.rewind(sink, member.fixed_name)
