"""A sink's `topic`, whose placeholders are built-in parameters or columns."""

import re
from collections.abc import Mapping

from ismstream.model.parameters import OF_BLOCK

OF_TABLE = ("TABLE_NAME", "SCHEMA_NAME")
_PLACEHOLDER = re.compile(r"#([^#]+)#")
_OWN_ENDINGS = (".source", ".routed", ".checkpoint")


def is_topic_name(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z0-9_.-]{1,249}", name) and name.strip("."))


def is_own_topic(prefix: str, name: str) -> bool:
    return name.startswith(f"{prefix}.") and name.endswith(_OWN_ENDINGS)


def check_topic_pattern(pattern: str) -> str:
    if not is_topic_name(_PLACEHOLDER.sub("x", pattern)):
        raise ValueError(f"'{pattern}' is not a topic's name, which holds A-Z, a-z, 0-9, _, - and dots, 249 at most")
    return pattern


def columns_in(pattern: str) -> list[str]:
    """The placeholders that are no built-in parameters."""
    return [name for name in dict.fromkeys(_PLACEHOLDER.findall(pattern)) if name.upper() not in (*OF_BLOCK, *OF_TABLE)]


def fill_topic(pattern: str, parameters: Mapping[str, object], columns: Mapping[str, str] | None = None) -> str:
    """A parameter's characters that no topic may have become _. A placeholder without a value stays."""

    def value(found: re.Match[str]) -> str:
        if (name := found[1].upper()) in parameters:
            return re.sub(r"[^A-Za-z0-9_.-]", "_", str(parameters[name] or ""))
        return (columns or {}).get(found[1], found[0])

    return _PLACEHOLDER.sub(value, pattern)


def as_glob(pattern: str) -> str:
    return _PLACEHOLDER.sub("*", pattern)
