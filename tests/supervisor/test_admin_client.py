"""A host that no longer hears from Kafka's admin client would miss a topic that is made again."""

from concurrent.futures import Future
from unittest.mock import patch

import pytest
from confluent_kafka import KafkaError, KafkaException

from ismstream.kafka import topics
from ismstream.model.errors import Unavailable


@pytest.mark.parametrize("times_out", [True, False], ids=["it times out", "it never answers"])
def test_an_admin_client_without_answers_is_replaced(kafka, times_out):
    name, own, answer = kafka.new_topic(), topics.Topics(kafka.cluster), Future()
    if times_out:
        answer.set_exception(KafkaException(KafkaError(KafkaError._TIMED_OUT)))
    own._admin.describe_topics = lambda *_, **__: {name: answer}
    with patch.object(topics, "_ANSWER_SECONDS", 0.1), pytest.raises(Unavailable, match=name):
        own.describe([name])
    assert list(own.describe([name])) == [name]
