"""Commands for setting a project up and for taking a service out of it."""

import json
from typing import Annotated

import typer

from ismstream.cli.common import ServiceName, Services, Yes, caller, confirm, folder_of, printable, project_of
from ismstream.model.counted import counted

service_app = typer.Typer(help="Rename or retire a service.", no_args_is_help=True)


@service_app.command()
def remove(context: typer.Context, service: ServiceName, yes: Yes = False) -> None:
    """Delete a retired service's topics, state and checkpoints. The rows that it delivered stay."""
    from ismstream.operations.removal import removable, remove_service
    from ismstream.state.store import State

    project = project_of(context)
    with State(project.settings) as state:
        letters = state.letters.counts()[task.id] if (task := removable(project, state, service)) else 0
        lost = f" and {counted(letters, 'dead letter')}" * bool(letters)
        confirm(f"{service} loses its position{lost}.", yes)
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


def ddl(
    context: typer.Context,
    services: Services = None,
    kafka: Annotated[bool, typer.Option("--kafka", help="Only the topics and ACLs, as a shell script.")] = False,
) -> None:
    """Print the tables, grants, topics and ACLs that an administrator must provide."""
    from ismstream.operations.ddl import ddl
    from ismstream.operations.kafka_ddl import kafka_ddl

    lines = list((kafka_ddl if kafka else ddl)(project_of(context, services, whole=True)))
    if kafka and not lines:
        lines = ["# Nothing is needed: the project has `kafka: local`, or sends nothing through Kafka."]
    print(printable("\n".join(lines)))


def schema(project: Annotated[bool, typer.Option("--project", help="That of ismstream.yaml.")] = False) -> None:
    """Print the JSON Schema of a topic config, for editors."""
    from ismstream.config.schema import project_schema, topic_schema

    print(json.dumps(project_schema() if project else topic_schema()))


def from_connect(
    context: typer.Context,
    files: Annotated[
        list[str], typer.Argument(metavar="FILE|URL...", help="Connectors' configs, or Connect's REST API.")
    ],
    offset: Annotated[
        str | None, typer.Option(metavar="N|FILE", help="A source's last serial, or its offsets as JSON.")
    ] = None,
    connector: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this one. Can be repeated.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the files, and write none.")] = False,
) -> None:
    """Turn JDBC and Debezium connectors into topic configs, and list what could not be carried over."""
    from ismstream.operations.connect.command import from_connect

    print(printable("\n".join(from_connect(folder_of(context), files, connector or (), offset, dry_run=dry_run))))
