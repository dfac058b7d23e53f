"""The errors that handlers, stores, sources and targets raise. This import path is public."""

from ismstream.model.errors import (
    BadRow,
    Diverged,
    Duplicate,
    IsmError,
    Misconfigured,
    NoSuchTable,
    Superseded,
    Unavailable,
    WrongCall,
)

__all__ = [
    "BadRow",
    "Diverged",
    "Duplicate",
    "IsmError",
    "Misconfigured",
    "NoSuchTable",
    "Superseded",
    "Unavailable",
    "WrongCall",
]
