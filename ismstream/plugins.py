"""For packages that add a source or a target. This import path is public."""

from ismstream.model.changes import Changes
from ismstream.model.columns import Operation
from ismstream.producers.sources.offset import OffsetSource
from ismstream.sinks.simple import SimpleTarget

__all__ = ["Changes", "OffsetSource", "Operation", "SimpleTarget"]
