"""`ismstream batch` and `ismstream agent`."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ismstream.cli.common import AsJson, ServiceName, Services, caller, print_json, print_table, printable, project_of
from ismstream.model.errors import WrongCall
from ismstream.worker.logs import keep_quiet

if TYPE_CHECKING:
    from ismstream.cli.remote import RemoteJobRequests
    from ismstream.jobs.requests import JobRequests, JobStatus

    AnyJobRequests = JobRequests | RemoteJobRequests

app = typer.Typer(help="Run, retry, cancel and list batch jobs.", no_args_is_help=True)
JobId = Annotated[str, typer.Argument(metavar="ID", help="The job's id.")]
SourceFile = Annotated[str | None, typer.Option(metavar="NAME", help="A job's source file. It may hold * and ?.")]
Params = Annotated[list[str] | None, typer.Option(metavar="K=V", help="A job's parameter; repeatable, or a=1&b=2.")]
BusinessDay = Annotated[
    str | None, typer.Option("--date", metavar="DAY", help="The business day, for #PROC_DT# and date patterns.")
]
ConsoleUrl = Annotated[
    str | None,
    typer.Option(
        "--console", metavar="URL", envvar="ISMSTREAM_CONSOLE", help="Ask this console, with ISMSTREAM_TOKEN."
    ),
]
CaFile = Annotated[Path | None, typer.Option(help="The certificate that signed the console's.")]
ConsoleAddress = tuple[str | None, Path | None]  # those two
NoWait = Annotated[bool, typer.Option("--no-wait", help="Leave the job to `ismstream run`.")]


def pairs(flag: str, texts: list[str] | None) -> dict[str, str]:
    from ismstream.model.parameters import read_pairs

    try:
        return read_pairs(texts or ())
    except ValueError as error:
        raise WrongCall(f"{flag}: {error}") from None


@contextmanager
def _requests(
    context: typer.Context, address: ConsoleAddress
) -> Iterator[tuple["AnyJobRequests", Callable[..., "JobStatus"]]]:
    """With the way to wait for a job."""
    if address[0] is not None:
        from ismstream.cli.remote import RemoteJobRequests

        yield (remote := RemoteJobRequests(address[0], address[1])), remote.wait_for_job
        return
    from ismstream.jobs.requests import JobRequests
    from ismstream.operations.job_wait import wait_for_job
    from ismstream.state.store import State

    project = project_of(context)
    keep_quiet()
    with State(project.settings) as state:
        yield (requests := JobRequests(project, state, caller())), partial(wait_for_job, project, state, requests)


def _follow(
    context: typer.Context,
    address: ConsoleAddress,
    act: Callable[["AnyJobRequests"], str],
    wanted: str,
    *,
    wait: bool,
    as_json: bool,
) -> None:
    from ismstream.cli.progress import progress_line, summary

    with _requests(context, address) as (requests, wait_for_job):
        status = requests.status(act(requests))
        if wait and status.is_open:
            with progress_line(status) as show:
                status = wait_for_job(status.id, show)
    print(json.dumps(asdict(status), indent=2) if as_json else printable(summary(status)))
    raise typer.Exit(0 if status.state == wanted or not wait else 1)


@app.command()
def run(
    context: typer.Context,
    service: ServiceName,
    id_: Annotated[str | None, typer.Option("--id", help="Repeating an id retries that job.")] = None,
    source_file: SourceFile = None,
    target_file: Annotated[str | None, typer.Option(metavar="NAME", help="In place of the sink's.")] = None,
    day: BusinessDay = None,
    param: Params = None,
    pre_param: Annotated[list[str] | None, typer.Option(metavar="K=V", help="For the pre tasks alone.")] = None,
    post_param: Annotated[list[str] | None, typer.Option(metavar="K=V", help="For the post tasks alone.")] = None,
    no_wait: NoWait = False,
    as_json: AsJson = False,
    console: ConsoleUrl = None,
    ca_file: CaFile = None,
) -> None:
    """Request a job and wait for it, with workers of its own if none are up. Ctrl-C cancels it."""
    from ismstream.state.jobs import Request

    given = (pairs("--param", param), pairs("--pre-param", pre_param), pairs("--post-param", post_param))
    request = Request(source_file, target_file, *given, date=day)
    _follow(
        context,
        (console, ca_file),
        lambda requests: requests.request(service, id_, request),
        "succeeded",
        wait=not no_wait,
        as_json=as_json,
    )


@app.command()
def retry(
    context: typer.Context,
    id_: JobId,
    accept: Annotated[
        bool, typer.Option("--accept-changes", help="Take a changed file, if the delivered rows are the same.")
    ] = False,
    no_wait: NoWait = False,
    as_json: AsJson = False,
    console: ConsoleUrl = None,
    ca_file: CaFile = None,
) -> None:
    """Go on after the last committed block. A job that has succeeded is left alone."""

    def act(requests: "AnyJobRequests") -> str:
        requests.retry(id_, accept=accept)
        return id_

    _follow(context, (console, ca_file), act, "succeeded", wait=not no_wait, as_json=as_json)


@app.command()
def cancel(
    context: typer.Context,
    id_: JobId,
    no_wait: NoWait = False,
    as_json: AsJson = False,
    console: ConsoleUrl = None,
    ca_file: CaFile = None,
) -> None:
    """Stop a job, or give up a watched file's failed one. What it has committed stays."""

    def act(requests: "AnyJobRequests") -> str:
        requests.cancel(id_)
        return id_

    _follow(context, (console, ca_file), act, "cancelled", wait=not no_wait, as_json=as_json)


@app.command("list")
def list_jobs(
    context: typer.Context,
    services: Services = None,
    limit: Annotated[int, typer.Option(min=1, help="The newest so many.")] = 50,
    as_json: AsJson = False,
    console: ConsoleUrl = None,
    ca_file: CaFile = None,
) -> None:
    """Show the jobs, the newest first. --json adds each one's request and history."""
    with _requests(context, (console, ca_file)) as (requests, _):
        jobs = requests.newest(services, limit)
    if as_json:
        print_json("jobs", jobs)
        return
    notes = [j.error or j.trouble or j.doing or f"dead letters: {j.dead_letters}" * bool(j.dead_letters) for j in jobs]
    rows = [
        (j.id, j.service, j.state, j.rows, j.bytes, j.requested_at, note) for j, note in zip(jobs, notes, strict=True)
    ]
    print_table(["ID", "SERVICE", "STATE", "ROWS", "BYTES", "REQUESTED", "NOTE"], rows) if rows else print("no jobs")


@app.command()
def show(
    context: typer.Context,
    id_: JobId,
    as_json: AsJson = False,
    console: ConsoleUrl = None,
    ca_file: CaFile = None,
) -> None:
    """Show one job with its history."""

    def act(requests: "AnyJobRequests") -> str:
        for event in () if as_json else requests.status(id_).history:
            print(printable(f"{event.at}  {event.text}"))
        return id_

    _follow(context, (console, ca_file), act, "succeeded", wait=False, as_json=as_json)


def agent(context: typer.Context) -> None:
    """Transfer files between this config's systems for a server that has the token. Needs no Kafka and no database."""
    from ismstream.jobs.agent import run_agent

    run_agent(project_of(context))
