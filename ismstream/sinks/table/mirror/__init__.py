"""A sink that keeps a table equal to each table of a log."""
