"""`ismstream dead-letters`."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Annotated

import typer

from ismstream.cli.common import AsJson, ServiceName, Yes, caller, confirm, print_json, print_table, task_of
from ismstream.model.counted import counted

if TYPE_CHECKING:
    from ismstream.operations.dead_letters import DeadLetters, ShownLetter

app = typer.Typer(
    help="List, replay or discard the rows that `rollback: failed_rows` kept aside.", no_args_is_help=True
)
Serials = Annotated[list[int] | None, typer.Option("--serial", help="Only those with this serial; repeatable.")]
Ids = Annotated[list[int] | None, typer.Option("--id", help="Only this one; repeatable.")]


@contextmanager
def _letters(context: typer.Context, service: str, serials: Serials, ids: Ids) -> Iterator["DeadLetters"]:
    from ismstream.operations.dead_letters import DeadLetters

    with task_of(context, service) as (project, state, task):
        yield DeadLetters(project, state, task, serials or (), ids or ())


@app.command("list")
def list_letters(
    context: typer.Context,
    service: ServiceName,
    serials: Serials = None,
    ids: Ids = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="At most this many; 100 by default, all with --json.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show each with its reason, the oldest first. --json adds the row."""
    with _letters(context, service, serials, ids) as letters:
        found = letters.shown()
        if as_json:
            print_json("dead_letters", islice(found, limit))
            return
        rows = [
            (one.id, one.serial, one.sink, one.failed_at, "(being replayed) " * one.replaying + _reason(one))
            for one in islice(found, limit or 100)
        ]
        print_table(["ID", "SERIAL", "SINK", "TIME", "REASON"], rows) if rows else print("no dead letters")
        if next(found, None):
            print("There are more; raise --limit.")


@app.command()
def replay(
    context: typer.Context,
    service: ServiceName,
    serials: Serials = None,
    ids: Ids = None,
    from_source: Annotated[bool, typer.Option("--from-source", help="Take each row as the source has it now.")] = False,
    yes: Yes = False,
) -> None:
    """Send them through the present mapping again. One that fails again becomes a new dead letter."""
    with _letters(context, service, serials, ids) as letters:
        print(
            f"{service}: dead letters to be replayed while it runs: {letters.replay(caller(), from_source=from_source)}"
        )


@app.command()
def discard(
    context: typer.Context, service: ServiceName, serials: Serials = None, ids: Ids = None, yes: Yes = False
) -> None:
    """Give them up."""
    with _letters(context, service, serials, ids) as letters:
        if waiting := letters.waiting():
            confirm(f"The rows of {counted(len(waiting), 'dead letter')} will never be delivered.", yes)
        print(f"{service}: dead letters discarded: {letters.discard(caller(), waiting)}")


def _reason(letter: "ShownLetter") -> str:
    """With the table, where the source is a log."""
    from ismstream.model.table_changes import LSN

    return f"{letter.source}: {letter.reason}" if LSN in letter.row else letter.reason
