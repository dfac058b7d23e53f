"""The findings that sources and targets give to `ismstream check`."""

from collections.abc import Iterator
from typing import Literal

Level = Literal["ok", "warning", "error"]
Notes = Iterator[tuple[Level, str]]
