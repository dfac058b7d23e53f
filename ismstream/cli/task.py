"""`ismstream task`: commands that a running project follows within a second, and a stopped one at its start."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from ismstream.cli.common import ServiceName, Yes, caller, confirm, printable, project_of
from ismstream.model.errors import WrongCall

if TYPE_CHECKING:
    from datetime import date

    from ismstream.operations.control import Change, Operator

app = typer.Typer(help="Control and repair a service's task.", no_args_is_help=True)
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only show what it would do.")]
_PATIENCE = 60


@contextmanager
def _operator(context: typer.Context, service: str, *, has_run: bool = False) -> Iterator["Operator"]:
    from ismstream.operations.control import Operator
    from ismstream.state.store import State

    project = project_of(context, [service])
    with State(project.settings) as state:
        if has_run and service not in state.existing_tasks():
            raise WrongCall(f"{service} has never run", "Start it with `ismstream run`.")
        yield Operator(project, state, service, caller())


def _change(
    context: typer.Context,
    service: str,
    change: "Change",
    yes: bool,
    dry_run: bool,
    serial: int | None = None,
    day: "date | None" = None,
) -> None:
    with _operator(context, service) as operator:
        print(printable(operator.preview(change, serial, day).text), flush=True)
        if not dry_run:
            confirm("", yes)
            print(operator.change(change, _PATIENCE, serial, day))


@app.command()
def start(context: typer.Context, service: ServiceName, yes: Yes = False) -> None:
    """Begin a new task after an abort."""
    with _operator(context, service) as operator:
        print(operator.start())


@app.command()
def pause(context: typer.Context, service: ServiceName, yes: Yes = False) -> None:
    """Stop between two blocks, and wait until none is in doubt."""
    with _operator(context, service) as operator:
        print(operator.pause(_PATIENCE))


@app.command()
def resume(context: typer.Context, service: ServiceName, yes: Yes = False) -> None:
    """Go on after a pause or an error."""
    with _operator(context, service, has_run=True) as operator:
        print(operator.resume())


@app.command()
def adopt(context: typer.Context, service: ServiceName, yes: Yes = False) -> None:
    """Keep the position although the project has moved or its source looks like another, and resume."""
    with _operator(context, service, has_run=True) as operator:
        confirm("No row at or below the position will be delivered.", yes)
        print(operator.adopt())


@app.command()
def abort(context: typer.Context, service: ServiceName, yes: Yes = False, dry_run: DryRun = False) -> None:
    """Stop and forget the position. A later start begins at start_after."""
    _change(context, service, "abort", yes, dry_run)


@app.command()
def reset(context: typer.Context, service: ServiceName, yes: Yes = False, dry_run: DryRun = False) -> None:
    """Go back to serial 0 of today."""
    _change(context, service, "reset", yes, dry_run)


@app.command("set-serial")
def set_serial(
    context: typer.Context, service: ServiceName, serial: int, yes: Yes = False, dry_run: DryRun = False
) -> None:
    """While paused: go on with the first row above this serial."""
    _change(context, service, "set-serial", yes, dry_run, serial)


@app.command("set-date")
def set_date(
    context: typer.Context,
    service: ServiceName,
    day: Annotated[str, typer.Argument(metavar="YYYYMMDD")],
    yes: Yes = False,
    dry_run: DryRun = False,
) -> None:
    """While paused: go on with this business date, at the same serial."""
    from ismstream.model.dates import read_date

    try:
        read = read_date(day)
    except ValueError as error:
        raise WrongCall(f"the date: {error}") from None
    _change(context, service, "set-date", yes, dry_run, day=read)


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
    with _operator(context, service, has_run=True) as operator:
        print(operator.resend("accept" if accept else "source" if from_source else "topic", refill))


@app.command()
def skip(context: typer.Context, service: ServiceName, block: int, yes: Yes = False) -> None:
    """Give a block up, so that its rows reach no further target, and resume."""
    with _operator(context, service, has_run=True) as operator:
        confirm(f"The rows of block {block} will never be delivered.", yes)
        print(operator.skip(block))
