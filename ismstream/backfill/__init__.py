"""The producer's side of a backfill or a repair: blocks for some sinks, between the source's ordinary ones."""
