"""Databases that are reached through nothing but a PEP 249 driver."""
