"""Reads PostgreSQL's write-ahead log through a logical slot and `pgoutput`."""
