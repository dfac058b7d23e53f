"""`ismstream task`: commands that a running project follows within a second, and a stopped one at its start."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from ismstream.cli.common import ServiceName, project_of
from ismstream.errors import WrongCall

if TYPE_CHECKING:
    from ismstream.state.control import Control
    from ismstream.state.records import Task

app = typer.Typer(help="Control and repair a service's task.", no_args_is_help=True)
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask.")]


@contextmanager
def _control(context: typer.Context, service: str) -> Iterator[tuple["Control", "Task", list[str]]]:
    from ismstream.state.store import State

    project = project_of(context, [service])
    with State(project.settings) as state:
        task = state.existing_tasks().get(service)
        if task is None:
            raise WrongCall(f"{service} has never run", "Start it with `ismstream run`.")
        yield state.control, task, list(project.services[service].sinks)


@app.command()
def resume(context: typer.Context, service: ServiceName, yes: Yes = False) -> None:
    """Go on after an error, with the configuration as it is now."""
    with _control(context, service) as (control, task, _):
        control.resume(task)
    print(f"{service} is resumed")


@app.command()
def resend(
    context: typer.Context,
    service: ServiceName,
    from_source: Annotated[
        bool, typer.Option("--from-source", help="Read the rows again, even if Kafka has them.")
    ] = False,
    accept: Annotated[bool, typer.Option("--accept-changes", help="Take the rows as the source has them now.")] = False,
    refill: Annotated[str | None, typer.Option(metavar="SINK", help="Fill an emptied target from block 1.")] = None,
    yes: Yes = False,
) -> None:
    """Send the blocks that are not applied yet again, and resume."""
    with _control(context, service) as (control, task, sinks):
        if refill is not None and refill not in sinks:
            raise WrongCall(f"{service} has no sink {refill}; it has {', '.join(sinks)}")
        first = control.resend(task, sinks, "accept" if accept else "source" if from_source else "topic", refill)
    pending = (
        f"blocks {first} to {task.last_block} are sent again" if first <= task.last_block else "no block is pending"
    )
    print(f"{service} is resumed; {pending}")


@app.command()
def skip(context: typer.Context, service: ServiceName, block: int, yes: Yes = False) -> None:
    """Give a block up, so that its rows reach no further target, and resume."""
    with _control(context, service) as (control, task, sinks):
        if not yes and sys.stdin.isatty():
            typer.confirm(f"The rows of block {block} will never be delivered. Go on?", abort=True)
        control.skip(task, sinks, block)
    print(f"{service} is resumed without block {block}")
