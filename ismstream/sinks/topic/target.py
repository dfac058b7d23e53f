"""A Kafka topic as a target: a block's records and the sink's checkpoint share one Kafka transaction."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from itertools import chain
from typing import TYPE_CHECKING

from ismstream.config.log import LogSink, topic_name
from ismstream.files.records import Register, as_avro, as_json, fit_records
from ismstream.kafka.cluster import Cluster
from ismstream.kafka.topics import Topics
from ismstream.kafka.transactions import Transactions, last_values
from ismstream.model.change_rows import as_rows, with_plain_keys
from ismstream.model.errors import Misconfigured
from ismstream.model.findings import Notes
from ismstream.model.routed_changes import RoutedChanges
from ismstream.model.table_changes import info_of, own_names
from ismstream.sinks.checkpoint import FORMAT, Checkpoint, Checkpoints
from ismstream.sinks.delivery import Delivery
from ismstream.sinks.target import Previewed, Sample, Target, TargetContext
from ismstream.sinks.topic.changes import change_records
from ismstream.sinks.topic.debezium import Record

if TYPE_CHECKING:
    from ismstream.kafka.registry import Schemas

TopicRecords = tuple[str, list[list[Record]], Sequence[int]]  # a topic, each row's records, and each row's position
Rendered = tuple[Delivery, list[TopicRecords]]
_RECORD_OVERHEAD = 200
_CHECKPOINT_TOPIC = {"cleanup.policy": "compact", "segment.bytes": str(2**22), "min.cleanable.dirty.ratio": "0.1"}


class TopicTarget(Target):
    """One sink's topic. It cannot prepare, so it takes each block after the decision and catches up after a crash."""

    follows = True

    def __init__(self, context: TargetContext, sink: str) -> None:
        self._config = context.service.sinks[sink]
        self._topic = str(self._config.topic)
        super().__init__(f"the topic {self._topic}", [sink])
        self._service, self._sink = context.name, sink
        self._limits: dict[str, int] = {}  # of the topics that are there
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
        if isinstance(config, LogSink) and sample.mapped is not None:
            own, rows = config.for_table(info := info_of(sample.mapped)), as_rows(sample.mapped)
            topic = topic_name(own, info)
            rows = sample.mapped.select(own_names(sample.mapped)) if own.format.type == "debezium" else rows
            return f"the topic {topic}", rows, change_records(context.name, topic, own, sample.mapped, (None, None))[1]
        return f"the topic {config.topic}", *fit_records(sample.mapped, avro=config.format.type == "avro")

    @cached_property
    def _topics(self) -> Topics:
        return Topics(self._cluster)

    def _limit(self, topic: str) -> int:
        if topic not in self._limits:
            self._topics.create(topic, -1, self._replication, {})
            self._limits[topic] = self._topics.message_limit(topic)
        return self._limits[topic]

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
            self._topics.create(self._checkpoint_topic, 1, self._replication, _CHECKPOINT_TOPIC)
            # The order matters: only after the others are shut out is what is read final.
            limit = self._limit(self._checkpoint_topic if isinstance(self._config, LogSink) else self._topic)
            transactions = Transactions(self._cluster, self._checkpoint_topic, min(limit // 2, 500_000))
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
        if isinstance(delivery.routed, RoutedChanges):
            return self._render_changes(delivery, delivery.routed)
        rows = delivery.routed.rows(self._sink)
        if delivery.block is None or not rows.num_rows:
            return delivery, []
        positions, avro = delivery.routed.positions(self._sink), self._config.format.type == "avro"
        if self._config.key:
            keys = rows.select(self._config.key_among(rows.column_names))
        else:
            keys = delivery.routed.source.select([delivery.block.serial_column]).take(list(positions))
        (keys, bad_keys), (values, rejected) = fit_records(keys, avro=avro), fit_records(rows, avro=avro)
        encode, (for_key, for_value) = as_avro if avro else as_json, self._registers(self._topic)
        deletes = [name == "delete" for name in delivery.routed.operations(self._sink, self._config.operation.name)]
        pairs = zip(encode(keys, "Key", for_key), encode(values, "Value", for_value), deletes, strict=True)
        records: list[list[Record]] = [[(key, None if deleted else value)] for key, value, deleted in pairs]
        rejected = {row: why for row, why in rejected.items() if not deletes[row]} | bad_keys
        return delivery, [self._checked(delivery, self._topic, records, positions, rejected)]

    def _render_changes(self, delivery: Delivery, routed: RoutedChanges) -> Rendered:
        assert isinstance(self._config, LogSink)
        found = []
        for given in routed.changes(self._sink):
            config = self._config.for_table(info := info_of(given))
            changes = with_plain_keys(given, keeps_old_rows=config.format.type == "debezium")
            self._limit(topic := topic_name(config, info))  # An empty table has its topic too.
            if changes.num_rows:
                records, rejected = change_records(self._service, topic, config, changes, self._registers(topic))
                found.append(self._checked(delivery, topic, records, routed.positions_of(changes).tolist(), rejected))
        return delivery, found

    def _checked(
        self,
        delivery: Delivery,
        topic: str,
        records: list[list[Record]],
        positions: Sequence[int],
        bad: Mapping[int, object],
    ) -> TopicRecords:
        limit, rejected = self._limit(topic), dict(bad)
        for row, own in enumerate(records):
            if own and (size := len(own[0][0] or b"") + len(own[0][1] or b"")) + _RECORD_OVERHEAD > limit:
                rejected[row] = f"the record has {size:,} bytes, and max.message.bytes is {limit:,}"
        delivery.reject(self._sink, f"the topic {topic}", rejected, positions)
        return topic, records, positions

    def begin(self, xid: str | None) -> None:
        transactions, _ = self._own()
        self._changes = {}
        transactions.begin()

    def stage(self, rendered: Rendered, *, find_bad_rows: bool = True) -> None:
        delivery, topics = rendered
        left_out = delivery.bad_rows.left_out_of(self._sink)
        for topic, records, positions in topics:
            kept = (own for own, position in zip(records, positions, strict=True) if position not in left_out)
            self._own()[0].send(topic, chain.from_iterable(kept))

    def commit(self) -> None:
        (transactions, stored), changes = self._own(), self._changes or {}
        records: list[Record] = [
            (sink.encode(), json.dumps({"format": FORMAT, **asdict(checkpoint)}).encode() if checkpoint else None)
            for sink, checkpoint in changes.items()
        ]
        transactions.send(self._checkpoint_topic, records, 0)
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
