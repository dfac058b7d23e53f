"""The `ismstream` command. Each command imports its operation when it is called, which keeps the others quick."""

import atexit
import gc
import io
import os
import shlex
import signal
import sys
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

import typer

from ismstream import __version__
from ismstream.cli import admin, backfill, batch, reports, rows, task
from ismstream.cli import dead_letters as letters
from ismstream.cli.common import Services, folder_of, printable, project_of
from ismstream.model.errors import IsmError, WrongCall
from ismstream.worker.logs import LOG_FORMAT, set_up_logging

app = typer.Typer(
    help="Move a database's changes to databases, files and topics through Kafka, exactly once and in order.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class Role(StrEnum):
    producer = "producer"
    processor = "processor"
    sink = "sink"
    console = "console"


class LogFormat(StrEnum):
    text = "text"
    json = "json"


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ismstream {__version__}")
        raise typer.Exit


@app.callback()
def options(
    context: typer.Context,
    folder: Annotated[Path, typer.Option("-C", metavar="DIR", help="The project's folder.")] = Path(),
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    context.obj = folder


@app.command()
def demo(
    duration: Annotated[
        str | None, typer.Option("--for", metavar="20s", help="Then compare source and targets.")
    ] = None,
    follow: Annotated[
        Literal["serial", "log"],
        typer.Option(case_sensitive=False, help="`log` mirrors a whole database, and needs PostgreSQL's server."),
    ] = "serial",
) -> None:
    """Run a sample project with a live writer, in a scratch folder."""
    from ismstream.config.values import read_duration
    from ismstream.supervisor.demo import run_demo
    from ismstream.supervisor.log_demo import run_log_demo

    try:
        seconds = None if duration is None else read_duration(duration)
    except ValueError as error:
        raise WrongCall(f"--for: {error}") from None
    raise typer.Exit(0 if (run_log_demo if follow == "log" else run_demo)(seconds) else 1)


@app.command()
def init(
    context: typer.Context,
    source: Annotated[
        str | None, typer.Argument(help="A URL such as 'postgresql://user:${VARIABLE}@host/shop', in single quotes.")
    ] = None,
    target: Annotated[str | None, typer.Argument(help="A URL such as mysql://user@host/ledger.")] = None,
    tables: Annotated[list[str] | None, typer.Option("--table", help="Only this table; repeatable.")] = None,
    serial: Annotated[str | None, typer.Option(help="The serial column, if not the primary key.")] = None,
    follow: Annotated[
        Literal["serial", "log"],
        typer.Option(case_sensitive=False, help="`log` mirrors every change of PostgreSQL, MySQL or MariaDB."),
    ] = "serial",
) -> None:
    """Write a starter project: a copy of the source's tables, or without URLs a SQLite sample."""
    from ismstream.operations.new_project import write_new_project

    folder = folder_of(context)
    print(printable("\n".join(write_new_project(folder, source, target, tables or [], serial, follow))))
    command = shlex.join(["ismstream", *["-C", str(folder)] * (folder != Path())])
    print(printable(f"Next: {command} check, then {command} run"))


app.command()(reports.check)
app.command()(rows.preview)


@app.command()
def run(
    context: typer.Context,
    roles: Annotated[list[Role] | None, typer.Option("--role", help="Only this role; repeatable.")] = None,
    services: Services = None,
    until_idle: Annotated[bool, typer.Option("--until-idle", help="Exit once all is delivered.")] = False,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="For the console, or for a role's metrics.")
    ] = None,
    log_format: Annotated[
        LogFormat | None, typer.Option(envvar=LOG_FORMAT, help="Of the lines on standard error.")
    ] = None,
) -> None:
    """Create the topics and run the services. Ctrl-C or SIGTERM drains and stops."""
    from ismstream.supervisor.supervisor import Supervisor

    os.environ[LOG_FORMAT] = log_format or LogFormat.text
    set_up_logging("run")
    project = project_of(context, services, whole=True)
    if roles and project.local_parts:
        raise WrongCall(
            f"--role needs a {' and a '.join(project.local_parts)} that other hosts can reach",
            "In ismstream.yaml set kafka: {bootstrap.servers: ...} and state: postgresql://...",
        )
    if not project.services:
        raise WrongCall("there is no service to run", "Add a topic config such as topics/orders.yaml.")
    answers = listen or Role.console in (roles or ()) or (project.settings.console and not until_idle)
    chosen = [str(role) for role in Role if role in (roles or Role)]
    raise typer.Exit(0 if Supervisor(project, chosen, listen=listen if answers else "").run(lambda: until_idle) else 1)


app.command()(reports.status)
app.add_typer(task.app, name="task")
app.add_typer(batch.app, name="batch")
app.add_typer(letters.app, name="dead-letters")
app.command()(rows.verify)
app.command()(backfill.backfill)
app.command()(rows.tail)
app.command()(reports.audit)
app.add_typer(admin.service_app, name="service")
app.command()(admin.ddl)
app.command()(admin.schema)
app.command("from-connect")(admin.from_connect)
app.command()(batch.agent)


@app.command()
def broker(
    context: typer.Context,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="A free one by default.")] = None,
) -> None:
    """Run the local Kafka alone. A `run` in the same folder uses it."""
    from ismstream.supervisor.broker import Broker
    from ismstream.supervisor.supervisor import stop_signals

    kafka = Broker(folder_of(context).resolve() / ".ismstream" / "kafka", port)
    if running := kafka.claim():
        raise WrongCall(f"this project's broker is already running on {running}")
    try:
        kafka.start()
        kafka.wait()
        with stop_signals() as signals:
            print(f"bootstrap.servers: {kafka.address}", flush=True)
            while not signals:
                kafka.keep_alive()
                time.sleep(0.2)
    finally:
        kafka.stop()


def main() -> None:
    # Collections that walk the libraries' objects would take a third of a short command's time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may hold a letter that the locale lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    set_up_logging("run")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # during the start, which then cleans up
    arguments = sys.argv[1:]
    if "-C" in arguments[:-1]:  # It may stand after the command too.
        at = arguments.index("-C")
        arguments = [*arguments[at : at + 2], *arguments[:at], *arguments[at + 2 :]]
    try:
        app(arguments, prog_name="ismstream")
    except (IsmError, OSError) as error:
        print(printable(str(error)), file=sys.stderr)
        sys.exit(2 if isinstance(error, WrongCall) else 1)
