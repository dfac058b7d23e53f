"""Exact conversion of values into a target's column types."""
