"""Values and formats that every other package shares: blocks, columns, errors and dates."""
