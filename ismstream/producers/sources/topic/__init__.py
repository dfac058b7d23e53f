"""The source for `topic`: the records of Kafka topics."""
