"""The source that follows a serial column of a table or a query."""
