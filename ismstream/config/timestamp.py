"""A topic config whose source is found by a column with the time of each row's last change."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ismstream.config.log import LogService
from ismstream.config.source import PRIVATE_KEYS, Source
from ismstream.config.values import AnyCase, Duration, Listed, Text
from ismstream.model.columns import SERIAL

_SOURCE_KEYS = {
    "follow", "system", "table", "query", "timestamp", "key", "deleted", "window", "start_after", "fetch_count",
    "interval", "busy_interval", "timezone", *PRIVATE_KEYS,
}  # fmt: skip


def _start(value: object) -> object:
    text = str(value).strip()
    try:
        return "latest" if text.lower() == "latest" else datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"'{value}' is neither a time such as 2024-01-31 02:30:00 nor latest") from None


class TimestampSource(Source):
    follow: Annotated[Literal["timestamp"], AnyCase]  # type: ignore[assignment]
    """Of the other keys, `system`, `table`, `query`, `busy_interval`, `timezone` and those for privacy apply."""
    serial: Text = SERIAL
    """The column in which the producer numbers the changes. It cannot be set."""
    timestamp: Annotated[tuple[Text, ...], Listed] = Field(min_length=1)
    """The column that every insert and update sets to the present. Of several, the first that is not NULL counts."""
    key: Annotated[tuple[Text, ...], Listed] = ()
    """The columns that tell the rows apart, if not the table's primary key. A query needs it."""
    deleted: Text | None = None
    """A SQL condition for the rows that count as deleted."""
    window: Duration | None = None
    """How far back each poll reads again: `5s` where the server shows its open transactions, and else `2m`."""
    start_after: Annotated[datetime | Literal["latest"] | None, BeforeValidator(_start)] = None  # type: ignore[assignment]
    """The time after which a new task begins. Without it, all rows are delivered."""
    fetch_count: int = Field(default=10_000, ge=1, le=1_000_000)
    """The most rows in one block. Without it, blocks size themselves."""
    interval: Duration = Field(default=5.0, ge=0.001)
    """The pause between two polls."""

    @property
    def has_changes(self) -> bool:
        return True

    @property
    def position_columns(self) -> Sequence[str | None]:
        return self.timestamp

    def check(self) -> None:
        if idle := sorted(self.model_fields_set - _SOURCE_KEYS):
            raise ValueError(f"{idle[0]} has no effect with follow: timestamp. Remove it")
        super().check()
        if self.query and not self.key:
            raise ValueError("a query has no primary key. Name its unique columns, as in key: [id]")


class TimestampService(LogService):
    source: TimestampSource  # type: ignore[assignment]
    """A table or a query with the time of each row's last change."""

    @classmethod
    def suits(cls, value: Any) -> bool:
        source = value.get("source") if isinstance(value, dict) else None
        return isinstance(source, dict) and str(source.get("follow")).strip().lower() == "timestamp"
