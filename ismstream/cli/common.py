"""Options and output that the commands share."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ismstream.model.errors import WrongCall

if TYPE_CHECKING:
    from ismstream.config.project import Project
    from ismstream.state.records import Task
    from ismstream.state.store import State

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask.")]
ServiceName = Annotated[str, typer.Argument(metavar="SERVICE", help="The name of a file in topics/.")]
Services = Annotated[list[str] | None, typer.Option("--service", metavar="SERVICE", help="Only this one; repeatable.")]
Sinks = Annotated[list[str] | None, typer.Option("--sink", metavar="SINK", help="Only this one; repeatable.")]
Tables = Annotated[
    list[str] | None, typer.Option("--table", metavar="TABLE", help="Only this one of a log; repeatable.")
]


def folder_of(context: typer.Context) -> Path:
    folder: Path = context.find_root().obj
    return folder


def project_of(context: typer.Context, services: list[str] | None = None, *, whole: bool = False) -> "Project":
    """Without `whole`, a broken topic config is in the way of its own service alone."""
    from ismstream.config.loader import read_project

    project = read_project(folder_of(context)).only(services or [])
    return project.whole() if whole else project


@contextmanager
def task_of(context: typer.Context, service: str) -> Iterator[tuple["Project", "State", "Task"]]:
    from ismstream.state.store import State

    project = project_of(context, [service])
    with State(project.settings) as state:
        task = state.existing_tasks().get(service)
        if task is None:
            raise WrongCall(f"{service} has never run", "Start it with `ismstream run`.")
        yield project, state, task


def caller() -> str:
    from ismstream.state.audit import local_caller

    return local_caller()


def confirm(consequence: str, yes: bool) -> None:
    if not yes and sys.stdin.isatty():
        typer.confirm(f"{consequence} Go on?".lstrip(), abort=True)


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float | None], None]]:
    """On standard error, if that is a terminal. It is told what is being done, and which share of it is."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        line = bar.add_task("", total=None)
        yield lambda doing, share: bar.update(
            line, description=escape(printable(doing)), total=share and 1, completed=share
        )


def print_table(names: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """One line for each row, however wide, so that it can be searched."""
    from rich.cells import cell_len

    lines = [
        [printable("NULL" if value is None else str(value)).replace("\n", "\\n") for value in row]
        for row in (names, *rows)
    ]
    widths = [min(40, max(map(cell_len, column))) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        print("  ".join(cells).rstrip(), flush=True)


def print_json(key: str, items: Iterable[Any], indent: int | None = 2) -> None:
    print(json.dumps({key: [asdict(item) for item in items]}, indent=indent, default=str), flush=True)


def printable(text: str) -> str:
    """Messages quote users' data, which must not steer the terminal."""
    return "".join(sign if sign.isprintable() or sign == "\n" else repr(sign)[1:-1] for sign in text)
