"""`backfill` and `verify --repair`: what they would do, and the request that the producer carries out."""
