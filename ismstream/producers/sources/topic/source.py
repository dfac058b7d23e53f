"""The source for `topic`. Its position holds each partition's next offset, and each block the records of one topic."""

import logging
import time
from collections import deque
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import cast

import numpy as np
import pyarrow as pa
from confluent_kafka.admin import OffsetSpec

from ismstream.config.topic import TopicSource
from ismstream.kafka.cluster import REQUEST_SECONDS, Cluster, source_cluster
from ismstream.kafka.records.decoder import Decoder
from ismstream.kafka.topics import Partition
from ismstream.model.columns import PROBLEM, SERIAL, columns_of, make_table
from ismstream.model.errors import BadRow, IsmError, Unavailable
from ismstream.model.findings import Level, Notes
from ismstream.model.hashing import short_hash
from ismstream.model.record_parts import TOPIC
from ismstream.model.table_changes import TEXT, info_of
from ismstream.producers.row_set import ChangeSet, RowSet
from ismstream.producers.source import Fetch, NewBlock, Remaining, Source, SourceContext, SourceTable
from ismstream.producers.sources.log.selection import collisions
from ismstream.producers.sources.topic.changes import ChangeMaker
from ismstream.producers.sources.topic.consumer import OutOfRange, RecordConsumer, Records
from ismstream.producers.sources.topic.position import Offset, Shape, TopicOffsets
from ismstream.producers.sources.topic.replay import read_between, records_of
from ismstream.producers.sources.topic.rows import Made, RowMaker, table_of
from ismstream.producers.sources.topic.shapes import Shapes
from ismstream.producers.sources.topic.subscription import Subscription
from ismstream.state.dead_letter_rows import row_of
from ismstream.state.records import DeadLetter, Entry, Position

log = logging.getLogger("ismstream")
_GONE = "its record is gone from the topic or a truncate has followed, so a newer change may be overwritten"
_WAIT_SECONDS = 0.25  # that one fetch waits for a record
_LOOK_SECONDS = 3.0  # between two looks for new topics and partitions
_COMMIT_SECONDS = 1.0
_MOST_RECORDS = 50_000  # which are all Python's objects for a moment
_SAMPLE = 20


class TopicReader(Source):
    """The group's offsets only follow the position, so no rebalance and no other member can repeat or skip a record."""

    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        self._config = config = cast(TopicSource, context.service.source)
        other = context.project.settings.cluster(config.system)
        registry = (other and other.schema_registry) or context.project.settings.schema_registry
        decoder = Decoder(registry, [context.project.folder / file for file in config.avro_schemas])
        self._maker = (ChangeMaker if config.has_changes else RowMaker)(context, config, decoder)
        self._shapes = Shapes(context)
        self._waiting: deque[Records] = deque()  # read, and in no block yet
        self._answered: Position | None = None
        self._look_due = self._commit_due = 0.0
        self._blocks: deque[tuple[int, Offset]] = deque()  # the last serial of each that a sink may lack
        self._committed: dict[Partition, int] = {}
        self._complaint = ""
        self._assigned: object = None  # the topics that were found then
        self._sampled: dict[str, Shape] | None = None

    @cached_property
    def _cluster(self) -> Cluster:
        return source_cluster(self.context.project.settings, self._config.system, self.context.cluster)

    @cached_property
    def _subscription(self) -> Subscription:
        return Subscription(self.context.project, self.context.name, self._config, self._cluster)

    @cached_property
    def _consumer(self) -> RecordConsumer:
        return RecordConsumer(self._cluster, self._subscription.group)

    def _look(self) -> Subscription:
        if time.monotonic() >= self._look_due:
            self._subscription.look()
            self._maker.partition_counts = {name: count for name, (_, count) in self._subscription.found.items()}
            self._look_due = time.monotonic() + _LOOK_SECONDS
        return self._subscription

    def start(self) -> Position:
        return Position(1, self.context.today, 0)

    @property
    def start_settings(self) -> str:
        return short_hash(self._config.start_after, self._config.group, self._config.topic, self._config.system)

    def fetch(self, position: Position) -> Fetch:
        is_new, self._answered = position != self._answered, None
        fetch = self._fetch(position, Offset.of(position), is_new=is_new)
        self._answered = fetch.position
        return replace(fetch, refusal=self._subscription.refusal)

    def _fetch(self, position: Position, offset: Offset, *, is_new: bool) -> Fetch:
        if is_new or not self._waiting:
            subscription = self._look()
            if subscription.is_taken(offset):
                return Fetch(position, held=True, waiting=f"the members of the group {subscription.group} to stop")
            if is_new or subscription.found != self._assigned or not offset.has_begun:
                self._waiting.clear()
                self._assigned = dict(subscription.found)
                extended = subscription.extended(offset, position.serial)
                self._consumer.assign(subscription.next_offsets(extended))
                if extended != offset:  # Where a partition begins is stored before anything is read from there.
                    return Fetch(extended.at(position), again=True)
            try:
                self._waiting += self._consumer.read(min(self.limit, _MOST_RECORDS), self._budget, _WAIT_SECONDS)
            except OutOfRange:
                self._look_due = 0.0
                subscription.within_bounds(self._look().extended(offset))
                raise Unavailable("Kafka has for a moment not had an offset of the source") from None
        if self._waiting:
            return self._next_block(position, offset)
        # Markers of transactions, and aborted or compacted records, have offsets too.
        for (topic, partition), end in self._consumer.ends.items():
            if end > (own := offset.topics[topic]).next[partition]:
                offset = offset.with_topic(topic, own.moved({partition: end}))
        absent = self._subscription.found and ", ".join(self._subscription.missing)
        waiting = f"the topic {absent}, which does not exist yet" if absent else None
        return Fetch(offset.at(position), held=not self._consumer.is_at_end, waiting=waiting)

    @property
    def _budget(self) -> int:
        """Records are larger than their rows."""
        return 3 * self.context.budget

    def _made(self, records: Records, offset: Offset, after: int, deleted: Sequence[int]) -> Made:
        shapes = self._shapes.get(offset.version)
        made = self._maker.make(records, shapes.get(records.topic, Shape()), after, deleted)
        if made.rows and made.shape != shapes.get(records.topic):
            self._check_shape(records.topic, shapes | {records.topic: made.shape})
            self.privacy.check_key(table_of(records.topic, made.shape))
        return made

    def _check_shape(self, topic: str, shapes: dict[str, Shape]) -> None:
        if self._config.has_changes:
            infos = {name: table_of(name, shape) for name, shape in shapes.items() if name in self._subscription.found}
            for collision in collisions(self.context.project, self.context.name, infos):
                raise collision
        if self._config.topic == (topic,):
            self._maker.check_privacy({topic: shapes[topic]})
        elif self.privacy and self.context.holder and self._sampled is None:  # Another topic may have the column.
            self._sampled = {}
            self._sampled = {name: made.shape for name, made in self.samples(self._shapes.position, _SAMPLE)}
            self._maker.check_privacy(self._sampled | shapes)

    def _next_block(self, position: Position, offset: Offset) -> Fetch:
        records = self._waiting.popleft()
        own = offset.topics[records.topic]
        made = self._made(records, offset, position.serial, own.deleted)
        while made.problems and self.context.service.commit.rollback == "all" and self.context.holder:
            if not (first := min(made.problems)):
                raise BadRow(
                    f"{records.origin(0)} cannot be read: {made.problems[0]}",
                    "Correct the topic config, or keep such records aside with commit: {rollback: failed_rows}.",
                )
            made = self._made(records.only(range(first)), offset, position.serial, own.deleted)
        if made.count < len(records):
            self._waiting.appendleft(records.only(range(made.count, len(records))))
            records = records.only(range(made.count))
        ends = {partition: int(records.offsets[place]) + 1 for partition, place in records.last_places.items()}
        moved = offset.with_topic(records.topic, own.moved(ends, made.deleted))
        again = bool(self._waiting) or not self._consumer.is_at_end or self.context.service.interval < _WAIT_SECONDS
        if not made.rows:
            return Fetch(moved.at(position), again=True)
        moved = replace(moved, version=self._shapes.put(position, offset.version, records.topic, made.shape))
        # The order of the partitions among each other is part of the block.
        starts = np.flatnonzero(np.diff(records.partitions, prepend=-1))
        runs = np.column_stack([records.partitions[starts], np.diff(starts, append=len(records))]).tolist()
        bounds = {str(partition): [own.next[partition], end] for partition, end in ends.items()}
        read = {"topic": records.topic, "bounds": bounds, "runs": runs, "deleted": own.deleted}
        self._blocks.append((upto := position.serial + len(made.rows), moved))
        block = self._block(position, records.topic, made.rows, [offset.version, read])
        return Fetch(moved.at(position, upto), block, again=again or self.is_awaited)

    def _block(self, position: Position, topic: str, rows: RowSet, offsets: list[object]) -> NewBlock:
        table, upto = table_of(topic, Shape()).name, position.serial + len(rows)
        return NewBlock(rows, position.period, position.date, table, position.serial, upto, offsets)

    def reread(self, entry: Entry) -> RowSet | None:
        version, read = entry.offsets or (0, None)
        if read is None or not self._shapes.has(version) or read["topic"] not in self._look().found:
            return super().reread(entry)
        bounds = {int(partition): own for partition, own in read["bounds"].items()}
        if not (records := read_between(self._cluster, read["topic"], bounds)):
            return super().reread(entry)
        wanted = np.repeat(*np.array(read["runs"]).T)
        order = np.argsort(records.partitions, kind="stable")
        if np.array_equal(np.sort(wanted), records.partitions[order]):  # Else compaction has taken some.
            order[np.argsort(wanted, kind="stable")] = order.copy()
        rows = self._made(records.only(order), Offset(version=version), entry.after, read["deleted"]).rows
        return rows if rows and len(rows) <= entry.upto - entry.after else super().reread(entry)

    def replay(self, position: Position, letters: Sequence[DeadLetter]) -> Fetch | None:
        """A change goes as its row is after the topic's later changes, so nothing newer is overwritten."""
        offset, has_changes = Offset.of(position), self._config.has_changes
        if not (has_changes or PROBLEM in row_of(letters[0]).column_names):
            return None
        topic = row_of(letters[0])[TOPIC][0].as_py()
        own, records = offset.topics[topic], None
        # A topic that was made again has other records at the same offsets.
        if self._look().found.get(topic, [None])[0] == own.id and not any(_is_gone(one, own) for one in letters):
            upto = own.next if has_changes else None
            records = records_of(self._cluster, topic, letters, upto, self._maker.truncates)
        made = self._made(records, offset, position.serial, ()) if records else None
        rows = made.rows if made and records and made.count == len(records) else None
        if rows is None and not has_changes:
            return None
        rows = rows or _unreplayable(letters, position.serial)
        block = replace(self._block(position, topic, rows, [offset.version, None]), can_reread=False)
        moved = replace(position, serial=block.upto)
        self._answered = moved if position == self._answered else None
        return Fetch(moved, block, again=True, is_replay=True)

    def release(self, entry: Entry) -> None:
        offset = None
        while self._blocks and self._blocks[0][0] <= entry.upto:
            offset = self._blocks.popleft()[1]
        if offset is not None and time.monotonic() >= self._commit_due:
            self._commit(offset)

    def release_all(self, position: Position) -> None:
        if self._answered is not None:
            self._commit(Offset.of(position))

    def _commit(self, offset: Offset) -> None:
        """Only for those who watch the group's lag, so a failure stops nothing."""
        if (offsets := self._subscription.next_offsets(offset)) == self._committed or not offsets:
            return
        if self._complaint and time.monotonic() < self._commit_due:
            return
        self._commit_due = time.monotonic() + _COMMIT_SECONDS
        try:
            self._consumer.commit(offsets)
            self._committed, self._complaint = offsets, ""
        except IsmError as error:
            self._commit_due += REQUEST_SECONDS
            if self._complaint != error.cause:
                log.warning("%s: the offsets of %s do not move: %s", self.context.name, self._subscription.group, error)
            self._complaint = error.cause

    def remaining(self, position: Position) -> Remaining | None:
        if not self._look().found:
            return None
        count = self._subscription.count_after(Offset.of(position))
        return Remaining(count, (position.period, position.serial + count) if count else None, is_estimate=True)

    def samples(self, position: Position | None, count: int, *, or_last: bool = True) -> list[tuple[str, Made]]:
        """The next records of each topic. With `or_last`, the last ones of a topic that has none."""
        offset = self._look().extended(Offset.of(position or self.start()))
        topics, found = self._subscription.topics, []
        for topic, own in ((name, offset.topics[name]) for name in self._subscription.found):
            partitions = [(topic, partition) for partition in range(len(own.next))]
            starts = dict(zip(partitions, own.next, strict=True))
            if or_last and starts == topics.offsets(partitions, OffsetSpec.latest()):
                lows = topics.offsets(partitions, OffsetSpec.earliest())
                starts = {partition: max(lows[partition], at - count) for partition, at in starts.items()}
            with closing(RecordConsumer(self._cluster, f"{self._cluster.prefix}.reread")) as consumer:
                consumer.assign(starts)
                try:
                    read = consumer.read(count, self._budget, REQUEST_SECONDS)
                except OutOfRange:
                    self._subscription.within_bounds(offset)
                    continue
            found += [(topic, self._made(records, offset, 0, ())) for records in read]
        return found

    def tables(self) -> list[SourceTable]:
        found = []
        for topic, made in self.samples(self._shapes.position, _SAMPLE):
            if made.rows and made.shape.columns and len(made.problems) < len(made.rows):
                info = table_of(topic, made.shape)
                rows = self.hidden(made.rows, info.name)
                found.append(SourceTable(info.label, rows.by_table.get(info.label, rows.rows)[:0], info.key))
        return found

    def check(self, position: Position | None) -> list[tuple[str, Notes]]:
        def notes() -> Notes:
            subscription, offset = self._look(), Offset.of(position or self.start())
            if subscription.refusal:
                yield "warning", str(subscription.refusal)
                return
            yield from (("warning", f"the topic {name} does not exist yet") for name in subscription.missing)
            if subscription.is_taken(offset):
                yield "warning", f"the group {subscription.group} has members, and the task waits until they stop"
            offset = subscription.within_bounds(subscription.extended(offset))
            yield (
                "ok",
                f"topics: {len(subscription.found)}; records to read: about {subscription.count_after(offset):,}",
            )
            samples = self.samples(position, _SAMPLE)
            for topic, made in samples:
                level: Level = "error" if self.context.service.commit.rollback == "all" else "warning"
                for why in list(made.problems.values())[:1]:
                    yield level, f"a record of {topic} cannot be read: {why}"
            self._maker.check_privacy({topic: made.shape for topic, made in samples})

        return [("source", notes())]

    def close(self) -> None:
        if "_consumer" in vars(self):
            self._consumer.close()


def _is_gone(letter: DeadLetter, topic: TopicOffsets) -> bool:
    """Whether its record was in an earlier topic of this name. A replay that fails gives it a later serial."""
    row = row_of(letter)
    has_failed = PROBLEM in row.column_names and row[PROBLEM][0].as_py() == _GONE
    return letter.serial <= topic.made_after or (has_failed and topic.made_after > 0)


def _unreplayable(letters: Sequence[DeadLetter], after: int) -> RowSet:
    """They become dead letters again."""
    rows = pa.concat_tables(map(row_of, letters)).combine_chunks()
    own = {SERIAL: pa.arange(after + 1, after + 1 + len(rows))}
    kept = [(name, type_, own.get(name, array)) for name, type_, array in columns_of(rows) if name != PROBLEM]
    changes = make_table([*kept, (PROBLEM, TEXT, pa.repeat(_GONE, len(rows)))]).replace_schema_metadata(
        rows.schema.metadata
    )
    return ChangeSet.of_tables({info_of(rows).label: changes}, after, after + len(rows))
