"""What the end of a file's name says about its wrappings and its format."""

import re
from typing import Literal


def without_pgp(name: str) -> str:
    return re.sub(r"(?i)\.(pgp|gpg|asc)\Z", "", name)


def looks_encrypted(name: str) -> bool:
    """`.asc` is also used for plain text."""
    return name.lower().endswith((".pgp", ".gpg"))


def compression_of(name: str) -> Literal["gzip", "zip"] | None:
    return "gzip" if name.lower().endswith(".gz") else "zip" if name.lower().endswith(".zip") else None


def format_suffix(name: str) -> str:
    """The one before that of a compression, in lower case."""
    return re.sub(r"\.(gz|zip)\Z", "", name.lower()).rpartition(".")[2]
