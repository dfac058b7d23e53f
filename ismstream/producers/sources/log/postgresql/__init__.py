"""Follows PostgreSQL's log through a slot and a publication."""
