"""`ismstream service rename`: hands a task and its checkpoints to the new name of its topic config."""

from collections.abc import Iterator
from contextlib import closing, nullcontext
from dataclasses import replace

from ismstream.config.project import Project
from ismstream.databases.pool import Databases
from ismstream.model.errors import WrongCall
from ismstream.operations.removal import clear_kafka, has_kafka, removable
from ismstream.sinks.kinds import targets_of
from ismstream.sinks.target import TargetContext
from ismstream.state.audit import AuditEvent
from ismstream.state.store import State
from ismstream.supervisor.clusters import configured_cluster, reached_cluster


def rename_service(project: Project, state: State, old: str, new: str, caller: str) -> Iterator[str]:
    """The task is renamed last, so that a rename that was cut short can be repeated.

    A block in doubt is named after the task, so the first recovery under the new name settles it.
    """
    if project.has_topic_config(old):
        raise WrongCall(f"topics/ still has a file for {old}", "Rename the file first.")
    service = project.service(new)
    task, unused = removable(project, state, old), state.tasks.all().get(new)
    if unused and (unused.last_block or unused.due.jobs or any(at.seen_at for at in unused.sinks.values())):
        raise WrongCall(f"{new} has a task of its own", f"Stop it, and run `ismstream service remove {new}` first.")
    if set(service.sinks) != set(task.sinks):
        raise WrongCall(f"{old} had the sinks {', '.join(task.sinks)}", f"Give {new} the same, and change them later.")
    former, sinks = replace(project, services={old: service}), list(service.sinks)
    with (
        closing(Databases(writing=True)) as databases,
        reached_cluster(project) if has_kafka(project) else nullcontext(configured_cluster(project)) as cluster,
    ):
        contexts = (
            TargetContext(one, name, databases, task, state, cluster) for one, name in ((former, old), (project, new))
        )
        targets = (targets_of(context, [*sinks, *service.task_systems]) for context in contexts)
        for before, after in zip(*targets, strict=True):
            with closing(before), closing(after):
                before.hand_over(after, task.id)
        yield from clear_kafka(cluster, task) if has_kafka(project) else ()
    state.control.rename(task, new, unused)
    state.control.resend(state.tasks.get(new), sinks, "source")
    state.audit.record(AuditEvent(caller, new, "service rename", f"from {old}"))
    yield f"{new} goes on where {old} was"
