"""A topic config: one service's topic settings, source and sinks."""

import hashlib
import json
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from ismstream.config.source import Source
from ismstream.config.values import AnyCase, Duration, HandlerName, Identifier, Section, TablePattern, Text

# YAML reads a bare `null` as nothing; in SQL it is a value.
Expression = Annotated[Text, BeforeValidator(lambda value: "NULL" if value is None else value)]


class Topic(Section):
    partitions: int | None = Field(default=None, ge=1, le=1000)
    replication: int | None = Field(default=None, ge=1, le=100)
    config: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _carries_blocks(self) -> Self:
        if "compact" in self.config.get("cleanup.policy", ""):
            raise ValueError("blocks have no key and cannot be compacted. Remove cleanup.policy")
        limit = self.config.get("max.message.bytes")
        if limit is not None and not (limit.isdecimal() and 2**16 <= int(limit) <= 100_000_000):
            raise ValueError("max.message.bytes must be a number from 65536 to 100000000")
        return self


class Commit(Section):
    two_phase: bool = True
    rollback: Annotated[Literal["all"], AnyCase] = "all"


class Parallel(Section):
    workers: int = Field(default=4, ge=1, le=64)
    checkpoint: int = Field(default=2, ge=0, le=3)
    commit_timeout: Duration = Field(default=60.0, gt=0)
    handler: HandlerName | None = None


def _switch(value: Any) -> Any:
    if value is None or isinstance(value, dict):
        return value
    return {} if TypeAdapter(bool).validate_python(value) else None


class Sink(Section):
    system: Text
    table: TablePattern | None = None
    table_handler: HandlerName | None = None
    operation: Annotated[Literal["insert"], AnyCase] = "insert"
    create: bool = False
    where: Text | None = None
    columns: dict[Text, Expression] | None = Field(default=None, min_length=1)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if bool(self.table) == bool(self.table_handler):
            raise ValueError("say where to write: give either table or table_handler")
        return self


class Service(Section):
    kind: Annotated[Literal["deferred"], AnyCase] = "deferred"
    topic: Topic = Topic()
    source: Source
    commit: Commit = Commit()
    parallel: Annotated[Parallel | None, BeforeValidator(_switch)] = None
    sinks: dict[Identifier, Sink] = Field(min_length=1)

    @property
    def workers(self) -> int:
        return self.parallel.workers if self.parallel else 1

    @property
    def partitions(self) -> int:
        return self.topic.partitions or self.workers

    @property
    def message_limit(self) -> int:
        """The largest message on this service's topics, in bytes."""
        return int(self.topic.config.get("max.message.bytes", 2 * self.source.max_row_size + 2**20))

    @property
    def lanes(self) -> list[tuple[str, ...]]:
        """The groups of sinks that advance together."""
        return [tuple(self.sinks)] if self.commit.two_phase else [(sink,) for sink in self.sinks]

    @property
    def routing(self) -> str:
        """A hash of all that decides what a routed block holds."""
        routes = {name: [sink.where, sink.columns] for name, sink in sorted(self.sinks.items())}
        return hashlib.sha256(json.dumps([self.source.timezone, routes]).encode()).hexdigest()[:16]
