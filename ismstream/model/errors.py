"""Expected failures. The type of an error decides how a worker reacts to it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class IsmError(Exception):
    """A failure that is shown as its cause and its remedy, never as a traceback."""

    def __init__(self, cause: str, remedy: str = "", *, block: int | None = None, of_columns: bool = False) -> None:
        """`of_columns`: the rows lack a column that the configuration needs, or have one that the target lacks."""
        super().__init__(cause)
        self.of_columns = of_columns
        self.cause = cause
        self.remedy = remedy
        self.block = block
        self.sinks: Sequence[str] = ()  # of those that commit together, the ones at which it has arisen

    @property
    def blames_rows(self) -> bool:
        """Whether other rows could pass with the same configuration and servers."""
        return self.of_columns or isinstance(self, BadRow)

    def __str__(self) -> str:
        where = "" if self.block is None else f"block {self.block}: "
        return where + (f"{self.cause.rstrip('.!')}. {self.remedy}" if self.remedy else self.cause)


class Unavailable(IsmError):
    """A server cannot do the work now. The worker retries, forever and visibly."""


class Superseded(IsmError):
    """Another worker has moved on. This one drops what it holds and looks again."""


class Misconfigured(IsmError):
    """The configuration does not suit the servers. The service stops."""


class NoSuchTable(Misconfigured):
    """A table is missing, which is normal for a dated table whose day has not begun."""


class BadRow(IsmError):
    """A row cannot be stored as it is."""


class Duplicate(BadRow):
    """A row repeats a unique value."""


class Diverged(IsmError):
    """The source, the ledger and a checkpoint disagree. The service stops until an operator decides."""


class WrongTask(Diverged):
    """The task is not the one that its configuration or its targets belong to. All sinks of the service stop."""


class WrongCall(IsmError):
    """A command or a configuration file is wrong, and nothing was started."""


@contextmanager
def arising_at(sinks: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except IsmError as error:
        error.sinks = error.sinks or list(sinks)
        raise
