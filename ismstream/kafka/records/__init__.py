"""Reads the keys and values of records that other programs have written, a column at a time."""
