"""Looks at a service from outside its workers: preview, verify, tail and dead letters."""
