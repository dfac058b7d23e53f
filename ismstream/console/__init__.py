"""The console, the JSON API, the metrics and the health checks."""
