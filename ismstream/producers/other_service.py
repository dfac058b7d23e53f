"""Lets a new task wait for another service."""

from contextlib import closing
from dataclasses import replace

from ismstream.config.kinds import SOURCES
from ismstream.config.loader import read_project
from ismstream.model.errors import Misconfigured
from ismstream.producers.source import SourceContext


def has_delivered_all(context: SourceContext, name: str) -> bool:
    """Its source is asked, since its own last report may be older than what the caller has seen."""
    assert context.holder is not None
    project = context.project if name in context.project.services else read_project(context.project.folder)
    if (service := project.services.get(name)) is None:
        raise Misconfigured(f"source.wait_for names {name}, which is no service that can run", "Correct or remove it.")
    task = context.holder.state.existing_tasks().get(name)
    if task is None or task.position is None or min(task.applied(service.sinks)) < task.last_block:
        return False
    other = replace(context, project=project, name=name, holder=None)
    with closing(SOURCES.load(service.source.follow)(other)) as source:
        remaining = source.remaining(task.position)
    return remaining is not None and not remaining.rows
