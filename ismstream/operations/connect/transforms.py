"""The single message transforms that a topic config can express."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from ismstream.operations.connect.connectors import Connector


@dataclass
class Transforms:
    routes: list[Callable[[str], str]] = field(default_factory=list)
    key: list[str] = field(default_factory=list)
    columns: dict[str, str] | None = None  # each one's source column, if they are listed

    def topic(self, name: str) -> str:
        for route in self.routes:
            name = route(name)
        return name


def _router(pattern: str, replacement: str) -> Callable[[str], str]:
    regex = re.compile(pattern)

    def route(topic: str) -> str:
        found = regex.fullmatch(topic)
        groups = [found[0], *found.groups()] if found else []
        return (
            re.sub(r"\$(\d)", lambda at: "".join(filter(None, groups[int(at[1]) :][:1])), replacement)
            if found
            else topic
        )

    return route


def read_transforms(connector: Connector, notes: list[str], before: Transforms | None = None) -> Transforms:
    found = Transforms([], before.key, before.columns) if before else Transforms()
    for alias in connector.names("transforms"):
        prefix = f"transforms.{alias}."
        kind = connector.take(f"{prefix}type").rpartition(".")[2]
        if connector.settings.get(f"{prefix}predicate") or not _carry(kind, prefix, connector, found):
            connector.changes_data = True
            notes.append(
                f"{connector.name}: the transform {alias} ({kind}). Express it in the sink's `columns` or `where`"
            )
        connector.used |= {key for key in connector.settings if key.startswith(prefix)}
    return found


def _carry(kind: str, prefix: str, connector: Connector, found: Transforms) -> bool:
    if kind == "RegexRouter":
        try:
            found.routes.append(_router(connector.take(f"{prefix}regex"), connector.take(f"{prefix}replacement")))
        except re.error:
            return False
    elif kind == "ValueToKey":
        found.key = connector.names(f"{prefix}fields")
    elif kind == "ReplaceField$Value":
        included = connector.names(f"{prefix}include", f"{prefix}whitelist") or list(found.columns or ())
        if not included:  # The other columns' names are known only to the database.
            return False
        excluded = connector.names(f"{prefix}exclude", f"{prefix}blacklist")
        renames = dict(pair.partition(":")[::2] for pair in connector.names(f"{prefix}renames"))
        known = found.columns or {name: name for name in included}
        found.columns = {
            renames.get(name, name): known[name] for name in included if name in known and name not in excluded
        }
    else:
        return kind == "ExtractField$Key"
    return True
