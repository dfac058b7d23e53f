"""Kafka's names, clients and topics."""
