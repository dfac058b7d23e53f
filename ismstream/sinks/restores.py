"""Notices that a database target was restored from a backup while no block was due."""

import logging
from contextlib import suppress

from ismstream.config.project import Project
from ismstream.databases.pool import Databases
from ismstream.model.errors import IsmError
from ismstream.sinks.table.target import TableTarget
from ismstream.sinks.target import TargetContext
from ismstream.state.records import Task, lane_origin
from ismstream.worker.context import Context

log = logging.getLogger("ismstream")
_SECONDS = 5.0
_PAUSE = 0.2  # after each service, so that hundreds of them cost no more than a few
_CAUSE = "a target's checkpoint has gone back"


def has_gone_back(project: Project, task: Task, databases: Databases) -> bool:
    """The task must have been read first, since a checkpoint is ahead of what was reported of it."""
    reported = {sink: at.block for sink, at in task.sinks.items() if at.seen_at and at.block}
    sinks = [sink for sink in project.services[task.service].sinks if sink in reported]
    for target in TableTarget.for_sinks(TargetContext(project, task.service, databases), sinks):
        found = target.checkpoints()
        if any(sink not in found or found[sink].block < reported[sink] for sink in target.sinks):
            return True
    return False


def watch_targets(context: Context, databases: Databases) -> None:
    """Has the workers of such a service begin again, with the recovery that sorts it out."""
    while not context.stop.wait(_SECONDS):
        for name in list(context.services):
            task = context.tasks.get(name)
            project = task and context.project_for(task)
            if not (task and project) or task.problems or task.mode != "running":
                continue
            if task.plan.catch_up and len(project.services[name].lanes) == 1:  # Only a single lane ever ends that.
                continue
            with suppress(IsmError):  # A server that is down shows as soon as there is a row for it.
                lanes = [lane_origin(lane) for lane in project.services[name].lanes]
                if has_gone_back(project, task, databases) and context.state.control.restart_workers(
                    task, lanes, _CAUSE
                ):
                    log.warning("%s: %s", name, _CAUSE)
            if context.stop.wait(_PAUSE):
                return
