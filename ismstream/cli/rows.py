"""Commands that show or compare rows."""

import json
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ismstream.cli.backfill import Rate, carry_out
from ismstream.cli.batch import BusinessDay, Params, SourceFile, pairs
from ismstream.cli.common import (
    AsJson,
    ServiceName,
    Sinks,
    Tables,
    Yes,
    caller,
    folder_of,
    print_json,
    print_table,
    printable,
    progress_bar,
    project_of,
)
from ismstream.model.counted import counted
from ismstream.model.errors import WrongCall

if TYPE_CHECKING:
    from ismstream.config.project import Project
    from ismstream.operations.preview import Preview
    from ismstream.operations.verify.verdict import Verdict


def preview(
    context: typer.Context,
    service: ServiceName,
    sinks: Sinks = None,
    count: Annotated[int, typer.Option("--rows", "-n", min=1, max=10_000, help="How many source rows.")] = 10,
    after: Annotated[int | None, typer.Option(metavar="SERIAL", help="Begin after this serial.")] = None,
    source_file: SourceFile = None,
    day: BusinessDay = None,
    param: Params = None,
    tables: Tables = None,
    as_json: AsJson = False,
    file: Annotated[
        Path | None, typer.Option("--input", metavar="FILE", help="Map these rows. No server is asked.")
    ] = None,
) -> None:
    """Show the next rows as each sink would get them. Changes nothing. Exits with 1 if one would be refused."""
    from ismstream.config.offline import read_offline
    from ismstream.jobs.requests import with_read_date
    from ismstream.operations import preview
    from ismstream.operations.preview_input import preview_input
    from ismstream.state.jobs import Request

    project = read_offline(folder_of(context))[0].only([service]) if file else project_of(context, [service])
    request, chosen = (
        with_read_date(Request(source_file, None, pairs("--param", param), date=day)),
        project.sinks(service, sinks),
    )
    if file and (after is not None or request != Request()):
        raise WrongCall(
            "--input takes the place of the source", "Leave --after, --source-file, --date and --param out."
        )
    found = list(
        preview_input(project, service, chosen, count, file, tables or ())
        if file
        else preview.preview(project, service, chosen, count, after, request, tables or ())
    )
    print_json("sinks", found) if as_json else _print_previews(found)
    raise typer.Exit(any(row.error for one in found for row in one.rows))


def _print_previews(found: "list[Preview]") -> None:
    for one in found:
        if not one.source_rows:
            none = f"the source has no rows after serial {one.after}. --after shows earlier ones"
            print(printable(f"{one.sink}: {f'{one.table} has no rows' if one.table else none}"))
            continue
        origin = (
            f"first {one.source_rows} rows of {one.table}"
            if one.table
            else f"{counted(one.source_rows, 'row')} after serial {one.after}"
        )
        print(printable(f"{one.sink}: from the {origin}, to {one.destination}"))
        good = [(row.serial, row.operation, *row.values.values()) for row in one.rows if row.values is not None]
        if names := next((row.values for row in one.rows if row.values), None):
            print_table(["SERIAL", "OPERATION", *names], good)
        for row in (row for row in one.rows if row.error):
            print(printable(f"serial {row.serial} would be refused: {row.error}"))
        if not one.rows:
            print("It takes none of them.")


def verify(
    context: typer.Context,
    service: ServiceName,
    sinks: Sinks = None,
    limit: Annotated[int, typer.Option(min=0, max=1_000_000, help="Rows to list for each kind of difference.")] = 100,
    tables: Tables = None,
    as_json: AsJson = False,
    repair: Annotated[bool, typer.Option("--repair", help="Correct the rows that differ, and compare again.")] = False,
    rate: Rate = None,
    yes: Yes = False,
) -> None:
    """Compare the mapped source with each table target. Exits 1 if they differ or rows are absent."""
    from ismstream.operations.verify import verifier as verify

    project, verdicts = project_of(context), list["Verdict"]()
    if rate and not repair:
        raise WrongCall("--rate limits a repair", "Add --repair, or leave it out.")
    if repair:
        verdicts = _repair(project, service, sinks or [], tables or [], limit, rate, yes, as_json)
    for sink in () if verdicts else project.sinks(service, sinks):
        with progress_bar() as show:
            verdicts += verify.verify(project, service, [sink], limit, show, tables or ())
        if not as_json:
            print(printable("\n".join(_lines(verdicts[-1]))), flush=True)
    if as_json:
        print_json("sinks", verdicts)
    raise typer.Exit(int(any(verdict.has_failed for verdict in verdicts)))


def _repair(
    project: "Project",
    service: str,
    sinks: list[str],
    tables: list[str],
    limit: int,
    rate: int | None,
    yes: bool,
    as_json: bool,
) -> "list[Verdict]":
    """Returns the verdicts if they still hold, since there was nothing to repair."""
    from ismstream.operations.backfill.requests import BackfillRequests
    from ismstream.state.store import State

    with State(project.settings) as state:
        requests = BackfillRequests(project, state, service, caller())
        with progress_bar() as show:
            planned = requests.plan_repair(sinks, tables, rate, show, limit)
        lines = [line for verdict in planned.verdicts for line in _lines(verdict)]
        print(printable("\n".join([*lines, planned.text])), file=sys.stderr if as_json else sys.stdout, flush=True)
        carry_out(requests, planned, yes, quietly=as_json)
    return [] if planned.id else planned.verdicts


def _lines(verdict: "Verdict") -> list[str]:
    lines = [f"{verdict.sink}: {verdict.headline}"]
    for table in verdict.tables:
        counts = f"{table.missing:,} missing, {table.extra:,} extra, {table.changed:,} changed"
        outcome = counts if table.missing or table.extra or table.changed else "equal"
        lines.append(f"  {table.table}: {outcome}; {counted(table.rows, 'row')}")
    for one in verdict.differences:
        names = [f"serial {one.serial}"] * (one.serial is not None)
        names += [f"{name} = {'NULL' if value is None else value[:60]}" for name, value in one.key.items()]
        lines.append(f"  {one.kind:7} {one.table}: {', '.join(names)}{': ' * bool(one.detail)}{one.detail}")
    lines += [f"  not covered: {some.rows:,} source rows {some.reason}" for some in verdict.uncovered]
    lines += ["  not covered: 0 source rows"] * (verdict.compared and not (verdict.uncovered or verdict.tables))
    lines += [f"  the service has stopped: {verdict.error}"] * bool(verdict.error)
    return lines + [f"  note: {note}" for note in verdict.unseen[not verdict.compared :]]


def tail(
    context: typer.Context,
    service: ServiceName,
    sink: Annotated[
        str | None, typer.Option("--sink", metavar="SINK", help="The rows as mapped for this sink.")
    ] = None,
    count: Annotated[int, typer.Option("--blocks", "-n", min=0, help="The last so many of each partition.")] = 3,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on with new blocks until Ctrl-C.")] = False,
    tables: Tables = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each row.")] = False,
) -> None:
    """Print the last blocks on a service's topic as rows."""
    from ismstream.model.columns import as_dicts
    from ismstream.operations import tail

    project = project_of(context, [service])
    project.sinks(service, [sink] if sink else None)
    with suppress(KeyboardInterrupt), closing(tail.tail(project, service, sink, count, follow, tables or ())) as blocks:
        for block, rows in blocks:
            table = {"table": block.table} if project.service(service).source.has_changes else {}
            if as_json:
                print(
                    "".join(json.dumps({"block": block.number, **table, "row": row}) + "\n" for row in as_dicts(rows)),
                    end="",
                    flush=True,
                )
            else:
                of = f", {block.table}" * bool(table)
                print(printable(f"block {block.number}, serials {block.first_serial} to {block.last_serial}{of}"))
                print_table(rows.column_names, [row.values() for row in as_dicts(rows)])
