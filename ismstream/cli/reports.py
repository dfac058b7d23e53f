"""Commands that only look."""

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ismstream.cli.common import AsJson, Services, print_json, printable, project_of

_COLOURS = {
    "ok": "green",
    "running": "green",
    "warning": "yellow",
    "retrying": "yellow",
    "error": "red",
    "failed": "red",
}


def _word(word: str) -> Text:
    return Text(word, _COLOURS.get(word, ""))


def check(context: typer.Context, services: Services = None, as_json: AsJson = False) -> None:
    """Try the configuration, the connections and the preconditions. Changes nothing."""
    from ismstream.runtime.checks import check_project

    results, console = [], Console(soft_wrap=True)
    for result in check_project(project_of(context, services)):
        results.append(result)
        if not as_json:
            subject = f"{result.service}: {result.subject}" if result.service else result.subject
            console.print(_word(result.level) + printable(f"{' ' * (8 - len(result.level))}{subject}: {result.text}"))
    if as_json:
        print_json("checks", results)
    raise typer.Exit(int(any(result.level == "error" for result in results)))


def status(context: typer.Context, services: Services = None, as_json: AsJson = False) -> None:
    """Show each service's state, serial and lag."""
    from ismstream.runtime.status import project_status

    found = project_status(project_of(context, services))
    if as_json:
        print_json("services", found)
        return
    table, notes = (
        Table("SERVICE", "STATE", "SERIAL", "DATE", "LAG ROWS", "LAG SECONDS", box=None, pad_edge=False),
        [],
    )
    for service in found:
        values = (service.serial, service.date, service.lag_rows, service.lag_seconds)
        table.add_row(service.name, _word(service.state), *("-" if value is None else str(value) for value in values))
        for sink in service.sinks if len(service.sinks) > 1 else ():
            table.add_row(f"  {sink.name}", "", "-" if sink.serial is None else str(sink.serial))
        remarks = [
            *dict.fromkeys([service.error, *(sink.error for sink in service.sinks)]),
            service.waiting and f"has waited {service.waiting_seconds:g} s for {service.waiting}",
            service.dead_letters
            and f"dead letters: {service.dead_letters}. See `ismstream dead-letters list {service.name}`",
            service.late_rows and f"rows that turned up late and were delivered out of order: {service.late_rows}",
            service.unmatched_rows and f"rows that matched no sink: {service.unmatched_rows}",
            service.end_markers and f"end markers that were not delivered: {service.end_markers}",
        ]
        notes += [f"{service.name}: {remark}" for remark in remarks if remark]
    Console().print(table)
    if notes:
        print(printable("\n".join(["", *notes])))
