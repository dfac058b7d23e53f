import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from ismstream.config.project import Project

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ServiceName = Annotated[str, typer.Argument(metavar="SERVICE", help="The name of a file in topics/.")]
Services = Annotated[list[str] | None, typer.Option("--service", metavar="SERVICE", help="Only this one; repeatable.")]


def folder_of(context: typer.Context) -> Path:
    folder: Path = context.find_root().obj
    return folder


def project_of(context: typer.Context, services: list[str] | None = None) -> "Project":
    from ismstream.config.loader import load_project

    return load_project(folder_of(context)).only(services or [])


def print_json(key: str, items: Iterable[Any]) -> None:
    print(json.dumps({key: [asdict(item) for item in items]}, indent=2, default=str))


def printable(text: str) -> str:
    """Messages quote users' data, which must not steer the terminal."""
    return "".join(sign if sign.isprintable() or sign == "\n" else repr(sign)[1:-1] for sign in text)
