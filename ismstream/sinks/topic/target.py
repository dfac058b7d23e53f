"""A Kafka topic as a target: a block's records and the sink's checkpoint share one Kafka transaction."""

import json
from dataclasses import asdict, replace
from functools import cached_property, partial

from ismstream.config.project import Project
from ismstream.databases.values.fit import Rejection
from ismstream.files.records import Register, as_avro, as_json, fit_records
from ismstream.kafka.cluster import Cluster
from ismstream.kafka.topics import Topics
from ismstream.kafka.transactions import Transactions, last_values
from ismstream.model.errors import Misconfigured
from ismstream.sinks.bad_rows import DeadLetterNote
from ismstream.sinks.table.checkpoints import FORMAT
from ismstream.sinks.target import Checkpoint, Checkpoints, Delivery, Target

Record = tuple[bytes, bytes | None]
Rendered = tuple[Delivery, list[Record]]
_RECORD_OVERHEAD = 200
_CHECKPOINT_TOPIC = {"cleanup.policy": "compact", "segment.bytes": str(2**22), "min.cleanable.dirty.ratio": "0.1"}


class TopicTarget(Target):
    follows = True

    def __init__(self, project: Project, service: str, sink: str, cluster: Cluster) -> None:
        self._config = project.services[service].sinks[sink]
        self._topic = str(self._config.topic)
        super().__init__(f"the topic {self._topic}", [sink])
        self._sink = sink
        self._cluster = cluster
        self._replication = project.services[service].topic.replication
        self._registry = project.settings.schema_registry
        self._checkpoint_topic = cluster.checkpoint_topic(service, self._topic)
        self._owned: tuple[Transactions, Checkpoints] | None = None  # While this works, nobody else has written.
        self._claimed: Checkpoints | None = None  # None outside a transaction

    @cached_property
    def _topics(self) -> Topics:
        return Topics(self._cluster)

    @cached_property
    def _limit(self) -> int:
        self._topics.create(self._topic, -1, self._replication, {})
        return self._topics.message_limit(self._topic)

    @cached_property
    def _registers(self) -> tuple[Register | None, Register | None]:
        if self._registry is None:
            return None, None
        from ismstream.kafka.registry import Schemas  # Slow to load, and most projects have no registry.

        register = Schemas(self._registry).register
        return partial(register, f"{self._topic}-key"), partial(register, f"{self._topic}-value")

    def cannot_prepare(self) -> str | None:
        return f"{self.name} cannot prepare a transaction"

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
            transactions = Transactions(self._cluster, self._checkpoint_topic, min(self._limit // 2, 500_000))
            self._owned = transactions, self.checkpoints()
        return self._owned

    def _store(self, checkpoints: Checkpoints, forget: str | None = None) -> None:
        try:
            self.begin(None)
            if forget is not None:
                self._own()[0].send(self._checkpoint_topic, [(forget.encode(), None)], 0)
            self._claimed = checkpoints
            self.commit()
        finally:
            self.abort()

    def join(self, sink: str, checkpoint: Checkpoint) -> None:
        if sink not in self._own()[1]:
            self._store({sink: checkpoint})

    def rename(self, former: str, sink: str) -> None:
        if checkpoint := self._own()[1].pop(former, None):
            self._store({sink: checkpoint}, former)

    def fence(self, at_least: int) -> Checkpoints:
        self.close()
        found = self._own()[1].get(self._sink)
        fenced = {self._sink: replace(found, epoch=max(at_least, found.epoch + 1))} if found else {}
        self._store(fenced)
        return fenced

    def render(self, delivery: Delivery) -> Rendered:
        rows = delivery.routed.rows(self._sink)
        if delivery.block is None or not rows.num_rows:
            return delivery, []
        positions, avro = delivery.routed.positions(self._sink), self._config.format.type == "avro"
        if self._config.key:
            keys = rows.select(self._config.key_among(rows.column_names))
        else:
            keys = delivery.routed.source.select([delivery.block.serial_column]).take(list(positions))
        (keys, bad_keys), (values, rejected) = fit_records(keys, avro=avro), fit_records(rows, avro=avro)
        encode, (for_key, for_value) = as_avro if avro else as_json, self._registers
        deletes = [name == "delete" for name in delivery.routed.operations(self._sink, self._config.operation.name)]
        pairs = zip(encode(keys, "Key", for_key), encode(values, "Value", for_value), deletes, strict=True)
        records = [(key, None if deleted else value) for key, value, deleted in pairs]
        rejected = {row: why for row, why in rejected.items() if not deletes[row]} | bad_keys
        for row, (key, value) in enumerate(records):
            if (size := len(key) + len(value or b"")) + _RECORD_OVERHEAD > self._limit:
                rejected[row] = Rejection(
                    None, f"the record has {size:,} bytes, and max.message.bytes is {self._limit:,}"
                )
        delivery.reject(self._sink, self.name, rejected)
        return delivery, records

    def begin(self, xid: str | None) -> None:
        transactions, _ = self._own()
        self._claimed = {}
        transactions.begin()

    def claim(self, delivery: Delivery, epoch: int, *, ordered: bool = True) -> Checkpoints:
        self._claimed = self.advanced(self._own()[1], delivery, epoch, ordered)
        return self._claimed

    def stage(self, rendered: Rendered, *, find_bad_rows: bool = True) -> None:
        delivery, records = rendered
        if records and (left_out := delivery.bad_rows.left_out_of(self._sink)):
            pairs = zip(records, delivery.routed.positions(self._sink), strict=True)
            records = [record for record, position in pairs if position not in left_out]
        self._own()[0].send(self._topic, records)

    def restage(self, rendered: Rendered) -> bool:
        return False  # All bad rows are known before a topic stages.

    def note(self, rendered: Rendered, letter_note: DeadLetterNote) -> Checkpoints:
        self._claimed = {
            sink: checkpoint.noting(letter_note.token) for sink, checkpoint in (self._claimed or {}).items()
        }
        return self._claimed

    def prepare(self) -> None:
        raise Misconfigured(str(self.cannot_prepare()))

    def commit(self) -> None:
        (transactions, stored), claimed = self._own(), self._claimed or {}
        records: list[Record] = [
            (sink.encode(), json.dumps({"format": FORMAT, **asdict(checkpoint)}).encode())
            for sink, checkpoint in claimed.items()
        ]
        transactions.send(self._checkpoint_topic, records, 0)
        transactions.commit()
        stored.update(claimed)
        self._claimed = None

    def abort(self) -> None:
        if self._owned is not None and self._claimed is not None:
            self._owned[0].abort()
            self._owned = self._claimed = None

    def release(self) -> None:
        self.abort()

    def close(self) -> None:
        self.abort()
        self._owned = None

    def in_doubt(self) -> list[str]:
        return []

    def recover(self, xid: str, *, commit: bool) -> None:
        raise Misconfigured(str(self.cannot_prepare()))
