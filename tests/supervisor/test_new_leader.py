from contextlib import suppress

from ismstream.kafka.topics import Topics
from ismstream.model.errors import Unavailable
from tests.servers import Kafka, until


def test_offsets_can_be_asked_for_after_a_partition_has_a_new_leader():
    with Kafka() as kafka:
        (topics := Topics(kafka.cluster)).create("one", 1, 1, {})

        def bounds():
            with suppress(Unavailable):
                return topics.bounds("one", 0)

        until(bounds)
        kafka.crash()
        kafka.start()
        assert until(bounds) == (0, 0)
