"""A Kafka topic as a target: a block's records and the sink's checkpoint share one Kafka transaction."""

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from operator import itemgetter
from typing import TYPE_CHECKING, cast

import pyarrow as pa

from ismstream.config.log import LogSink, TableKeys, topic_name
from ismstream.config.sink import Sink
from ismstream.config.topic_names import OF_TABLE
from ismstream.files.records import Register, fit_records
from ismstream.kafka.cluster import Cluster
from ismstream.kafka.topics import Topics, message_limit_in
from ismstream.kafka.transactions import Record, Transactions, last_values
from ismstream.model.change_rows import as_rows, with_plain_keys
from ismstream.model.errors import Misconfigured
from ismstream.model.findings import Notes
from ismstream.model.parameters import OF_BLOCK
from ismstream.model.record_parts import OUT
from ismstream.model.routed_changes import RoutedChanges
from ismstream.model.table_changes import DELETE, info_of, operations_of, own_names
from ismstream.sinks.block_parameters import block_parameters
from ismstream.sinks.checkpoint import FORMAT, Checkpoint, Checkpoints
from ismstream.sinks.delivery import Delivery
from ismstream.sinks.target import Previewed, Sample, Target, TargetContext
from ismstream.sinks.topic.destinations import Destinations
from ismstream.sinks.topic.encoding import Encoded, change_records, row_records
from ismstream.sinks.topic.record_parts import RecordParts, without_parts

if TYPE_CHECKING:
    from ismstream.kafka.registry import Schemas

Rendered = tuple[Delivery, list[tuple[int, list[Record]]]]
# Small segments keep it quick to read. A managed cluster may allow only larger ones.
CHECKPOINT_SETTINGS = (
    {"cleanup.policy": "compact", "segment.bytes": str(2**22), "min.cleanable.dirty.ratio": "0.1"},
    {"cleanup.policy": "compact", "segment.bytes": str(50 * 2**20)},
    {"cleanup.policy": "compact"},
)


def _only(rows: pa.Table, chosen: Sequence[int]) -> pa.Table:
    return rows if len(chosen) == rows.num_rows or not rows.num_columns else rows.take(list(chosen))


def _written(config: TableKeys, changes: pa.Table) -> pa.Table:
    """A raw record says no operation. So a deletion makes none, and an outbox can be cleared."""
    if config.is_raw:
        return changes.filter(pa.array(operations_of(changes) < DELETE, pa.bool_()))
    return with_plain_keys(changes, keeps_old_rows=config.format.type == "debezium")


class TopicTarget(Target):
    """One sink's topic. It cannot prepare, so it takes each block after the decision and catches up after a crash."""

    follows = True

    def __init__(self, context: TargetContext, sink: str) -> None:
        self._config = context.service.sinks[sink]
        self._topic = str(self._config.topic)
        super().__init__(f"the topic {self._topic}", [sink])
        self._service, self._sink = context.name, sink
        self._context = context
        self._cluster = context.cluster or Cluster(context.project.settings.prefix, {})
        self._replication = context.service.topic.replication
        self._registry = context.project.settings.schema_registry
        self._checkpoint_topic = self._cluster.checkpoint_topic(context.name, self._topic)
        self._owned: tuple[Transactions, Checkpoints] | None = None  # While this works, nobody else has written.
        self._changes: dict[str, Checkpoint | None] | None = None  # None outside a transaction

    @classmethod
    def for_sinks(cls, context: TargetContext, sinks: Sequence[str]) -> "Sequence[Target]":
        return [cls(context, sink) for sink in sinks]

    @classmethod
    def findings(cls, context: TargetContext, sink: str, sample: Sample) -> Notes:
        config, registry = context.service.sinks[sink], context.project.settings.schema_registry
        if sample.mapped is not None:
            cls.preview(context, sink, sample)
        yield (
            "ok",
            f"the topic {config.topic}: {config.format.type}, {'with' if registry else 'without'} a schema registry",
        )

    @classmethod
    def preview(cls, context: TargetContext, sink: str, sample: Sample) -> Previewed:
        config = context.service.sinks[sink]
        mapped, topic = cast(pa.Table, sample.mapped), str(config.topic)
        if isinstance(config, LogSink):
            own = config.for_table(info := info_of(mapped))
            topic, is_enveloped = topic_name(own, info), own.is_raw or own.format.type == "debezium"
            rows = mapped.select(own_names(mapped)) if is_enveloped else as_rows(mapped)
            rejected = change_records(context.name, topic, own, mapped, (None, None))[1]
        else:
            rows, refused = fit_records(mapped, avro=config.format.type == "avro", any_name=True)
            row_records(config, without_parts(mapped[:0]), mapped[:0], [], (None, None))
            rows, rejected = mapped if config.is_raw else rows, dict(refused)
        known = dict.fromkeys((*OF_BLOCK, *OF_TABLE), "_")
        rejected |= RecordParts(mapped, topic, known, context.project.settings.prefix).rejected
        return (
            f"the topic {topic}",
            rows.rename_columns([name.replace(OUT, "#") for name in rows.column_names]),
            rejected,
        )

    @cached_property
    def _topics(self) -> Topics:
        return Topics(self._cluster)

    @cached_property
    def _destinations(self) -> Destinations:
        return Destinations(self._topics, self._sink, self._replication)

    @cached_property
    def _schemas(self) -> "Schemas | None":
        if self._registry is None:
            return None
        from ismstream.kafka.registry import Schemas  # Slow to load, and most projects have no registry.

        return Schemas(self._registry)

    def _registers(self, topic: str) -> tuple[Register | None, Register | None]:
        if self._schemas is None:
            return None, None
        return partial(self._schemas.register, f"{topic}-key"), partial(self._schemas.register, f"{topic}-value")

    def checkpoints(self) -> Checkpoints:
        if not self._topics.describe([self._checkpoint_topic]):
            return {}
        found = {}
        for sink, value in last_values(self._cluster, self._checkpoint_topic).items():
            stored = json.loads(value)
            if (version := stored.pop("format")) > FORMAT:
                raise Misconfigured(
                    f"{self._checkpoint_topic} is in format {version}", "Upgrade ismstream on this host."
                )
            found[sink.decode()] = Checkpoint.from_json(stored)
        return found

    def _own(self) -> tuple[Transactions, Checkpoints]:
        if self._owned is None:
            self._topics.create(self._checkpoint_topic, 1, self._replication, *CHECKPOINT_SETTINGS)
            settings = self._topics.settings(self._checkpoint_topic)
            if settings.get("cleanup.policy", "compact") != "compact":
                raise Misconfigured(
                    f"{self._checkpoint_topic} would lose the sink's checkpoint in time, and records would be repeated",
                    "Give it cleanup.policy=compact.",
                )
            if "#" not in self._topic:
                self._destinations.admit(self._config, [self._topic])
                settings = self._topics.settings(self._topic)
            # The order matters: only after the others are shut out is what is read final.
            transactions = Transactions(
                self._cluster, self._checkpoint_topic, min(message_limit_in(settings) // 2, 500_000)
            )
            self._owned = transactions, self.checkpoints()
        return self._owned

    def lock_checkpoints(self, sinks: Collection[str]) -> Checkpoints:
        return {sink: checkpoint for sink, checkpoint in self._own()[1].items() if sink in sinks}

    def store_checkpoints(self, checkpoints: Checkpoints, forget: str | None = None) -> None:
        self._changes = {**dict.fromkeys(filter(None, [forget])), **checkpoints}

    def fence(self, at_least: int) -> Checkpoints:
        self.close()  # A new transactional producer shuts out all earlier ones.
        return super().fence(at_least)

    def render(self, delivery: Delivery) -> Rendered:
        """Each row's position in the block, with its records."""
        routed, config, found = delivery.routed, self._config, list[tuple[int, list[Record]]]()
        if delivery.block is None:
            return delivery, found
        parameters = block_parameters(self._service, self._context.service, delivery.entry, routed.count(self._sink))
        if isinstance(routed, RoutedChanges) and isinstance(config, LogSink):
            for given in routed.changes(self._sink):
                own = config.for_table(info := info_of(given))
                changes, pattern = _written(own, given), topic_name(own, info)
                encode = partial(self._of_changes, own, changes)
                parts = RecordParts(changes, pattern, parameters, self._cluster.prefix)
                found += self._records(delivery, own, parts, routed.positions_of(changes).tolist(), encode)
            # Tables that share a topic keep their order in it.
            return delivery, sorted(found, key=itemgetter(0))
        if (rows := routed.rows(self._sink)).num_rows:
            positions, parameters["TABLE_NAME"] = routed.positions(self._sink), delivery.block.table
            serials = routed.source.select([delivery.block.serial_column]).take(list(positions))
            keys = rows.select(config.key_among(rows.column_names)) if config.key else serials
            deletes = [name == "delete" for name in routed.operations(self._sink, config.operation.name)]
            parts = RecordParts(rows, self._topic, {"SCHEMA_NAME": "", **parameters}, self._cluster.prefix)
            found = self._records(delivery, config, parts, positions, partial(self._of_rows, keys, rows, deletes))
        return delivery, found

    def _of_rows(
        self, keys: pa.Table, rows: pa.Table, deletes: list[bool], topic: str, chosen: Sequence[int]
    ) -> Encoded:
        own = [deletes[row] for row in chosen]
        return row_records(self._config, _only(keys, chosen), _only(rows, chosen), own, self._registers(topic))

    def _of_changes(self, config: TableKeys, changes: pa.Table, topic: str, chosen: Sequence[int]) -> Encoded:
        return change_records(self._service, topic, config, _only(changes, chosen), self._registers(topic))

    def _records(
        self,
        delivery: Delivery,
        config: Sink,
        parts: RecordParts,
        positions: Sequence[int],
        encode: Callable[[str, Sequence[int]], Encoded],
    ) -> list[tuple[int, list[Record]]]:
        for topic, collision in self._destinations.collisions(parts.rows_by_topic).items():
            parts.rejected |= dict.fromkeys(parts.rows_by_topic.pop(topic), collision)
        delivery.reject(self._sink, self.name, parts.rejected, positions)
        self._destinations.admit(config, parts.rows_by_topic)  # An empty table has its topic too.
        found = []
        for topic, rows in ((topic, rows) for topic, rows in parts.rows_by_topic.items() if rows):
            pairs, rejected = encode(topic, rows)
            for at, (row, own) in enumerate(zip(rows, pairs, strict=True)):
                found.append((positions[row], records := [parts.record(row, topic, pair) for pair in own]))
                if records and (why := self._destinations.refusal(records[0])):
                    rejected[at] = why
            delivery.reject(
                self._sink, f"the topic {topic}", {rows[at]: why for at, why in rejected.items()}, positions
            )
        return found

    def begin(self, xid: str | None) -> None:
        transactions, _ = self._own()
        self._changes = {}
        transactions.begin()

    def stage(self, rendered: Rendered, *, find_bad_rows: bool = True) -> None:
        delivery, rows = rendered
        left_out = delivery.bad_rows.left_out_of(self._sink)
        self._own()[0].send(record for position, records in rows if position not in left_out for record in records)

    def commit(self) -> None:
        (transactions, stored), changes = self._own(), self._changes or {}
        values = {
            sink: json.dumps({"format": FORMAT, **asdict(checkpoint)}).encode() if checkpoint else None
            for sink, checkpoint in changes.items()
        }
        transactions.send(Record(self._checkpoint_topic, sink.encode(), value, 0) for sink, value in values.items())
        transactions.commit()
        self._owned = transactions, {sink: one for sink, one in (stored | changes).items() if one}
        self._changes = None

    def abort(self) -> None:
        if self._owned is not None and self._changes is not None:
            self._owned[0].abort()
            self._owned = self._changes = None

    def close(self) -> None:
        self.abort()
        self._owned = None
