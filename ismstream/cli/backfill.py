"""`ismstream backfill`, and the repair that follows `verify --repair`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from ismstream.cli.common import ServiceName, Sinks, Tables, Yes, caller, confirm, printable, progress_bar, project_of
from ismstream.model.counted import counted

if TYPE_CHECKING:
    from ismstream.operations.backfill.requests import BackfillRequests, Planned

Rate = Annotated[int | None, typer.Option(min=1, max=10**9, metavar="ROWS", help="Read at most so many a second.")]


def backfill(
    context: typer.Context,
    service: ServiceName,
    sinks: Sinks = None,
    tables: Tables = None,
    where: Annotated[str | None, typer.Option(metavar="EXPR", help="Only these rows, as in a sink's `where`.")] = None,
    rate: Rate = None,
    yes: Yes = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what it would do.")] = False,
    cancel: Annotated[bool, typer.Option("--cancel", help="End the backfill or repair that is under way.")] = False,
) -> None:
    """Read the source again into sinks that lack it, while the service goes on. Waits until it is done."""
    from ismstream.operations.backfill.requests import BackfillRequests
    from ismstream.state.store import State

    project = project_of(context)
    with State(project.settings) as state:
        requests = BackfillRequests(project, state, service, caller())
        if cancel:
            print(requests.cancel())
        elif (latest := requests.latest()) and latest.state == "running" and not (sinks or tables or where or dry_run):
            print(f"a {latest.kind} is under way, so this only waits for it", flush=True)
            _wait(requests)
        else:
            with progress_bar() as show:
                planned = requests.plan(sinks or (), tables or (), where, rate, show)
            print(printable(planned.text), flush=True)
            if not dry_run:
                carry_out(requests, planned, yes)
                planned.require_whole()


def carry_out(requests: "BackfillRequests", planned: "Planned", yes: bool, *, quietly: bool = False) -> None:
    if planned.id:
        confirm("", yes)
        requests.start(planned.id)
        _wait(requests, quietly=quietly)


def _wait(requests: "BackfillRequests", *, quietly: bool = False) -> None:
    with progress_bar() as show:
        done = requests.wait(lambda now: show(f"{now.table or 'applying'}: {now.rows:,} of {now.total:,}", now.share))
    line = f"the {done.kind} is done: {counted(done.rows, 'row')} read in {done.seconds:g} s"
    print(line, file=sys.stderr if quietly else sys.stdout, flush=True)
