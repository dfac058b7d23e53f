"""Moves a database's changes to other databases, files and topics through Kafka, exactly once and in order."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ismstream.api import OpenProject

__version__ = "0.1.0"
__all__ = ["__version__", "open_project"]


def open_project(folder: str | os.PathLike[str] = ".") -> "OpenProject":
    """The project in a folder. Raises `ismstream.errors.WrongCall` if its ismstream.yaml is missing or wrong."""
    from ismstream.api import OpenProject  # Every command imports this package, and most need far less.

    return OpenProject(folder)
