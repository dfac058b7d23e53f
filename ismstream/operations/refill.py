"""`task resend --refill`: makes sure that a sink can be filled from block 1, and takes its checkpoint back."""

from contextlib import closing

from ismstream.config.project import Project
from ismstream.databases.pool import Databases
from ismstream.model.errors import WrongCall
from ismstream.sinks.commit.startup import check_owner, table_targets
from ismstream.sinks.table.sink import TableSink
from ismstream.state.records import Task
from ismstream.state.store import State


def prepare_refill(project: Project, state: State, task: Task, sink: str) -> None:
    name = task.service
    otherwise = (
        f"Take the sink out of {name}, and give it a topic config of its own, which reads the source from its start."
        if len(project.services[name].sinks) > 1
        else f"Read the source from its start: run `ismstream task abort {name}`, then `ismstream task start {name}`."
    )
    if project.services[name].sinks[sink].topic:
        raise WrongCall(f"the sink {sink} writes to a topic, which cannot be refilled", otherwise)
    if not state.ledger.is_whole(task.id, task.last_block):
        raise WrongCall("the ledger no longer has all blocks (ledger_retention), so rows would be missing", otherwise)
    with closing(Databases(writing=True)) as databases:
        for target in table_targets(project, name, [sink], databases):
            if (checkpoint := target.checkpoints().get(sink)) is None or not checkpoint.block:
                continue
            check_owner(task, name, target, sink, checkpoint)
            member = target.members[sink]
            if not (isinstance(member, TableSink) and member.fixed_name):
                raise WrongCall(
                    f"{target.name} still has the checkpoint of {sink}, and its tables cannot be told to be empty",
                    f"If they are, delete the row with service = '{name}' and sink = '{sink}' from the checkpoint "
                    "table, and run this again.",
                )
            target.rewind(sink, member.fixed_name)
