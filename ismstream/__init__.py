"""Moves table rows to other databases through Kafka, exactly once and in order."""
