"""Reads the sources, records each block in the ledger, and publishes it."""
