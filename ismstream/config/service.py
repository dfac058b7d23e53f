"""A topic config: one service's topic settings, source and sinks."""

import hashlib
import json
from collections.abc import Iterable
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ismstream.config.cron import Cron
from ismstream.config.sink import Sink
from ismstream.config.source import Source
from ismstream.config.task import PostTask
from ismstream.config.values import AnyCase, Duration, HandlerName, Identifier, Section, Share, switch
from ismstream.model.allowance import Allowance
from ismstream.model.errors import BadRow

_FILE_SECONDS = 5.0


class Topic(Section):
    partitions: int | None = Field(default=None, ge=1, le=1000)
    """The partitions of each topic: 1, or `parallel.workers` in parallel mode. It can grow, not shrink."""
    replication: int | None = Field(default=None, ge=1, le=100)
    """The replication factor of a new topic, if not the cluster's default."""
    config: dict[str, str] = Field(default_factory=dict)
    """Kafka's own topic settings, such as `retention.ms`."""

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
    """All sinks commit each block together. With `false`, each advances alone."""
    rollback: Annotated[Literal["all", "failed_rows"], AnyCase] = "all"
    """Whether a bad row stops the service, or with `failed_rows` becomes a dead letter."""
    max_failed_share: Share = 0.5
    """The share of a block's rows that may become dead letters before the service stops."""

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        if self.rollback == "all" and self.given("max_failed_share"):
            raise ValueError("max_failed_share has no effect without rollback: failed_rows")
        return self

    def too_many(self, example: str) -> BadRow:
        return BadRow(
            f"more than {self.max_failed_share * 100:g}% of the rows are bad (max_failed_share), such as {example}",
            "Correct the cause, or raise commit.max_failed_share.",
        )


class Parallel(Section):
    workers: int = Field(default=4, ge=1, le=64)
    """How many workers each sink process has for the service."""
    checkpoint: int = Field(default=2, ge=0, le=3)
    """Where a block waits for the one before it: 0 nowhere, 1 before conversion, 2 before writing, 3 before
    committing."""
    commit_timeout: Duration = Field(default=60.0, gt=0)
    """How long a worker waits for the block before its own, before it reports that and tries again."""
    handler: HandlerName | None = None
    """A Python function that gets a fetch's serials and returns the one at which the block ends."""


def seconds_between_blocks(source: Source, sinks: Iterable[Sink]) -> float:
    """For a source that waits for its changes, and would else make a file of each."""
    makes_files = any(sink.has_file_per_block for sink in sinks)
    return _FILE_SECONDS if makes_files and not source.given("interval") else source.interval


def task_checkpoint(system: str) -> str:
    """The name under which a database's post tasks have a checkpoint, as a sink has. No sink can have this name."""
    return f"@{system}"[:100]


def is_sink(checkpoint: str) -> bool:
    return not checkpoint.startswith("@")


class Service(Section):
    """A deferred service: one source, the sinks that its rows go to, and how they commit. It is immutable."""

    kind: Annotated[Literal["deferred", "batch"], AnyCase] = "deferred"
    """A deferred service follows its source all the time. A batch service works only while it has a job."""
    enabled: bool = True
    """With `false` the service does not run, and keeps its position."""
    topic: Topic = Topic()
    """Settings of the service's two Kafka topics."""
    source: Source
    """Where the rows come from."""
    commit: Commit = Commit()
    """Whether the sinks commit together, and what a bad row does."""
    parallel: Annotated[Parallel | None, BeforeValidator(switch)] = None
    """Lets several workers apply the blocks of one sink. `true` takes the defaults."""
    sinks: dict[Identifier, Sink] = Field(min_length=1)
    """Where the rows go, each under a name of your choice."""
    unmatched: Annotated[Literal["ignore", "stop"], AnyCase] = "ignore"
    """Whether a row that no sink takes is only counted, or stops the service."""
    mapping_timeout: Duration = Field(default=300.0, gt=0)
    """How long the handlers and expressions of the sinks may take for one block before the service stops."""
    post_tasks: list[PostTask] = Field(default_factory=list, max_length=100)
    """SQL, commands or calls that run for each block."""
    verify_schedule: Cron | None = None
    """Five cron fields that say when `run` compares the tables with the source, in `source.timezone`."""

    @model_validator(mode="after")
    def _can_be_verified(self) -> Self:
        if self.verify_schedule and not self.can_backfill:
            raise ValueError("verify_schedule needs a source that follows a serial, a timestamp or a log. Remove it")
        return self

    @property
    def destinations(self) -> dict[str, str]:
        return {name: sink.destination for name, sink in self.sinks.items()}

    @property
    def interval(self) -> float:
        """The pause after a fetch that found no more."""
        return self.source.interval

    @property
    def workers(self) -> int:
        return self.parallel.workers if self.parallel else 1

    @property
    def partitions(self) -> int:
        return self.topic.partitions or self.workers

    @property
    def message_limit(self) -> int:
        """The largest message that it asks for on its topics, in bytes. A larger block travels in parts."""
        return int(self.topic.config.get("max.message.bytes", self.block_limit))

    @property
    def block_limit(self) -> int:
        """The bytes of the rows that cannot be parted, such as those of one serial."""
        return max(2 * self.source.max_row_size + 2**20, int(self.topic.config.get("max.message.bytes", 0)))

    @property
    def is_direct(self) -> bool:
        """Whether it moves files as they are, and so has no topics and no lanes."""
        return False

    @property
    def can_backfill(self) -> bool:
        """Whether its source is a database that can be read again, and compared."""
        return self.kind == "deferred" and self.source.follow in ("serial", "timestamp", "log")

    @property
    def backfills_changes(self) -> bool:
        """Whether a backfill makes up for a block that was given up. A serial's leaves its rows out."""
        return self.can_backfill and self.source.has_changes

    @property
    def row_parameters(self) -> set[str]:
        return set()

    @property
    def needs_kafka(self) -> bool:
        return True

    @property
    def block_tasks(self) -> list[PostTask]:
        """The post tasks that run for every block."""
        return self.post_tasks

    @property
    def sizes_blocks(self) -> bool:
        """Whether the producer chooses each block's size: nobody has set one, and nothing depends on the bounds."""
        is_set = self.source.given("fetch_count") or self.source.busy_interval or self.parallel or self.block_tasks
        return not is_set and (self.kind == "batch" or not any(sink.has_file_per_block for sink in self.sinks.values()))

    def allowance(self, rows: int, *, replay: bool = False) -> Allowance | None:
        """For a block of so many rows. None if a bad row stops the service."""
        if replay:
            return Allowance()
        window = self.source.fetch_count if self.sizes_blocks else rows
        return None if self.commit.rollback == "all" else Allowance(self.commit.max_failed_share, rows, window)

    @property
    def lanes(self) -> list[tuple[str, ...]]:
        """The groups of sinks that advance together."""
        return [tuple(self.sinks)] if self.commit.two_phase else [(sink,) for sink in self.sinks]

    @property
    def task_systems(self) -> dict[str, str]:
        """The databases that join the commit for post tasks, by the name of their checkpoint."""
        return {task_checkpoint(task.system): task.system for task in self.post_tasks if task.in_commit and task.system}

    @property
    def routing(self) -> str:
        """A hash of all that decides what a routed block holds."""
        routes = {name: sink.mapping for name, sink in sorted(self.sinks.items())}
        settings = [self.source.timezone, self.commit.rollback, routes, *["stop"] * (self.unmatched == "stop")]
        return hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:16]
