"""One module for each way to reach files."""
