"""Commands for setting a project up and for taking a service out of it."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ismstream.cli.common import ServiceName, Services, Yes, caller, confirm, folder_of, printable, project_of

service_app = typer.Typer(help="Rename or retire a service.", no_args_is_help=True)


@service_app.command()
def remove(context: typer.Context, service: ServiceName, yes: Yes = False) -> None:
    """Delete a retired service's topics, state and checkpoints. The rows that it delivered stay."""
    from ismstream.operations.removal import removable, remove_service
    from ismstream.state.store import State

    project = project_of(context)
    with State(project.settings) as state:
        letters = state.letters.counts()[task.id] if (task := removable(project, state, service)) else 0
        confirm(f"{service} loses its position{f' and {letters} dead letters' * bool(letters)}.", yes)
        for line in remove_service(project, state, service, caller()):
            print(printable(line), flush=True)


@service_app.command()
def rename(context: typer.Context, old: ServiceName, new: ServiceName) -> None:
    """After a topic config was renamed: let the new name go on where the old one was."""
    from ismstream.operations.renaming import rename_service
    from ismstream.state.store import State

    project = project_of(context)
    with State(project.settings) as state:
        for line in rename_service(project, state, old, new, caller()):
            print(printable(line), flush=True)


def ddl(context: typer.Context, services: Services = None) -> None:
    """Print the tables and grants that an administrator must provide."""
    from ismstream.operations.ddl import ddl

    print(printable("\n".join(ddl(project_of(context, services, whole=True)))))


def schema(project: Annotated[bool, typer.Option("--project", help="That of ismstream.yaml.")] = False) -> None:
    """Print the JSON Schema of a topic config, for editors."""
    from ismstream.config.schema import project_schema, topic_schema

    print(json.dumps(project_schema() if project else topic_schema()))


def from_connect(
    context: typer.Context,
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="One JDBC source connector, and its sinks.")],
    offset: Annotated[
        str | None, typer.Option(metavar="N|FILE", help="Its last serial, or its offsets as JSON.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the files, and write none.")] = False,
) -> None:
    """Turn Kafka Connect JDBC connectors into topic configs, and list what could not be carried over."""
    from ismstream.operations.connect.connectors import read_connectors, read_offsets
    from ismstream.operations.connect.conversion import convert
    from ismstream.operations.connect.output import write_project

    conversion = convert([one for file in files for one in read_connectors(file)], read_offsets(offset))
    print(printable("\n".join(write_project(folder_of(context), conversion, dry_run=dry_run))))
