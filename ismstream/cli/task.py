"""`ismstream task`: commands that a running project follows within a second, and a stopped one at its start."""

from typing import Annotated

import typer

from ismstream.cli.common import ServiceName, Yes, confirm, task_of

app = typer.Typer(help="Control and repair a service's task.", no_args_is_help=True)


@app.command()
def resume(context: typer.Context, service: ServiceName, yes: Yes = False) -> None:
    """Go on after an error, with the configuration as it is now."""
    with task_of(context, service) as (_, state, task):
        state.control.resume(task)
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
    with task_of(context, service) as (project, state, task):
        project.sinks(service, [refill] if refill else None)
        sinks = project.sinks(service, None)
        first = state.control.resend(task, sinks, "accept" if accept else "source" if from_source else "topic", refill)
    pending = (
        f"blocks {first} to {task.last_block} are sent again" if first <= task.last_block else "no block is pending"
    )
    print(f"{service} is resumed; {pending}")


@app.command()
def skip(context: typer.Context, service: ServiceName, block: int, yes: Yes = False) -> None:
    """Give a block up, so that its rows reach no further target, and resume."""
    with task_of(context, service) as (project, state, task):
        confirm(f"The rows of block {block} will never be delivered.", yes)
        state.control.skip(task, project.sinks(service, None), block)
    print(f"{service} is resumed without block {block}")
