"""Puts one service's blocks on its source topic."""

import time
from concurrent.futures import Future

from confluent_kafka import KafkaError, KafkaException, Producer

from ismstream.kafka.cluster import translate
from ismstream.kafka.message_limit import MessageLimit
from ismstream.model.block import Block, pack
from ismstream.model.columns import RECORD
from ismstream.model.errors import Misconfigured, Unavailable
from ismstream.producers.row_set import RowSet
from ismstream.state.records import Entry, Task
from ismstream.worker.threads import Worker

_SILENCE_SECONDS = 3
_TOO_LARGE = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)


def make_block(task: Task, entry: Entry, row_set: RowSet | None, generation: int) -> Block:
    if row_set is not None and not row_set and row_set.column != RECORD:  # A job's empty source still has its columns.
        row_set = None
    return Block(
        service=task.service,
        task=task.id,
        number=entry.number,
        generation=generation,
        period=entry.period,
        date=entry.date,
        table=entry.table,
        serial_column="" if row_set is None else row_set.column,
        first_serial=entry.first_serial,
        last_serial=entry.last_serial,
        row_count=entry.row_count,
        digest=entry.digest,
        fetched_at=entry.fetched_at,
        sent_at=time.time(),
        end_reached=entry.end_reached,
        body=b"" if row_set is None else pack(row_set.by_table.values() or [row_set.table()]),
        tables=tuple(row_set.by_table) if row_set else (),
        replay_for=entry.replay_for or (),
    )


class Publisher:
    """Has one block in flight, so that the next is fetched meanwhile and none overtakes another."""

    def __init__(self, worker: Worker, producer: Producer) -> None:
        self._worker = worker
        self._producer = producer
        self._topic = worker.context.cluster.source_topic(worker.task.service)
        self._partitions = worker.context.partitions[worker.task.service]
        self._limit = MessageLimit(lambda: worker.context.topics, self._topic, worker.service.message_limit)
        self._block: Block | None = None
        self._parts: list[Block] = []  # of that block, after the one in flight
        self._flying: tuple[Block, Future[KafkaError | None]] | None = None
        self.acknowledged = 0

    def send(self, block: Block) -> None:
        """Returns once its last part is on its way."""
        self.wait()
        self._begin(block)
        self.wait(until_last=True)

    def _begin(self, block: Block) -> None:
        self._block, (first, *self._parts) = block, self._limit.split(block)
        self._produce(first)

    def _produce(self, block: Block) -> None:
        report: Future[KafkaError | None] = Future()
        self._flying = (block, report)
        try:
            self._producer.produce(
                self._topic,
                block.encode(),
                partition=block.number % self._partitions,
                headers=[*block.headers()],
                on_delivery=lambda error, _: report.set_result(error),
            )
        except KafkaException as error:
            report.set_result(error.args[0])
        except BufferError:
            report.set_result(KafkaError(KafkaError._QUEUE_FULL))

    def wait(self, *, until_last: bool = False) -> None:
        """Return once Kafka has the block. It is retried from memory, since the source may change meanwhile."""
        while self._flying is not None and (self._parts or not until_last):
            block, report = self._flying
            try:
                refusal = report.result(_SILENCE_SECONDS)
            except TimeoutError:
                error = Unavailable(f"Kafka at {self._worker.context.cluster.address} has not acknowledged it")
            else:
                if refusal is None:
                    self._flying = None
                    self.acknowledged = max(self.acknowledged, block.number * (block.part == block.parts))
                    if self._parts:
                        self._produce(self._parts.pop(0))
                    continue
                if refusal.code() in _TOO_LARGE and self._block and self._limit.lower(block):
                    self._begin(self._block)
                    continue
                if isinstance(failure := translate(refusal, self._topic), Misconfigured):
                    self._flying, failure.block = None, block.number
                    raise failure
                error = Unavailable(failure.cause)
                self._worker.stop.wait(0.5)
                self._produce(block)
            error.block = block.number
            if self._worker.stop.is_set():
                raise error
            self._worker.reporter.retrying(error)
