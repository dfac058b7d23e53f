"""Users' Python callables, named as `module:callable`."""

import asyncio
import importlib
import inspect
import pkgutil
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date, datetime
from pathlib import Path
from typing import Any

from ismstream.model.dates import fill_date, fill_moment
from ismstream.model.errors import IsmError, Misconfigured
from ismstream.model.parameters import Parameters, fill_table

_importing = threading.Lock()


@dataclass(frozen=True)
class Period:
    """The time between two resets, or a batch job, as a handler sees it. `number` starts at 1."""

    service: str
    date: date
    number: int
    started: datetime | None = None  # of a job
    parameters: Parameters = field(default_factory=dict, hash=False)

    def fill(self, name: str) -> str:
        """Only a job has a time of day for the patterns in a name, and parameters."""
        started = self.started
        return (
            fill_table(fill_moment(name, lambda _: started), self.parameters) if started else fill_date(name, self.date)
        )


def load_handler(name: str, folder: Path, passing: tuple[type[Exception], ...] = ()) -> Callable[..., Any]:
    """Import a handler. It may raise `Unavailable` to be retried; an error that is not `passing` stops its service."""
    with _importing:
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
        try:
            function = pkgutil.resolve_name(name)
        except (Exception, SystemExit) as error:
            raise Misconfigured(
                f"the handler {name} cannot be loaded: {type(error).__name__}: {error}",
                "Put its module in the project folder or install it.",
            ) from error
    if not callable(function):
        raise Misconfigured(f"the handler {name} is not callable", "Name a function, as module:function.")

    def call(*arguments: Any) -> Any:
        try:
            result = function(*arguments)
            return asyncio.run(result) if inspect.iscoroutine(result) else result
        except (Exception, SystemExit) as error:  # An exit would end all services of the process.
            if isinstance(error, (IsmError, *passing)):
                raise
            raise Misconfigured(
                f"the handler {name} raised {type(error).__name__}: {error}", "Correct the handler."
            ) from error

    return call


def table_namer(pattern: str | None, handler: str | None, folder: Path) -> Callable[[Period], str | None]:
    """What gives a table's name in each period: a handler, or a name that may hold a date pattern."""
    if handler is None:
        return lambda period: pattern and period.fill(pattern)
    function = load_handler(handler, folder)

    def name(period: Period) -> str:
        answer = function(period)
        if not isinstance(answer, str) or not answer or "\0" in answer:
            raise Misconfigured(f"the handler {handler} returned {answer!r}", "It must return a table's name.")
        return answer

    return name


def forget_handlers(folder: Path) -> None:
    """Make the next load read the project's own modules again, so that a correction takes effect."""
    with _importing:
        for name, module in list(sys.modules.items()):
            top = name.partition(".")[0]
            file = Path(getattr(module, "__file__", None) or "/")
            if top != "ismstream" and (file == folder / f"{top}.py" or file.is_relative_to(folder / top)):
                del sys.modules[name]
        importlib.invalidate_caches()
