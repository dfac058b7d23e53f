"""A topic config whose source is one or more Kafka topics."""

import re
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from ismstream.config.log import LogService
from ismstream.config.service import Service, seconds_between_blocks
from ismstream.config.sink import Operations, Sink
from ismstream.config.source import PRIVATE_KEYS, Source
from ismstream.config.values import AnyCase, Duration, Identifier, Listed, Text
from ismstream.model.columns import OPERATION, SERIAL
from ismstream.model.type_names import read_type

_SOURCE_KEYS = {
    "follow", "system", "topic", "exclude", "format", "avro_schemas", "columns", "decimals", "key", "key_format",
    "tombstones", "group", "start_after", "fetch_count", "interval", "timezone", *PRIVATE_KEYS,
}  # fmt: skip


def _pattern(text: str) -> str:
    if not text.startswith("^") and not re.fullmatch(r"[A-Za-z0-9_.*?-]{1,249}", text):
        raise ValueError(f"'{text}' is no topic's name, pattern with * and ?, or regular expression that begins with ^")
    try:
        re.compile(text if text.startswith("^") else "")
    except re.error as error:
        raise ValueError(f"this is no regular expression: {error}") from None
    return text


def _type_name(text: str) -> str:
    read_type(text)
    return text


def _start(value: object) -> object:
    if (word := str(value).strip().lower()) not in ("earliest", "latest"):
        raise ValueError(f"'{value}' is neither earliest nor latest. To begin at a group's offsets, name it in `group`")
    return word


def fits(pattern: str, topic: str) -> bool:
    return bool(re.fullmatch(pattern, topic)) if pattern.startswith("^") else fnmatchcase(topic, pattern)


Patterns = Annotated[tuple[Annotated[Text, AfterValidator(_pattern)], ...], Listed]


class TopicSource(Source):
    follow: Annotated[Literal["topic"], AnyCase] = "topic"  # type: ignore[assignment]
    """It goes without saying beside `topic`. Of the other keys, `timezone`, `omit`, `mask` and `mask_key` apply."""
    serial: Text = SERIAL
    """The column in which the producer numbers the records. It cannot be set."""
    system: Text = ""
    """The entry of `systems` with the topics' cluster, if that is not the project's."""
    topic: Patterns = Field(min_length=1)
    """The topics to read: names, patterns with `*` and `?`, or regular expressions that begin with `^`."""
    exclude: Patterns = ()
    """Patterns of topics to leave out."""
    format: Annotated[Literal["json", "avro", "debezium"], AnyCase] = "json"
    """What a record's value is: a row in JSON or Avro, or a change in Debezium's envelope in either."""
    avro_schemas: Annotated[tuple[Text, ...], Listed] = ()
    """Files with the schemas of records in Avro's single-object encoding."""
    columns: dict[Text, Annotated[Text, AfterValidator(_type_name)]] = Field(default_factory=dict)
    """SQL types for fields of JSON without schemas. A field that is listed is a column even before a record has it."""
    decimals: Annotated[Literal["precise", "string"], AnyCase] = "precise"
    """Debezium's `decimal.handling.mode`, for its JSON without schemas."""
    key: Annotated[tuple[Text, ...], Listed] = ()
    """The columns that are taken from each record's key."""
    key_format: Annotated[Literal["auto", "text", "integer"], AnyCase] = "auto"
    """`auto` reads a key as JSON or Avro where it is that, and else as text. `integer` is Java's 4 or 8 bytes."""
    tombstones: Annotated[Literal["delete", "ignore"], AnyCase] = "delete"
    """Whether a record without a value deletes the row with its key."""
    group: Text | None = None
    """The consumer group to take over. A new task begins at its offsets, once its members have stopped."""
    start_after: Annotated[Literal["earliest", "latest"], BeforeValidator(_start)] = "earliest"  # type: ignore[assignment]
    """Where a new task begins in a partition for which `group` has no offset."""
    fetch_count: int = Field(default=10_000, ge=1, le=1_000_000)
    """The most records in one block. Without it, blocks size themselves."""
    interval: Duration = Field(default=0.001, ge=0.001)
    """The pause after a block that has caught up. It is 5 s where a sink writes a file for each block."""

    @property
    def is_topic(self) -> bool:
        return True

    @property
    def has_changes(self) -> bool:
        return self.format == "debezium"

    @property
    def reads_database(self) -> bool:
        return False

    @property
    def names(self) -> list[str]:
        """Those entries of `topic` that are no patterns."""
        return [name for name in self.topic if not set(name) & set("^*?")]

    def check(self) -> None:
        if idle := sorted(self.model_fields_set - _SOURCE_KEYS):
            raise ValueError(f"{idle[0]} has no effect with a topic as the source. Remove it")
        if self.given("decimals") and not self.has_changes:
            raise ValueError("decimals has no effect without format: debezium. Remove it")


def _source_in(value: Any) -> dict[str, Any] | None:
    source = value.get("source") if isinstance(value, dict) else None
    if not isinstance(source, dict):
        return None
    return source if str(source.get("follow", "topic" * ("topic" in source))).strip().lower() == "topic" else None


class RecordSink(Sink):
    """With a key it upserts unless it names another operation, and a tombstone deletes."""

    def for_records(self) -> Self:
        if not self.key or self.operation.column or self.is_raw:
            return self
        name = self.operation.name if self.given("operation") else "upsert"
        operation = Operations(column=OPERATION, values={"insert": name or "insert", "delete": "delete"})
        # A tombstone has no values by which it could pass.
        where = self.where and f"\"{OPERATION}\" = 'delete' or ({self.where}\n)"
        return self.model_copy(update={"operation": operation, "where": where})

    @property
    def tells_operations(self) -> bool:
        return bool(self.operation.column) or self.is_raw

    @property
    def has_fixed_columns(self) -> bool:
        return False

    def refusal_of(self, operation: str) -> tuple[str, str]:
        remedy = f'Give it a key, list "{OPERATION}" in its `columns`, or set source.tombstones: ignore.'
        return "would take a tombstone for a new row", remedy


class TopicService(Service):
    source: TopicSource
    """Topics whose records are rows."""
    sinks: dict[Identifier, RecordSink] = Field(min_length=1)  # type: ignore[assignment]
    """Where the rows go, each under a name of your choice."""

    @classmethod
    def suits(cls, value: Any) -> bool:
        return _source_in(value) is not None

    @field_validator("sinks")
    @classmethod
    def _for_records(cls, sinks: dict[str, RecordSink]) -> dict[str, RecordSink]:
        return {name: sink.for_records() for name, sink in sinks.items()}

    @property
    def interval(self) -> float:
        return seconds_between_blocks(self.source, self.sinks.values())


class DebeziumService(LogService):
    source: TopicSource  # type: ignore[assignment]
    """Topics with `format: debezium`."""

    @classmethod
    def suits(cls, value: Any) -> bool:
        return str((_source_in(value) or {}).get("format")).strip().lower() == "debezium"
