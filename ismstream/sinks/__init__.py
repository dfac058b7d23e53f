"""Applies routed blocks to their targets, exactly once."""
