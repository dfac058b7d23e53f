"""`ismstream check`, `status` and `audit`, which change nothing."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ismstream.cli.common import AsJson, Services, folder_of, print_json, print_table, printable, project_of
from ismstream.model.clock import iso_time
from ismstream.model.errors import IsmError

if TYPE_CHECKING:
    from ismstream.operations.status import ServiceStatus
    from ismstream.state.records import LogReport

_LISTED_JOBS = 3
_LISTED_LOADS = 10
_COLOURS = {
    "ok": "green",
    "running": "green",
    "warning": "yellow",
    "retrying": "yellow",
    "paused": "blue",
    "aborted": "red",
    "disabled": "yellow",
    "error": "red",
    "failed": "red",
}


def _word(word: str) -> Text:
    return Text(word, _COLOURS.get(word, ""))


def check(
    context: typer.Context,
    services: Services = None,
    as_json: AsJson = False,
    offline: Annotated[bool, typer.Option("--offline", help="Only what needs no server and no secret.")] = False,
) -> None:
    """Try the configuration, the connections and the preconditions. Changes nothing."""
    from ismstream.config.offline import read_offline
    from ismstream.operations.check.offline import check_offline
    from ismstream.operations.check.project import check_project

    results, console = [], Console(soft_wrap=True)
    if offline:
        project, absent = read_offline(folder_of(context))
        found = check_offline(project.only(services or []).whole(), absent)
    else:
        found = check_project(project_of(context, services, whole=True))
    for result in found:
        results.append(result)
        if not as_json:
            subject = f"{result.service}: {result.subject}" if result.service else result.subject
            console.print(_word(result.level) + printable(f"{' ' * (8 - len(result.level))}{subject}: {result.text}"))
    if as_json:
        print_json("checks", results)
    raise typer.Exit(int(any(result.level == "error" for result in results)))


def status(
    context: typer.Context,
    services: Services = None,
    as_json: AsJson = False,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Show it anew every two seconds, until Ctrl-C.")] = False,
) -> None:
    """Show each service's state, serial and lag."""
    from ismstream.operations.status import project_status

    project, console = project_of(context, services), Console()
    if not watch:
        found = project_status(project)
        print_json("services", found) if as_json else console.print(_overview(found), soft_wrap=True)
        return
    with suppress(KeyboardInterrupt), Live(console=console, auto_refresh=False, redirect_stdout=False) as live:
        while True:
            try:
                found = project_status(project)
                shown = _overview(found)
            except IsmError as error:
                found, shown = [], Group(Text(printable(str(error))))
            if as_json and found:
                print_json("services", found, indent=None)
            elif console.is_terminal:
                live.update(shown, refresh=True)
            else:
                console.print(shown, "", soft_wrap=True)
            time.sleep(2)


def _overview(found: "list[ServiceStatus]") -> Group:
    table = Table("SERVICE", "STATE", "SERIAL", "DATE", "LAG ROWS", "LAG SECONDS", "ROWS/S", box=None, pad_edge=False)
    notes = []
    for service in found:
        lag = f"~{service.lag_rows}" if service.lag_is_estimate else service.lag_rows
        values = (service.serial, service.date, lag, service.lag_seconds, service.rows_per_second)
        table.add_row(
            Text(printable(service.name)),
            _word(service.state),
            *("-" if value is None else str(value) for value in values),
        )
        for sink in service.sinks if len(service.sinks) > 1 else ():
            table.add_row(f"  {sink.name}", "", "-" if sink.serial is None else str(sink.serial))
        remarks = [
            *dict.fromkeys([service.error, *(sink.error for sink in service.sinks)]),
            service.state == "failed" and f"once that is corrected: `ismstream task resume {service.name}`",
            service.overdue_since and f"no file has come, and one was due by {service.overdue_since}",
            *(f"the job {job.id} has failed: {job.error}" for job in service.failed_jobs[-_LISTED_JOBS:]),
            service.failed_jobs[_LISTED_JOBS:]
            and f"failed jobs: {len(service.failed_jobs)}. See `ismstream batch list --service {service.name}`",
            service.pausing and "is pausing, and waits for its sinks to settle",
            service.waiting_change and f"its {service.waiting_change} follows then. A resume would drop that",
            service.config_error and f"its file cannot be used: {service.config_error}",
            service.waiting and f"has waited {service.waiting_seconds or 0:g} s for {service.waiting}",
            *(_log_remarks(service.log) if service.log else ()),
            *_backfill_remarks(service),
            service.dead_letters
            and f"dead letters: {service.dead_letters}. See `ismstream dead-letters list {service.name}`",
            service.late_rows and f"rows that turned up late and were delivered out of order: {service.late_rows}",
            service.unmatched_rows and f"rows that matched no sink: {service.unmatched_rows}",
            service.end_markers and f"end markers that were not delivered: {service.end_markers}",
        ]
        notes += [f"{service.name}: {remark}" for remark in remarks if remark]
    return Group(table, *[Text(printable("\n".join(["", *notes])))] * bool(notes))


def _backfill_remarks(service: "ServiceStatus") -> Iterator[str]:
    backfill, name = service.backfill, service.name
    filling = backfill.sinks if backfill and backfill.state == "running" else []
    if backfill and backfill.state == "running":
        yield f"a {backfill.kind} of {', '.join(filling)} has read {backfill.rows:,} of {backfill.total:,} rows"
    elif backfill and backfill.state == "failed":
        yield f"the last {backfill.kind} has failed: {backfill.error}"
    for sink in (sink for sink in service.sinks if sink.name not in filling):
        if sink.lacks_history:
            yield f"the sink {sink.name} lacks history. `ismstream backfill {name} --sink {sink.name}` brings it"
        elif (last := sink.verified) and last.outcome in ("differs", "failed"):
            remedy = f". See `ismstream verify {name} --repair`" * (last.outcome == "differs")
            yield f"the verify of {sink.name} at {last.at}: {last.summary}{remedy}"


def _log_remarks(log: "LogReport") -> Iterator[str]:
    if log.held_bytes is not None:
        margin = "" if log.margin_bytes is None else f", and is given up after {log.margin_bytes / 2**20:,.0f} MB more"
        yield f"tables: {log.tables}. The slot {log.slot} holds {log.held_bytes / 2**20:,.1f} MB of WAL{margin}"
    elif not log.slot:
        margin = (
            f", and may be purged from {iso_time(log.expires_at)} on" if log.expires_at and log.unread_bytes else ""
        )
        yield f"tables: {log.tables}. {log.unread_bytes / 2**20:,.1f} MB of the log are unread{margin}"
    for load in log.loading[:_LISTED_LOADS]:
        yield f"loads {load.table}: {load.rows:,} rows" + (f" of about {load.estimate:,}" if load.estimate else "")
    if log.loading[_LISTED_LOADS:]:
        yield f"further tables to load: {len(log.loading) - _LISTED_LOADS}"
    if log.split_transactions:
        yield f"transactions that were split, being larger than max_transaction_size: {log.split_transactions}"


def audit(
    context: typer.Context,
    services: Services = None,
    limit: Annotated[int, typer.Option(min=1, help="The newest so many.")] = 50,
    as_json: AsJson = False,
) -> None:
    """Show who did what, the newest first."""
    from ismstream.state.store import State

    with State(project_of(context).settings) as state:
        found = state.audit.newest(services, limit) if state.existing_tasks() or state.database.version() else []
    if as_json:
        print_json("audit", found)
    else:
        print_table(
            ["TIME", "CALLER", "SERVICE", "ACTION", "DETAIL"], [list(vars(entry).values())[:5] for entry in found]
        )
