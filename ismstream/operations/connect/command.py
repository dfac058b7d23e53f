"""`ismstream from-connect`."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from ismstream.config.loader import read_project
from ismstream.config.topic import fits
from ismstream.kafka.topics import Topics
from ismstream.model.errors import IsmError, WrongCall
from ismstream.operations.connect.connectors import Connector, add_offsets, read_connectors
from ismstream.operations.connect.conversion import convert
from ismstream.operations.connect.output import write_project
from ismstream.operations.connect.rest import ask_connect
from ismstream.operations.connect.sink_alone import topics_of
from ismstream.supervisor.clusters import configured_cluster


def from_connect(
    folder: Path, places: Sequence[str], names: Sequence[str], offset: str | None, *, dry_run: bool
) -> Iterator[str]:
    """Each place is a file, or the address of Connect's REST API."""
    connectors = [
        one
        for place in places
        for one in (ask_connect(place) if re.match("https?://", place) else read_connectors(Path(place)))
    ]
    if unknown := sorted({*names} - {one.name for one in connectors}):
        raise WrongCall(
            f"there is no connector {unknown[0]}", f"There are: {', '.join(one.name for one in connectors)}."
        )
    if not (connectors := [one for one in connectors if one.name in (names or [one.name])]):
        raise WrongCall("there is no connector to convert")
    for connector in connectors:
        connector.is_listed &= not names
    if offset is not None:
        add_offsets(connectors, offset)

    @cache
    def all_topics() -> list[str] | None:
        """None where the project's cluster cannot be asked."""
        with suppress(IsmError):
            project = read_project(folder)
            return Topics(configured_cluster(project)).all_names() if project.settings.kafka else []
        return None if (folder / "ismstream.yaml").exists() else []

    def has_topics(sink: Connector) -> bool:
        return (topics := all_topics()) is None or any(fits(one, topic) for one in topics_of(sink) for topic in topics)

    return write_project(folder, convert(connectors, has_topics), dry_run=dry_run)
