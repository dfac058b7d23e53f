"""One made-up name stands for all tables of a pattern. That is wrong where a connector tells those tables apart."""

import re
from fnmatch import fnmatchcase

from ismstream.operations.connect.connectors import Connector
from ismstream.operations.connect.patterns import as_globs, overlap
from ismstream.operations.connect.result import Config, Conversion
from ismstream.operations.connect.sinks import ANY_SCHEMA, ANY_TABLE
from ismstream.operations.connect.transforms import Transforms

_ANY = re.compile(f"{ANY_SCHEMA}|{ANY_TABLE}")
_REMEDY = "List the tables in table.include.list, and convert it again"


def check_choice(conversion: Conversion, connector: Connector, expression: str, topics: list[str]) -> None:
    """The expression must match all topics that one of these stands for, or none."""
    if not expression or not (patterns := [_ANY.sub("*", topic) for topic in topics if _ANY.search(topic)]):
        return
    globs = as_globs(expression)
    if globs is None or any(
        any(overlap(glob, pattern) for pattern in patterns)
        and not any(fnmatchcase(_ANY.sub("*", topic), glob) for topic in topics)
        for glob in globs
    ):
        conversion.differs(connector, f"{expression[:80]}, which may match only some tables of a pattern. {_REMEDY}")


def check_routers(conversion: Conversion, connector: Connector, transforms: Transforms, topics: list[str]) -> None:
    for router in transforms.routes:
        check_choice(conversion, connector, router.pattern, topics)
        topics = list(map(router, topics))


def check_entries(conversion: Conversion, connector: Connector, sink: Config) -> None:
    """A sink's `tables` takes only real names."""
    entries = sink.pop("tables", {})
    named = {name: entry for name, entry in entries.items() if not _ANY.search(name)}
    sink |= {"tables": named} if named else {}
    if named != entries:
        conversion.differs(connector, f"the names that it gives to some tables of a pattern. {_REMEDY}")
