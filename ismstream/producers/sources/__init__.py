"""The kinds of source, each of which implements `producers/source.py`."""
