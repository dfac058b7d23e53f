"""Writes to Kafka in transactions, and reads back what they committed."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from confluent_kafka import KafkaError, KafkaException, TopicPartition

from ismstream.kafka.cluster import REQUEST_SECONDS, Cluster, translate
from ismstream.model.errors import IsmError, Superseded, Unavailable

_TIMEOUT = 30
_FENCED = (KafkaError._FENCED, KafkaError.PRODUCER_FENCED, KafkaError.INVALID_PRODUCER_EPOCH)


class Record(NamedTuple):
    topic: str
    key: bytes | None
    value: bytes | None
    partition: int = -1  # by the key
    time: int = 0  # now, or else milliseconds since 1970
    headers: Sequence[tuple[str, bytes | None]] = ()


class Transactions:
    """Making one shuts out every earlier one with this id, and ends the transaction that it left open."""

    def __init__(self, cluster: Cluster, identity: str, batch_size: int) -> None:
        self._identity = identity
        self._producer = cluster.transactional_producer(identity, batch_size, _TIMEOUT)
        with self._errors():
            self._producer.init_transactions(_TIMEOUT)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except KafkaException as error:
            if error.args[0].code() in (*_FENCED, KafkaError._FATAL):
                raise Superseded(f"Kafka has shut this worker out of {self._identity}") from error
            raise translate(error, self._identity) from error

    def begin(self) -> None:
        with self._errors():
            self._producer.begin_transaction()

    def send(self, records: Iterable[Record]) -> None:
        with self._errors():
            for topic, key, value, partition, time, headers in records:
                while True:
                    try:
                        self._producer.produce(topic, value, key, partition, timestamp=time, headers=[*headers])
                        break
                    except BufferError:  # It empties, at the latest when its records time out.
                        self._producer.poll(0.05)

    def commit(self) -> None:
        with self._errors():
            self._producer.commit_transaction(_TIMEOUT)

    def abort(self) -> None:
        """Where this fails, the next owner of the id or the broker's timeout does it."""
        with suppress(IsmError), self._errors():
            self._producer.abort_transaction(REQUEST_SECONDS)


def last_values(cluster: Cluster, topic: str) -> dict[bytes, bytes]:
    """The committed value of each key in a compacted topic of one partition."""
    found = {}
    with closing(cluster.consumer(topic)) as consumer:
        consumer.assign([TopicPartition(topic, 0, -2)])
        while (message := consumer.poll(REQUEST_SECONDS)) is not None:
            if (error := message.error()) is None:
                found[message.key() or b""] = message.value()
            elif error.code() == KafkaError._PARTITION_EOF:
                return {key: value for key, value in found.items() if value is not None}
            else:
                raise translate(error, topic)
    raise Unavailable(f"Kafka does not answer a read of {topic}")
