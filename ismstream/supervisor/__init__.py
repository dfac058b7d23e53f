"""Starts and supervises the roles and the local broker, and reports on them."""
